"""How a checkpoint wants its images: from its image processor's settings, or timm's config."""

import dataclasses
import math
import re
from pathlib import Path
from typing import NamedTuple

from fedjax_dp.models import hub
from fedjax_dp.models.backbone import CLIP_MEAN, CLIP_STD, HALF, Backbone, Rgb
from fedjax_dp.models.hub import Entries

_OWN_FILE, _SHARED_FILE = "preprocessor_config.json", "processor_config.json"
_KINDS = {"resnet": "ConvNext", "vit": "ViT"}  # By model_type. Any other is Siglip.
_KINDS |= dict.fromkeys(
    ("bit", "dinov2", "dinov2_with_registers", "clip", "clip_vision_model"), "Bit"
)
_TYPES = ("image_processor_type", "feature_extractor_type")
_HARMLESS = (
    r"_.*|processor_class|do_convert_rgb|default_to_square|return_tensors|device|disable_grouping"
    r"|(input_)?data_format"
)


class Inputs(NamedTuple):
    """Resize to `resized`, the short side or (`whole`) both, and keep the central `side`."""

    side: int
    resized: int
    whole: bool
    interpolation: str
    mean: Rgb
    std: Rgb

    def applied_to(self, backbone: Backbone) -> Backbone:
        return dataclasses.replace(
            backbone,
            mean=self.mean,
            std=self.std,
            interpolation=self.interpolation,
            center_crop=not self.whole,
            crop_share=Backbone.crop_share if self.whole else self.side / self.resized,
        )


def inputs(checkpoint: hub.Checkpoint, config: Entries, older: bool = False) -> Inputs | None:
    """Reads them as upstream does, or gives None if the checkpoint does not say.

    Some stored models were trained by an `older` reading, which prefers preprocessor_config.json
    and ignores `default_to_square`.
    """
    if "pretrained_cfg" in config:
        return _timm(config.section("pretrained_cfg"))
    for place in checkpoint.places:
        if processor := _processor(place, older):
            return _transformers(processor, config, older)
    return None


def statistics(folder: Path, mean: Rgb, std: Rgb) -> tuple[Rgb, Rgb]:
    """Reads only the mean and the deviation in a folder's settings. These are their defaults."""
    file = folder / "config.json"
    config = Entries.of(file) if file.is_file() else Entries({}, "")
    if "pretrained_cfg" in config:
        config = config.section("pretrained_cfg")
    elif processor := _processor(str(folder.absolute())):
        return _normalisation(processor, mean, std)
    return config.channels("mean", mean, -1e6), config.channels("std", std, 1e-6)


def _processor(place: str, older: bool = False) -> Entries | None:
    """Finds the settings of the image processor in a folder or hub id."""
    names = (_OWN_FILE, _SHARED_FILE) if older else (_SHARED_FILE, _OWN_FILE)
    file = hub.find(place, *names)
    if file and file.name == _SHARED_FILE:
        if "image_processor" in (shared := Entries.of(file)):
            return shared.section("image_processor")
        file = hub.find(place, _OWN_FILE)
    return Entries.of(file) if file else None


def _is_square(processor: Entries, kind: str, older: bool) -> bool:
    """Whether a `size` that is not named a shortest edge stands for both sides."""
    size = processor.get("size")
    if older or size is None:
        return kind in ("ViT", "Siglip") or isinstance(size, dict)
    return not isinstance(size, int) or processor.flag("default_to_square", kind == "ViT")


def _timm(config: Entries) -> Inputs:
    """The other entries describe the weights and their origin."""
    side = config.side("input_size", 224)
    resized = math.floor(side / config.number("crop_pct", 0.875, least=0.25))
    whole = config.choice("crop_mode", "center", {"center": False, "squash": True})
    if whole and resized != side:
        config.refuse("crop_mode", "center, unless crop_pct is 1")
    resample = config.choice("interpolation", "bicubic", {f: f for f in ("bilinear", "bicubic")})
    mean = config.channels("mean", Backbone.mean, -1e6)
    std = config.channels("std", Backbone.std, 1e-6)
    return Inputs(side, resized, whole, resample, mean, std)


def _transformers(config: Entries, model: Entries, older: bool) -> Inputs:
    """Reads an image processor's `config`. Its kind, by default the `model`'s, has the defaults."""
    kind = _KINDS.get(str(model.get("model_type")), "Siglip")
    for key in reversed(_TYPES):
        if key in config:
            pattern = r"(ViT|Siglip|Bit|CLIP|ConvNext)(ImageProcessor(Fast|Pil)?|FeatureExtractor)"
            if not (match := re.fullmatch(pattern, str(config.get(key)))):
                config.refuse(key, "that of ViT, Siglip, Bit, CLIP or ConvNext")
            kind = match[1].replace("CLIP", "Bit")  # They have the same steps and defaults.
    config.require(do_resize=True, do_pad=False)
    side, resized, whole = _geometry(config, kind, _is_square(config, kind, older))
    resample = config.choice("resample", 2 if kind == "ViT" else 3, {2: "bilinear", 3: "bicubic"})
    usual_mean, usual_std = (CLIP_MEAN, CLIP_STD) if kind == "Bit" else (HALF, HALF)
    mean, std = _normalisation(config, usual_mean, usual_std)
    config.finish(_HARMLESS)
    return Inputs(side, resized, whole, resample, mean, std)


def _normalisation(config: Entries, usual_mean: Rgb, usual_std: Rgb) -> tuple[Rgb, Rgb]:
    """Reads an image processor's mean and deviation, for pixels that end at 1."""
    mean = config.channels("image_mean", usual_mean, -1e6)
    std = config.channels("image_std", usual_std, 1e-6)
    if not config.flag("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    factor = config.number("rescale_factor", 1 / 255)
    peak = 255 * (factor if config.flag("do_rescale", True) else 1)
    mean, std = ((red / peak, green / peak, blue / peak) for red, green, blue in (mean, std))
    return mean, std


def _geometry(config: Entries, kind: str, whole: bool) -> tuple[int, int, bool]:
    size = config.get("size")
    if isinstance(size, dict) and "shortest_edge" in size:
        edges = config.section("size")
        resized, whole = edges.size("shortest_edge", 224), False
        edges.finish()
    else:
        resized = config.side("size", 384 if kind == "ConvNext" else 224)
    side = config.side("crop_size", 224)
    crops = config.flag("do_center_crop", kind == "Bit")
    if kind == "ConvNext":  # Its size is that after the crop, and from 384 up it does not crop.
        config.require(do_center_crop=False)
        share, whole = config.number("crop_pct", 0.875, least=0.25), resized >= 384
        return resized, resized if whole else int(resized / share), whole
    if not crops and not whole:
        config.refuse("do_center_crop", "true where size is a shortest edge, not a square")
    if crops and not (side == resized if whole else resized / 4 <= side <= resized):
        config.refuse("crop_size", "the size itself, or from a quarter to all of its shortest_edge")
    return side if crops else resized, resized, whole
