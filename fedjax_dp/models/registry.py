"""Finds a backbone: built in by name, described by a checkpoint's config, or the user's own."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.core
import jax
import numpy as np

from fedjax_dp import files, plugins
from fedjax_dp.errors import InputError, log
from fedjax_dp.models import bit, families, hub, processors, resnet, vit
from fedjax_dp.models.backbone import Backbone, Loaded, Options, blank_images, weights_digest
from fedjax_dp.models.entries import Entries
from fedjax_dp.models.transformer import Architecture

_ENOUGH = 0.75  # Of a checkpoint's own image size. At 0.63, DINOv2-base falls behind DINOv2-small.


class _BuiltIn(NamedTuple):
    load: Callable[[Path, Options], Loaded]
    default_weights: str
    least_size: int  # Smaller images get a warning. The shipped configs use 32 and 140.


BACKBONES = {
    "resnet18": _BuiltIn(resnet.load, "timm/resnet18.a1_in1k", 32),
    "bit_r50": _BuiltIn(bit.load, "timm/resnetv2_50x1_bit.goog_in21k", 168),
    "vit_b16": _BuiltIn(vit.load_vit, "google/vit-base-patch16-224-in21k", 168),
    "dinov2_s": _BuiltIn(vit.load_dinov2, "facebook/dinov2-small", 140),
}


def is_checkpoint(source: str | Backbone) -> bool:
    """Whether `model.backbone` is a hub id or a folder."""
    named = (*BACKBONES, "none", "custom")
    return isinstance(source, str) and source not in named and ":" not in source


def load_backbone(
    source: str | Backbone,
    weights: str,
    options: Options,
    read_inputs: processors.Reader = processors.inputs,
    trained_on: str = "",
) -> Loaded:
    """`source` is a built-in name, a hub id, a folder, "FILE.py:FUNCTION" or a Backbone."""
    if isinstance(source, str) and source in BACKBONES:
        entry = BACKBONES[source]
        loaded = entry.load(hub.locate(weights or entry.default_weights), options)
        _warn_if_small(source, options.image_size, 224, entry.least_size)
        return loaded
    if isinstance(source, str) and is_checkpoint(source):
        return _from_config(hub.Checkpoint(source, weights), options, read_inputs)
    if isinstance(source, str):
        with plugins.user_errors(f"model.backbone={source}", source):
            source = plugins.load_object(source)(weights, options.image_size)
    backbone = _checked(source, options.image_size)
    statistics = np.array([backbone.mean, backbone.std], float).tolist()
    inputs = f"{statistics} {backbone.interpolation} {backbone.center_crop}"
    inputs += "" if backbone.crop_share == Backbone.crop_share else f" {backbone.crop_share}"
    return Loaded(backbone, weights_digest(backbone.variables, inputs))


def read_config(checkpoint: hub.Checkpoint) -> Entries:
    if file := checkpoint.find("config.json"):
        return Entries.of(file)
    raise InputError(
        f"model.backbone: {checkpoint.backbone} is neither a folder nor a Hugging Face id with a "
        "config.json. If it has moved, give its new place as model.backbone, or as --weights to "
        "use a trained model. A bare file of weights goes in model.weights."
    )


def _from_config(
    checkpoint: hub.Checkpoint, options: Options, read_inputs: processors.Reader
) -> Loaded:
    """The digest names the architecture, the preprocessing and the weights, wherever they are."""
    config, name = read_config(checkpoint), checkpoint.backbone
    if checkpoint.weights:
        log.info("The architecture is that of %s.", config.where)
    design = families.design(config)
    if options.tune == "lora" and not isinstance(design.arch, Architecture):
        raise InputError(f"LoRA needs a transformer, and {name} is none. Try model.tune=film.")
    if options.pre_logits and config.get("model_type") != "vit":
        log.warning("model.pre_logits has no effect on %s, which has no such layer.", name)
    inputs = read_inputs(checkpoint, config)
    backbone, tensors_digest = design.load(checkpoint.tensor_file(), options)
    if inputs:
        backbone = inputs.applied_to(backbone)
    else:
        note = "%s has no preprocessor_config.json. Taking its family's mean %s and deviation %s."
        log.warning(note, name, backbone.mean, backbone.std)
    side = inputs.side if inputs else design.side
    _warn_if_small(name, options.image_size, side, _ENOUGH * side)
    crop = backbone.center_crop, backbone.crop_share
    how = backbone.mean, backbone.std, backbone.interpolation, *crop
    return Loaded(backbone, files.digest([design.description(), how, tensors_digest]))


def _warn_if_small(name: str, size: int, own_size: int, least: float) -> None:
    if size < least:
        note = "model.image_size=%d is far below the %d px that %s was made for. It costs accuracy."
        log.warning(note, size, own_size, name)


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
    if not isinstance(backbone.crop_share, int | float) or not 0.25 <= backbone.crop_share <= 1:
        raise InputError("A backbone's crop_share must be from 0.25 to 1.")
    with plugins.user_errors(f"The backbone, given images [1, {image_size}, {image_size}, 3]"):
        variables = jax.tree.map(np.asarray, flax.core.unfreeze(dict(backbone.variables)))
        features = jax.eval_shape(backbone.module.apply, variables, blank_images(image_size))
    if len(getattr(features, "shape", ())) != 2:
        raise InputError(f"A backbone must return features [N, D], not {features}.")
    return dataclasses.replace(backbone, variables=variables)
