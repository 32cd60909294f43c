"""Exported models in ONNX Runtime and PyTorch, against `predict`. Needs the `parity` extra."""

import dataclasses
import functools
import json
import runpy
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import fedjax_dp
import helpers
import hub_folders
import tiny_backbone
from fedjax_dp import InputError
from fedjax_dp.config.loading import resolve
from fedjax_dp.models import tuning
from fedjax_dp.run.model.network import load_network
from fedjax_dp.storage.export import load_model, save_model

pytestmark = pytest.mark.slow

OLD = helpers.ROOT / "tests/storage/format_1/trained"
# Enlarged, shrunk, both at once, and odd margins around the central square.
SIZES = [(9, 14), (32, 32), (131, 86), (20, 201), (1, 1)]
STAGES = {"embedding_size": 8, "depths": [1, 1], "hidden_sizes": [16, 32]}
BLOCKS = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2}
BLOCKS |= {"image_size": 20, "patch_size": 5}
FAMILIES = {
    "basic": ("ResNetModel", STAGES | {"layer_type": "basic"}),
    "bottleneck": ("ResNetModel", STAGES),
    "bit": ("BitModel", STAGES | {"num_groups": 2}),
    "vit": ("ViTModel", BLOCKS | {"intermediate_size": 40}),
    "dinov2": ("Dinov2Model", BLOCKS | {"use_swiglu_ffn": True}),
    "siglip": ("SiglipVisionModel", BLOCKS | {"intermediate_size": 20}),
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def onnx():
    return pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def runtimes(torch, onnx):
    """`runtimes(model, out)`: for each format, a function from a batch to probabilities."""
    onnxruntime = pytest.importorskip("onnxruntime")

    def load(model, out, **options):
        for kind in ("onnx", "torch"):
            said = fedjax_dp.export(model, format=kind, out=out, no_guarantee=True, **options)
        onnx.checker.check_model(out / "model.onnx", full_check=True)
        session = onnxruntime.InferenceSession(out / "model.onnx")
        module, transform = runpy.run_path(out / "model.py")["load"](out)
        with pytest.raises(ValueError, match="rows that `transform` made"):
            module(torch.zeros(1, 3, 64, 64))

        def in_torch(batch):
            rows = [transform(Image.fromarray(x) if x.ndim == 3 else x) for x in batch]
            logits = module(torch.stack(rows))
            return (logits.sigmoid() if said["multi_label"] else logits.softmax(-1)).numpy()

        return lambda batch: session.run(None, {said["input"]["kind"]: batch})[0], in_torch

    return load


def predicted(model, inputs, **options):
    rows = fedjax_dp.predict(model, inputs, **options)
    return np.array([list(row["probabilities"].values()) for row in rows])


def assert_agree(runtimes, model, folder, tolerance=2e-3, **options):
    """On noise, which shows any difference in resizing, in batches of 1 to 5.

    Log-probabilities are compared, and `tolerance` is a share of how much they vary among images.
    """
    rng = np.random.default_rng(0)
    batches = [rng.integers(0, 256, (n, *size, 3), np.uint8) for n, size in enumerate(SIZES, 1)]
    paths = []
    for pixels in (pixels for batch in batches for pixels in batch):
        paths.append(folder / f"{len(paths)}.png")
        Image.fromarray(pixels).save(paths[-1])
    expected = np.log(predicted(model, paths, **options))
    for run in runtimes(model, folder / "out", **options):
        found = np.concatenate([run(batch) for batch in batches])
        assert np.abs(np.log(found) - expected).max() < tolerance * expected.std(axis=0).max()


def random_model(path, settings, whitens=False, own=None):
    """A model file as a run would write it, with every trained tensor moved from its start."""
    config = resolve({"model": {"image_size": 32} | settings})
    network = load_network(config.model, config.augment, helpers.hardware(), own=own)
    params = tuning.classifier(network.body(), config.model.image_size, 3, whitens).params
    rng = np.random.default_rng(0)
    spread = {name: 1 / len(x) ** 0.5 if "head/" in name else 0.05 for name, x in params.items()}
    if whitens:
        spread["head/kernel"] = 3
    params = {name: np.float32(rng.normal(x, spread[name])) for name, x in params.items()}
    description = load_model(OLD / "fedopt_finished/model.safetensors")[1] | {
        "format_version": 2,
        "model": dataclasses.asdict(config.model),
        "weights_digest": network.digest,
    }
    save_model(path / "model.safetensors", params, description)
    return path / "model.safetensors"


def small_checkpoint(torch, folder, family):
    """A random model, of transformers' or `hub_folders`, with no tensor left at its first value."""
    if family not in FAMILIES:
        return str(getattr(hub_folders, family)(folder))
    torch.manual_seed(0)
    name, options = FAMILIES[family]
    kind = getattr(pytest.importorskip("transformers"), name)
    model = kind(kind.config_class(**options))
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            noise = 0.1 * torch.randn_like(value)
            value += noise.abs() if "running_var" in key else noise
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "tune"),
    [(family, tune) for family in FAMILIES for tune in ("head", "film", "all")]
    + [(family, "lora") for family in ("vit", "dinov2", "siglip")]
    + [("vit", "ffa_lora"), ("mobilenet", "head"), ("mobilenet", "film")]
    + [
        pytest.param(family, tune, marks=pytest.mark.thorough)
        for family in ("registers", "timm_vit", "clip")
        for tune in ("film", "lora")
    ],
)
def test_each_family_and_tuning_mode(runtimes, torch, tmp_path, family, tune):
    """Heads are whitened. The side is no multiple of the patch, nor the checkpoint's own."""
    settings = {"backbone": small_checkpoint(torch, tmp_path / "hub", family), "tune": tune}
    assert_agree(runtimes, random_model(tmp_path, settings, whitens=tune == "head"), tmp_path)
    for path in (tmp_path / "out").glob("*.*"):
        assert tmp_path.name.encode() not in path.read_bytes()


