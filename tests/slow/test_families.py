"""Backbones built from a config.json, against transformers and timm.

Needs the `parity` extra, and `pip install --no-deps timm`.
"""

import dataclasses
import importlib.util
import json
import math
import shutil
import string

import jax
import numpy as np
import pytest
from PIL import Image

import hub_folders
from benchmarks.bare_timm import import_timm
from fedjax_dp.config.schema import AugmentConfig, ModelConfig
from fedjax_dp.data.images import resized
from fedjax_dp.engine import hardware
from fedjax_dp.models import families, hub, mobile, processors, registry, text, tuning
from fedjax_dp.models.backbone import Options, variable_shapes
from fedjax_dp.run.model.network import load_network

pytestmark = pytest.mark.slow

SIGLIP = "google/siglip-base-patch16-224"
TIMM_VIT = "timm/vit_small_patch16_224.augreg_in21k"
MOBILE = [
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
]
BLOCKS = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2}
VISION = BLOCKS | {"image_size": 20, "patch_size": 5}
STAGES = {"embedding_size": 8, "depths": [1, 2, 1], "hidden_sizes": [16, 16, 40]}
TOWERS = {
    "vision_config": VISION | {"intermediate_size": 20},
    "text_config": BLOCKS | {"intermediate_size": 36},
}
SMALL = {
    "basic": ("ResNetModel", STAGES | {"layer_type": "basic", "downsample_in_first_stage": True}),
    "bottleneck": ("ResNetForImageClassification", STAGES | {"embedding_size": 16}),
    "early stride": ("ResNetModel", STAGES | {"downsample_in_bottleneck": True}),
    "bit": (
        "BitForImageClassification",
        STAGES | {"num_groups": 2, "hidden_sizes": [8, 36, 88], "depths": [1, 11, 1]},
    ),
    "vit": ("ViTForImageClassification", VISION | {"intermediate_size": 40}),
    "vit options": (
        "ViTModel",
        VISION | {"qkv_bias": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.1},
    ),
    "dinov2": ("Dinov2ForImageClassification", VISION | {"mlp_ratio": 3}),
    "swiglu": ("Dinov2Model", VISION | {"use_swiglu_ffn": True}),
    "registers": ("Dinov2WithRegistersForImageClassification", VISION | {"num_register_tokens": 3}),
    "clip": ("CLIPModel", TOWERS | {"projection_dim": 10}),
    "clip vision": ("CLIPVisionModel", TOWERS["vision_config"]),
    "clip projection": (
        "CLIPVisionModelWithProjection",
        TOWERS["vision_config"] | {"projection_dim": 10},
    ),
    "siglip": ("SiglipModel", TOWERS),
    "siglip vision": ("SiglipVisionModel", TOWERS["vision_config"]),
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def timm(torch):
    if importlib.util.find_spec("timm") is None:
        pytest.skip("timm is not installed")
    return import_timm()


def small(torch, transformers, name):
    """No tensor is left at its first value, which could hide that it is misplaced."""
    torch.manual_seed(0)
    kind = getattr(transformers, SMALL[name][0])
    model = kind(kind.config_class(**SMALL[name][1])).eval()
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            noise = 0.2 * torch.randn_like(value)
            value += noise.abs() if "running_var" in key else noise
    return model


def images(side, count=2):
    return np.float32(np.random.default_rng(0).normal(size=(count, side, side, 3)))


def upstream(torch, model, x):
    body, kind = (
        getattr(model.base_model, "vision_model", model.base_model),
        model.config.model_type,
    )
    body = model.get_image_features if kind == "clip" else body
    projects = type(model).__name__.endswith("WithProjection")
    body = model if projects else body
    asks = kind.startswith(("vit", "siglip", "clip"))
    options = {"interpolate_pos_encoding": True} if asks else {}
    with torch.no_grad():
        out = body(torch.from_numpy(x).permute(0, 3, 1, 2), **options)
    if projects:
        return out.image_embeds.numpy()
    return (out.last_hidden_state[:, 0] if kind == "vit" else out.pooler_output).flatten(1).numpy()


def extractor(source, side, tune="head", dtype="float32", layers=()):
    backbone, _ = registry.load_backbone(str(source), "", Options(side, tune, on_cpu=True))
    backbone = dataclasses.replace(backbone, module=backbone.module.clone(layers=layers))
    trainable = tuning.trainable_pattern(backbone, tune)
    return tuning.feature_extractor(backbone, trainable, side, dtype, on_cpu=True)


def ours(source, x, **options):
    frozen, params, apply = extractor(source, x.shape[1], **options)
    return np.asarray(jax.jit(apply)(frozen, params, x))


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("name", SMALL)
def test_small_random_models(torch, transformers, tmp_path, name):
    """Saved in shards and in half precision, and run at another size than their own."""
    model = small(torch, transformers, name).to(torch.bfloat16 if len(name) % 2 else torch.float16)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_close(ours(tmp_path, images(37)), upstream(torch, model.float(), images(37)))


@pytest.mark.parametrize("name", ["bottleneck", "vit", "dinov2", "swiglu", "registers", "siglip"])
def test_a_state_dict_is_the_same_backbone(torch, transformers, tmp_path, name):
    """Its keys are not those of `save_pretrained`, and wrappers put words before them."""
    import safetensors.torch

    model = small(torch, transformers, name)
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "state")
    state = {f"_orig_mod.module.{key}": value for key, value in model.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "state/last.safetensors")
    saved, state = (
        registry.load_backbone(str(tmp_path / folder), "", Options(20)).digest
        for folder in ("saved", "state")
    )
    assert saved == state


