"""Gives the cells of a table's label columns their meaning: a class, a list, or a 0/1 vector."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import spelling
from fedjax_dp.data.reading import flag
from fedjax_dp.errors import InputError
from fedjax_dp.ingest.reading import SKIP, Reading
from fedjax_dp.ingest.table import Label, Table, text_of, truth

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
        return splits  # `labels` finds those splits, but only after their inputs were read.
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
        texts = zip(rows, *(map(text_of, cells(key)) for key in keys), strict=True)
        return (_flags(table, keys, row, flags) for row, *flags in texts), keys
    typed = not table.images  # A manifest's cells are text, whichever file it came in.
    if column.origin == "place" or (typed and column.classes):
        return cells(), column.classes or None
    wheres = map(table.where, rows)
    if typed and column.kind in ("lists", "vectors"):
        if width := _vector_width((cell for cell in cells() if cell is not None), {0, 1}):
            vectors = map(_vector, cells(), itertools.repeat(width), wheres)
            return vectors, [*map(str, range(width))]
        is_flair = "fine_grained_labels" in table.columns  # Its classes are those of all splits.
        seen = {name for cell in cells() for name in cell or ()} - {None} if is_flair else set()
        return cells(), sorted(seen) if seen and all(isinstance(n, str) for n in seen) else None
    values = [*cells()] if typed else [*map(text_of, cells())]
    distinct = [cell for cell in dict.fromkeys(values) if cell is not None]
    separators = reading.config.label_separators
    if not (separators and all(isinstance(cell, str) for cell in distinct)):
        return values, None
    if typed and separators == DataConfig.label_separators:
        separators = ""  # A list would have a type of its own, so a comma is part of a name.
    lists = {cell: _labels_in(cell.strip(), separators) for cell in distinct}
    if width := _vector_width((lists[cell] for cell in values if cell is not None), {"0", "1"}):
        vectors = map(_vector, map(lists.get, values), itertools.repeat(width), wheres)
        return vectors, [*map(str, range(width))]
    return map(_one_or_several(lists, reading).get, values), None


def _meant(table: Table, key: str, reading: Reading) -> Iterable[Any]:
    """Streams a column's cells, with those that data.label_values names replaced."""
    column, meanings = table.columns[key], reading.meanings("label_values")
    if meanings and column.kind != "values":
        raise InputError(f"{table.name}: {key!r} holds lists, so leave data.label_values empty.")
    pairs = zip(column.cells(), map(spelling.canonical, column.texts()), strict=True)
    return (meanings.get(text, cell) for cell, text in pairs) if meanings else column.cells()


def _flags(table: Table, keys: list[str], row: int, texts: list[str]) -> np.ndarray:
    if None in (flags := [*map(truth, texts)]):
        key, text = keys[flags.index(None)], spelling.canonical(texts[flags.index(None)])
        problem = f"{table.where(row)}: the class column {key!r} holds {text!r}, not 0 or 1."
        answers = (flag("label_values", f"{text}={meaning}") for meaning in (0, 1, SKIP))
        raise InputError(table.question(f"{problem} Say what it means.", answers))
    return np.array(flags)


def _vector_width(lists: Iterable[list], bits: set) -> int:
    """Gives the width of the 0/1 vectors that the cells are, or 0 if they list classes.

    Most cells decide, and the others are then refused. So one odd cell cannot turn all the
    vectors into lists of the classes 0 and 1.
    """
    widths: collections.Counter[int] = collections.Counter()
    telling = False  # [0, 1] may be either.
    for cell in lists:
        is_vector = len(cell) > 1 and {*cell} <= bits
        widths[len(cell) if is_vector else 0] += 1
        telling = telling or (is_vector and cell != sorted(bits))
    width = max(widths, key=widths.__getitem__, default=0)
    return width if len(widths) == 1 or (telling and 2 * widths[width] > widths.total()) else 0


def _vector(cell: object, width: int, where: str) -> np.ndarray | None:
    if cell is None:
        return None
    if not isinstance(cell, list) or len(cell) != width or not {*cell} <= {0, 1, "0", "1"}:
        raise InputError(f"{where}: the label is not {width} values of 0 or 1, as the others are.")
    return np.array(cell, float)


def _one_or_several(lists: dict[str, list[str]], reading: Reading) -> dict[str, Label]:
    """Gives each cell its class, or its list. Beside lists, an empty cell means no class."""
    if several := next((cell for cell, names in lists.items() if len(names) > 1), None):
        how = f"with several in a cell such as {several[:60]!r} (see data.label_separators)"
        reading.note(label=f"{reading.found['label']}, {how}")
    else:
        _check_combinations(lists, reading)
    if several or reading.config.multi_label is not None:
        return {cell: names[0] if len(names) == 1 else names for cell, names in lists.items()}
    return {cell: "".join(names) for cell, names in lists.items()}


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
