"""What every reader hands to the converter."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_dp.errors import InputError

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


class Chunk(NamedTuple):
    """Some rows of one split.

    Attributes:
        split: one of `SPLITS`.
        x: encoded image files, uint8 images [N, H, W, 1 or 3], or features [N, D].
        y: a label per row (integer or text), a list of labels per row, or a 0/1 matrix [N, K].
        where: a row of this chunk -> its place in the user's files, for messages.
        client: a user id per row.
        coarse: a coarse label per row, for the Pachinko partition.
    """

    split: str
    x: np.ndarray | list[bytes]
    y: np.ndarray | list[Any]
    where: Callable[[int], str]
    client: Sequence[Any] | np.ndarray | None = None
    coarse: Sequence[Any] | np.ndarray | None = None


class Row(NamedTuple):
    """One example, for readers that go row by row. The fields are those of a `Chunk`."""

    split: str
    x: np.ndarray | bytes
    y: Any
    where: str
    client: Any = None
    coarse: Any = None


class Source(NamedTuple):
    """A data set as a stream. `class_names` is given where the format declares its classes."""

    name: str
    chunks: Iterable[Chunk]
    class_names: Sequence[str] | None = None
    rows: int | None = None


class Columns(NamedTuple):
    """The columns that the user named (an empty name is detected), and how cells list labels."""

    input: str = ""
    label: str = ""
    client: str = ""
    separators: str = "|;,"


def chunked(rows: Iterable[Row], max_rows: int = 256, max_bytes: int = 2**26) -> Iterator[Chunk]:
    """Gathers rows into chunks, keeping their order within each split."""
    pending: list[Row] = []
    size = 0
    for row in itertools.chain(rows, [None]):
        if row is not None:
            pending.append(row)
            size += memoryview(row.x).nbytes  # type: ignore[arg-type]
        if row is None or len(pending) >= max_rows or size >= max_bytes:
            by_split = operator.attrgetter("split")
            for split, part in itertools.groupby(sorted(pending, key=by_split), by_split):
                _, x, y, where, client, coarse = map(list, zip(*part, strict=True))
                yield Chunk(
                    split,
                    x if isinstance(x[0], bytes) else _stacked(x, where),
                    np.stack(y) if isinstance(y[0], np.ndarray) else y,
                    where.__getitem__,
                    *(None if ids[0] is None else ids for ids in (client, coarse)),
                )
            pending, size = [], 0


def _stacked(arrays: list[np.ndarray], places: list[str]) -> np.ndarray:
    for array, place in zip(arrays, places, strict=True):
        if array.shape != arrays[0].shape:
            raise InputError(f"{place}: the shape is {array.shape}, not {arrays[0].shape}.")
    return np.stack(arrays)


def split_named(text: str) -> str | None:
    """The split that a word such as "Validation" stands for."""
    word = text.strip().lower()
    return next((split for split, words in _SPLIT_WORDS.items() if word in words), None)


def require_split(text: object, where: str) -> str:
    if split := split_named(str(text)):
        return split
    raise InputError(f"{where}: the split {text!r} is not train, val or test.")


def splits_mentioned(name: str) -> set[str]:
    """The splits that are words of a name such as "cifar-train-00000-of-00005"."""
    return {split for word in re.split(r"[^A-Za-z]+", name) if (split := split_named(word))}


def rows_of(name: object, first: int = 0) -> Callable[[int], str]:
    """A `Chunk.where` for the rows of a table, counted from 0."""
    return lambda row: f"{name}, row {first + row}"
