"""Backbones built from a config.json, against transformers. Needs the `parity` extra."""

import json
import shutil
import string

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import hub_folders
from fedjax_dp.config.schema import AugmentConfig, ModelConfig
from fedjax_dp.data.images import resized
from fedjax_dp.engine import hardware
from fedjax_dp.models import checkpoints, families, hub, processors, registry, text, tuning
from fedjax_dp.models.backbone import Options
from fedjax_dp.run.model.network import load_network

pytestmark = pytest.mark.slow

SIGLIP = "google/siglip-base-patch16-224"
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
    "siglip": ("SiglipModel", TOWERS),
    "siglip vision": ("SiglipVisionModel", TOWERS["vision_config"]),
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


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
    asks = kind.startswith(("vit", "siglip", "clip"))
    options = {"interpolate_pos_encoding": True} if asks else {}
    with torch.no_grad():
        out = body(torch.from_numpy(x).permute(0, 3, 1, 2), **options)
    return (out.last_hidden_state[:, 0] if kind == "vit" else out.pooler_output).flatten(1).numpy()


def ours(source, x, tune="head"):
    backbone, _ = registry.load_backbone(str(source), "", Options(x.shape[1], tune, on_cpu=True))
    trainable = tuning.trainable_pattern(backbone, tune)
    frozen, params, apply = tuning.feature_extractor(backbone, trainable, x.shape[1], on_cpu=True)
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


def timms_vit(torch, tensors, heads, x):
    """timm's plain ViT in PyTorch's own layers, since timm itself needs torchvision."""
    functional = torch.nn.functional
    w = {key: torch.from_numpy(value) for key, value in tensors.items()}
    width, _, patch, _ = w["patch_embed.proj.weight"].shape
    x = torch.from_numpy(x).permute(0, 3, 1, 2)
    x = functional.conv2d(x, w["patch_embed.proj.weight"], w["patch_embed.proj.bias"], patch)
    grid = w["pos_embed"][:, 1:].mT
    grid = grid.unflatten(2, (round(grid.shape[2] ** 0.5), -1))
    x += functional.interpolate(grid, x.shape[2:], mode="bicubic", antialias=True)
    token = (w["cls_token"] + w["pos_embed"][:, :1]).expand(len(x), -1, -1)
    x = torch.cat([token, x.flatten(2).mT], dim=1)
    block = torch.nn.TransformerEncoderLayer(
        width, heads, 4 * width, 0, "gelu", 1e-6, batch_first=True, norm_first=True
    )
    names = {r"attn\.qkv\.": "self_attn.in_proj_", r"attn\.proj": "self_attn.out_proj"}
    names |= {r"mlp\.fc": "linear", r"^blocks\.\d+\.": ""}
    for i in range(sum(key.endswith("qkv.weight") for key in w)):
        own = (key for key in w if key.startswith(f"blocks.{i}."))
        block.load_state_dict({checkpoints.rewritten(key, names): w[key] for key in own})
        x = block(x).detach()
    return functional.layer_norm(x[:, 0], (width,), w["norm.weight"], w["norm.bias"], 1e-6).numpy()


@pytest.mark.parametrize(
    ("source", "heads", "side"),
    [
        ("", 2, 21),
        pytest.param("timm/vit_small_patch16_224.augreg_in21k", 6, 160, marks=pytest.mark.thorough),
    ],
)
def test_timms_vit(torch, tmp_path, source, heads, side):
    source, x = source or str(hub_folders.timm_vit(tmp_path / "vit")), images(side)
    tensors = safetensors.numpy.load_file(hub.locate(source))
    assert_close(ours(source, x), timms_vit(torch, tensors, heads, x))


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
