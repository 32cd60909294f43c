"""BiT-M-R50x1 (Kolesnikov et al. 2020): a pre-activation ResNet-50 with GroupNorm.

Reads the official .npz, and safetensors in the layouts of timm and transformers.
"""

import functools
import re
from pathlib import Path

import flax.linen as nn
import jax

from fedjax_dp.models import backbone, checkpoints
from fedjax_dp.models.backbone import Backbone, Loaded, Options
from fedjax_dp.models.conv import Conv, max_pool, standardized

FILM = r"(.*/norm3|norm)/(scale|bias)"  # The norm after each 3x3 convolution, and the last one.
_Norm = functools.partial(nn.GroupNorm, num_groups=32, epsilon=1e-5, use_fast_variance=False)


class Bottleneck(nn.Module):
    width: int
    stride: int
    fast: bool
    eps: float | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(Conv, fast=self.fast, standardize_eps=self.eps)
        y = nn.relu(_Norm(name="norm1")(x))
        if x.shape[-1] != 4 * self.width:
            x = conv(4 * self.width, 1, self.stride, name="downsample")(y)
        y = nn.relu(_Norm(name="norm2")(conv(self.width, 1, name="conv1")(y)))
        y = nn.relu(_Norm(name="norm3")(conv(self.width, 3, self.stride, name="conv2")(y)))
        return x + conv(4 * self.width, 1, name="conv3")(y)


class BiT(nn.Module):
    """Images [N, S, S, 3] -> features [N, 2048].

    Kernels are standardised with `eps` at each call. With None they must be standardised already.
    """

    fast: bool = False
    eps: float | None = None
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = max_pool(Conv(64, 7, 2, self.fast, self.eps, name="stem")(x), self.fast, fill=0.0)
        block = nn.remat(Bottleneck) if self.remat else Bottleneck
        for stage, depth in enumerate((3, 4, 6, 3)):
            for unit in range(depth):
                stride = 2 if stage > 0 and unit == 0 else 1
                name = f"stage{stage}_{unit}"
                x = block(64 << stage, stride, self.fast, self.eps, name=name)(x)
        return nn.relu(_Norm(name="norm")(x)).mean(axis=(1, 2))


def _official_key(path: str) -> str:
    """params/stage0_2/norm3/scale -> resnet/block1/unit03/c/group_norm/gamma"""
    _, *modules, leaf = path.split("/")
    key = {"kernel": "standardized_conv2d/kernel", "scale": "group_norm/gamma"}
    prefix = "root_block/" if modules == ["stem"] else ""
    if unit := re.fullmatch(r"stage(\d)_(\d)", modules[0]):
        part = "a/proj" if modules[1] == "downsample" else "abc"[int(modules[1][-1]) - 1]
        prefix = f"block{int(unit[1]) + 1}/unit{int(unit[2]) + 1:02}/{part}/"
    return f"resnet/{prefix}{key.get(leaf, 'group_norm/beta')}"


def _timm_key(path: str) -> str:
    """params/stage0_2/norm3/scale -> stages.0.blocks.2.norm3.weight"""
    key = re.sub(r"stage(\d)_(\d)", r"stages.\1.blocks.\2", checkpoints.torch_key(path))
    return re.sub(r"(stem|downsample)", r"\1.conv", key)


def _transformers_key(path: str) -> str:
    key = _timm_key(path).replace("stem.conv", "embedder.convolution")
    return key.replace("stages.", "encoder.stages.").replace("blocks", "layers")


def load(file: Path, options: Options) -> Loaded:
    tensors = checkpoints.read_tensors(file, prefix="bit.")
    official = any(key.startswith("resnet/") for key in tensors)
    torch_key = _transformers_key if any(k.startswith("encoder.") for k in tensors) else _timm_key
    variables = checkpoints.import_strictly(
        file,
        tensors,
        backbone.variable_shapes(BiT(), options.image_size),
        key_of=_official_key if official else torch_key,
        convert=lambda _, tensor: tensor if official else checkpoints.from_torch_layout(tensor),
        unused=r"resnet/head/.*|head\.fc\..*|classifier\..*",
    )
    eps = 1e-10 if official else 1e-8
    digest = backbone.weights_digest(variables, f"eps {eps}")
    frozen_kernels = options.tune in ("head", "film")
    if frozen_kernels:
        flat = backbone.flatten(variables)
        folded = {p: standardized(v, eps) for p, v in flat.items() if p.endswith("kernel")}
        variables = backbone.unflatten(flat | folded)
    module = BiT(options.fast, None if frozen_kernels else eps, options.remat)
    return Loaded(Backbone(module, variables, film=FILM, mean=(0.5,) * 3, std=(0.5,) * 3), digest)
