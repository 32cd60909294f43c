"""MobileNetV3 (Howard et al. 2019) and EfficientNet (Tan and Le 2019), in timm's keys.

Both are stacks of inverted residual blocks with frozen BatchNorm. They differ in their table of
blocks, their activations and the order of their last steps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax

from fedjax_dp.models import backbone, checkpoints
from fedjax_dp.models.backbone import Backbone, Layered, Loaded, Options
from fedjax_dp.models.resnet import FILM, Conv, FrozenBatchNorm

_KEYS = {r"_(\d)": r".\1", r"\.se_": ".se.conv_"}


class Shape(NamedTuple):
    """A block's output channels, its depthwise kernel's size and stride, and its options.

    Attributes:
        expansion: how many times wider than its input it is inside.
        excites: whether it has squeeze-and-excitation (Hu et al. 2018).
        relu: whether it takes ReLU in place of the network's activation.
    """

    width: int
    size: int
    stride: int
    expansion: float
    excites: bool = True
    relu: bool = False


Groups = tuple[tuple[Shape, ...], ...]  # As timm numbers them.


def _group(count: int, first: Shape) -> tuple[Shape, ...]:
    """Repeats a block, of which only the first strides."""
    return first, *[first._replace(stride=1)] * (count - 1)


_plain = functools.partial(Shape, excites=False)
_LARGE: Groups = (
    (_plain(16, 3, 1, 1, relu=True),),
    (_plain(24, 3, 2, 4, relu=True), _plain(24, 3, 1, 3, relu=True)),
    _group(3, Shape(40, 5, 2, 3, relu=True)),
    (_plain(80, 3, 2, 6), _plain(80, 3, 1, 2.5), *_group(2, _plain(80, 3, 1, 2.3))),
    _group(2, Shape(112, 3, 1, 6)),
    _group(3, Shape(160, 5, 2, 6)),
)
_SMALL: Groups = (
    (Shape(16, 3, 2, 1, relu=True),),
    (_plain(24, 3, 2, 4.5, relu=True), _plain(24, 3, 1, 3.67, relu=True)),
    (Shape(40, 5, 2, 4), *_group(2, Shape(40, 5, 1, 6))),
    _group(2, Shape(48, 5, 1, 3)),
    _group(3, Shape(96, 5, 2, 6)),
)
_B0: Groups = (
    (Shape(16, 3, 1, 1),),
    _group(2, Shape(24, 3, 2, 6)),
    _group(2, Shape(40, 5, 2, 6)),
    _group(3, Shape(80, 3, 2, 6)),
    _group(3, Shape(112, 5, 1, 6)),
    _group(4, Shape(192, 5, 2, 6)),
    (Shape(320, 3, 1, 6),),
)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The shape of a network of either kind.

    Attributes:
        stem, top: the channels of the convolutions before and after the blocks.
        hidden: the width of MobileNetV3's layer after the pooling. 0 stands for an EfficientNet.
        from_tensorflow: whether it has TensorFlow's padding and BatchNorm epsilon.
    """

    groups: Groups
    stem: int
    top: int
    hidden: int = 0
    from_tensorflow: bool = False


