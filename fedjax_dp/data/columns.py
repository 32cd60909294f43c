"""Columns on disk that are indexed like arrays."""

import dataclasses
from pathlib import Path
from typing import Protocol

import numpy as np

from fedjax_dp.data import images
from fedjax_dp.data.images import Fit
from fedjax_dp.data.rgb import Window


class Column(Protocol):
    """`column[rows]`, for an integer array of any shape, is an array [*rows.shape, *shape[1:]]."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedImages:
    """Image files laid end to end: image i is bytes `offsets[i]:offsets[i + 1]` of `file`.

    If all images are small and have one shape [H, W, 3], that is `native`, and they are returned in
    it. Otherwise `fit` resizes them as they are decoded. The file is read, not mapped, so it never
    counts as resident memory.
    """

    file: Path
    offsets: np.ndarray
    native: tuple[int, ...] = ()
    fit: Fit = Fit(224)  # noqa: RUF009
    window: Window | None = None
    claim: object = None  # Keeps the file from being removed for as long as this column lives.

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.offsets) - 1, *(self.native or (self.fit.side, self.fit.side, 3)))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(rows, return_inverse=True)  # Padding repeats rows.
        pixels = np.empty((len(distinct), *self.shape[1:]), np.uint8)
        with self.file.open("rb", buffering=0) as file:
            for i, row in enumerate(distinct):
                file.seek(self.offsets[row])
                content = file.read(self.offsets[row + 1] - self.offsets[row])
                pixels[i] = images.decode(content, None if self.native else self.fit, self.window)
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


@dataclasses.dataclass(frozen=True, eq=False)
class Reindexed:
    """Row i is row `index[i]` of `column`."""

    column: Column
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.index), *self.column.shape[1:])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.column[self.index[rows]]


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """The rows of several matrices [N, ...], end to end."""

    parts: list[np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts[0]), sum(part.shape[1] for part in self.parts))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([part[rows] for part in self.parts], axis=-1)


def fitted(column: Column, fit: Fit) -> Column:
    """Sets how encoded images are brought to one size. Arrays are resized on the device."""
    return dataclasses.replace(column, fit=fit) if isinstance(column, EncodedImages) else column
