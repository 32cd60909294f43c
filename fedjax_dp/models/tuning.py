"""Splits a backbone and a linear head into what is frozen and what is trained."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Params
from fedjax_dp.arrays import aligned, aligned_empty
from fedjax_dp.errors import InputError, some
from fedjax_dp.models import rewriting, transformer, whitening
from fedjax_dp.models.backbone import LORA, Backbone, Layered, blank_images, flatten, unflatten
from fedjax_dp.models.products import PREPARED

NOTHING = "(?!)"  # The pattern that matches no parameter.
# The head that the class names give. It is held, and the trained head adds a correction to it.
PROMPT_KERNEL, PROMPT_BIAS = PROMPT = ("prompt/kernel", "prompt/bias")
HELD_PAIRS = whitening.TENSORS, PROMPT
_HELD = (*whitening.TENSORS, *PROMPT)


class Model(NamedTuple):
    """A function `apply(frozen, params, x)` with its two sets of tensors.

    Only `params` is differentiated, clipped, noised and saved.
    `frozen` is an argument because closed-over arrays would be compiled in as constants.
    """

    frozen: Params
    params: Params
    apply: Callable[[Params, Params, jax.Array], jax.Array]


def linear_head(width: int, num_classes: int, whitens: bool = False) -> Model:
    """Builds a head from features [N, width] to logits [N, num_classes], starting from zero.

    It uses a whitening and a prompt wherever their tensors come, in `params` or in `frozen`.
    """
    params: Params = {
        "head/kernel": np.zeros((width, num_classes), np.float32),
        "head/bias": np.zeros(num_classes, np.float32),
    }
    if whitens:
        params[whitening.MEAN] = np.zeros(width, np.float32)
        params[whitening.MATRIX] = np.eye(width, dtype=np.float32)

    def apply(frozen: Params, params: Params, x: jax.Array) -> jax.Array:
        tensors = frozen | params
        seen = whitening.whitened(tensors, x) if whitening.MATRIX in tensors else x
        logits = seen @ params["head/kernel"] + params["head/bias"]
        return logits + prompt_logits(tensors, x) if PROMPT_KERNEL in tensors else logits

    return Model({}, params, apply)


def prompt_logits(tensors: Params, features: Array) -> jax.Array:
    """Scores features [N, D] by the class names alone, as [N, K]."""
    return whitening.unit(features) @ tensors[PROMPT_KERNEL] + tensors[PROMPT_BIAS]


def trained(params: Params) -> Params:
    """Selects the tensors that local steps change."""
    return {name: value for name, value in params.items() if name not in _HELD}


def held(tensors: Params) -> Params:
    """Selects the whitening and the prompt, which belong to the model but are not trained."""
    return {name: value for name, value in tensors.items() if name in _HELD}


def held_shapes(width: int, classes: int) -> dict[str, tuple[int, ...]]:
    shapes = [(width,), (width, width), (width, classes), (classes,)]
    return dict(zip(_HELD, shapes, strict=True))


def trainable_pattern(backbone: Backbone, tune: str, custom: str = "") -> str:
    """Returns a regular expression for the backbone parameters that a tuning mode trains."""
    patterns = {"head": NOTHING, "film": backbone.film, "all": ".*", "lora": ".*/lora_[ab]"}
    patterns["ffa_lora"] = ".*/lora_b"  # Noise in A and B would multiply (Sun et al. 2024).
    pattern = patterns.get(tune, custom)
    names = list(_candidates(backbone).values())
    if tune != "head" and not any(re.fullmatch(pattern, name) for name in names):
        raise InputError(
            f"model.tune={tune} trains the parameters that match {pattern!r}, and none does. "
            f"The backbone has {some(names, 12)}. Set model.tune=custom and model.trainable."
        )
    return pattern


def feature_extractor(
    backbone: Backbone,
    trainable: str,
    image_size: int,
    dtype: str = "float32",
    trusted: bool = True,
    on_cpu: bool = False,
) -> Model:
    """Builds the map from normalised images [N, S, S, 3] to features [N, D].

    The parameters that match the regular expression `trainable` are trained.

    A `Layered` module takes its kernels in `dtype`, and any other takes everything in it.
    Trained parameters, their gradients and the features are float32.

    A module that is not `trusted` sees one image at a time. A batch has other users' images, or as
    much padding as their sizes call for, so mixing its rows would let one user move the others.
    That costs no speed, since `vmap` makes one batch of the images again inside each operation.

    `on_cpu` gives any module the CPU's forms of convolution and pooling.
    """
    names = {
        p: f"backbone/{n}" for p, n in _candidates(backbone).items() if re.fullmatch(trainable, n)
    }
    frozen = flatten(backbone.variables)
    params: Params = {
        name: np.asarray(frozen.pop(path), np.float32) for path, name in names.items()
    }
    is_mixed = isinstance(backbone.module, Layered)

    def cast(tensors: Params) -> Params:
        rounded = {p: v for p, v in tensors.items() if p.endswith("/kernel") or not is_mixed}
        return tensors | jax.tree.map(lambda value: _cast(value, dtype), rounded)

    frozen = cast(frozen)
    # Our transformer has forms of its own, which need no rewriting.
    is_transformer = isinstance(backbone.module, transformer.VisionTransformer)
    if is_transformer and backbone.module.on_cpu and dtype != "float32" and params:
        frozen |= _transposed_kernels(frozen)

    def plain(frozen: Params, params: Params, images: jax.Array) -> jax.Array:
        trained = {path: params[name] for path, name in names.items()}
        variables = unflatten(frozen | cast(trained))
        x = images if is_mixed else images.astype(dtype)
        return jnp.asarray(backbone.module.apply(variables, x), jnp.float32)

    features: Callable[..., jax.Array] = plain
    if on_cpu and not is_transformer:
        features = functools.partial(rewriting.with_layouts, plain)
        lay_out = jax.jit(functools.partial(rewriting.kernel_layouts, plain, bool(params)))
        layouts = lay_out(frozen, params, np.zeros((1, image_size, image_size, 3), np.float32))
        frozen |= jax.device_get(layouts)  # Or each device gets a copy.

    def apply(frozen: Params, params: Params, images: jax.Array) -> jax.Array:
        if trusted:
            return features(frozen, params, images)
        return jax.vmap(functools.partial(features, frozen, params))(images[:, None])[:, 0]

    return Model(frozen, params, apply)


def feature_width(body: Model, image_size: int) -> int:
    return jax.eval_shape(body.apply, body.frozen, body.params, blank_images(image_size)).shape[-1]


def classifier(body: Model, image_size: int, num_classes: int, whitens: bool = False) -> Model:
    """Puts a head on a `feature_extractor`, to map images [N, S, S, 3] to logits [N, K]."""
    head = linear_head(feature_width(body, image_size), num_classes, whitens)

    def apply(frozen: Params, params: Params, images: jax.Array) -> jax.Array:
        return head.apply(frozen, params, body.apply(frozen, params, images))

    return Model(body.frozen, body.params | head.params, apply)


def count_parameters(backbone: Backbone | None, params: Params) -> dict[str, int]:
    """Counts parameters by part. "adapter" is whatever is trained besides the head."""
    pretrained = jax.tree.leaves(backbone.variables.get("params")) if backbone else []
    trainable = sum(value.size for value in trained(params).values())
    head = sum(value.size for name, value in params.items() if name.startswith("head/"))
    return {
        "backbone": sum(value.size for value in pretrained),
        "adapter": trainable - head,
        "head": head,
        "trainable": trainable,
    }


def _cast(value: Array, dtype: str) -> Array:
    """Rounds a float32 array to `dtype`. A NumPy array stays one that CPU devices can share."""
    if value.dtype != np.float32 or dtype == "float32":
        return value
    if not isinstance(value, np.ndarray):
        return value.astype(dtype)
    rounded = aligned_empty(value.shape, jnp.dtype(dtype))
    rounded[...] = value
    return rounded


def _candidates(backbone: Backbone) -> dict[str, str]:
    """Maps the path of each variable that could be trained to that path without its collection."""
    parts = {path: path.partition("/") for path in flatten(backbone.variables)}
    return {path: name for path, (kind, _, name) in parts.items() if kind in ("params", LORA)}


def _transposed_kernels(frozen: Params) -> Params:
    """Returns the copies [N, K] of frozen kernels that a CPU's gradients multiply by."""
    kernels = {path: value for path, value in frozen.items() if path.endswith("/kernel")}
    return {PREPARED + path.removeprefix("params"): aligned(k.T) for path, k in kernels.items()}
