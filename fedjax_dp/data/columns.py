"""Columns on disk that are indexed like arrays."""

import dataclasses
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fedjax_dp.data import images


class Column(Protocol):
    """`column[rows]`, for an integer array of any shape, is an array [*rows.shape, *shape[1:]]."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedImages:
    """Image files laid end to end: image i is bytes `offsets[i]:offsets[i + 1]` of `file`.

    They differ in size, so they are brought to `side` x `side` as they are decoded. The file is
    read, not mapped, so that it never counts as resident memory.
    """

    file: Path
    offsets: np.ndarray
    side: int = 224
    interpolation: str = "bilinear"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.offsets) - 1, self.side, self.side, 3)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(rows, return_inverse=True)  # Padding repeats rows.
        pixels = np.empty((len(distinct), *self.shape[1:]), np.uint8)
        with self.file.open("rb", buffering=0) as file:
            for i, row in enumerate(distinct):
                file.seek(self.offsets[row])
                content = file.read(self.offsets[row + 1] - self.offsets[row])
                pixels[i] = images.decode(content, self.side, self.interpolation)
        return pixels[inverse.reshape(rows.shape)]


@dataclasses.dataclass(frozen=True, eq=False)
class MultiHot:
    """A 0/1 matrix [N, width], kept as bits."""

    bits: np.ndarray
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.bits), self.width)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.unpackbits(self.bits[rows], axis=-1, count=self.width)


def decoded_at(column: Column, side: int, interpolation: str) -> Column:
    """Sets the size at which encoded images arrive. Other columns are resized on the device."""
    if isinstance(column, EncodedImages):
        return dataclasses.replace(column, side=side, interpolation=interpolation)
    return column
