"""Turns labels, however they were saved, into class indices.

`read` gives a table's cells their meaning: a class, a list of them, or a 0/1 vector. The
`LabelCollector` then numbers the labels of any format.
"""

import collections
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import spelling
from fedjax_dp.data.reading import FEW_USERS, flag, objection
from fedjax_dp.data.store import Labels
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest.reading import SKIP, Reading, UnsuitedSetting
from fedjax_dp.ingest.table import Cell, Label, Table, text_of, truth

MAX_CLASSES = 100_000
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
# [...], (...) and {...}; NumPy's array([...], dtype=...), PyTorch's tensor([...]) and R's c(...).
_BRACKETED = re.compile(
    r"(?:array|tensor)\(\[(.*)\](?:,[^\]]*)?\)|\[(.*)\]|\{(.*)\}|(?:c|set)?\((.*)\)", re.S
)
_QUOTED = re.compile(r"""[bu]?'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_ESCAPE = re.compile(r"""\\(x[0-9a-f]{2}|u[0-9a-fA-F]{4}|[nrt'"\\])""")
_NUMPY_SCALAR = re.compile(r"""np\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
_LIKELY_SEPARATORS = " |;,+/&"
_Labels = tuple[Iterable[Label], Sequence[str] | None]


def kept_splits(table: Table, keys: list[str], splits: list[str], reading: Reading) -> list[str]:
    """Sets the split to `SKIP` where data.label_values says so, or a split has no labels."""
    if skipped := {v for v, meaning in reading.meanings("label_values").items() if meaning == SKIP}:
        rows = zip(*(table.columns[key].texts() for key in keys), strict=True)
        drop = [not skipped.isdisjoint(map(spelling.canonical, row)) for row in rows]
        reading.leave_out(f"{sum(drop):,} rows, whose labels data.label_values skips")
        splits = [SKIP if gone else split for split, gone in zip(splits, drop, strict=True)]
    if len(keys) > 1 or table.columns[keys[0]].kind != "values":
        return splits  # The collector finds those splits, but only after their inputs were read.
    pairs = set(zip(splits, map(text_of, _meant(table, keys[0], reading)), strict=True))
    classes = {text for split, text in pairs if split == "train" and text}
    labelled = {s for s, text in pairs if text in classes or not spelling.means_nothing(text)}
    bare = {s for s, _ in pairs if classes} - labelled - {SKIP}
    for split in sorted(bare):
        reading.leave_out(f"the {split} split", "it has no labels")
    return [SKIP if split in bare else split for split in splits]


def read(table: Table, keys: list[str], kept: list[bool], reading: Reading) -> _Labels:
    """Streams the label of each row that is `kept`, and gives the classes if they are declared."""

    def cells(key: str = keys[0]) -> Iterator[Any]:
        return itertools.compress(_meant(table, key, reading), kept)

    rows, column = itertools.compress(itertools.count(), kept), table.columns[keys[0]]
    if len(keys) > 1:
        reading.classes_from_rows = not reading.config.label_column  # As pandas' dummies are.
        texts = zip(rows, *(map(text_of, cells(key)) for key in keys), strict=True)
        return (_flags(table, keys, row, flags) for row, *flags in texts), keys
    typed = not table.images  # A manifest's cells are text, whichever file it came in.
    if column.origin == "place" or (typed and column.classes):
        return cells(), column.classes or None
    wheres = map(table.where, rows)
    if typed and column.kind in ("lists", "vectors"):
        if width := _vector_width(cells(), {0, 1}):
            return _vectors(cells(), width, wheres)
        if "fine_grained_labels" not in table.columns:
            return cells(), None
        reading.classes_from_rows = True
        seen = {name for cell in cells() for name in cell or ()} - {None}  # FLAIR's, of all splits.
        return cells(), sorted(seen) if seen and all(isinstance(n, str) for n in seen) else None
    values = [*cells()] if typed else [*map(text_of, cells())]
    distinct = [cell for cell in dict.fromkeys(values) if cell is not None]
    separators = reading.config.label_separators
    if not (separators and all(isinstance(cell, str) for cell in distinct)):
        return values, None
    if typed and separators == DataConfig.label_separators:
        separators = ""  # A list would have a type of its own, so a comma is part of a name.
    lists = {cell: _labels_in(cell.strip(), separators) for cell in distinct}
    declared = _chosen_classes(reading)
    lists |= {c: [c] for c in lists if unicodedata.normalize("NFC", c.strip()) in declared}
    if width := _vector_width(map(lists.get, values), {"0", "1"}):
        return _vectors(map(lists.get, values), width, wheres)
    if separators == DataConfig.label_separators and not reading.config.multi_label:
        _check_punctuation(table, lists, [*declared])
    return map(_one_or_several(lists, reading).get, values), None


def _meant(table: Table, key: str, reading: Reading) -> Iterable[Any]:
    """Streams a column's cells, with those that data.label_values names replaced."""
    column, meanings = table.columns[key], reading.meanings("label_values")
    if meanings and column.kind != "values":
        problem = f"{table.name}: {key!r} holds lists, so leave data.label_values empty."
        raise UnsuitedSetting(problem, "label_values")
    pairs = zip(column.cells(), map(spelling.canonical, column.texts()), strict=True)
    return (meanings.get(text, cell) for cell, text in pairs) if meanings else column.cells()


def _flags(table: Table, keys: list[str], row: int, texts: list[str]) -> np.ndarray:
    if None in (flags := [*map(truth, texts)]):
        key, text = keys[flags.index(None)], spelling.canonical(texts[flags.index(None)])
        problem = f"{table.where(row)}: the class column {key!r} holds {text!r}, not 0 or 1."
        answers = (flag("label_values", f"{text}={meaning}") for meaning in (0, 1, SKIP))
        raise table.question(f"{problem} Say what it means.", answers)
    return np.array(flags)


def _vector_width(lists: Iterable[list | None], bits: set) -> int:
    """Gives the width of the 0/1 vectors that the cells are, or 0 if they list classes.

    Most cells decide, and the others are then refused. So one odd cell cannot turn all the
    vectors into lists of the classes 0 and 1.
    """
    widths: collections.Counter[int] = collections.Counter()
    telling = False  # [0, 1] may be either.
    for cell in lists:
        if cell is None:
            continue
        is_vector = len(cell) > 1 and {*cell} <= bits
        widths[len(cell) if is_vector else 0] += 1
        telling = telling or (is_vector and cell != sorted(bits))
    width = max(widths, key=widths.__getitem__, default=0)
    return width if len(widths) == 1 or (telling and 2 * widths[width] > widths.total()) else 0


def _vectors(cells: Iterable[object], width: int, wheres: Iterable[str]) -> _Labels:
    def vector(cell: object, where: str) -> np.ndarray | None:
        if cell is None:
            return None
        if isinstance(cell, list) and len(cell) == width and {*cell} <= {0, 1, "0", "1"}:
            return np.array(cell, float)
        raise InputError(f"{where}: the label is not {width} values of 0 or 1, as the others are.")

    return map(vector, cells, wheres), [*map(str, range(width))]


def _one_or_several(lists: dict[str, list[str]], reading: Reading) -> dict[str, Label]:
    """Gives each cell its class, or its list. Beside lists, an empty cell means no class."""
    if several := next((cell for cell, names in lists.items() if len(names) > 1), None):
        how = f"with several in a cell such as {several[:60]!r} (see data.label_separators)"
        reading.note(label=f"{reading.described['label']}, {how}")
    else:
        _check_combinations(lists, reading)
    if several or reading.config.multi_label is not None:
        return {cell: names[0] if len(names) == 1 else names for cell, names in lists.items()}
    return {cell: "".join(names) for cell, names in lists.items()}


def _check_punctuation(table: Table, lists: dict[str, list[str]], declared: list[str]) -> None:
    """Asks whether cells such as "Pepper, bell" or "0,5" are one name, unless they are plain lists.

    In those, the parts mix freely, some last part also comes first in a cell, and each part beside
    a comma is also a label by itself.
    """
    homes = collections.defaultdict(set)  # The combinations in which each part occurs.
    for names in (*lists.values(), *([name] for name in declared)):
        for name in names:
            homes[name].add(frozenset(names))
    cells = [c for c in lists if len(lists[c]) > 1 and "|" not in c and not _BRACKETED.fullmatch(c)]
    cells = [cell for cell in cells if not declared or {*lists[cell]} & {*declared}]
    if not cells:
        return
    tied = [c for c in cells if sum(len(homes[name]) > 1 for name in lists[c]) < 2]
    alone = {name for name in homes if frozenset([name]) in homes[name]}
    odd = [cell for cell in cells if "," in cell and not {*lists[cell]} <= alone]
    qualified = (alone | {lists[c][0] for c in cells}).isdisjoint(lists[c][-1] for c in cells)
    decimal = all(re.fullmatch(r"-?\d+,\d+", cell.strip()) for cell in cells)
    if odd or qualified or decimal or 2 * len(tied) >= len(cells):
        problem = (
            f"{table.name}: {(odd or tied or cells)[0][:60]!r} may be one class or several labels. "
            "Leave its punctuation out of data.label_separators, or say that the data is "
            "multi-label."
        )
        answers = flag("label_separators", "|"), flag("multi_label", "true")
        raise InputError(objection(problem, *answers))


def _check_combinations(lists: dict[str, list[str]], reading: Reading) -> None:
    """Looks for classes that are combinations of several.

    Names like "sea lion" bring words of their own, and combinations reuse the same few. But so do
    "red car" and "blue bus", so that alone is only worth a warning.
    """
    classes = {name for names in lists.values() for name in names}
    in_lists = all(_BRACKETED.fullmatch(c) and not _QUOTED.search(c) for c in lists if c)
    for separator in _LIKELY_SEPARATORS:
        parts = {name: _split(name, separator) for name in sorted(classes)}
        joined = [name for name in parts if len(parts[name]) > 1]
        of_classes = [name for name in joined if all(part in classes for part in parts[name])]
        likely = of_classes or (joined and (in_lists or separator == "|"))
        if likely or 1 < len({part for name in joined for part in parts[name]}) <= len(joined):
            problem = (
                f"Labels such as {(of_classes or joined)[0]!r} look like several, and each "
                "combination counts as a class. To split them, set data.label_separators to "
                f"{separator!r}."
            )
            if likely and not reading.config.classes:
                reading.object_to(problem, *(flag("label_separators", s) for s in (separator, "")))
            else:
                reading.warn(problem)
            return


def _labels_in(cell: str, separators: str) -> list[str]:
    """Splits "cat|dog", or a list as some program printed it. No other cell has a say."""
    if match := _BRACKETED.fullmatch(cell):
        inside = _NUMPY_SCALAR.sub(r"\1", match[match.lastindex or 0])
        if not _QUOTED.sub("", inside).strip(f" \n,;{separators}"):
            names = (single or double for single, double in _QUOTED.findall(inside))
            return [_unescaped(name) for name in names if name]
        if len(flags := _split(inside.lower(), " \n,")) > 1 and {*flags} <= {"true", "false"}:
            return [str(int(flag == "true")) for flag in flags]
        if re.fullmatch(r"[\d\s.,;|-]+", inside):
            return _split(inside, " \n,;|")
        if not cell.startswith("(") or "," in inside:  # Otherwise a name, such as "(none)".
            return [name.strip("'\"") for name in _split(inside, f",{separators}")]
    return _split(cell, separators)


def _unescaped(name: str) -> str:
    """Undoes the escapes of Python and JSON. The latter writes an emoji as two halves."""
    name = _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), name)
    return name.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _split(text: str, separators: str) -> list[str]:
    parts = re.split(f"[{re.escape(separators)}]", text) if separators else [text]
    return [spelling.canonical(name) for part in parts if (name := part.strip())]


class Numbering:
    """Numbers ids or labels in order of first appearance. "007" and "7" are two, "7.0" is "7"."""

    def __init__(self, what: str) -> None:
        self.index: dict[str, int] = {}
        self._what, self._known, self.merges_twins = what, dict[Cell, int](), False

    def __call__(self, value: Cell, where: str) -> int:
        if value not in self._known:
            text = self.text(value, where)
            text = spelling.skeleton(text) if self.merges_twins else text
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


def _is_no_label(value: object) -> bool:
    return is_blank(value) or (isinstance(value, int | float) and value < 0)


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
        listed = y.tolist() if isinstance(y, np.ndarray) else y
        values: list = listed if isinstance(listed, list) else [listed]
        if split != "train" and not isinstance(y, list) and all(map(_is_no_label, values)):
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
    cells = reading.listed("classes")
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
