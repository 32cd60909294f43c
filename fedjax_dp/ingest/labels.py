"""Turns labels and ids, however they were saved, into indices."""

import collections
import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from fedjax_dp.data import spelling
from fedjax_dp.data.reading import FEW_USERS, flag
from fedjax_dp.data.store import Labels
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.ingest.table import Cell, Label, text_of

MAX_CLASSES = 100_000
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Numbering:
    """Numbers ids or labels in order of first appearance. "007" and "7" are two, "7.0" is "7"."""

    def __init__(self, what: str, merges_twins: bool = False) -> None:
        self.index: dict[str, int] = {}
        self._what, self._merges_twins, self._known = what, merges_twins, dict[Cell, int]()

    def __call__(self, value: Cell, where: str) -> int:
        if value not in self._known:
            text = self.text(value, where)
            text = spelling.skeleton(text) if self._merges_twins else text
            self._known[value] = self.index.setdefault(text, len(self.index))
        return self._known[value]

    def text(self, value: Cell | None, where: str) -> str:
        if isinstance(value, bytes):  # Binary ids, such as hashes, become hexadecimal.
            text = value.decode(errors="replace")
            value = value.hex() if "\ufffd" in text or _CONTROL.search(text) else text
        elif isinstance(value, float) and not (value.is_integer() and abs(value) <= 2**53):
            problem = f"the {self._what} {value} is not an exact whole number"
            raise InputError(f"{where}: {problem}. Save integers or text.")
        if is_blank(value):
            raise InputError(f"{where}: the {self._what} is missing.")
        text = str(int(value) if isinstance(value, float) else value).rstrip("\0").strip()
        if _CONTROL.search(text):  # An invisible character would split one user into two.
            raise InputError(f"{where}: the {self._what} {text!r} holds a control character.")
        return spelling.canonical(unicodedata.normalize("NFC", text))


def is_blank(cell: object) -> bool:
    return cell == b"" or not text_of(cell).rstrip("\0")