def test_a_model_trained_in_bfloat16_agrees_as_closely(runtimes, torch, tmp_path):
    backbone = small_checkpoint(torch, tmp_path / "hub", "vit")
    model = random_model(tmp_path, {"backbone": backbone, "tune": "lora", "dtype": "bfloat16"})
    assert_agree(runtimes, model, tmp_path)


class Odd(nn.Module):
    """The options that the built-in backbones do not use."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(6, (4, 3), (2, 1), feature_group_count=3)(x)  # Uneven padding.
        x = nn.Conv(4, (3, 3), kernel_dilation=2, padding="VALID")(nn.silu(x))
        x = nn.max_pool(x - 3, (2, 3), (2, 2), "SAME") + 3
        x = jnp.minimum(x[:, 1::2, :-1], 1.5)
        x = jnp.einsum(
            "nhwc,hck->nkw", x, self.param("k'\"]", nn.initializers.normal(1), (3, 4, 5))
        )
        return jnp.log(1 + jnp.sqrt(jnp.abs(-x) + 1) ** 3).reshape(len(x), -1) - 1.5


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("resize", ["whole", "center_crop"])
def test_a_backbone_of_ones_own_with_each_resizing(runtimes, tmp_path, interpolation, resize):
    variables = Odd().init(jax.random.key(0), np.zeros((1, 35, 35, 3)))
    own = fedjax_dp.Backbone(Odd(), variables, interpolation=interpolation)
    settings = {"backbone": "custom", "image_size": 35, "resize": resize}
    assert_agree(runtimes, random_model(tmp_path, settings, own=own), tmp_path, backbone=own)


@pytest.mark.parametrize(("algorithm", "multi_label"), [("closed_form", False), ("whitened", True)])
def test_trained_heads_on_features(runtimes, head_config, tmp_path, algorithm, multi_label):
    arrays = helpers.feature_arrays()
    if multi_label:
        arrays |= {k: np.eye(4)[arrays[k]] + np.eye(4)[3] for k in ("train_y", "test_y")}
    config = {"algorithm": algorithm, "data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    fedjax_dp.train(head_config | config, tmp_path / "run")
    x = arrays["test_x"]
    x[0], x[1] = 0, 1e25 * x[1]
    for run in runtimes(tmp_path / "run", tmp_path / "out"):
        np.testing.assert_allclose(run(x), predicted(tmp_path / "run", x), atol=1e-4)


@pytest.mark.parametrize("family", ["siglip", pytest.param("clip", marks=pytest.mark.thorough)])
def test_a_head_that_started_from_the_class_names(runtimes, tmp_path, family):
    arrays = helpers.named(helpers.image_arrays(users=30), ["blue", "green", "red"])
    config = {
        "data.path": helpers.save_npz(tmp_path / "a.npz", arrays),
        "model.backbone": str(getattr(hub_folders, family)(tmp_path / family)),
        "model.image_size": 8,
        "algorithm": "whitened",
        "head.prompt": "a photo of {}",
        "head.rounds": 2,
        "seed": 0,
    }
    fedjax_dp.train(config, tmp_path / "run")
    assert_agree(runtimes, tmp_path / "run", tmp_path)


def test_models_of_format_1(runtimes, tmp_path):
    x, model = np.load(OLD / "features.npz")["test_x"], OLD / "whitened_finished"
    for run in runtimes(model, tmp_path / "whitened"):
        np.testing.assert_allclose(run(x), predicted(model, x), atol=1e-5)
    x, model = np.load(OLD / "images.npz")["test_x"], OLD / "film_finished"
    for run in runtimes(model, tmp_path / "film", backbone=tiny_backbone.SPEC):
        np.testing.assert_allclose(
            run(x), predicted(model, x, backbone=tiny_backbone.SPEC), atol=1e-5
        )


def test_the_transform_reads_images_as_predict_does_and_needs_no_jax(torch, tmp_path):
    rgba = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 12, 4), np.uint8))
    grey, turned = np.asarray(rgba)[..., 0], Image.Exif()
    turned[0x0112] = 6
    pictures = [rgba.convert(mode) for mode in ("RGBA", "LA", "L", "P", "1", "CMYK", "F")]
    pictures += [Image.fromarray(x) for x in (grey * np.uint16(200), grey / np.float32(255))]
    paths = [tmp_path / f"{i}.tiff" for i in range(len(pictures))] + [tmp_path / "turned.jpg"]
    for picture, path in zip(pictures, paths, strict=False):
        picture.save(path)
    rgba.convert("RGB").save(paths[-1], exif=turned)
    own = fedjax_dp.Backbone(Odd(), Odd().init(jax.random.key(0), np.zeros((1, 35, 35, 3))))
    model = random_model(tmp_path, {"backbone": "custom", "image_size": 35}, own=own)
    fedjax_dp.export(model, format="torch", out=tmp_path / "out", backbone=own, no_guarantee=True)
    code = """if True:
        import sys
        sys.modules.update(jax=None, fedjax_dp=None)
        import model, torch, PIL.Image
        module, transform = model.load(".")
        x = torch.stack([transform(PIL.Image.open(path)) for path in sys.argv[1:]])
        print(module(x).softmax(-1).tolist())
    """
    found = subprocess.check_output([sys.executable, "-c", code, *paths], cwd=tmp_path / "out")
    np.testing.assert_allclose(json.loads(found), predicted(model, paths, backbone=own), atol=1e-4)


def test_the_onnx_file_describes_itself(onnx, tmp_path):
    config = {"model.backbone": tiny_backbone.SPEC, "model.image_size": 8, "model.tune": "film"}
    config |= {"rounds": 1, "cohort_size": 5, "engine.num_devices": 1}
    fedjax_dp.train(config, tmp_path / "run", data=helpers.image_arrays(users=60))
    said = fedjax_dp.export(
        tmp_path / "run", format="onnx", out=tmp_path, backbone=tiny_backbone.SPEC
    )
    assert said["privacy"]["guarantee"] == "formal" and said["privacy"]["fit_for_release"]
    model = onnx.load(tmp_path / "model.onnx")
    assert "(uint8[N,H,W,3] images) => (float[N,3] probabilities)" in onnx.printer.to_text(model)
    (entry,) = model.metadata_props
    inside = json.loads(entry.value)
    assert entry.key == "fedjax_dp" and inside["privacy"] == said["privacy"]
    assert inside["class_names"] == json.loads((tmp_path / "classes.json").read_text())
    assert str(helpers.ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


def test_onnx_is_refused_when_too_large_or_beside_another_model(onnx, tmp_path, monkeypatch):
    export = functools.partial(fedjax_dp.export, out=tmp_path, no_guarantee=True)
    export(OLD / "fedopt_finished", format="torch")
    with pytest.raises(InputError, match=r"holds model\.py, weights\.safetensors of another"):
        export(OLD / "whitened_finished", format="onnx")
    monkeypatch.setattr("fedjax_dp.exporting.to_onnx.MAX_BYTES", 10)
    with pytest.raises(InputError, match="--format=torch"):
        export(OLD / "fedopt_finished", format="onnx")
    assert not (tmp_path / "model.onnx").exists()
