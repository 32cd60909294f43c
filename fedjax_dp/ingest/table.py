"""A table of named columns, which is all that a reader makes of its format."""

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedjax_dp.data.reading import objection
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import names

FEW_VALUES, SAMPLE_ROWS = 12, 20
_MANY_VALUES, _LONGEST_VALUE = 2000, 100
_SHOWN_COLUMNS, _SHOWN_LETTERS = 40, 40
_TRUTH = dict.fromkeys(("true", "t", "yes", "y"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", ""), False)

Cell = str | bytes | int | float  # One label or id, as the user's file holds it.
Label = Cell | Sequence[Cell] | np.ndarray | None  # A class, a list of them, or a 0/1 vector [K].
Where = Callable[[int], str]  # Gives a row's place in the user's files, for messages.
Place = tuple[str, ...]  # The folders between the data set's root and a file.
Kind = Literal["values", "lists", "vectors", "images", "bytes", "nested cells", "two columns"]


@dataclasses.dataclass(eq=False)
class Column:
    """A column, which is read only when it is needed. Its vectors are lists of numbers."""

    cells: Callable[[], Iterable[Any]]  # Streams a cell for each row, with None for an empty one.
    kind: Kind = "values"
    inputs: Callable[[], Iterable[Any]] | None = None  # Streams image files or arrays, if it can.
    classes: Sequence[str] = ()  # The names that the format declares for 0, 1, 2 and so on.
    origin: Literal["table", "place", "list"] = "table"  # A place is a folder or a file's name.
    split: str | None = None  # The split that a list is named for.

    def texts(self) -> Iterator[str]:
        """Streams the cells as text, with declared names in place of their numbers."""
        for cell in self.cells():
            named = isinstance(cell, int) and 0 <= cell < len(self.classes)
            yield text_of(self.classes[cell] if named else cell)

    @functools.cached_property
    def sample(self) -> list[str]:
        return list(itertools.islice(self.texts(), SAMPLE_ROWS)) if self.kind == "values" else []

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """The number of rows with each text, or nothing if the texts are long or thousands."""
        if self.kind != "values":
            return {}
        counts: collections.Counter[str] = collections.Counter()
        for text in self.texts():
            counts[text] += 1
            if len(counts) > _MANY_VALUES or len(text) > _LONGEST_VALUE:
                return {}
        return counts

    @property
    def few(self) -> dict[str, int]:
        """The `counts`, if the texts are as few as those of a split or a flag."""
        return self.counts if len(self.counts) <= FEW_VALUES else {}


@dataclasses.dataclass(eq=False)
class Table:
    """The rows of one file or folder, or of several `parts` that were joined."""

    name: str
    rows: int
    columns: dict[str, Column]
    where: Where
    split: str | None = None  # The split that its name or folder gives it.
    path: Path | None = None
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By its format or layout.
    images: list[str] | None = None  # Each row's image file, once that is known.
    wrappers: Collection[Place] = ()  # Folders that are no level, such as CLASS/images/.
    parts: Sequence["Table"] = ()

    def named(self, *plain_names: str) -> list[str]:
        """Lists the columns that have these names in any case or spacing, in this order."""
        return [key for name in plain_names for key in self.columns if names.plain(key) == name]

    def spare(self, taken: Sequence[object], *others: str) -> dict[str, Column]:
        """Gives the columns that are not `taken`: the table's own, and those of other origins."""
        origins = ("table", *others)
        return {n: c for n, c in self.columns.items() if n not in taken and c.origin in origins}

    def file_splits(self) -> list[str | None]:
        return [part.split for part in self.parts for _ in range(part.rows)]

    def described(self, keys: Sequence[str]) -> str:
        """Names some columns for a message. Those in braces are made of the folders."""
        if keys[0] == "{file}":
            return "the images"
        if keys[0].startswith("{"):
            folders = sorted({*self.columns[keys[0]].texts()} - {""})
            return f"the folders {some(map(repr, folders), 3)}"
        return f"the {'columns' if len(keys) > 1 else 'column'} {some(map(repr, keys), 8)}"

    def question(self, problem: str, answers: Iterable[str] = ()) -> InputError:
        """Makes a refusal: the `problem`, some values of each column, and flags to paste."""
        lines = [problem, "The columns are:"]
        for name in [name for name in self.columns if not name.startswith("{")][:_SHOWN_COLUMNS]:
            column = self.columns[name]
            shown = some((repr(t[:_SHOWN_LETTERS]) for t in column.counts or column.sample[:3]), 3)
            lines.append(f"  {name!r}: {shown or column.kind}")
        return InputError(objection("\n".join(lines), *answers))


def is_missing(cell: object) -> bool:
    """Tells whether a cell is None, or a value that NumPy or pandas puts in an empty one."""
    is_nan = isinstance(cell, float | np.floating) and bool(np.isnan(cell))
    return is_nan or cell is None or type(cell).__name__ in ("NAType", "NaTType")


def text_of(cell: object) -> str:
    """Writes a cell as a CSV file would hold it."""
    if isinstance(cell, str):
        return cell.strip()
    return "" if is_missing(cell) else str(cell)


def rows_of(name: object) -> Where:
    return lambda row: f"{name}, row {row}"


def named_columns(pairs: Iterable[tuple[str, Column]]) -> dict[str, Column]:
    """Numbers the columns that have no name. A name that occurs twice can have no role."""
    columns: dict[str, Column] = {}
    for number, (name, column) in enumerate(pairs, 1):
        twice = Column(column.cells, "two columns")
        columns[name or f"column_{number}"] = twice if name in columns else column
    return columns


def joined(name: str, parts: list[Table]) -> Table:
    """Puts tables one below another. A column is empty in the rows of a table that lacks it."""
    main = min(parts, key=lambda part: part.split in names.HELD_OUT)
    parts = [dataclasses.replace(part, columns=_named_like(main, part)) for part in parts]
    starts = [0, *itertools.accumulate(part.rows for part in parts)]

    def stream(key: str, field: str) -> Iterator[Any]:
        for part in parts:
            read = getattr(part.columns.get(key), field, None)
            yield from read() if read else itertools.repeat(None, part.rows)

    def where(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        return parts[index].where(row - starts[index])

    columns = {key: column for part in (*parts, main) for key, column in part.columns.items()}
    if len(parts) > 1:
        for key, column in columns.items():
            inputs = functools.partial(stream, key, "inputs") if column.inputs else None
            cells = functools.partial(stream, key, "cells")
            columns[key] = dataclasses.replace(column, cells=cells, inputs=inputs)
    columns = {key: columns[key] for key in main.columns} | columns
    return dataclasses.replace(
        main, name=name, rows=starts[-1], columns=columns, where=where, parts=parts
    )


def _named_like(main: Table, part: Table) -> dict[str, Column]:
    """Gives a test file's "Label" or "target" the name that the training file has for it."""
    columns = dict(part.columns)
    for meaning in (names.plain, names.role_of):
        lacking = {meaning(key): key for key in main.columns if key not in columns}
        for key in [key for key in columns if key not in main.columns and meaning(key)]:
            columns[lacking.pop(meaning(key), key)] = columns.pop(key)
    return columns


@functools.lru_cache(maxsize=256)
def truth(text: str) -> bool | None:
    """Reads a flag such as "1", "0.0" or "Yes". Any other text gives None."""
    with contextlib.suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    return _TRUTH.get(text.lower())


def one_to_one(first: Iterable[object], second: Iterable[object]) -> bool:
    """Tells whether two columns say the same in other words, in the rows that have both."""
    pairs = {pair for pair in zip(first, second, strict=True) if all(pair)}
    return 0 < len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
