"""The built-in backbones by name."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from fedjax_dp.models import checkpoints, resnet
from fedjax_dp.models.backbone import Backbone


class _Entry(NamedTuple):
    load: Callable[[Path, int, bool], Backbone]
    default_weights: str


BACKBONES = {"resnet18": _Entry(resnet.load, "timm/resnet18.a1_in1k")}


def load_backbone(name: str, weights: str, image_size: int) -> Backbone:
    """Loads `weights` (empty: the default), in the form that is fastest on this backend."""
    entry = BACKBONES[name]
    file = checkpoints.locate(weights or entry.default_weights)
    return entry.load(file, image_size, jax.default_backend() == "cpu")