def in_eights(width: float) -> int:
    """The nearest multiple of 8, or the next if that is over a tenth too low."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest


def mobilenet(is_large: bool, wider: float) -> Architecture:
    groups, top, hidden = (_LARGE, 960, 1280) if is_large else (_SMALL, 576, 1024)
    stem = in_eights(16 * max(1, wider))
    return Architecture(_widened(groups, wider), stem, in_eights(top * wider), hidden)


def efficientnet(wider: float, deeper: float) -> Architecture:
    groups = tuple(_group(math.ceil(len(group) * deeper), group[0]) for group in _B0)
    return Architecture(_widened(groups, wider), in_eights(32 * wider), in_eights(1280 * wider))


def _widened(groups: Groups, factor: float) -> Groups:
    return tuple(
        tuple(shape._replace(width=in_eights(shape.width * factor)) for shape in group)
        for group in groups
    )


class Norm(FrozenBatchNorm):
    """As one product and one sum, which other runtimes fold into the convolution."""

    from_tensorflow: bool = False

    def __call__(self, x: jax.Array) -> jax.Array:
        gain = self.scale * jax.lax.rsqrt(self.var.value + (1e-3 if self.from_tensorflow else 1e-5))
        return x * gain + (self.bias - self.mean.value * gain)


def _activation(arch: Architecture) -> Callable[[jax.Array], jax.Array]:
    return nn.hard_swish if arch.hidden else nn.silu


class Block(nn.Module):
    """Widens the channels, filters each on its own, and narrows them again."""

    arch: Architecture
    shape: Shape
    conv: Callable[..., Conv]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, size, stride, expansion, excites, relu = self.shape
        activation = nn.relu if relu else _activation(self.arch)
        names = iter(("bn1", "bn2", "bn3"))

        def normalized(y: jax.Array) -> jax.Array:
            return Norm(y.shape[-1], self.arch.from_tensorflow, name=next(names))(y)

        y, inner = x, in_eights(x.shape[-1] * expansion)
        if expansion > 1:
            y = activation(normalized(self.conv(inner, name="conv_pw")(y)))
        y = self.conv(inner, size, stride, depthwise=True, name="conv_dw")(y)
        y = activation(normalized(y))
        if excites:
            y *= self._gates(y.mean(axis=(1, 2), keepdims=True), x.shape[-1])
        y = normalized(self.conv(width, name="conv_pwl" if expansion > 1 else "conv_pw")(y))
        return x + y if stride == 1 and x.shape == y.shape else y

    @nn.nowrap
    def _gates(self, means: jax.Array, inputs: int) -> jax.Array:
        """Gives each channel a weight from 0 to 1, from the means [N, 1, 1, C] of all."""
        inner = means.shape[-1]
        if self.arch.hidden:
            squeezed, activation, gate = in_eights(inner / 4), nn.relu, nn.hard_sigmoid
        else:
            squeezed, activation, gate = inputs // 4, nn.silu, nn.sigmoid
        y = activation(self.conv(squeezed, has_bias=True, name="se_reduce")(means))
        return gate(self.conv(inner, has_bias=True, name="se_expand")(y))


class MobileNet(Layered):
    """Either kind of network. Its layers are its stages, each at one resolution."""

    arch: Architecture
    remat: bool = False
    on_cpu: bool = False

    @property
    def depth(self) -> int:
        return 1 + sum(group[0].stride > 1 for group in self.arch.groups)

    @nn.nowrap
    def outputs(self, x: jax.Array) -> Iterator[jax.Array]:
        arch, activation = self.arch, _activation(self.arch)
        norm = functools.partial(Norm, from_tensorflow=arch.from_tensorflow)
        conv = functools.partial(Conv, from_tensorflow=arch.from_tensorflow, on_cpu=self.on_cpu)
        x = conv(arch.stem, 3, 2, name="conv_stem")(x)
        x = activation(norm(arch.stem, name="bn1")(x))
        block = nn.remat(Block) if self.remat else Block
        for number, group in enumerate(arch.groups):
            if group[0].stride > 1:
                yield x
            for unit, shape in enumerate(group):
                x = block(arch, shape, conv, name=f"blocks_{number}_{unit}")(x)
        x = norm(arch.top, name="bn2")(conv(arch.top, name="conv_top")(x))
        x = activation(x).mean(axis=(1, 2), keepdims=True)
        if arch.hidden:
            x = activation(conv(arch.hidden, has_bias=True, name="conv_head")(x))
        yield x.reshape(len(x), -1)


def keys(arch: Architecture) -> checkpoints.Rewrites:
    """Rewrites our variables' names into timm's keys."""
    if not arch.hidden:
        return _KEYS | {"^conv_top": "conv_head"}
    last = f"blocks.{len(arch.groups)}.0"  # timm counts MobileNetV3's last convolution as a block.
    return _KEYS | {"^conv_top": f"{last}.conv", "^bn2": f"{last}.bn1"}


def load(file: Path, options: Options, arch: Architecture) -> Loaded:
    tensors = checkpoints.read_tensors(file)
    shapes = backbone.variable_shapes(MobileNet(arch), options.image_size)
    variables = checkpoints.import_strictly(file, tensors, shapes, keys(arch))
    module = MobileNet(arch, options.remat, options.on_cpu)
    return Loaded(Backbone(module, variables, FILM), backbone.weights_digest(variables))
