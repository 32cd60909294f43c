"""Inputs to predict on: image files, folders of them, PIL images, or an array."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedjax_dp import files, placeholders
from fedjax_dp.data import images, rgb
from fedjax_dp.data.rgb import Window
from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.ingest.image_files import is_image, visible_files

_ONE_INPUT = (str, os.PathLike, Image.Image)


def read_inputs(
    inputs: object, window: Window | None = None, strict: bool = False
) -> tuple[Sequence[str | int], Any]:
    """Gives each input's path or index, and images, uint8 [N, H, W, C] or float32 [N, D].

    If it is `strict`, no image of an array may lose its contrast.
    """
    if hasattr(inputs, "shape"):
        return _batch(np.asarray(inputs), window, strict)
    given = [inputs] if isinstance(inputs, _ONE_INPUT) else inputs
    if not isinstance(given, Sequence) or not all(isinstance(i, _ONE_INPUT) for i in given):
        raise InputError("The inputs must be paths, PIL images, or one NumPy array of a batch.")
    items = [i if isinstance(i, Image.Image) else files.user_path(i) for i in given]
    if len(items) == 1 and isinstance(path := items[0], Path) and path.suffix == ".npy":
        placeholders.refuse(path)
        with explained(f"{path} is not a complete .npy file", OSError, ValueError):
            mapped = np.lib.format.open_memmap(path, "r")
        return _batch(np.asarray(mapped), window, strict)
    pictures = [image for item in items for image in _images_in(item)]
    if not pictures:
        raise InputError("There are no images to label.")
    return [str(f) if isinstance(f, Path) else i for i, f in enumerate(pictures)], pictures


def _batch(x: np.ndarray, window: Window | None, strict: bool) -> tuple[list[int], np.ndarray]:
    if x.ndim < 2 or x.size == 0 or x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise InputError(f"The inputs must be a batch of finite numbers, not {x.dtype} {x.shape}.")
    if x.ndim == 3 and (x.shape[2] in (1, 3, 4) or x.shape[0] in (3, 4)):
        raise InputError(
            f"The array {x.shape} looks like one image with its channels. Pass a batch: "
            f"image[None] for one image, or images[..., None] for {len(x)} grey ones."
        )
    indices = list(range(len(x)))
    if x.ndim == 2:
        return indices, x.astype(np.float32)
    if x.dtype == np.uint8:  # A file stays mapped.
        return indices, images.channels_last(x, "The array")
    pixels = np.stack([*images.array_inputs(x, "The array", window)])
    if strict and (x.dtype.kind == "f" or rgb.is_windowed(x, window)):
        for row, values in enumerate(images.channels_last(x, "The array")):
            if loss := rgb.lost_contrast(values, pixels[row], window):
                problem = f"The contrast of row {row} is lost, as {loss}"
                raise InputError(f"{problem}. Pass --window=LOW,HIGH for these images.")
    return indices, pixels


def _images_in(item: Path | Image.Image) -> Sequence[Path | Image.Image]:
    if not (isinstance(item, Path) and item.is_dir()):
        return [item]
    paths = visible_files(item)
    if others := [path for path in paths if not is_image(path)]:
        log.warning("Not used, since the name is not an image's: %s.", some(others))
    return [Path(path) for path in paths if is_image(path)]
