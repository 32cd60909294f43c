"""Finds a backbone: built in by name, described by a checkpoint's config, or the user's own."""

import contextlib
import dataclasses
from pathlib import Path

import flax.core
import jax
import numpy as np

from fedjax_dp import files, plugins
from fedjax_dp.errors import InputError, log
from fedjax_dp.models import families, hub, mobile, processors, resnet, transformer, vit
from fedjax_dp.models.backbone import Backbone, Loaded, Options, blank_images, weights_digest
from fedjax_dp.models.families import Design
from fedjax_dp.models.hub import Entries

_ENOUGH = 0.75  # Of a checkpoint's own image size. At 0.63, DINOv2-base falls behind DINOv2-small.
BACKBONES = {  # The design, the default weights, and the least image size that gets no warning.
    "resnet18": (Design(resnet.R18), "timm/resnet18.a1_in1k", 32),
    "resnet18_tv": (Design(resnet.R18), "timm/resnet18.tv_in1k", 32),
    "bit_r50": (Design(resnet.BIT_R50), "timm/resnetv2_50x1_bit.goog_in21k", 168),
    "vit_b16": (Design(vit.VIT_B16, family="vit"), "google/vit-base-patch16-224-in21k", 168),
    "dinov2_s": (Design(vit.DINOV2_S, family="dinov2"), "facebook/dinov2-small", 140),
}


def is_checkpoint(source: str | Backbone) -> bool:
    """Whether `model.backbone` is a hub id or a folder."""
    named = (*BACKBONES, "none", "custom")
    return isinstance(source, str) and source not in named and ":" not in source


def load_backbone(
    source: str | Backbone, weights: str, options: Options, trained_on: str = ""
) -> Loaded:
    """Loads a built-in name, a hub id, a folder, "FILE.py:FUNCTION" or a Backbone.

    `trained_on` is the digest in a stored model, whose preprocessing is then kept.
    """
    if isinstance(source, str) and source in BACKBONES:
        design, default_weights, least_size = BACKBONES[source]
        _warn_if_small(source, options.image_size, design.side, least_size)
        file = hub.locate(weights or default_weights)
        loaded = _load(design, file, options, trained_on)
        if weights and loaded.digest != trained_on and hub.owns_its_folder(file):
            return _with_statistics_of(file.parent, loaded)
        return loaded
    if isinstance(source, str) and is_checkpoint(source):
        return _from_config(hub.Checkpoint(source, weights), options, trained_on)
    if isinstance(source, str):
        with plugins.user_errors(f"model.backbone={source}", source):
            source = plugins.load_object(source)(weights, options.image_size)
    backbone = _checked(source, options.image_size)
    statistics = np.array([backbone.mean, backbone.std], float).tolist()
    inputs = f"{statistics} {backbone.interpolation} {backbone.center_crop}"
    if backbone.crop_share != Backbone.crop_share:
        inputs += f" {backbone.crop_share}"
    return Loaded(backbone, weights_digest(backbone.variables, inputs))


def read_config(checkpoint: hub.Checkpoint) -> Entries:
    if file := checkpoint.find("config.json"):
        return Entries.of(file)
    if adapter := checkpoint.find(hub.ADAPTER):
        hub.refuse_adapter(adapter.parent)
    raise InputError(
        f"model.backbone: {checkpoint.backbone} is neither a folder nor a Hugging Face id with a "
        "config.json. If it has moved, give its new place as model.backbone, or as --weights to "
        "use a trained model. A bare file of weights goes in model.weights."
    )


def _load(design: Design, file: Path, options: Options, trained_on: str) -> Loaded:
    if not trained_on:  # A stored model is held to its digest, whatever lies beside its weights.
        hub.refuse_adapter(file.parent)
    if isinstance(design.arch, resnet.Architecture):
        return resnet.load(file, options, design.arch)
    if isinstance(design.arch, resnet.BitArchitecture):
        return resnet.load_bit(file, options, design.arch)
    if isinstance(design.arch, mobile.Architecture):
        return mobile.load(file, options, design.arch)
    return vit.load(file, options, design.arch, design.family, design.grid)


def _with_statistics_of(folder: Path, loaded: Loaded) -> Loaded:
    """Gives a named backbone the mean and deviation that its weights were saved with."""
    usual = loaded.backbone.mean, loaded.backbone.std
    mean, std = processors.statistics(folder, *usual)
    if np.allclose((mean, std), usual):  # A copy of the default weights keeps their digest.
        return loaded
    log.info("Taking the mean %s and the deviation %s from %s.", mean, std, folder)
    backbone = dataclasses.replace(loaded.backbone, mean=mean, std=std)
    return Loaded(backbone, files.digest([mean, std, loaded.digest]))


def _from_config(checkpoint: hub.Checkpoint, options: Options, trained_on: str) -> Loaded:
    """The digest names the architecture, the preprocessing and the weights, wherever they are."""
    config, name = read_config(checkpoint), checkpoint.backbone
    if checkpoint.weights:
        log.info("The architecture is that of %s.", config.where)
    design = families.design(config)
    if options.tune == "lora" and not isinstance(design.arch, transformer.Architecture):
        raise InputError(f"LoRA needs a transformer, and {name} is none. Try model.tune=film.")
    if options.pre_logits and design.family != "vit":
        log.warning("model.pre_logits has no effect on %s, which has no such layer.", name)
    bare, tensors_digest = _load(design, checkpoint.tensor_file(), options, trained_on)

    def with_inputs(inputs: processors.Inputs | None) -> Loaded:
        backbone = inputs.applied_to(bare) if inputs else bare
        crop = backbone.center_crop, backbone.crop_share
        how = backbone.mean, backbone.std, backbone.interpolation, *crop
        return Loaded(backbone, files.digest([design.description(), how, tensors_digest]))

    if trained_on:
        with contextlib.suppress(InputError):  # The older reading refuses some files.
            older = with_inputs(processors.inputs(checkpoint, config, older=True))
            if older.digest == trained_on:
                return older
    if not (inputs := processors.inputs(checkpoint, config)):
        if hub.is_hub_id(name):  # Offline, a file that was never fetched looks the same.
            raise InputError(
                f"{name} gives no preprocessor_config.json. Run once with a network, or copy its "
                "files to a folder for model.backbone, which takes its family's preprocessing."
            )
        note = "%s has no preprocessor_config.json. Taking its family's mean %s and deviation %s."
        log.warning(note, name, bare.mean, bare.std)
    side = inputs.side if inputs else design.side
    _warn_if_small(name, options.image_size, side, _ENOUGH * side)
    return with_inputs(inputs)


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
