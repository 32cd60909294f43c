"""Brings images to one size on the host, as `preprocess` does on the device."""

from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    import jax

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_ArrayT = TypeVar("_ArrayT", np.ndarray, "jax.Array")


class Fit(NamedTuple):
    """Resize to `side` x `side`: the whole image or, if `square`, its central square."""

    side: int
    interpolation: str = "bilinear"
    square: bool = False


def central(images: _ArrayT, side: int) -> _ArrayT:
    """[..., H, W, C] -> the central window [..., side, side, C]."""
    top, left = ((length - side) // 2 for length in images.shape[-3:-1])
    return images[..., top : top + side, left : left + side, :]


def resized(pixels: np.ndarray, fit: Fit) -> np.ndarray:
    """[H, W, 3] -> [side, side, 3]. Floats are not rounded, so they match the device's resize."""
    if fit.square:
        pixels = central(pixels, min(pixels.shape[:2]))
    planes = [pixels] if pixels.dtype == np.uint8 else np.moveaxis(pixels, 2, 0)
    size, how = (fit.side, fit.side), _FILTERS[fit.interpolation]
    return np.dstack([np.asarray(Image.fromarray(plane).resize(size, how)) for plane in planes])