@pytest.mark.parametrize(
    "source",
    [
        "microsoft/resnet-50",
        "google/vit-base-patch16-224-in21k",
        "facebook/dinov2-small",
        pytest.param("facebook/dinov2-with-registers-small", marks=pytest.mark.thorough),
    ],
)
def test_real_weights(torch, transformers, source):
    model, x = transformers.AutoModel.from_pretrained(source), images(224, 1)
    assert_close(ours(source, x), upstream(torch, model, x))


def channels_first(torch, x):
    return torch.from_numpy(x).permute(0, 3, 1, 2)


def timms_own(timm, source, **options):
    """timm's model from a hub id or a folder, without its classifier or any gradients."""
    name = f"local-dir:{hub.locate(str(source)).parent}"
    model = timm.create_model(name, pretrained=True, num_classes=0, **options)
    return model.eval().requires_grad_(False)


def random_mobile(torch, timm, folder, name):
    """Its norms have the statistics of random images, so that the last layer still sees them."""
    torch.manual_seed(0)
    model = timm.create_model(name, bn_momentum=1.0).requires_grad_(False)
    for value in model.parameters():
        value += 0.2 * torch.randn_like(value) if value.ndim == 1 else 0
    model(channels_first(torch, images(70, 8)))
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model.eval()


@pytest.mark.parametrize(
    ("source", "side"),
    [("", 21), pytest.param(TIMM_VIT, 160, marks=pytest.mark.thorough)],
)
def test_timms_vit(torch, timm, tmp_path, source, side):
    source, x = source or hub_folders.timm_vit(tmp_path / "vit"), images(side)
    model = timms_own(timm, source, dynamic_img_size=True)
    whole = side - side % model.patch_embed.patch_size[0]
    assert_close(ours(source, x), model(channels_first(torch, x[:, :whole, :whole])).numpy())


