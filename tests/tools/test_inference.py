"""Training on every format with a user's own backbone, and using the result."""

import dataclasses
import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from PIL import Image

import fedjax_dp
import helpers
import layouts
import tiny_backbone
from fedjax_dp import InputError
from fedjax_dp.cli import main
from fedjax_dp.storage import export


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        layouts.folders,
        layouts.manifest,
        layouts.parquet,
        layouts.tfds_prepared,
        layouts.tff_lzma,
        layouts.tff_archive,
        lambda root: layouts.tff_sqlite(root, "emnist"),
        lambda root: layouts.tff_hdf5(root, "emnist"),
        layouts.flair_raw,
        layouts.flair_archives,
        layouts.flair_parquet,
        layouts.flair_hdf5,
        layouts.flair_pfl,
    ],
)
def test_every_format_trains(tmp_path, write):
    config = tiny_backbone.CONFIG | {"data.path": write(tmp_path / "data")}
    scores = fedjax_dp.train(config, tmp_path / "run")["test"]
    assert scores.get("accuracy", scores.get("macro_ap")) == 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """FiLM on a folder in which one image has another size, so that all stay encoded."""
    root = tmp_path_factory.mktemp("trained")
    odd = next(layouts.folders(root / "data").glob("train/*/*/*.png"))
    Image.open(odd).resize((20, 12)).save(odd)
    config = tiny_backbone.CONFIG | {
        "data.path": root / "data",
        "model.tune": "film",
        "augment.crop": True,
    }
    config["rounds"] = 4
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJAX_DP_CACHE", str(root / "cache"))
        return root, fedjax_dp.train(config, root / "run")


def test_predict_and_evaluate_agree_with_training(trained, tmp_path):
    root, summary = trained
    assert (summary["parameters"]["adapter"], summary["test"]["accuracy"]) == (24, 1)
    alone = shutil.copy(root / "run/model.safetensors", tmp_path / "alone.safetensors")
    results = fedjax_dp.predict(alone, root / "data/test", backbone=tiny_backbone.make())
    truths = [result["input"].split("/")[-2] for result in results]
    assert [result["label"] for result in results] == truths
    loss = -np.mean([np.log(r["probabilities"][t]) for r, t in zip(results, truths, strict=True)])
    assert loss == pytest.approx(summary["test"]["loss"], rel=1e-4)
    scores = fedjax_dp.evaluate(root / "run", root / "data", backbone=tiny_backbone.SPEC)
    assert (scores.pop("split"), scores.pop("examples")) == ("test", 4)
    assert scores.pop("breakdown") == summary["breakdown"]["test"]
    assert scores.pop("scored") == "all examples of the data's test split"
    assert scores == pytest.approx(summary["test"], rel=1e-5)


