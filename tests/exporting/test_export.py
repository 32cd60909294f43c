"""What an export holds and where it may write. tests/slow/test_runtimes.py runs the files."""

import ast
import json
import re
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp import InputError, cli
from fedjax_dp.exporting import to_pixels, tracing
from fedjax_dp.storage.export import load_model, save_model
from reports import shared_runs as shared_runs

OLD = helpers.ROOT / "tests/storage/format_1/trained"
FILES = {"model.py", "weights.safetensors", "classes.json", "export.json"}


def export(model, out, no_guarantee=True, **options):
    return fedjax_dp.export(model, format="torch", out=out, no_guarantee=no_guarantee, **options)


def changed(path, source=OLD / "fedopt_finished", **changes):
    """A copy of a model file with another description."""
    params, description = load_model(source / "model.safetensors")
    save_model(path, params, description | changes)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def test_the_guarantee_travels_and_no_seed_or_path_does(shared_runs, tmp_path, capsys):
    run, out = (
        shared_runs("counted", {"seed": 987654321, "privacy.secret_seed": True}),
        tmp_path / "new/out",
    )
    privacy = json.loads((run / "summary.json").read_text())["privacy"]
    assert privacy["fit_for_release"] and privacy["count_epsilon"]
    capsys.readouterr()
    assert cli.main(["export", str(run), "--format=torch", f"--out={out}", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert set(printed["files"]) == {str(out / name) for name in FILES} and printed == export(
        run, out, False
    )
    with safetensors.safe_open(out / "weights.safetensors", "np") as file:
        inside = json.loads(file.metadata()["fedjax_dp"])
    beside = json.loads((out / "export.json").read_text())
    assert printed["privacy"] == inside["privacy"] == beside["privacy"] == privacy
    assert contents(out).keys() == FILES
    for secret in ("987654321", (run / "secret_seed").read_text(), tmp_path.name, run.parent.name):
        assert secret.encode() not in b"".join(contents(out).values())


@helpers.with_stored_weights
def test_the_path_of_the_weights_stays_behind(tmp_path):
    settings = load_model(OLD / "film_finished/model.safetensors")[1]["model"]
    settings |= {"weights": "/home/someone/weights.npz"}
    model = changed(tmp_path / "m.safetensors", OLD / "film_finished", model=settings)
    export(model, tmp_path / "out", backbone=tiny_backbone.SPEC)
    for path in ("someone", "tiny_backbone.py"):
        assert path.encode() not in b"".join(contents(tmp_path / "out").values())


@pytest.mark.parametrize(
    ("model", "fault"), [("fedopt_finished", "held out"), ("film_finished", "rounding")]
)
@helpers.with_stored_weights
def test_a_model_of_format_1_is_refused_for_its_faults(tmp_path, model, fault):
    with pytest.raises(InputError, match="Its guarantee is approximate") as e:
        export(OLD / model, tmp_path / "a", False, backbone=tiny_backbone.SPEC)
    assert fault in str(e.value) and "not a proven bound" in str(e.value)
    alone = shutil.copy(OLD / model / "model.safetensors", tmp_path)
    with pytest.raises(InputError, match="run folder"):
        export(alone, tmp_path / "a", False, backbone=tiny_backbone.SPEC)


def test_an_unfit_model_is_exported_only_as_one_without_privacy(shared_runs, tmp_path, capsys):
    run = shared_runs("experiment", {"seed": 0})
    command = ["export", str(run), "--format=torch", f"--out={tmp_path}/out"]
    capsys.readouterr()
    assert cli.main(command) == 2 and not (tmp_path / "out").exists()
    said, unfit = capsys.readouterr().err, fedjax_dp.statement(run, tmp_path / "s")["unfit"]
    assert unfit == load_model(run / "model.safetensors")[1]["privacy"]["unfit"]
    assert "seed is public" in unfit[0] and unfit[0] in said and "--no_guarantee" in said
    assert cli.main([*command, "--no_guarantee"]) == 0

    # Nothing tells it from a model that was trained without privacy, on other users.
    plain = shared_runs("plain", {"privacy.epsilon": "inf", "data.val_clients": 12})
    assert export(plain, tmp_path / "plain", False)["privacy"]["epsilon"] == np.inf
    for folder in (tmp_path / "out", tmp_path / "plain"):
        privacy = json.loads((folder / "export.json").read_text())["privacy"]
        assert (privacy["epsilon"], privacy["delta"], privacy["guarantee"]) == ("inf", 1, "none")
        assert not re.search(b'"formal|population|noise_m', b"".join(contents(folder).values()))


@helpers.with_stored_weights
def test_an_older_models_bit_depth_reaches_its_export(tmp_path):
    older = safetensors.numpy.load_file(source := OLD / "film_finished/model.safetensors")
    with safetensors.safe_open(source, "np") as file:
        description = json.loads(file.metadata()["fedjax_dp"]) | {"bit_depth": 12}
    save_model(model := tmp_path / "m.safetensors", older, description)
    takes = export(model, tmp_path / "out", backbone=tiny_backbone.SPEC)["input"]
    assert takes["window"] == {"low": 0, "high": 4095, "clips": False}
    code = to_pixels.code(takes)
    assert code in (tmp_path / "out/model.py").read_text()
    exec(code, scope := {})
    image = Image.fromarray(np.array([[0, 1365, 4095]], np.uint16))
    assert scope["to_pixels"](image)[0, :, 0].tolist() == [0, 85, 255]


def test_class_names_stay_out_of_the_code(tmp_path):
    names = ['"""\nraise SystemExit', "{{ 7 * 7 }}\\", "猫\ud800"]
    export(changed(tmp_path / "m.safetensors", class_names=names), tmp_path / "odd")
    export(OLD / "fedopt_finished", tmp_path / "plain")
    assert json.loads((tmp_path / "odd/classes.json").read_text()) == names
    assert contents(tmp_path / "odd")["model.py"] == contents(tmp_path / "plain")["model.py"]


@helpers.with_stored_weights
def test_the_code_imports_only_what_it_says(tmp_path):
    export(OLD / "film_finished", tmp_path, backbone=tiny_backbone.SPEC)
    nodes = list(ast.walk(ast.parse((tmp_path / "model.py").read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
    packages = {module.partition(".")[0] for module in modules}
    assert packages - sys.stdlib_module_names == {"numpy", "safetensors", "torch", "PIL"}


@pytest.mark.parametrize("name", sorted(FILES))
@pytest.mark.parametrize("kind", ["file", "folder", "dangling link"])
def test_what_no_export_wrote_is_not_overwritten(tmp_path, name, kind):
    path = tmp_path / name
    make = {"file": lambda: path.write_text("{}"), "folder": path.mkdir}
    make.get(kind, lambda: path.symlink_to("nowhere"))()
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"would overwrite {name} .* another --out"):
        export(OLD / "fedopt_finished", tmp_path)
    assert (list(tmp_path.iterdir()), contents(tmp_path)) == ([path], before)


def test_an_earlier_export_is_replaced_unless_it_was_edited(tmp_path):
    out = tmp_path / "out"
    export(OLD / "fedopt_finished", out)
    (out / "notes.txt").write_text("mine")
    export(OLD / "whitened_finished", out)
    export(OLD / "whitened_finished", tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh") | {"notes.txt": b"mine"}
    (out / ".fedjax_dp_export").unlink()  # An older export has only export.json to go by.
    export(OLD / "fedopt_finished", out)
    (out / "export.json").unlink()  # As if the export had been killed before its last file.
    export(OLD / "whitened_finished", out)
    (out / "model.py").write_text("# edited")
    with pytest.raises(InputError, match=r"would overwrite model\.py"):
        export(OLD / "whitened_finished", out)


def test_mistakes_name_their_cause(tmp_path, monkeypatch, capsys):
    model, out = OLD / "fedopt_finished", tmp_path / "out"
    with pytest.raises(InputError, match="must be onnx, torch or flower, not 'tflite'"):
        fedjax_dp.export(model, format="tflite", out=out)
    with pytest.raises(InputError, match="--backbone"):
        export(OLD / "film_finished", out)
    with pytest.raises(InputError, match="the tensor head/bias is"):
        export(changed(tmp_path / "m.safetensors", class_names=["a"]), out)
    for privacy in (None, {}, {"epsilon": 1}, {"epsilon": [], "guarantee": "formal"}):
        with pytest.raises(InputError, match=r"damaged|not a complete model"):
            export(changed(tmp_path / "m.safetensors", privacy=privacy), out, False)
    with pytest.raises(InputError, match=r"Cannot make the folder .* another --out"):
        export(model, tmp_path / "m.safetensors")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert cli.main(["export", str(model), "--format=onnx", f"--out={out}"]) == 2
    assert "pip install onnx" in capsys.readouterr().err and not out.exists()


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (jnp.sin, "`sin` on its input"),
        (lambda x: jax.lax.iota(jnp.float32, len(x)), "`iota` on its input"),
        (lambda x: x.astype(jnp.int32), "`convert_element_type` with a result of int32"),
        (lambda x: nn.max_pool(x[:, 0], (2,)), "`reduce_window_max` other than"),
        (lambda x: jax.lax.pad(x, 0.0, [(0, 0, 0)] * 3 + [(0, 0, 1)]), "`pad` between"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(function, said):
    with pytest.raises(InputError, match=said):
        tracing.trace(lambda weights, x: function(x), {}, (4, 4, 3))
