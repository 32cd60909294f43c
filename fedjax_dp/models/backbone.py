"""What the rest of the package needs to know of a pretrained network."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from fedjax_dp.aliases import PyTree

LORA = "lora"  # The Flax collection that holds low-rank adapters.
Rgb = tuple[float, float, float]
HALF: Rgb = (0.5, 0.5, 0.5)
_FINEST_GRID, _MOST_POOLED = 4, 1024  # Cells a side, and features. Each feature takes in noise.
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Layered(nn.Module, kw_only=True):
    """A network of stages or blocks, any of which a head can read. Images [N, S, S, 3] -> [N, D].

    It takes bfloat16 for its kernels alone, and keeps the rest in float32.

    Attributes:
        layers: the numbers, from 1 and rising, of the layers whose features it returns end to end.
            Nothing after the highest is computed. Empty: the last layer.
    """

    layers: tuple[int, ...] = ()

    @property
    def depth(self) -> int:
        """The number of the last layer."""
        raise NotImplementedError

    @nn.nowrap
    def outputs(self, x: jax.Array) -> Iterator[jax.Array]:
        """Yields what each layer gives, and for the last one the network's usual features."""
        raise NotImplementedError

    @nn.nowrap
    def pooled(self, x: jax.Array) -> jax.Array:
        """Averages an earlier layer's map [N, H, W, C] over the finest grid that is small."""
        grid = min(_FINEST_GRID, math.isqrt(max(1, _MOST_POOLED // x.shape[-1])))
        cells = np.kron(_cell_weights(x.shape[1], grid), _cell_weights(x.shape[2], grid))
        pixels = x.astype(jnp.float32).reshape(len(x), -1, x.shape[-1])
        return jnp.matmul(cells, pixels, precision="highest").reshape(len(x), -1)

    @nn.compact
    def by_layer(self, x: jax.Array) -> list[jax.Array]:
        layers, features = self.layers or (self.depth,), []
        for layer, output in enumerate(itertools.islice(self.outputs(x), layers[-1]), start=1):
            if layer in layers:
                features.append(output if layer == self.depth else self.pooled(output))
        return features

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate(self.by_layer(x), axis=-1)


def _cell_weights(length: int, cells: int) -> np.ndarray:
    """Returns [cells, length], which averages the pixels that each cell touches along one side."""
    cell, pixel = np.ogrid[:cells, :length]
    touches = (pixel * cells < (cell + 1) * length) & ((pixel + 1) * cells > cell * length)
    return (touches / touches.sum(axis=1, keepdims=True)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A Flax Linen module with its pretrained weights.

    Attributes:
        module: maps normalised images [N, S, S, 3] to features [N, D], each image on its own. It
            is called as `module.apply(variables, images)`, so with no dropout and no mutable state.
        variables: the module's variables, as `module.init` lays them out.
        film: a regular expression for the parameters that `model.tune=film` trains, matched
            against whole paths such as "block1/LayerNorm_0/scale".
        mean, std: per channel, for pixels in [0, 1].
        interpolation: "bilinear" or "bicubic".
        center_crop: whether the network expects the middle of the largest central square, rather
            than the whole image.
        crop_share: how much of that square's side the middle spans.
    """

    module: nn.Module
    variables: Mapping[str, PyTree]
    film: str = r"(?i).*norm[^/]*/(scale|bias)"
    mean: Rgb = (0.485, 0.456, 0.406)
    std: Rgb = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    center_crop: bool = False
    crop_share: float = 224 / 256


class Options(NamedTuple):
    """How a built-in backbone is to be set up.

    `on_cpu` selects the CPU's forms of a transformer's products. `remat` has each block computed
    again in the backward pass, so that only the blocks' inputs are kept.
    """

    image_size: int
    tune: str = "head"
    lora_rank: int = 4
    pre_logits: bool = False
    on_cpu: bool = False
    remat: bool = False


class Loaded(NamedTuple):
    """A backbone, and a digest of its weights as they were before any resampling or folding."""

    backbone: Backbone
    digest: str


def flatten(tree: Mapping[str, PyTree]) -> dict[str, PyTree]:
    return traverse_util.flatten_dict(dict(tree), sep="/")


def unflatten(flat: dict[str, PyTree]) -> dict[str, PyTree]:
    return traverse_util.unflatten_dict(flat, sep="/")


def blank_images(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)


def variable_shapes(module: nn.Module, image_size: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each variable by its path, such as "params/conv1/kernel"."""
    variables = jax.eval_shape(module.init, jax.random.key(0), blank_images(image_size))
    return {path: leaf.shape for path, leaf in flatten(variables).items()}


def cut(backbone: Backbone, layers: tuple[int, ...], image_size: int) -> Backbone:
    """Returns a `Layered` backbone that gives these layers, less the variables after them."""
    module = backbone.module.clone(layers=layers)
    used = {path.split("/")[1] for path in variable_shapes(module, image_size)}
    flat = {p: value for p, value in flatten(backbone.variables).items() if p.split("/")[1] in used}
    return dataclasses.replace(backbone, module=module, variables=unflatten(flat))


def weights_digest(variables: Mapping[str, PyTree], variant: str = "") -> str:
    """Names weights by their values. `variant` tells apart networks that use the same ones."""
    sha = hashlib.sha256(variant.encode())
    for path, value in sorted(flatten(variables).items()):
        sha.update(f"{path}{value.shape}".encode())
        sha.update(np.ascontiguousarray(value).view(np.uint8).data)
    return sha.hexdigest()