def test_the_commands(trained, tmp_path, capsys):
    root, _ = trained
    own, red = f"--backbone={tiny_backbone.SPEC}", next(root.glob("data/test/*/red/*.png"))
    odd_name = shutil.copy(red, tmp_path / "a\tb.png")
    assert main(["predict", str(root / "run"), str(odd_name), own]) == 0
    assert capsys.readouterr().out.split("\t")[:2] == [repr(str(odd_name)), "red"]
    # Other data may have fewer classes, and so number them differently.
    layouts.put(tmp_path / "other/red/a.png", red.read_bytes())
    assert main(["evaluate", str(root / "run"), str(tmp_path / "other"), own, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 1
    layouts.put(tmp_path / "other/pink/a.png", red.read_bytes())
    assert main(["evaluate", str(root / "run"), str(tmp_path / "other"), own]) == 2
    assert "no class 'pink'" in capsys.readouterr().err


def test_mistakes_in_using_a_model(trained, tmp_path):
    root, _ = trained
    run, images, backbone = root / "run", root / "data/test", tiny_backbone.make()
    other = fedjax_dp.Backbone(
        backbone.module, {"params": backbone.variables["params"] | {"extra": np.ones(1)}}
    )
    params, description = export.load_model(run / "model.safetensors")
    del params["backbone/LayerNorm_0/bias"]
    export.save_model(tmp_path / "partial.safetensors", params, description)
    safetensors.numpy.save_file(params, tmp_path / "foreign.safetensors")
    for model, inputs, own, message in [
        (run, images, None, "Pass --backbone"),
        (run, images, other, "other pretrained weights"),
        (run, images, dataclasses.replace(backbone, mean=(0, 0, 0)), "mean and std"),
        (run, np.zeros((8, 8, 3)), backbone, "looks like one image"),
        (run, [np.zeros((8, 8, 3))], backbone, "one NumPy array"),
        (run, np.zeros((2, 12)), backbone, "takes images"),
        (run, run / "config.json", backbone, "config.json: it is not an image"),
        (run, tmp_path / "gone.png", backbone, "gone.png"),
        (tmp_path, images, backbone, "does not exist"),
        (tmp_path / "partial.safetensors", images, backbone, "LayerNorm_0/bias is missing"),
        (tmp_path / "foreign.safetensors", images, backbone, "not a complete model"),
    ]:
        with pytest.raises(InputError, match=message):
            fedjax_dp.predict(model, inputs, backbone=own)


def test_a_model_file_cannot_name_code_to_run(trained, tmp_path):
    params, description = export.load_model(trained[0] / "run/model.safetensors")
    assert description["model"]["backbone"] == "custom"
    description["model"]["backbone"] = tiny_backbone.SPEC
    export.save_model(tmp_path / "model.safetensors", params, description)
    with pytest.raises(InputError, match="Pass --backbone"):
        fedjax_dp.predict(tmp_path, trained[0] / "data/test")


def test_a_multi_label_model_on_features(head_config, tmp_path):
    arrays = helpers.feature_arrays()
    arrays |= {f"{s}_y": arrays[f"{s}_x"][:, :4] > 0 for s in ("train", "test")}
    data = helpers.save_npz(tmp_path / "a.npz", arrays)
    summary = fedjax_dp.train(head_config | {"data.path": data}, tmp_path / "run")
    scores = fedjax_dp.evaluate(tmp_path / "run", data)
    assert {name: scores[name] for name in summary["test"]} == pytest.approx(summary["test"])
    np.save(tmp_path / "x.npy", arrays["test_x"])
    model = helpers.tensors(tmp_path / "run")
    expected = arrays["test_x"] @ model["head/kernel"] + model["head/bias"] > 0
    found = [result["labels"] for result in fedjax_dp.predict(tmp_path / "run", tmp_path / "x.npy")]
    assert found == [[str(i) for i in np.flatnonzero(row)] for row in expected]


def test_a_backbone_from_python_with_chosen_leaves(tmp_path):
    config = tiny_backbone.CONFIG | {"data.path": layouts.parquet(tmp_path / "data"), "rounds": 2}
    config |= {"model.tune": "custom", "model.trainable": "mix/kernel"}
    fedjax_dp.train(config, tmp_path / "run", backbone=tiny_backbone.make())
    found = helpers.tensors(tmp_path / "run")
    assert set(found) == {"backbone/mix/kernel", "head/kernel", "head/bias"}
    assert (
        found["backbone/mix/kernel"] != tiny_backbone.make().variables["params"]["mix"]["kernel"]
    ).all()
    with pytest.raises(InputError, match=r"none does.*mix/kernel"):
        fedjax_dp.train(config | {"model.trainable": "mixer"}, tmp_path / "other")
    with pytest.raises(InputError, match="defines no nothing"):
        fedjax_dp.train(
            config | {"model.backbone": f"{tiny_backbone.__file__}:nothing"}, tmp_path / "other"
        )


def test_editing_a_backbones_code_rebuilds_its_features(tmp_path, cache):
    config = tiny_backbone.CONFIG | {"data.path": layouts.parquet(tmp_path / "data"), "rounds": 1}
    for i, (gain, entries) in enumerate([(1.0, 2), (1.0, 2), (2.0, 4)]):
        fedjax_dp.train(config, tmp_path / str(i), backbone=tiny_backbone.make(gain=gain))
        assert len(list(cache.glob("features/*/"))) == entries
    with pytest.raises(InputError, match="the backbone's code changed"):
        fedjax_dp.train(config, tmp_path / "0", backbone=tiny_backbone.make(gain=2.0))


def test_a_module_that_mixes_its_batch_cannot_mix_users(tmp_path, cache):
    centred = nn.Sequential([lambda x: x.mean(axis=(1, 2)) - x.mean()])
    config = tiny_backbone.CONFIG | {"data.path": layouts.parquet(tmp_path / "data"), "rounds": 1}
    fedjax_dp.train(config, tmp_path / "run", backbone=fedjax_dp.Backbone(centred, {}))
    features = np.concatenate([np.load(path) for path in cache.glob("features/*/*.npy")])
    assert np.abs(features.mean(axis=1)).max() < 1e-5 < np.abs(features).max()


def test_using_a_model_traces_no_backward_pass(trained, monkeypatch):
    root, _ = trained
    monkeypatch.delattr(jax, "vjp")
    assert (
        len(fedjax_dp.predict(root / "run", root / "data/test", backbone=tiny_backbone.SPEC)) == 4
    )
    assert (
        fedjax_dp.evaluate(root / "run", root / "data", backbone=tiny_backbone.SPEC)["accuracy"]
        == 1
    )


@pytest.mark.parametrize("multi_label", [False, True])
def test_top_keeps_the_likeliest_classes_and_every_label(
    head_config, tmp_path, capsys, multi_label
):
    arrays, run, inputs = helpers.feature_arrays(classes=5), tmp_path / "run", tmp_path / "x.npy"
    if multi_label:
        arrays |= {f"{s}_y": arrays[f"{s}_x"][:, :5] > 0 for s in ("train", "test")}
    fedjax_dp.train(head_config, run, data=arrays)
    np.save(inputs, arrays["test_x"])
    assert main(["predict", str(run), str(inputs)]) == 0
    lines = capsys.readouterr().out.splitlines()
    results = fedjax_dp.predict(run, inputs), fedjax_dp.predict(run, inputs, top=2)
    for whole, short, line in zip(*results, lines, strict=True):
        labels = whole["labels"] if multi_label else [whole["label"]]
        ranked = sorted(whole.pop("probabilities").items(), key=lambda pair: -pair[1])
        assert list(short.pop("probabilities").items()) == ranked[: max(2, len(labels))]
        assert len(ranked) == 5 and short == whole and line.split("\t")[1::2] == labels
    with pytest.raises(InputError, match="top must be an integer from 1"):
        fedjax_dp.predict(run, inputs, top=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"data.multi_label": False},
        {"data.user_ids": "merged"},
        {"data.classes": "1,0"},
        {"data.silo_column": "site"},
    ],
    ids=str,
)
def test_a_runs_own_file_is_read_as_the_run_read_it(head_config, tmp_path, settings):
    arrays, rows = helpers.feature_arrays(), []
    for i, (x, y) in enumerate(zip(arrays["train_x"], arrays["train_y"], strict=True)):
        label = f"{y}|{(y + 1) % 3}" if "data.multi_label" in settings and i % 7 == 0 else y
        name = "Ana" if "data.user_ids" in settings and i > 120 else "ana"
        user = {"user": f"{name}{i % 59}", "site": f"s{i % 59 % 2}"}
        rows.append({"features": x.tolist(), "label": str(label)} | user)
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "table.parquet")
    config = head_config | settings | {"data.path": path, "data.test_clients": 20}
    summary = fedjax_dp.train(config, tmp_path / "run")
    scores = fedjax_dp.evaluate(tmp_path / "run", path)
    assert scores["scored"] == "the 20 users that the run held out"
    assert scores["breakdown"] == summary["breakdown"]["test"]


def test_a_runs_own_images_are_resized_as_the_run_resized_them(tmp_path):
    config = tiny_backbone.CONFIG | {"data.path": layouts.folders(tmp_path / "data"), "rounds": 1}
    config |= {"data.mixed_sizes": True, "data.val_clients": 1, "privacy.sampling": "full"}
    summary = fedjax_dp.train(config, tmp_path / "run")
    scores = fedjax_dp.evaluate(
        tmp_path / "run", tmp_path / "data", split="val", backbone=tiny_backbone.SPEC
    )
    assert "held out" in scores["scored"]
    assert scores["loss"] == pytest.approx(summary["val"]["loss"], rel=1e-5)
