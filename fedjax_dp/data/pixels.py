"""The pixel cache: each image is decoded and resized once, when training first needs it.

    KEY/pixels.bin   uint8 [N, H, W, 3], with holes for the images that are not there yet
    KEY/stamps.bin   uint32 [N], a checksum of each image that is there, and otherwise 0

An image counts only if it matches its stamp. So the cache needs no lock and survives any crash:
what is missing or damaged is decoded again, to the same pixels. The files are never mapped: on a
full disk, touching a hole in a mapping kills the process.
"""

import contextlib
import os
import shutil
import weakref
import zlib
from pathlib import Path

import numpy as np
import PIL

from fedjax_dp import files
from fedjax_dp.arrays import aligned_empty
from fedjax_dp.data.columns import Column, EncodedImages
from fedjax_dp.errors import log

FORMAT_VERSION = 2
_SPARE_BYTES = 2**31  # The cache leaves this much of its disk free.


def cached(column: Column, digest: str) -> Column:
    """Puts the cache in front of a column of image files, whose content `digest` names."""
    if isinstance(column, EncodedImages):
        how = column.native or column.fit, column.window, PIL.__version__
        name = files.digest([FORMAT_VERSION, digest, how])[:32]
        with contextlib.suppress(OSError):  # Training needs no cache.
            return CachedPixels(column, files.cache_dir("pixels") / name)
    return column


class CachedPixels:
    """A column with the pixels of `images`. Threads and processes may fill it at the same time."""

    def __init__(self, images: Column, folder: Path) -> None:
        self.shape, self._images, self._folder = images.shape, images, folder
        files.private_dir(folder, ours=True)
        self._pixels, self._stamps = self._opened("pixels.bin"), self._opened("stamps.bin")
        self._checked = np.zeros(self.shape[0], bool)
        self._has_room = True

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        wanted, missing = rows.ravel(), np.ones(rows.size, bool)
        pixels = aligned_empty((rows.size, *self.shape[1:]), np.uint8)
        for i, row in enumerate(wanted.tolist()):
            missing[i] = not self._read(row, pixels[i])
        if missing.any():
            pixels[missing] = decoded = self._images[wanted[missing]]
            self._keep(wanted[missing], decoded)
        return pixels.reshape(*rows.shape, *self.shape[1:])

    def _opened(self, name: str) -> int:
        descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _read(self, row: int, image: np.ndarray) -> bool:
        """Fills `image` from the files, and tells whether it was there."""
        if os.preadv(self._pixels, [image.data], row * image.nbytes) < image.nbytes:
            return False
        if not self._checked[row]:
            stamp = int.from_bytes(os.pread(self._stamps, 4, 4 * row), "little")
            self._checked[row] = stamp == _stamp(image)
        return bool(self._checked[row])

    def _keep(self, rows: np.ndarray, pixels: np.ndarray) -> None:
        if not self._has_room:
            return
        try:
            if shutil.disk_usage(self._folder).free < _SPARE_BYTES + pixels.nbytes:
                raise OSError("its disk is nearly full")
            for row, image in zip(rows.tolist(), pixels, strict=True):
                os.pwrite(self._pixels, image.data, row * image.nbytes)
                os.pwrite(self._stamps, _stamp(image).to_bytes(4, "little"), 4 * row)
        except OSError as error:
            self._has_room = False
            log.warning("Further images are decoded at each use. The cache is full: %s.", error)


def _stamp(image: np.ndarray) -> int:
    return zlib.crc32(image.data) | 1
