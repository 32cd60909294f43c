"""Each backbone against transformers, to 1e-4 relative. Needs the `parity` extra.

BiT has random weights, saved in each of the real layouts. The others have their real weights.
"""

import gc
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

import fedjax_dp
import helpers
import layouts
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.models import checkpoints, hub, registry, tuning
from fedjax_dp.models.backbone import Options

pytestmark = pytest.mark.slow

VIT, DINOV2 = "google/vit-base-patch16-224-in21k", "facebook/dinov2-small"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def free_compiled_programs():
    yield
    jax.clear_caches()
    gc.collect()


def images(side):
    return np.float32(np.random.default_rng(0).normal(size=(2, side, side, 3)))


def upstream(torch, model, side, **options):
    with torch.no_grad():
        return model.eval()(torch.from_numpy(images(side)).permute(0, 3, 1, 2), **options)


def assert_matches(name, weights, options, expected):
    backbone, _ = registry.load_backbone(name, str(weights), options)
    trainable = tuning.trainable_pattern(backbone, options.tune)
    frozen, params, apply = tuning.feature_extractor(
        backbone, trainable, options.image_size, on_cpu=options.on_cpu
    )
    found = jax.jit(apply)(frozen, params, images(options.image_size))
    expected = expected.numpy().reshape(found.shape)
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


def test_resnet(torch, transformers):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    model, tensors = transformers.ResNetModel(config), {}
    for key, value in checkpoints.read_tensors(hub.locate("timm/resnet18.a1_in1k")).items():
        key = re.sub(r"^layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.", key)
        key = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", key)
        key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", key)
        key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
        key = key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
        if not key.startswith("fc."):
            tensors[key] = torch.tensor(value)
    model.load_state_dict(tensors)
    assert_matches(
        "resnet18", "", Options(224, on_cpu=True), upstream(torch, model, 224).pooler_output
    )


@pytest.mark.parametrize(("side", "pre_logits"), [(224, True), (70, False)])
def test_vit(torch, transformers, side, pre_logits):
    model = transformers.ViTModel.from_pretrained(VIT)
    out = upstream(torch, model, side, interpolate_pos_encoding=True)
    expected = out.pooler_output if pre_logits else out.last_hidden_state[:, 0]
    assert_matches("vit_b16", "", Options(side, pre_logits=pre_logits), expected)


