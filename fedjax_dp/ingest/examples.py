"""Takes tables through the steps that make examples of their rows, whichever their format."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_dp.data import images
from fedjax_dp.errors import InputError
from fedjax_dp.ingest import checks, labels, layout, names, roles
from fedjax_dp.ingest.reading import SKIP, Reading
from fedjax_dp.ingest.table import Cell, Column, Label, Table, joined, text_of


class Example(NamedTuple):
    """One row. `x` is an image file, uint8 pixels [H, W, 1 or 3], or features [D]."""

    split: str
    x: np.ndarray | bytes
    y: Label
    where: str
    client: Cell | None = None
    coarse: Cell | None = None
    silo: Cell | None = None


class Source(NamedTuple):
    """The examples, with the classes if they are declared, and the image files that they name."""

    name: str
    examples: Iterable[Example]
    class_names: Sequence[str] | None = None
    rows: int | None = None
    files: Sequence[str] = ()


def from_tables(
    name: str, parts: list[Table], reading: Reading, lists: Sequence[Table] = ()
) -> Source:
    """Joins the tables of a data set, finds their images, gives out the roles and checks them.

    Args:
        name: the data set, for messages.
        parts: its tables, such as one for each split or shard.
        reading: the settings, the index of the images, and the notes that are made.
        lists: tables that only list images, such as those for testing.

    Returns:
        The examples as a stream. No input has been read yet.
    """
    table = _labelled(name, [layout.with_its_place(part, reading) for part in parts], reading)
    input_column = roles.input_column(table, reading)
    if not table.images and not table.columns[input_column].inputs:
        table.images = reading.index.find(table, input_column, lambda: _stated(table, reading))
    files = table.images or [str(part.path or "") for part in table.parts for _ in range(part.rows)]
    places = [reading.index.folders_of(file) if file else () for file in files]
    layout.add_levels(table, places, reading)
    if input_column == "{file}" and not roles.candidates("label", table, reading):
        layout.guess(table, places, reading)
    for listed in lists:
        _add_list(table, listed, reading)

    given = roles.assign(table, input_column, reading)
    row_splits = roles.splits_of_rows(table, given.split, places, reading)
    if "split" not in reading.described:
        file_names = {os.path.split(file)[1] for file in files if parts[0].path}
        checks.check_places(table, file_names.union(*set(places)), reading)
    row_splits = labels.kept_splits(table, given.labels, row_splits, reading)
    checks.check_roles(table, given, row_splits, reading)
    kept = [split != SKIP for split in row_splits]
    row_labels, class_names = labels.read(table, given.labels, kept, reading)
    examples = _examples(table, given, row_splits, iter(row_labels))
    return Source(name, examples, class_names, sum(kept), table.images or ())


def _labelled(name: str, parts: list[Table], reading: Reading) -> Table:
    """Joins the tables, without the held-out ones that have none of the label columns."""
    table = joined(name, parts)
    keys = roles.candidates("label", table, reading) or roles.class_columns(table, [], reading)
    held_out = [part for part in table.parts if keys and part.split in names.HELD_OUT]
    bare = [part for part in held_out if part.columns.keys().isdisjoint(keys)]
    for part in bare:
        reading.leave_out(f"the {part.split} data in {part.name}", "it has no label column")
    return joined(name, [part for part in table.parts if part not in bare]) if bare else table


def _stated(table: Table, reading: Reading) -> list[str | None]:
    """Each row's split, as far as it is known before the folders and lists are columns."""
    with contextlib.suppress(InputError):
        return roles.stated_splits(table, roles.split_columns(table, [], reading), reading)
    return table.file_splits()


def _add_list(table: Table, listed: Table, reading: Reading) -> None:
    """Adds a column that says whether each row's image is in the list."""
    paths = reading.index.find(joined("", [listed]), listed.roles["input"], required=False)
    if missing := paths[1:].count(""):  # The first line may be a header.
        reading.warn(f"{listed.name} lists {missing:,} images that are not there.")
    members = set(map(os.path.normpath, paths))
    cells = [os.path.normpath(image) in members for image in table.images or ()]
    name = Path(listed.name).relative_to(reading.index.root).as_posix()
    table.columns[name] = Column(lambda: cells, origin="list", split=listed.split)


def _examples(
    table: Table, given: roles.Roles, row_splits: list[str], row_labels: Iterator[Label]
) -> Iterator[Example]:
    def ids(name: str | None) -> Iterable[str | None]:
        cells = table.columns[name].cells() if name else [None] * table.rows
        return (text_of(c) if table.images and c is not None else c for c in cells)

    column = table.columns[given.input]
    inputs: Iterable[Any] = table.images or (column.inputs or column.cells)()
    rows = zip(row_splits, inputs, ids(given.user), ids(given.coarse), ids(given.silo), strict=True)
    for row, (split, x, *identities) in enumerate(rows):
        if split == SKIP:
            continue
        where = table.where(row)
        if x is None:
            raise InputError(f"{where}: the input is missing. Images must be embedded as bytes.")
        if table.images:
            where += f" ({os.path.split(x)[1]})" if where != x else ""
            x = images.read_file(Path(x))
        yield Example(split, x, next(row_labels), where, *identities)
