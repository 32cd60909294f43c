"""Labels and ids, however they were saved -> indices."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_dp.data import spelling
from fedjax_dp.data.source import Cell, Label, Where, is_missing
from fedjax_dp.errors import InputError

MAX_CLASSES = 100_000
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Labels(NamedTuple):
    """A data set's classes.

    Attributes:
        declared: whether the format lists its classes, so that they are not just the labels seen.
        untrained: the labels that occur outside the training split only, and where each first does.
    """

    names: list[str]
    multi_label: bool
    declared: bool
    untrained: list[str]


def as_text(
    values: Sequence[object] | np.ndarray, what: str, where: Where, verbatim: bool = False
) -> list[str]:
    """Ids or labels as text. "007", "7" and "NA" are three; "7.0" is "7" unless `verbatim`."""
    texts = []
    for row, value in enumerate(values.tolist() if isinstance(values, np.ndarray) else values):
        if isinstance(value, bytes):
            value = _bytes_as_text(value)
        elif isinstance(value, float):
            if not (value.is_integer() and abs(value) <= 2**53):
                raise InputError(
                    f"{where(row)}: the {what} {value} is not an exact whole number. "
                    "Save integers or text."
                )
            value = int(value)
        text = "" if value is None else str(value).rstrip("\0").strip()
        text = unicodedata.normalize("NFC", text)
        if not text:
            raise InputError(f"{where(row)}: the {what} is missing.")
        if _CONTROL.search(text):  # An invisible character would split one user into two.
            raise InputError(f"{where(row)}: the {what} {text!r} holds a control character.")
        texts.append(text if verbatim else spelling.canonical(text))
    return texts


def is_blank(cell: object) -> bool:
    """Whether `as_text` finds no value in a cell."""
    cell = _bytes_as_text(cell) if isinstance(cell, bytes) else cell
    return is_missing(cell) or (isinstance(cell, str) and not cell.rstrip("\0").strip())


def _bytes_as_text(value: bytes) -> str:
    """Binary ids, such as hashes, become hexadecimal."""
    text = value.decode(errors="replace")
    return value.hex() if "\ufffd" in text or _CONTROL.search(text) else text


class Numbering:
    """Numbers texts in order of first appearance."""

    def __init__(self) -> None:
        self.index: dict[str, int] = {}

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([self.index.setdefault(t, len(self.index)) for t in texts], np.int32)


class _RowLabels(NamedTuple):
    """Row `rows[i]` of a split has the label `labels[i]`."""

    rows: np.ndarray
    labels: np.ndarray


class LabelCollector:
    """Gathers the labels of all splits, since the classes are known only at the end."""

    def __init__(self, declared: Sequence[str] | None, verbatim: bool) -> None:
        self._verbatim = verbatim
        self._declared = (
            None if declared is None else as_text(declared, "class name", str, verbatim)
        )
        if self._declared and len(set(self._declared)) < len(self._declared):
            # Two classes may share a name (ImageNet has two cranes); their indices tell them apart.
            self._declared = [f"{i} {name}" for i, name in enumerate(self._declared)]
        self._numbering = Numbering()
        self._numbering(self._declared or [])
        self._pairs: dict[str, list[_RowLabels]] = {}
        self._has_lists = False
        self._sizes: dict[str, int] = {}
        self._first_seen: dict[int, str] = {}

    def add(self, split: str, y: np.ndarray | list[Label], where: Where) -> None:
        rows, values = _rows_and_values(y, where)
        self._has_lists |= isinstance(y[0], list)

        def place(i: int) -> str:
            return where(rows[i])

        labels = self._numbering(self._names(values, place))
        if len(self._numbering.index) > MAX_CLASSES:
            raise InputError(f"{where(0)}: there are over {MAX_CLASSES:,} different labels.")
        for label, i in zip(*np.unique(labels, return_index=True), strict=True):
            self._first_seen.setdefault(label, place(i))
        start = self._sizes.get(split, 0)
        self._pairs.setdefault(split, []).append(_RowLabels(start + rows, labels))
        self._sizes[split] = start + len(y)

    def _names(self, values: list[Cell], where: Where) -> list[str]:
        names = as_text(values, "label", where, self._verbatim)
        for i, value in enumerate(values):
            if isinstance(value, str | bytes):
                if self._declared is not None and names[i] not in self._numbering.index:
                    raise InputError(f"{where(i)}: the label {names[i]!r} is not a declared class.")
            elif value < 0:
                raise InputError(
                    f"{where(i)}: the label {value} is negative, which usually means unlabelled. "
                    "Remove such rows, or number the classes from 0."
                )
            elif self._declared is not None:
                if value >= (count := len(self._declared)):
                    raise InputError(f"{where(i)}: the label {value} is past the {count} classes.")
                names[i] = self._declared[int(value)]
        return names

    def drop_unlabelled(self) -> list[str]:
        """Forgets the held-out splits with no labels, or only with new ones such as "unknown"."""
        seen = list(self._numbering.index)
        used = {
            split: set(np.unique(np.concatenate([part.labels for part in parts])).tolist())
            for split, parts in self._pairs.items()
        }
        trained = used.get("train", set())
        bare = [
            split
            for split, own in used.items()
            if trained and not own & trained and all(spelling.means_nothing(seen[i]) for i in own)
        ]
        for split in bare:
            del self._pairs[split], self._sizes[split], used[split]
        kept = set().union(*used.values())
        self._first_seen = {i: at for i, at in self._first_seen.items() if i in kept}
        return bare

    def finish(self) -> tuple[Labels, dict[str, np.ndarray]]:
        """The classes, and each split's y: indices [N], or multi-hot bits [N, ceil(K / 8)]."""
        pairs = {
            split: _RowLabels(*map(np.concatenate, zip(*parts, strict=True)))
            for split, parts in self._pairs.items()
        }
        seen = list(self._numbering.index)
        trained = set(np.unique(pairs["train"].labels)) if "train" in pairs else set()
        first_seen = self._first_seen.items()
        untrained = [f"{seen[i]!r} ({at})" for i, at in first_seen if i not in trained]
        names = self._declared or _sorted_names([seen[i] for i in self._first_seen])
        position = {name: i for i, name in enumerate(names)}
        class_of = np.array([position.get(name, -1) for name in seen], np.int32)
        # A matrix with one 1 in each row is the one-hot form of single labels.
        multi_label = self._has_lists or any(
            not np.array_equal(p.rows, np.arange(self._sizes[split])) for split, p in pairs.items()
        )
        columns = {split: class_of[p.labels] for split, p in pairs.items()}
        if multi_label:
            for split, labels in columns.items():
                bits = np.zeros((self._sizes[split], -(-len(names) // 8)), np.uint8)
                masks = (128 >> labels % 8).astype(np.uint8)
                np.bitwise_or.at(bits, (pairs[split].rows, labels // 8), masks)
                columns[split] = bits
        return Labels(names, multi_label, self._declared is not None, untrained), columns


def _sorted_names(names: list[str]) -> list[str]:
    """Puts "2" before "10" if all names are numbers."""
    if all(name.isascii() and name.isdigit() for name in names):
        return sorted(names, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    return sorted(names)


def _rows_and_values(y: np.ndarray | list[Label], where: Where) -> tuple[np.ndarray, list[Cell]]:
    """Flattens any form of labels into pairs: row `rows[i]` has the label `values[i]`."""
    if isinstance(y, np.ndarray) and y.ndim == 2:
        if (wrong := np.flatnonzero(~np.isin(y, (0, 1)).all(axis=1))).size:
            raise InputError(f"{where(wrong[0])}: a label matrix may hold only 0 and 1.")
        rows, labels = np.nonzero(y)
        return rows, [*labels.tolist()]
    cells = y.tolist() if isinstance(y, np.ndarray) else y
    lists: list[list] = [[*dict.fromkeys(c)] if isinstance(c, list) else [c] for c in cells]
    rows = np.repeat(np.arange(len(lists)), [len(cell) for cell in lists])
    return rows, [value for cell in lists for value in cell]
