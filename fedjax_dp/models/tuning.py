"""Splits a backbone and a linear head into what is frozen and what is trained."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.models.backbone import Backbone, flatten, unflatten
from fedjax_dp.models.conv import PREPARED

Params = dict[str, Any]  # Flat: "head/kernel", "head/bias" and "backbone/..." -> arrays.


class Model(NamedTuple):
    """`apply(frozen, params, x)`. Only `params` is differentiated, clipped, noised and saved.

    `frozen` is an argument because closed-over arrays would be compiled in as constants.
    """

    frozen: Any
    params: Params
    apply: Callable[[Any, Params, jax.Array], jax.Array]


def linear_head(width: int, num_classes: int) -> Model:
    """Features [N, width] -> logits [N, num_classes], starting from zero."""
    params = {
        "head/kernel": np.zeros((width, num_classes), np.float32),
        "head/bias": np.zeros(num_classes, np.float32),
    }
    return Model({}, params, lambda _, params, x: x @ params["head/kernel"] + params["head/bias"])


def feature_extractor(backbone: Backbone, tune: str, image_size: int) -> Model:
    """Normalised images [N, S, S, 3] -> features [N, D], with the parameters that `tune` trains."""
    pattern = {"head": "(?!)", "film": backbone.film, "all": ".*"}[tune]
    frozen, params = {}, {}
    for path, value in flatten(backbone.variables).items():
        collection, _, name = path.partition("/")
        if collection == "params" and re.fullmatch(pattern, name):
            params[f"backbone/{name}"] = value
        else:
            frozen[path] = value
    frozen |= _prepared_kernels(backbone, frozen, image_size)

    def apply(frozen: Any, params: Params, images: jax.Array) -> Any:
        trained = {
            name.replace("backbone/", "params/", 1): value
            for name, value in params.items()
            if name.startswith("backbone/")
        }
        return backbone.module.apply(unflatten(frozen | trained), images)

    return Model(frozen, params, apply)


def classifier(backbone: Backbone, tune: str, image_size: int, num_classes: int) -> Model:
    """Normalised images [N, S, S, 3] -> logits [N, num_classes]."""
    body = feature_extractor(backbone, tune, image_size)
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    width = jax.eval_shape(backbone.module.apply, backbone.variables, images).shape[-1]
    head = linear_head(width, num_classes)

    def apply(frozen: Any, params: Params, images: jax.Array) -> jax.Array:
        return head.apply({}, params, body.apply(frozen, params, images))

    return Model(body.frozen, body.params | head.params, apply)


def count_parameters(backbone: Backbone | None, params: Params) -> dict[str, int]:
    """`adapter` is whatever is trained besides the head: under All, the whole backbone."""
    pretrained = jax.tree.leaves(backbone.variables["params"]) if backbone else []
    trainable = sum(value.size for value in params.values())
    head = sum(value.size for name, value in params.items() if name.startswith("head/"))
    return {
        "backbone": sum(value.size for value in pretrained),
        "adapter": trainable - head,
        "head": head,
        "trainable": trainable,
    }


def _prepared_kernels(backbone: Backbone, frozen: dict[str, Any], size: int) -> dict[str, Any]:
    """The transforms that `conv.Conv` offers, for those kernels that are frozen."""

    def is_frozen(path: str) -> bool:
        return "/".join(["params", *path.split("/")[1:-1], "kernel"]) in frozen

    @jax.jit
    def prepare(variables: dict[str, Any]) -> dict[str, Any]:
        images = jnp.zeros((1, size, size, 3))
        _, prepared = backbone.module.apply(variables, images, mutable=PREPARED)
        return {path: value for path, value in flatten(dict(prepared)).items() if is_frozen(path)}

    return prepare(backbone.variables)