def test_vit_from_the_official_layout(torch, transformers, tmp_path):
    stored = checkpoints.read_tensors(hub.locate(VIT))
    arrays = {
        "embedding/kernel": stored["embeddings.patch_embeddings.projection.weight"].transpose(
            2, 3, 1, 0
        ),
        "embedding/bias": stored["embeddings.patch_embeddings.projection.bias"],
        "cls": stored["embeddings.cls_token"],
        "Transformer/posembed_input/pos_embedding": stored["embeddings.position_embeddings"],
        "head/kernel": np.zeros((768, 5)),
    }

    def add(ours, theirs, kernel=None, bias=(-1,)):
        weight = stored[f"{theirs}.weight"]
        arrays[f"{ours}/{'kernel' if kernel else 'scale'}"] = weight.T.reshape(kernel or -1)
        arrays[f"{ours}/bias"] = stored[f"{theirs}.bias"].reshape(bias)

    add("Transformer/encoder_norm", "layernorm")
    add("pre_logits", "pooler.dense", (768, 768))
    for i in range(12):
        block, layer = f"Transformer/encoderblock_{i}", f"encoder.layer.{i}"
        attention = f"{block}/MultiHeadDotProductAttention_1"
        add(f"{block}/LayerNorm_0", f"{layer}.layernorm_before")
        add(f"{block}/LayerNorm_2", f"{layer}.layernorm_after")
        for name in ("query", "key", "value"):
            add(
                f"{attention}/{name}",
                f"{layer}.attention.attention.{name}",
                (768, 12, 64),
                (12, 64),
            )
        add(f"{attention}/out", f"{layer}.attention.output.dense", (12, 64, 768))
        add(f"{block}/MlpBlock_3/Dense_0", f"{layer}.intermediate.dense", (768, 3072))
        add(f"{block}/MlpBlock_3/Dense_1", f"{layer}.output.dense", (3072, 768))
    path = helpers.save_npz(tmp_path / "ViT-B_16.npz", arrays)
    official = {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
    model = transformers.ViTModel.from_pretrained(VIT, **official)
    expected = upstream(torch, model, 48, interpolate_pos_encoding=True).pooler_output
    assert_matches("vit_b16", path, Options(48, pre_logits=True), expected)


@pytest.mark.parametrize("side", [224, 60])
def test_dinov2(torch, transformers, side):
    expected = upstream(torch, transformers.Dinov2Model.from_pretrained(DINOV2), side).pooler_output
    assert_matches("dinov2_s", "", Options(side), expected)


def test_dinov2s_preprocessing(transformers):
    pixels = np.random.default_rng(0).integers(60, 200, (64, 96, 3), np.uint8)
    processor = transformers.BitImageProcessor.from_pretrained(DINOV2)
    expected = np.moveaxis(np.array(processor(pixels)["pixel_values"][0]), 0, 2)
    backbone, _ = registry.load_backbone("dinov2_s", "", Options(224))
    found = Preprocessing(
        224, backbone.mean, backbone.std, backbone.interpolation, backbone.center_crop
    )
    np.testing.assert_allclose(found.plain(pixels[None])[0], expected, atol=0.03)  # uint8 rounding.


@pytest.fixture(scope="module")
def bit(torch, transformers, tmp_path_factory):
    """An upstream model, and a folder with its weights in the three layouts."""
    torch.manual_seed(0)
    model = transformers.BitForImageClassification(transformers.BitConfig())
    for name, value in model.named_parameters():
        if "norm" in name:
            value.data += 0.2 * torch.randn_like(value)
    folder = tmp_path_factory.mktemp("bit")
    model.save_pretrained(folder / "transformers")
    timm, official = {}, {}
    for key, value in checkpoints.read_tensors(folder / "transformers/model.safetensors").items():
        key = key.removeprefix("bit.").removeprefix("encoder.").replace("layers", "blocks")
        key = key.replace("embedder.convolution", "stem.conv").replace("classifier.1", "head.fc")
        timm[key] = value
        prefix = {"stem": "root_block/", "norm": "", "head": "head/conv2d/"}.get(key[:4])
        if unit := re.fullmatch(r"stages.(\d).blocks.(\d).(?:downsample|\D+(\d))\..*", key):
            part = {"1": "a", "2": "b", "3": "c", None: "a/proj"}[unit[3]]
            prefix = f"block{int(unit[1]) + 1}/unit0{int(unit[2]) + 1}/{part}/"
        if value.ndim == 4:
            official[f"resnet/{prefix}standardized_conv2d/kernel"] = value.transpose(2, 3, 1, 0)
        else:
            official[f"resnet/{prefix}group_norm/{'beta' if 'bias' in key else 'gamma'}"] = value
    safetensors.numpy.save_file(timm, folder / "timm.safetensors")
    helpers.save_npz(folder / "BiT-M-R50x1.npz", official)
    return model.bit, folder


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("transformers", Options(64, "all")),
        ("timm.safetensors", Options(70, "film", on_cpu=True)),
        ("BiT-M-R50x1.npz", Options(64)),
    ],
)
def test_bit(torch, bit, file, options):
    model, folder = bit
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.eps = 1e-10 if file.endswith(".npz") else 1e-8
    expected = upstream(torch, model, options.image_size).pooler_output
    assert_matches("bit_r50", folder / file, options, expected)


@pytest.mark.parametrize(
    ("backbone", "tune", "adapter"),
    [
        ("bit_r50", "head", 0),
        ("bit_r50", "film", 11_648),
        ("vit_b16", "head", 0),
        ("vit_b16", "film", 38_400),
        ("vit_b16", "lora", 12 * 4 * 2 * 768 * 4),
        ("dinov2_s", "head", 0),
        ("dinov2_s", "film", 19_200),
    ],
)
@pytest.mark.thorough
def test_full_size_backbones_train(request, tmp_path, backbone, tune, adapter):
    """All takes minutes at this size, so test_hub_backbones.py has it on small models."""
    weights = (
        request.getfixturevalue("bit")[1] / "timm.safetensors" if backbone == "bit_r50" else ""
    )
    config = {
        "data.path": layouts.folders(tmp_path / "data"),
        "model": {"backbone": backbone, "weights": weights, "tune": tune, "image_size": 32},
        "seed": 0,
        "rounds": 3,
        "privacy": {"sampling": "full", "noise_multiplier": 0, "clip": 1.0, "clip_quantile": 0},
        "client.learning_rate": 0.0002,
        "server": {"optimizer": "sgd", "learning_rate": 1},
        "engine.num_devices": 1,
    }
    summary = fedjax_dp.train(config, tmp_path / "run")
    assert summary["parameters"]["adapter"] == adapter
    losses = [row["unprotected"]["train_loss"] for row in helpers.metrics(tmp_path / "run")]
    assert losses[2] < losses[1] < losses[0]
    if tune == "lora":
        assert helpers.tensors(tmp_path / "run")["backbone/block0/value/lora_b"].any()
        results = fedjax_dp.predict(tmp_path / "run", tmp_path / "data/test")
        loss = -np.mean([np.log(r["probabilities"][r["input"].split("/")[-2]]) for r in results])
        assert loss == pytest.approx(summary["test"]["loss"], rel=1e-3)
