"""Loads ViT, DINOv2 and the vision towers of SigLIP and CLIP, in their upstreams' keys."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_dp.aliases import Params
from fedjax_dp.errors import InputError
from fedjax_dp.models import backbone, checkpoints
from fedjax_dp.models.backbone import CLIP_MEAN, CLIP_STD, HALF, LORA, Backbone, Loaded, Options
from fedjax_dp.models.transformer import PROJECTIONS, Architecture, VisionTransformer

VIT_B16 = Architecture(width=768, heads=12, patch=16)
DINOV2_S = Architecture(width=384, heads=6, patch=14, layer_scale=True)

# These rewrite a variable's name into a checkpoint's key.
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
_HUB_DINOV2 = _HUB | {
    r"^registers": "embeddings.register_tokens",
    r"(fc\d|gate)": r"mlp.\1",
    r"gain(\d)": r"layer_scale\1.lambda1",
}
# After those, for a `state_dict()` of transformers 5. Its `save_pretrained` keeps the older keys.
_RENAMED = {
    r"attention\.([qkv])(uery|ey|alue)": r"\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
}
_RENAMED_VIT = _RENAMED | {
    r"^encoder\.layer\.": "layers.",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
_GATED = {"fc1": "up_proj", "gate": "gate_proj", "fc2": "down_proj"}
_TIMM = {
    r"^patches": "patch_embed.proj",
    r"^token": "cls_token",
    r"^positions": "pos_embed",
    r"^block": "blocks.",
    r"(query|key|value)": r"attn.\1",
    r"\.out\.": ".attn.proj.",
    r"(fc\d)": r"mlp.\1",
}
# SigLIP and CLIP have the same keys, for the parts that both have.
TOWER_BLOCKS = {
    r"^block": "encoder.layers.",
    r"\.norm(\d)": r".layer_norm\1",
    r"(?<=\d\.)(q(?=uery)|k(?=ey)|v(?=alue)|out)\w*": r"self_attn.\1_proj",
    r"(fc\d)": r"mlp.\1",
}
_VISION_TOWER = TOWER_BLOCKS | {
    r"^token": "embeddings.class_embedding",
    r"^pre_norm": "pre_layrnorm",  # Upstream's spelling.
    r"^projection": "visual_projection",
    r"^patches": "embeddings.patch_embedding",
    r"^positions": "embeddings.position_embedding.weight",
    r"^norm\.": "post_layernorm.",
    r"^pool\.(query|key|value)": r"pool.attention.\1",
    r"^pool\.out": "pool.attention.out_proj",
    r"^pool\.norm": "pool.layernorm",
    r"^pool": "head",
}
_FUSED = {  # Some checkpoints hold several tensors as one.
    "qkv": ("query", "key", "value"),
    "in_proj_": ("query.", "key.", "value."),
    "weights_in": ("gate_proj", "up_proj"),
    "weights_out": ("down_proj",),
}
_CENTRE = {"interpolation": "bicubic", "center_crop": True}
# Each family's keys, their newer forms, and how it wants its images unless a checkpoint says.
_FAMILIES: dict[str, tuple[dict[str, str], dict[str, str], dict[str, Any]]] = {
    "vit": (_HUB_VIT, _RENAMED_VIT, {"mean": HALF, "std": HALF}),
    "timm_vit": (_TIMM, {}, {"mean": HALF, "std": HALF}),
    "dinov2": (_HUB_DINOV2, _RENAMED, _CENTRE),
    "siglip": (_VISION_TOWER, {}, {"mean": HALF, "std": HALF, "interpolation": "bicubic"}),
    "clip": (_VISION_TOWER, {}, {"mean": CLIP_MEAN, "std": CLIP_STD, **_CENTRE}),
}


def load(file: Path, options: Options, arch: Architecture, family: str, grid: int = 0) -> Loaded:
    """Loads a transformer whose positions span `grid` patches a side. 0: as many as they hold."""
    if options.image_size < arch.patch:
        raise InputError(f"model.image_size must be at least one patch of {arch.patch} pixels.")
    tensors, (keys, newer_keys, inputs) = _unfused(file), _FAMILIES[family]
    if official := any(key.startswith("Transformer/") for key in tensors):
        keys = _OFFICIAL
    elif any(".q_proj." in key for key in tensors):
        keys = keys | newer_keys
    if arch.gated:
        keys = keys | _GATED
    if arch is VIT_B16:  # The official code and transformers differ in eps and GELU.
        arch = dataclasses.replace(arch, eps=1e-6 if official else 1e-12, tanh_gelu=official)
    if options.pre_logits and family == "vit":
        if not any(key.startswith(("pre_logits/", "pooler.")) for key in tensors):
            raise InputError(f"{file} has no pooler (pre_logits). Set model.pre_logits=false.")
        arch = dataclasses.replace(arch, pre_logits=True)

    def reshape(path: str, tensor: np.ndarray) -> np.ndarray:
        if path == "params/patches/kernel" and tensor.shape[:3] == (arch.patch, arch.patch, 3):
            return tensor.reshape(3 * arch.patch**2, -1)
        if path in ("params/positions", "params/token"):
            return np.array(tensor, ndmin=3)
        if not official:
            return tensor
        split = (arch.heads, arch.width // arch.heads)  # The .npz keeps the heads apart.
        if tensor.shape == split:
            return tensor.ravel()
        if tensor.shape in ((arch.width, *split), (*split, arch.width)):
            return tensor.reshape(arch.width, -1)
        return tensor

    # The checkpoint is checked at the size that it was trained for, and resampled afterwards.
    positions = checkpoints.key_of("params/positions", keys, not official)
    tokens = np.size(tensors.get(positions, ())) // arch.width
    module = VisionTransformer(arch, options.remat, options.on_cpu)
    grid = grid or math.isqrt(max(1, tokens - 1))
    shapes = backbone.variable_shapes(module, arch.patch * grid)
    variables = checkpoints.import_strictly(file, tensors, shapes, keys, not official, reshape)
    digest = backbone.weights_digest(variables, f"eps {arch.eps}")
    params, new_grid = variables["params"], options.image_size // arch.patch
    params["positions"] = _resampled(params["positions"], grid, new_grid, arch.antialias)
    if options.tune == "lora":
        variables[LORA] = _lora(arch, options.lora_rank)
    return Loaded(Backbone(module, variables, **inputs), digest)


def _unfused(file: Path) -> dict[str, np.ndarray]:
    tensors = checkpoints.read_tensors(file)
    for fused, parts in _FUSED.items():
        for key in [key for key in tensors if fused in key]:
            pieces = np.array_split(np.atleast_1d(tensors.pop(key)), len(parts))
            tensors.update(zip((key.replace(fused, part) for part in parts), pieces, strict=True))
    return tensors


def _resampled(positions: np.ndarray, old: int, new: int, antialias: bool) -> np.ndarray:
    """Resizes [1, C + old * old, D] to [1, C + new * new, D], keeping the C class tokens."""
    first, width = positions.shape[1] - old**2, positions.shape[2]
    patches = positions[0, first:].reshape(old, old, width)
    resized = jax.image.resize(patches, (new, new, width), "bicubic-pytorch", antialias)
    return np.concatenate([positions[:, :first], np.reshape(resized, (1, -1, width))], axis=1)


def _lora(arch: Architecture, rank: int) -> dict[str, dict[str, Params]]:
    """Makes adapters A [D, rank] and B [rank, D]. B is zero, so the network starts unchanged.

    A has a seed of its own: it is exported, and must say nothing of the seed behind the noise.
    The draw must never change, since a model file of `ffa_lora` holds only B.
    """
    rng = np.random.default_rng(0)

    def adapter() -> Params:
        a = rng.standard_normal((arch.width, rank), np.float32) / math.sqrt(arch.width)
        return {"lora_a": a, "lora_b": np.zeros((rank, arch.width), np.float32)}

    return {f"block{i}": {name: adapter() for name in PROJECTIONS} for i in range(arch.depth)}
