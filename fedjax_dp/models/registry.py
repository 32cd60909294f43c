"""Finds a backbone: built in by name, or the user's own."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.core
import jax
import numpy as np

from fedjax_dp import files, plugins
from fedjax_dp.errors import InputError
from fedjax_dp.models import bit, checkpoints, resnet, vit
from fedjax_dp.models.backbone import Backbone, Loaded, Options, blank_images, weights_digest


class _BuiltIn(NamedTuple):
    load: Callable[[Path, Options], Loaded]
    default_weights: str


BACKBONES = {
    "resnet18": _BuiltIn(resnet.load, "timm/resnet18.a1_in1k"),
    "bit_r50": _BuiltIn(bit.load, "timm/resnetv2_50x1_bit.goog_in21k"),
    "vit_b16": _BuiltIn(vit.load_vit, "google/vit-base-patch16-224-in21k"),
    "dinov2_s": _BuiltIn(vit.load_dinov2, "facebook/dinov2-small"),
}


def load_backbone(source: str | Backbone, weights: str, options: Options) -> Loaded:
    """`source` is a built-in name, "FILE.py:FUNCTION", "MODULE:FUNCTION" or a Backbone."""
    if isinstance(source, str) and source in BACKBONES:
        entry = BACKBONES[source]
        return entry.load(checkpoints.locate(weights or entry.default_weights), options)
    if isinstance(source, str):
        with plugins.running(f"model.backbone={source}", source):
            source = plugins.named(source)(weights, options.image_size)
    backbone = _checked(source, options.image_size)
    statistics = np.array([backbone.mean, backbone.std], float).tolist()
    inputs = f"{statistics} {backbone.interpolation} {backbone.center_crop}"
    return Loaded(backbone, weights_digest(backbone.variables, inputs))


def code(source: str | Backbone, backbone: Backbone, image_size: int) -> plugins.Code:
    """Names what the user's own module computes, and which of its parameters are FiLM's."""
    module = backbone.module
    lowered = jax.jit(module.apply).lower(backbone.variables, blank_images(image_size)).as_text()
    public = {name: value for name, value in vars(module).items() if name[0] != "_"}
    fields = {name: value for name, value in public.items() if isinstance(value, int | float | str)}
    spec = source if isinstance(source, str) else ""
    written = plugins.source_digest(spec, [type(module).__call__], [fields, backbone.film])
    return plugins.Code(files.digest([lowered, backbone.film]), written)


def _checked(backbone: object, image_size: int) -> Backbone:
    if not isinstance(backbone, Backbone):
        raise InputError(f"A backbone must be a fedjax_dp.Backbone, not {type(backbone).__name__}.")
    if backbone.interpolation not in ("bilinear", "bicubic"):
        raise InputError("A backbone's interpolation must be bilinear or bicubic.")
    if np.shape(backbone.mean) != (3,) or np.shape(backbone.std) != (3,):
        raise InputError("A backbone's mean and std need three values each.")
    with plugins.running(f"The backbone, given images [1, {image_size}, {image_size}, 3]"):
        variables = jax.tree.map(np.asarray, flax.core.unfreeze(dict(backbone.variables)))
        features = jax.eval_shape(backbone.module.apply, variables, blank_images(image_size))
    if len(getattr(features, "shape", ())) != 2:
        raise InputError(f"A backbone must return features [N, D], not {features}.")
    return dataclasses.replace(backbone, variables=variables)