@pytest.mark.parametrize("name", families._MOBILE)
def test_each_mobile_network_has_timms_tensors(torch, timm, name):
    with torch.device("meta"):
        theirs = timm.create_model(name, num_classes=0).state_dict()
    shapes = variable_shapes(mobile.MobileNet(families._MOBILE[name]), 32)
    expected = [sorted(value.shape) for value in theirs.values() if value.ndim]
    assert sorted(map(sorted, shapes.values())) == sorted(expected)


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", "tf_mobilenetv3_large_075", "tf_efficientnet_b0"]
)
def test_each_layer_of_a_random_mobile_network(torch, timm, tmp_path, name):
    """At 70 px, some strides meet an even side and some an odd one, which TensorFlow pads apart."""
    model, x = random_mobile(torch, timm, tmp_path, name), images(70)
    maps = model.forward_intermediates(channels_first(torch, x), intermediates_only=True)
    expected = []
    for pixels in maps[:-1]:
        grid = min(4, math.isqrt(1024 // pixels.shape[1]))
        cells = torch.nn.functional.adaptive_avg_pool2d(pixels, grid)
        expected.append(cells.permute(0, 2, 3, 1).flatten(1))
    model.reset_classifier(0)
    expected.append(model(channels_first(torch, x)))
    assert_close(ours(tmp_path, x, layers=(1, 2, 3, 4, 5)), torch.cat(expected, 1).numpy())


@pytest.mark.parametrize("source", MOBILE)
def test_real_mobile_networks(torch, timm, source):
    x = images(224, 1)
    expected = timms_own(timm, source)(channels_first(torch, x)).numpy()
    assert_close(ours(source, x), expected)
    rounded = ours(source, x, dtype="bfloat16")
    assert np.linalg.norm(rounded - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("source", MOBILE[1:])
def test_films_gradient_is_timms(torch, timm, source):
    model, x = timms_own(timm, source).requires_grad_(), images(45)
    model(channels_first(torch, x)).square().sum().backward()
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    frozen, params, apply = extractor(source, 45, "film")
    gradient = jax.jit(jax.grad(lambda p, frozen: (apply(frozen, p, x) ** 2).sum()))(params, frozen)
    expected = {  # By the values that both have loaded.
        value.detach().numpy().tobytes(): value.grad.numpy()
        for norm in norms
        for value in norm.parameters()
    }
    assert len(params) == len(expected)
    assert_close(
        np.concatenate([gradient[name] for name in params]),
        np.concatenate([expected[value.tobytes()] for value in params.values()]),
    )


def test_a_small_random_clip_gives_upstreams_logits(torch, transformers, tmp_path):
    """Its tokeniser spells words out, and its end token has the highest id, as the real one's."""
    letters = [*string.ascii_lowercase, *string.punctuation, "Ã", "©"]
    pieces = [*letters, *(f"{x}</w>" for x in letters), "ph", "<|startoftext|>", "<|endoftext|>"]
    tokeniser = transformers.CLIPTokenizer({x: i for i, x in enumerate(pieces)}, [("p", "h")])
    model, x = small(torch, transformers, "clip"), images(20)
    model.text_model.eos_token_id = tokeniser.eos_token_id
    for part in (model, tokeniser):
        part.save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()  # Older ones do not name their class.
    names = ["maple_tree", "Café", "it's  I/O!", "x" * 67]  # The last fills all 77 places.
    kernel, bias = text.class_head(str(tmp_path), "A photo of {}.", names)
    texts = [f"A photo of {name.replace('_', ' ')}." for name in names]
    tokens = tokeniser(texts, padding=True, return_tensors="pt")
    assert tokens.input_ids.shape == (4, 77)
    with torch.no_grad():
        out = model(pixel_values=torch.from_numpy(x).permute(0, 3, 1, 2), **tokens)
    features = ours(tmp_path, x)
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    assert_close(features @ kernel + bias, out.logits_per_image.numpy())


def test_real_siglip_gives_upstreams_logits(torch, transformers):
    names, x = ["maple_tree", "Crème brûlée", "I/O {0} </s>"], images(224, 1)
    kernel, bias = text.class_head(SIGLIP, "a photo of a {}.", names)
    features = ours(SIGLIP, x)
    texts = ["a photo of a maple tree.", "a photo of a Crème brûlée.", "a photo of a IO 0 s."]
    tokeniser = transformers.AutoTokenizer.from_pretrained(SIGLIP)
    ids = tokeniser(texts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    model = transformers.SiglipModel.from_pretrained(SIGLIP)
    with torch.no_grad():
        out = model(ids, torch.from_numpy(x).permute(0, 3, 1, 2))
    assert_close(features, out.vision_model_output.pooler_output.numpy())
    assert_close(features / np.linalg.norm(features) @ kernel + bias, out.logits_per_image.numpy())


@pytest.mark.parametrize("file", ["tokenizer.json", "spiece.model"])
def test_both_tokeniser_formats(transformers, tmp_path, file):
    names = ["aquarium_fish", "  Two\tspaces ", "C++/CLI <b>", "ÆØÅ ﬁn ½", "猫", "42", "it's"]
    for name in (file, "tokenizer_config.json"):
        shutil.copy(hub.Checkpoint(SIGLIP).find(name), tmp_path)
    tower = families.text_tower(registry.read_config(hub.Checkpoint(SIGLIP)))
    found = text.token_ids(hub.Checkpoint(str(tmp_path)), tower, "A {}, up close.", names)
    texts = [f"A {name.replace('_', ' ')}, up close." for name in names]
    tokeniser = transformers.AutoTokenizer.from_pretrained(SIGLIP)
    assert found.tolist() == tokeniser(texts, padding="max_length", max_length=64).input_ids


@pytest.mark.parametrize(
    ("kind", "settings", "side"),
    [
        ("ViT", {"size": 20}, 20),
        ("ViT", {"size": 20, "do_normalize": False, "do_rescale": False}, 20),
        ("Siglip", {"size": {"height": 30, "width": 30}, "rescale_factor": 1 / 127.5}, 30),
        ("Bit", {"size": {"shortest_edge": 32}, "crop_size": 24, "resample": 2}, 24),
        ("Bit", {"size": 32, "crop_size": 32, "image_mean": 0.3, "image_std": [1, 2, 3]}, 32),
        ("Bit", {"size": 32, "crop_size": 32, "default_to_square": True}, 32),
        ("Bit", {"size": [32, 32], "crop_size": 32}, 32),
        ("CLIP", {"size": 32, "crop_size": 32}, 32),
        ("Siglip", {"size": 20, "default_to_square": True}, 20),
        ("Siglip", {"size": 32, "do_center_crop": True, "crop_size": 32}, 32),
        (
            "ViT",
            {"size": 32, "default_to_square": False, "do_center_crop": True, "crop_size": 24},
            24,
        ),
        ("ConvNext", {"size": 24, "crop_pct": 0.75}, 24),
        ("ConvNext", {}, 384),
    ],
)
def test_preprocessing_is_the_processors(torch, transformers, tmp_path, kind, settings, side):
    small(torch, transformers, "basic").save_pretrained(tmp_path)
    settings = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(60, 200, (64, 96, 3), np.uint8)
    expected = np.moveaxis(np.array(processor(Image.fromarray(pixels))["pixel_values"][0]), 0, 2)
    model = ModelConfig(str(tmp_path), image_size=side)
    steps = load_network(model, AugmentConfig(), hardware.find()).preprocessing
    edge = slice(2, -2)  # At the edge of a crop, upstream's filter also sees what lies outside it.
    for given in (pixels, resized(pixels, steps.fit())):  # Resized on the device, and on the host.
        levels = (steps.plain(given[None])[0] - expected) * np.array(steps.std) * 255
        assert np.abs(levels[edge, edge]).max() < 2

    checkpoint = hub.Checkpoint(str(tmp_path))
    given = processors.inputs(checkpoint, registry.read_config(checkpoint))
    processor.save_pretrained(tmp_path)  # With every default written out.
    assert processors.inputs(checkpoint, registry.read_config(checkpoint)) == given


@pytest.mark.parametrize("shared", [{"image_processor": {"size": 12}}, {"processor_class": "A"}])
def test_the_same_processor_file_wins(torch, transformers, tmp_path, shared):
    small(torch, transformers, "basic").save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 20}))
    (tmp_path / "processor_config.json").write_text(json.dumps(shared))
    theirs = transformers.ConvNextImageProcessorPil.from_pretrained(tmp_path).size["shortest_edge"]
    checkpoint = hub.Checkpoint(str(tmp_path))
    assert processors.inputs(checkpoint, registry.read_config(checkpoint)).side == theirs
