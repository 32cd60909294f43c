"""What every reader hands to the converter."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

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


class Source(NamedTuple):
    """A data set as a stream. `class_names` is given where the format declares its classes."""

    name: str
    chunks: Iterable[Chunk]
    class_names: Sequence[str] | None = None
    rows: int | None = None


class Columns(NamedTuple):
    """The columns that the user named. An empty name is detected."""

    input: str = ""
    label: str = ""
    client: str = ""


def split_named(text: str) -> str | None:
    """The split that a word such as "Validation" stands for."""
    word = text.strip().lower()
    return next((split for split, words in _SPLIT_WORDS.items() if word in words), None)


def splits_mentioned(name: str) -> set[str]:
    """The splits that are words of a name such as "cifar-train-00000-of-00005"."""
    return {split for word in re.split(r"[^A-Za-z]+", name) if (split := split_named(word))}


def rows_of(name: object, first: int = 0) -> Callable[[int], str]:
    """A `Chunk.where` for the rows of a table, counted from 0."""
    return lambda row: f"{name}, row {first + row}"
