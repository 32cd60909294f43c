"""Images that are read where they lie, without a store: those to label, and public ones."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fedjax_dp.data import images
from fedjax_dp.data.images import Fit, resized
from fedjax_dp.data.rgb import Picture, Window
from fedjax_dp.errors import InputError, explained, log


class ImageFiles:
    """A column of image files or PIL images. They are resized as floats, as the device does it."""

    def __init__(
        self, items: Sequence[Path | Image.Image], fit: Fit, window: Window | None = None
    ) -> None:
        self._items, self._fit, self._window = items, fit, window
        self._read: dict[int, Picture] = {}  # Each with only its brightest pixel.
        self.shape = (len(items), fit.side, fit.side, 3)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pixels = [self._load(row) for row in rows.ravel()]
        return np.reshape(pixels, (*rows.shape, *self.shape[1:]))

    def check_losses(self, strict: bool = False) -> None:
        """Refuses the images that were read if many have lost their contrast or, `strict`, any."""
        losses = images.Losses(self._window, strict)
        for row in sorted(self._read):
            losses.add(self._read[row], self._name(row))
        for note in losses.check():
            log.warning("%s", note)

    def _name(self, row: int) -> str:
        return str(item) if isinstance(item := self._items[row], Path) else f"Input {row}"

    def _load(self, row: int) -> np.ndarray:
        item = self._items[row]
        source = images.read_file(item) if isinstance(item, Path) else item
        with explained(self._name(row), InputError, end="."):
            picture = images.picture(source, self._window, self._fit)
        self._read[row] = picture._replace(pixels=picture.pixels.max(keepdims=True))
        return resized(picture.pixels.astype(np.float32), self._fit)
