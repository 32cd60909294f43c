"""ResNet-18 (He et al. 2016) with frozen BatchNorm statistics, from timm or torchvision weights."""

import functools
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_dp.models import checkpoints
from fedjax_dp.models.backbone import Backbone, Loaded, Options, variable_shapes, weights_digest
from fedjax_dp.models.conv import Conv, max_pool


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


class BasicBlock(nn.Module):
    features: int
    stride: int
    fast: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(Conv, self.features, fast=self.fast)
        norm = functools.partial(FrozenBatchNorm, self.features)
        y = nn.relu(norm(name="bn1")(conv(3, self.stride, name="conv1")(x)))
        y = norm(name="bn2")(conv(3, name="conv2")(y))
        if self.stride > 1:
            x = norm(name="downsample_1")(conv(1, self.stride, name="downsample_0")(x))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """Images [N, S, S, 3] -> features [N, 512]. `fast` selects the CPU forms of `conv`."""

    fast: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = Conv(64, 7, 2, self.fast, name="conv1")(x)
        norm = FrozenBatchNorm(64, name="bn1")
        if self.fast:
            # The norm and ReLU are monotone, so pooling can come first (as a minimum where the
            # scale is negative). FiLM then needs no gradient of the pool, which is very slow.
            sign = jnp.where(norm.scale < 0, -1.0, 1.0)
            x = nn.relu(norm(sign * max_pool(sign * x, fast=True)))
        else:
            x = max_pool(nn.relu(norm(x)), fast=False)
        block = nn.remat(BasicBlock) if self.remat else BasicBlock
        for layer, features in enumerate((64, 128, 256, 512), start=1):
            x = block(features, 1 if layer == 1 else 2, self.fast, name=f"layer{layer}_0")(x)
            x = block(features, 1, self.fast, name=f"layer{layer}_1")(x)
        return x.mean(axis=(1, 2))


def load(file: Path, options: Options) -> Loaded:
    variables = checkpoints.import_strictly(
        file,
        checkpoints.read_tensors(file),
        variable_shapes(ResNet18(), options.image_size),
        key_of=lambda path: re.sub(r"_(\d)", r".\1", checkpoints.torch_key(path)),
        convert=lambda _, tensor: checkpoints.from_torch_layout(tensor),
        unused=r"fc\.(weight|bias)|.*\.num_batches_tracked",
    )
    film = r"(.*/)?bn[12]/(scale|bias)"  # The stem's and the blocks' norms, not the shortcuts'.
    backbone = Backbone(ResNet18(options.fast, options.remat), variables, film)
    return Loaded(backbone, weights_digest(variables))
