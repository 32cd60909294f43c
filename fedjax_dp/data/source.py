"""What every reader hands to the converter."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_dp.errors import InputError

SPLITS = ("train", "val", "test")
_CHUNK_ROWS, _CHUNK_BYTES = 256, 2**26
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
_HELD_OUT_WORDS = {*_SPLIT_WORDS["val"], *_SPLIT_WORDS["test"], "eval", "evaluation", "holdout"}
_GLUED_ON = re.compile("^(is|my)(?=.)|(?<=.)(set|data|split|labels|images)$")

Cell = str | bytes | int | float  # One label or id, as the user's file holds it.
Label = Cell | Sequence[Cell] | np.ndarray  # A class, a list of classes, or a 0/1 vector [K].
Where = Callable[[int], str]  # A row of a chunk -> its place in the user's files, for messages.


class Chunk(NamedTuple):
    """Some rows of one split.

    Attributes:
        split: one of `SPLITS`.
        x: encoded image files, uint8 images [N, H, W, 1 or 3], or features [N, D].
        y: a label per row (integer or text), a list of labels per row, or a 0/1 matrix [N, K].
        client: a user id per row.
        coarse: a coarse label per row, for the Pachinko partition.
    """

    split: str
    x: np.ndarray | list[bytes]
    y: np.ndarray | list[Label]
    where: Where
    client: Sequence[Cell | None] | np.ndarray | None = None
    coarse: Sequence[Cell | None] | np.ndarray | None = None


class Example(NamedTuple):
    """One example, for readers that go row by row. Each field is one row of a `Chunk`'s."""

    split: str
    x: np.ndarray | bytes
    y: Label
    where: str
    client: Cell | None = None
    coarse: Cell | None = None


class Source(NamedTuple):
    """A data set as a stream. `class_names` is given where the format declares its classes."""

    name: str
    chunks: Iterable[Chunk]
    class_names: Sequence[str] | None = None
    rows: int | None = None


class Columns(NamedTuple):
    """How to read the data.

    Attributes:
        input, label, client: the columns that the user named. An empty name is detected.
        separators: the characters between several labels in a cell.
        bit_depth: the significant bits of 16-bit images, or 0 for all.
        format_1: leave out the rules that would give a run of that format other data than it had.
    """

    input: str = ""
    label: str = ""
    client: str = ""
    separators: str = "|;,"
    bit_depth: int = 0
    format_1: bool = False


def chunked(examples: Iterable[Example]) -> Iterator[Chunk]:
    """Gathers examples into chunks, keeping their order within each split."""
    pending: list[Example] = []
    size = 0
    for example in examples:
        pending.append(example)
        size += memoryview(example.x).nbytes  # type: ignore[arg-type]
        if len(pending) >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield from _chunk_per_split(pending)
            pending, size = [], 0
    yield from _chunk_per_split(pending)


def _chunk_per_split(examples: list[Example]) -> Iterator[Chunk]:
    for split in sorted({example.split for example in examples}):
        members = (example for example in examples if example.split == split)
        _, x, y, places, client, coarse = map(list, zip(*members, strict=True))
        inputs = x if isinstance(x[0], bytes) else _stacked(x, places)
        labels = np.stack(y) if isinstance(y[0], np.ndarray) else y
        optional = (None if all(each is None for each in ids) else ids for ids in (client, coarse))
        yield Chunk(split, inputs, labels, places.__getitem__, *optional)


def _stacked(arrays: list[np.ndarray], places: list[str]) -> np.ndarray:
    for array, place in zip(arrays, places, strict=True):
        if array.shape != arrays[0].shape:
            raise InputError(f"{place}: the shape is {array.shape}, not {arrays[0].shape}.")
    return np.stack(arrays)


def is_missing(cell: object) -> bool:
    """Whether a cell is None, or one of the values that NumPy and pandas put in an empty one."""
    if isinstance(cell, float | np.floating):
        return bool(np.isnan(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def text_of(cell: object) -> str:
    """A cell as a CSV file would hold it."""
    cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
    return "" if is_missing(cell) else str(cell).strip()


def split_named(text: str) -> str | None:
    """The split that a word such as "Validation" stands for."""
    word = text.strip().lower()
    return next((split for split, words in _SPLIT_WORDS.items() if word in words), None)


def require_split(text: object, where: str, column: str = "") -> str:
    if split := split_named(str(text)):
        return split
    fix = f" Correct it, or remove the column {column!r} if it is not the split." if column else ""
    raise InputError(f"{where}: the split {text!r} is not train, val or test.{fix}")


def splits_mentioned(name: str) -> set[str]:
    """The splits that are words of a name such as "cifar-train-00000-of-00005"."""
    return {split for word in words_of(name) if (split := split_named(word))}


def split_in(path: Path, root: Path) -> str | None:
    """From a file's name or, failing that, from the nearest folder below `root`."""
    return _first_split(_names_in(path, root))


def splits_in(paths: Sequence[Path], root: Path, format_1: bool) -> dict[Path, str | None]:
    """`split_in` for the files of one data set.

    Names such as "testdata" count only beside one for training, since a lone one is a sample.
    """
    strict = {path: split_in(path, root) for path in paths}
    loose = {
        path: strict[path] or _first_split(map(unglued, _names_in(path, root))) for path in paths
    }
    found = set(loose.values()) - {None}
    return loose if "train" in found and len(found) > 1 and not format_1 else strict


def _names_in(path: Path, root: Path) -> tuple[str, ...]:
    return (path.stem, *reversed(path.relative_to(root).parts[:-1]))


def _first_split(names: Iterable[str]) -> str | None:
    return next((min(found) for found in map(splits_mentioned, names) if len(found) == 1), None)


def unglued(name: str) -> str:
    """Sets the split's word apart in a name such as "testset", "mytest" or "TestFiles"."""
    words = words_of(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))
    return re.sub("h[oe]ld ?out", "holdout", " ".join(_GLUED_ON.sub("", word) for word in words))


def hints_held_out(name: str) -> bool:
    """Whether a name suggests rows that are not for training, even if it is no split's."""
    return not _HELD_OUT_WORDS.isdisjoint(unglued(name).split())


def names_no_labels(name: str) -> bool:
    return bool({"unlabeled", "unlabelled", "unsupervised"}.intersection(words_of(name)))


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Za-z]+", name)]


def rows_of(name: object, first: int = 0) -> Where:
    """A `Chunk.where` for the rows of a table, counted from 0."""
    return lambda row: f"{name}, row {first + row}"
