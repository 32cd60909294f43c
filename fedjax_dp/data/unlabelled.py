"""Inputs to predict on: image files, folders of them, or an array."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_dp import files
from fedjax_dp.data import images
from fedjax_dp.data.readers import folders
from fedjax_dp.data.resizing import Fit, resized
from fedjax_dp.errors import InputError, explained


def read_inputs(inputs: object) -> tuple[Sequence[str | int], Any]:
    """Each input's path or index, and image paths, uint8 [N, H, W, C] or float32 [N, D]."""
    if not hasattr(inputs, "shape"):
        given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        if not isinstance(given, Sequence) or not all(
            isinstance(p, str | os.PathLike) for p in given
        ):
            raise InputError("The inputs must be paths, or one NumPy array that holds a batch.")
        paths = [files.user_path(path) for path in given]
        if [path.suffix for path in paths] != [".npy"]:
            found = [file for path in paths for file in _image_files(path)]
            if not found:
                raise InputError("There are no images to label.")
            return [str(path) for path in found], found
        with explained(f"{paths[0]} is not a complete .npy file", OSError, ValueError):
            inputs = np.lib.format.open_memmap(paths[0], "r")
    x = np.asarray(inputs)
    if x.ndim < 2 or x.size == 0 or x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise InputError(f"The inputs must be a batch of finite numbers, not {x.dtype} {x.shape}.")
    if x.ndim == 3 and x.shape[2] in (1, 3, 4):
        raise InputError(f"The array {x.shape} looks like one image. Pass a batch: image[None].")
    indices = list(range(len(x)))
    if x.ndim == 2:
        return indices, x.astype(np.float32)
    pixels = images.channels_last(x, "The array")
    return indices, images.to_uint8(pixels, images.pixel_scale([x], "The array"))


def _image_files(path: Path) -> list[Path]:
    return folders.images_among(folders.visible_files(path)) if path.is_dir() else [path]


class ImageFiles:
    """A column of image files. They are resized as floats, to match the device's resizing."""

    def __init__(self, paths: list[Path], fit: Fit) -> None:
        self._paths, self._fit = paths, fit
        self.shape = (len(paths), fit.side, fit.side, 3)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pixels = [self._load(self._paths[row]) for row in rows.ravel()]
        return np.reshape(pixels, (*rows.shape, *self.shape[1:]))

    def _load(self, path: Path) -> np.ndarray:
        content = images.read_file(path)
        with explained(str(path), InputError, end="."):
            return resized(images.decode(content).astype(np.float32), self._fit)
