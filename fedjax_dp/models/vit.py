"""ViT-B/16 and DINOv2-small (Oquab et al. 2024), from the official .npz or Hugging Face layout."""

import dataclasses
import math
import re
from pathlib import Path

import jax
import numpy as np

from fedjax_dp.aliases import Params
from fedjax_dp.errors import InputError
from fedjax_dp.models import backbone, checkpoints
from fedjax_dp.models.backbone import LORA, Backbone, Loaded, Options
from fedjax_dp.models.transformer import PROJECTIONS, Architecture, VisionTransformer

VIT_B16 = Architecture(width=768, heads=12, patch=16)
DINOV2_S = Architecture(width=384, heads=6, patch=14, layer_scale=True)

# Regular expressions that rewrite a variable's name into a checkpoint's key, applied in order.
_OFFICIAL = {
    r"^patches": "embedding",
    r"^token": "cls",
    r"^positions": "Transformer/posembed_input/pos_embedding",
    r"^norm/": "Transformer/encoder_norm/",
    r"^block": "Transformer/encoderblock_",
    r"norm1": "LayerNorm_0",
    r"norm2": "LayerNorm_2",
    r"(query|key|value|out)": r"MultiHeadDotProductAttention_1/\1",
    r"fc1": "MlpBlock_3/Dense_0",
    r"fc2": "MlpBlock_3/Dense_1",
}
_HUB = {
    r"^patches": "embeddings.patch_embeddings.projection",
    r"^token": "embeddings.cls_token",
    r"^positions": "embeddings.position_embeddings",
    r"^norm\.": "layernorm.",
    r"^block": "encoder.layer.",
    r"\.out\.": ".attention.output.dense.",
    r"(query|key|value)": r"attention.attention.\1",
}
_HUB_VIT = _HUB | {
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
    r"fc1": "intermediate.dense",
    r"fc2": "output.dense",
    r"^pre_logits": "pooler.dense",
}
_HUB_DINOV2 = _HUB | {r"(fc\d)": r"mlp.\1", r"gain(\d)": r"layer_scale\1.lambda1"}
_UNUSED = r"(head/|pre_logits/|pooler\.|classifier\.).*|embeddings\.mask_token"


def load_vit(file: Path, options: Options) -> Loaded:
    tensors = checkpoints.read_tensors(file, prefix="vit.")
    official = any(key.startswith("Transformer/") for key in tensors)
    if options.pre_logits and not any(k.startswith(("pre_logits/", "pooler.")) for k in tensors):
        raise InputError(f"{file} has no pre_logits (pooler) layer. Set model.pre_logits=false.")
    # The official code and transformers differ in eps and GELU, so the layout decides both.
    arch = dataclasses.replace(
        VIT_B16, eps=1e-6 if official else 1e-12, tanh_gelu=official, pre_logits=options.pre_logits
    )
    network, digest = _load(file, tensors, arch, _OFFICIAL if official else _HUB_VIT, options)
    return Loaded(dataclasses.replace(network, mean=(0.5,) * 3, std=(0.5,) * 3), digest)


def load_dinov2(file: Path, options: Options) -> Loaded:
    tensors = checkpoints.read_tensors(file, prefix="dinov2.")
    network, digest = _load(file, tensors, DINOV2_S, _HUB_DINOV2, options)
    return Loaded(dataclasses.replace(network, interpolation="bicubic", center_crop=True), digest)


def _load(
    file: Path,
    tensors: dict[str, np.ndarray],
    arch: Architecture,
    rewrites: dict[str, str],
    options: Options,
) -> Loaded:
    if options.image_size < arch.patch:
        raise InputError(f"model.image_size must be at least one patch of {arch.patch} pixels.")
    official = rewrites is _OFFICIAL

    def key_of(path: str) -> str:
        key = path.removeprefix("params/") if official else checkpoints.torch_key(path)
        for pattern, replacement in rewrites.items():
            key = re.sub(pattern, replacement, key)
        return key

    def convert(path: str, tensor: np.ndarray) -> np.ndarray:
        if path.endswith("kernel") and not official:
            tensor = checkpoints.from_torch_layout(tensor)
        if path == "params/patches/kernel" and tensor.shape[:3] == (arch.patch, arch.patch, 3):
            return tensor.reshape(3 * arch.patch**2, -1)
        split = (arch.heads, arch.width // arch.heads)  # The .npz keeps the heads apart.
        if tensor.shape == split:
            return tensor.ravel()
        if tensor.shape in ((arch.width, *split), (*split, arch.width)):
            return tensor.reshape(arch.width, -1)
        return tensor

    # The checkpoint is checked at the size that it was trained for, and resampled afterwards.
    tokens = tensors.get(key_of("params/positions"), np.zeros(0)).size // arch.width
    module = VisionTransformer(arch, options.remat)
    shapes = backbone.variable_shapes(module, arch.patch * math.isqrt(max(1, tokens - 1)))
    variables = checkpoints.import_strictly(file, tensors, shapes, key_of, convert, _UNUSED)
    digest = backbone.weights_digest(variables, f"eps {arch.eps}")
    params = variables["params"]
    params["positions"] = _resampled(params["positions"], options.image_size // arch.patch)
    if options.tune == "lora":
        variables[LORA] = _lora(arch, options.lora_rank)
    return Loaded(Backbone(module, variables), digest)


def _resampled(positions: np.ndarray, grid: int) -> np.ndarray:
    """[1, 1 + G * G, D] -> [1, 1 + grid * grid, D], as transformers does it."""
    old, width = math.isqrt(positions.shape[1] - 1), positions.shape[2]
    patches = positions[0, 1:].reshape(old, old, width)
    resized = jax.image.resize(patches, (grid, grid, width), "bicubic-pytorch", antialias=False)
    return np.concatenate([positions[:, :1], np.reshape(resized, (1, -1, width))], axis=1)


def _lora(arch: Architecture, rank: int) -> dict[str, dict[str, Params]]:
    """Adapters A [D, rank] and B [rank, D]. B is zero, so the network starts unchanged.

    A has a seed of its own: it is exported, and must say nothing of the seed behind the noise.
    """
    rng = np.random.default_rng(0)

    def adapter() -> Params:
        a = rng.standard_normal((arch.width, rank), np.float32) / math.sqrt(arch.width)
        return {"lora_a": a, "lora_b": np.zeros((rank, arch.width), np.float32)}

    return {f"block{i}": {name: adapter() for name in PROJECTIONS} for i in range(arch.depth)}
