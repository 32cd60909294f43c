"""What the rest of the package needs to know of a pretrained network."""

import dataclasses
import hashlib
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A Flax module with its weights.

    Attributes:
        module: maps normalised images [N, S, S, 3] to features [N, D], each image on its own.
        variables: the module's variables, as `module.init` lays them out.
        film: a regular expression for the parameters that FiLM trains, such as "bn1/scale".
        mean, std: per channel, for pixels in [0, 1].
        interpolation: how images are resized, as a method of `jax.image.resize`.
    """

    module: nn.Module
    variables: dict[str, Any]
    film: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    interpolation: str = "bilinear"


def flatten(tree: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(tree, sep="/")


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(flat, sep="/")


def variable_shapes(module: nn.Module, image_size: int) -> dict[str, tuple[int, ...]]:
    """The shape of each variable by its path, such as "params/conv1/kernel"."""
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    variables = jax.eval_shape(module.init, jax.random.key(0), images)
    return {path: leaf.shape for path, leaf in flatten(dict(variables)).items()}


def weights_digest(backbone: Backbone) -> str:
    """Names the weights by their values, whichever file they came from."""
    sha = hashlib.sha256()
    for path, value in sorted(flatten(backbone.variables).items()):
        sha.update(f"{path}{value.shape}".encode())
        sha.update(np.ascontiguousarray(value).data)
    return sha.hexdigest()