class LabelCollector:
    """Gathers the labels of all splits, since the classes are known only at the end.

    The format may have `declared` all the classes that occur. `data.classes` picks those to keep.
    """

    def __init__(self, declared: Sequence[str] | None, reading: Reading) -> None:
        self._reading, self._numbering = reading, Numbering("label")
        _check_count(len(declared or ()), "The data")
        names = [self._numbering.text(name, "The class names") for name in declared or ()]
        if len(set(names)) < len(names):  # ImageNet has two cranes. Their indices tell them apart.
            names = [f"{i} {name}" for i, name in enumerate(names)]
        self._declared = None if declared is None else names
        self._numbering.index = {name: i for i, name in enumerate(names)}
        self._rows: dict[str, list[tuple[int, ...]]] = collections.defaultdict(list)
        self._blank_rows: dict[str, list[str]] = collections.defaultdict(list)
        self._first_seen: dict[int, str] = {}
        self._types: set[bool] = set()  # Whether a row's label was a list.
        # By split: the users of the rows that have no label or several, and the first such row.
        self._irregular: dict[str, dict[object, str]] = collections.defaultdict(dict)
        self._chosen = _chosen_classes(reading)
        self._others: dict[int, str] = {}  # The labels outside `data.classes`, by their numbers.

    def add(self, split: str, y: Label, where: str, user: object) -> bool:
        """Takes a row's label. Returns False if a setting leaves the row out."""
        values: list = y.tolist() if isinstance(y, np.ndarray) else y if type(y) is list else [y]
        lacking = (is_blank(v) or (isinstance(v, int | float) and v < 0) for v in values)
        if split != "train" and not isinstance(y, list) and all(lacking):
            self._blank_rows[split].append(where)
            return True
        if isinstance(y, np.ndarray):
            if not {*values} <= {0, 1}:
                raise InputError(f"{where}: a label matrix may hold only 0 and 1.")
            values = np.flatnonzero(y).tolist()
        numbers = {self._number(value, where) for value in values}
        kept = tuple(number for number in numbers if number not in self._others)
        if numbers and not kept:
            return False
        if len(numbers) != 1:
            self._irregular[split].setdefault(user, where)
            if self._reading.config.multi_label is False:
                return False
        self._types.add(isinstance(y, list))
        self._rows[split].append(kept)
        return True

    def _number(self, value: Cell, where: str) -> int:
        if isinstance(value, int | float) and value < 0:
            raise InputError(
                f"{where}: the label {value} is negative, which usually means unlabelled. Remove "
                "such rows (in a table, with data.label_values), or number the classes from 0."
            )
        if self._declared is not None and isinstance(value, int | float):
            self._numbering.text(value, where)  # Refuses a fraction.
            if value >= (count := len(self._declared)):
                raise InputError(f"{where}: the label {value} is past the {count} classes.")
            value = self._declared[int(value)]
        number = self._numbering(value, where)
        if self._declared is not None and number >= len(self._declared):
            raise InputError(f"{where}: the label {value!r} is not a declared class.")
        if number not in self._first_seen:
            _check_count(number + 1, where)
            self._first_seen[number] = where
            if self._chosen and (name := self._numbering.text(value, where)) not in self._chosen:
                self._others[number] = name
        return number

    def finish(self) -> tuple[Labels, dict[str, np.ndarray]]:
        """Gives the classes, and each labelled split's y: indices [N], or packed multi-hot bits."""
        seen = list(self._numbering.index)
        if others := some(map(repr, self._others.values())):
            if not self._rows:
                raise InputError(f"data.classes names none of the data's labels, such as {others}.")
            self._reading.leave_out(f"the labels {others}", "data.classes does not name them")
        used = {split: {i for row in rows for i in row} for split, rows in self._rows.items()}
        trained = used.get("train", set())
        for split in sorted(used.keys() | self._blank_rows.keys()):
            unseen = (seen[i] for i in used.get(split, set()) - trained)
            known = used.get(split, set()) & trained or not all(map(spelling.means_nothing, unseen))
            if split not in used or (trained and not known):
                self._reading.leave_out(f"the {split} split", "it has no labels")
                used.pop(split, None)
            elif blank := self._blank_rows[split]:
                raise InputError(f"{blank[0]}: the label is missing or negative. Remove such rows.")
        kept = sorted(set[int]().union(*used.values()))
        untrained = [f"{seen[i]!r} ({self._first_seen[i]})" for i in kept if i not in trained]
        listed = [*self._chosen] or self._declared
        names = listed or _sorted_names([seen[i] for i in kept])
        position = {name: i for i, name in enumerate(names)}
        class_of: np.ndarray = np.array([position.get(name, -1) for name in seen], np.int32)
        multi_label = self._is_multi_label(used)
        columns = {s: class_of[[i for row in self._rows[s] for i in row]] for s in used}
        if multi_label:
            columns = {s: _packed(columns[s], self._rows[s], len(names)) for s in used}
        return Labels(names, multi_label, listed is not None, untrained), columns

    def _is_multi_label(self, splits: Iterable[str]) -> bool:
        """The setting says, or else a column of lists, or else the rows.

        A matrix with one 1 in each row is the one-hot form of single labels.
        """
        setting = self._reading.config.multi_label
        places = [where for split in splits for where in self._irregular[split].values()]
        if setting is False and places:
            what = f"the examples that do not have one label, such as {places[0]}"
            self._reading.leave_out(what, "data.multi_label is false")
        if setting is not None or self._types == {True}:
            return setting is not False
        multi_label = bool(places) or True in self._types
        if multi_label and len(self._irregular["train"]) < FEW_USERS:
            self._reading.object_to(
                f"Fewer than {FEW_USERS} training users have an example with several labels or "
                f"none ({some(places, 3) or 'a list of one'}), which makes everyone's data "
                "multi-label. Leave such examples out, or say that the data is multi-label.",
                *(flag("multi_label", answer) for answer in ("false", "true")),
                warns=False,
            )
        return multi_label


def _packed(labels: np.ndarray, rows: list[tuple[int, ...]], width: int) -> np.ndarray:
    """Gives the multi-hot bits [rows, width / 8] for the rows' `labels`, which lie end to end."""
    bits = np.zeros((len(rows), -(-width // 8)), np.uint8)
    row_of = np.repeat(np.arange(len(rows)), [*map(len, rows)])
    np.bitwise_or.at(bits, (row_of, labels // 8), (128 >> labels % 8).astype(np.uint8))
    return bits


def _check_count(classes: int, where: str) -> None:
    if classes > MAX_CLASSES:
        raise InputError(f"{where}: there are over {MAX_CLASSES:,} classes, which is the most.")


def _chosen_classes(reading: Reading) -> dict[str, None]:
    """Parses `data.classes`, into an ordered set."""
    spelled = Numbering("name").text
    with explained("data.classes is not one row of CSV", csv.Error):
        cells = next(csv.reader([reading.config.classes], skipinitialspace=True))
    _check_count(len(cells), "data.classes")
    names = dict.fromkeys(spelled(cell, "data.classes") for cell in cells)
    if len(names) < len(cells):
        raise InputError("data.classes names a class twice. Remove one.")
    return names


def _sorted_names(names: list[str]) -> list[str]:
    """Puts "2" before "10" if all names are numbers."""
    if all(name.isascii() and name.isdigit() for name in names):
        return sorted(names, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    return sorted(names)
