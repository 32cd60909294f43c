"""ResNets (He et al. 2016) with frozen BatchNorm, and BiT (Kolesnikov et al. 2020) with GroupNorm.

Reads the keys of timm and torchvision, which are the same, those of transformers, and BiT's .npz.
"""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.models import backbone, checkpoints
from fedjax_dp.models.backbone import HALF, Backbone, Layered, Loaded, Options
from fedjax_dp.models.products import product

FILM = r"(.*/)?bn[123]/(scale|bias)"  # The stem's and the blocks' norms, not the shortcuts'.
BIT_FILM = r"(.*/norm3|norm)/(scale|bias)"  # The norm after each 3x3 convolution, and the last one.
_LEAST_ROUNDED = 2**13  # Weights in a kernel.
_ArrayT = TypeVar("_ArrayT", np.ndarray, jax.Array)
_GroupNorm = functools.partial(nn.GroupNorm, epsilon=1e-5, use_fast_variance=False)

_TIMM = {r"_(\d)": r".\1"}
_TRANSFORMERS: checkpoints.Rewrites = {
    r"^(conv|bn)1": r"embedder.embedder.\1",
    r"^layer(\d)_": lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.",
    r"(conv|bn)(\d)": lambda m: f"layer.{int(m[2]) - 1}.{m[1]}",
    r"downsample_(\d)": lambda m: "shortcut.conv" if m[1] == "0" else "shortcut.bn",
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
}
_BIT_TIMM = {r"stage(\d)_": r"stages.\1.blocks.", r"(stem|downsample)": r"\1.conv"}
_BIT_TRANSFORMERS = {
    r"stage(\d)_": r"encoder.stages.\1.layers.",
    r"stem": "embedder.convolution",
    r"downsample": "downsample.conv",
}
_BIT_OFFICIAL: checkpoints.Rewrites = {
    r"^norm/": "",
    r"^stem": "root_block",
    r"^stage(\d)_(\d+)": lambda m: f"block{int(m[1]) + 1}/unit{int(m[2]) + 1:02}",
    r"downsample": "a/proj",
    r"(conv|norm)(\d)": lambda m: "abc"[int(m[2]) - 1],
    r"kernel": "standardized_conv2d/kernel",
    r"scale": "group_norm/gamma",
    r"bias": "group_norm/beta",
    r"^": "resnet/",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The shape of a ResNet. By default, that of ResNet-18.

    Attributes:
        depths, widths: the blocks and the output channels of each stage.
        inner: the channels inside each stage's bottlenecks. Empty for basic blocks.
        strides_early: whether a bottleneck strides in its first 1x1 convolution, not in its 3x3.
    """

    depths: tuple[int, ...] = (2, 2, 2, 2)
    widths: tuple[int, ...] = (64, 128, 256, 512)
    inner: tuple[int, ...] = ()
    stem: int = 64
    first_stride: int = 1
    strides_early: bool = False

    def convolutions(self, stage: int, stride: int) -> tuple[tuple[int, int, int], ...]:
        """Returns the channels, size and stride of each convolution in a block."""
        width = self.widths[stage]
        if not self.inner:
            return (width, 3, stride), (width, 3, 1)
        early, late = (stride, 1) if self.strides_early else (1, stride)
        return (self.inner[stage], 1, early), (self.inner[stage], 3, late), (width, 1, 1)


@dataclasses.dataclass(frozen=True)
class BitArchitecture:
    """Each stage's blocks, output channels and inner channels. By default, BiT's R50x1."""

    depths: tuple[int, ...] = (3, 4, 6, 3)
    widths: tuple[int, ...] = (256, 512, 1024, 2048)
    inner: tuple[int, ...] = (64, 128, 256, 512)
    stem: int = 64
    groups: int = 32


R18, BIT_R50 = Architecture(), BitArchitecture()


class Conv(nn.Module):
    """A square convolution that pads `size // 2` on every side, or else as TensorFlow does."""

    features: int
    size: int = 1
    stride: int = 1
    standardize_eps: float | None = None
    depthwise: bool = False
    from_tensorflow: bool = False
    on_cpu: bool = False
    has_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        groups = self.features if self.depthwise else 1
        shape = (self.size, self.size, x.shape[-1] // groups, self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        if self.standardize_eps is not None:
            wide = kernel.astype(jnp.float32)
            kernel = standardized(wide, self.standardize_eps).astype(kernel.dtype)
        # On a CPU, only a wide product gains more from bfloat16 than rounding its input costs.
        is_wide = self.size == self.stride == 1 and kernel.size >= _LEAST_ROUNDED
        if self.on_cpu and is_wide and kernel.dtype == jnp.bfloat16:
            y = product(x, kernel[0, 0], on_cpu=True)
        else:
            dtype = jnp.float32 if self.on_cpu else kernel.dtype
            y = jax.lax.conv_general_dilated(
                x.astype(dtype),
                kernel.astype(dtype),
                window_strides=(self.stride,) * 2,
                padding="SAME" if self.from_tensorflow else [(self.size // 2,) * 2] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=groups,
            )
        return y + self.param("bias", nn.initializers.zeros, shape[-1:]) if self.has_bias else y


def standardized(kernel: _ArrayT, eps: float) -> _ArrayT:
    """Gives each output channel of [K, K, I, O] zero mean and unit variance (Qiao et al. 2019)."""
    centred = kernel - kernel.mean(axis=(0, 1, 2))
    return centred / ((centred**2).mean(axis=(0, 1, 2)) + eps) ** 0.5


class FrozenBatchNorm(nn.Module):
    """A per-channel affine map. Updating its statistics would release data that is not clipped."""

    features: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,))
        self.var = self.variable("batch_stats", "var", jnp.ones, (self.features,))

    def __call__(self, x: jax.Array) -> jax.Array:
        gain = self.scale * jax.lax.rsqrt(self.var.value + 1e-5)
        return (x - self.mean.value) * gain + self.bias


class Block(nn.Module):
    convolutions: tuple[tuple[int, int, int], ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for i, (width, size, stride) in enumerate(self.convolutions, start=1):
            y = Conv(width, size, stride, name=f"conv{i}")(nn.relu(y) if i > 1 else y)
            y = FrozenBatchNorm(width, name=f"bn{i}")(y)
        stride = max(stride for _, _, stride in self.convolutions)
        if stride > 1 or x.shape[-1] != width:
            x = Conv(width, 1, stride, name="downsample_0")(x)
            x = FrozenBatchNorm(width, name="downsample_1")(x)
        return nn.relu(x + y)


class ResNet(Layered):
    """Its layers are its stages."""

    remat: bool = False
    arch: Architecture = R18

    @property
    def depth(self) -> int:
        return len(self.arch.depths)

    @nn.nowrap
    def outputs(self, x: jax.Array) -> Iterator[jax.Array]:
        arch = self.arch
        x = Conv(arch.stem, 7, 2, name="conv1")(x)
        norm = FrozenBatchNorm(arch.stem, name="bn1")
        # The norm and ReLU are monotone, so pooling can come first (as a minimum where the scale
        # is negative). FiLM then needs no gradient of the pool, which is slow on every device.
        sign = jnp.where(norm.scale < 0, -1, 1).astype(x.dtype)
        x = nn.relu(norm(sign * nn.max_pool(sign * x, (3, 3), (2, 2), ((1, 1), (1, 1)))))
        block = nn.remat(Block) if self.remat else Block
        for stage, depth in enumerate(arch.depths):
            if stage:
                yield x
            for unit in range(depth):
                stride = 1 if unit else 2 if stage else arch.first_stride
                name = f"layer{stage + 1}_{unit}"
                x = block(arch.convolutions(stage, stride), name=name)(x)
        yield x.mean(axis=(1, 2))


class Bottleneck(nn.Module):
    arch: BitArchitecture
    stage: int
    first: bool
    eps: float | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, inner = self.arch.widths[self.stage], self.arch.inner[self.stage]
        stride = 2 if self.first and self.stage > 0 else 1
        conv = functools.partial(Conv, standardize_eps=self.eps)
        norm = functools.partial(_GroupNorm, self.arch.groups)
        y = nn.relu(norm(name="norm1")(x))
        if self.first:
            x = conv(width, 1, stride, name="downsample")(y)
        y = nn.relu(norm(name="norm2")(conv(inner, 1, name="conv1")(y)))
        y = nn.relu(norm(name="norm3")(conv(inner, 3, stride, name="conv2")(y)))
        return x + conv(width, 1, name="conv3")(y)


class BiT(Layered):
    """Its layers are its stages.

    Kernels are standardised with `eps` at each call. With None they must be standardised already.
    """

    eps: float | None = None
    remat: bool = False
    arch: BitArchitecture = BIT_R50

    @property
    def depth(self) -> int:
        return len(self.arch.depths)

    @nn.nowrap
    def outputs(self, x: jax.Array) -> Iterator[jax.Array]:
        x = Conv(self.arch.stem, 7, 2, self.eps, name="stem")(x)
        x = nn.max_pool(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (2, 2))
        block = nn.remat(Bottleneck) if self.remat else Bottleneck
        for stage, depth in enumerate(self.arch.depths):
            if stage:
                yield x
            for unit in range(depth):
                name = f"stage{stage}_{unit}"
                x = block(self.arch, stage, unit == 0, self.eps, name=name)(x)
        yield nn.relu(_GroupNorm(self.arch.groups, name="norm")(x)).mean(axis=(1, 2))


def load(file: Path, options: Options, arch: Architecture = R18) -> Loaded:
    module, tensors = ResNet(options.remat, arch), checkpoints.read_tensors(file)
    keys = _TRANSFORMERS if any(k.startswith("encoder.") for k in tensors) else _TIMM
    shapes = backbone.variable_shapes(ResNet(arch=arch), options.image_size)
    variables = checkpoints.import_strictly(file, tensors, shapes, keys)
    return Loaded(Backbone(module, variables, FILM), backbone.weights_digest(variables))


def load_bit(file: Path, options: Options, arch: BitArchitecture = BIT_R50) -> Loaded:
    tensors = checkpoints.read_tensors(file)
    shapes = backbone.variable_shapes(BiT(arch=arch), options.image_size)
    official = any(key.startswith("resnet/") for key in tensors)
    torch_keys = _BIT_TRANSFORMERS if any(k.startswith("encoder.") for k in tensors) else _BIT_TIMM
    keys, eps = (_BIT_OFFICIAL, 1e-10) if official else (torch_keys, 1e-8)
    variables = checkpoints.import_strictly(file, tensors, shapes, keys, from_torch=not official)
    digest = backbone.weights_digest(variables, f"eps {eps}")
    frozen_kernels = options.tune in ("head", "film")
    if frozen_kernels:
        flat = backbone.flatten(variables)
        folded = {p: standardized(v, eps) for p, v in flat.items() if p.endswith("kernel")}
        variables = backbone.unflatten(flat | folded)
    module = BiT(None if frozen_kernels else eps, options.remat, arch)
    return Loaded(Backbone(module, variables, BIT_FILM, mean=HALF, std=HALF), digest)
