"""What each column of a CSV or Arrow table is for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedjax_dp.data import spelling
from fedjax_dp.data.readers import split_columns
from fedjax_dp.data.readers.split_columns import Marks, Values
from fedjax_dp.data.readers.table import find_column
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import split_named
from fedjax_dp.errors import InputError, some

_NO_FLAGS = ("", "t", "f", "y", "n", "yes", "no")  # These alone are more often notes than classes.


class Heading(NamedTuple):
    """What is known of a table before its rows are read.

    Attributes:
        split: the split that the table's name or folder gives it, if any.
        input: the column of inputs. It need not be among `columns`.
        declared: the columns that declare classes.
    """

    name: str
    split: str | None
    columns: Sequence[str]
    values: Values
    input: str
    declared: Sequence[str] = ()
    coarse: str | None = None


class Roles(NamedTuple):
    """`labels` is one column, or a 0/1 column for each class, or none in an unlabelled split."""

    labels: list[str]
    client: str | None
    marks: Marks


def find(tables: Sequence[Heading], reading: Reading) -> list[Roles]:
    """The roles in each table of one data set. They are noted in `reading`."""
    found = [_roles(table, reading, among_others=len(tables) > 1) for table in tables]
    pairs = sorted(zip(tables, found, strict=True), key=lambda pair: pair[0].split != "train")
    first, roles = pairs[0]
    for table, own in pairs:
        if not own.labels:
            reading.leave_out(f"the {table.split} data in {table.name}", "it has no label column")
        elif set(own.labels) != set(roles.labels) and len(own.labels + roles.labels) > 2:
            raise InputError(f"{first.name} and {table.name} have different label columns.")
    _note(first, roles, reading)
    if len(roles.labels) > 1:  # In one order.
        return [own._replace(labels=own.labels and roles.labels) for own in found]
    return found


def _roles(table: Heading, reading: Reading, among_others: bool) -> Roles:
    name, names, chosen = table.name, table.columns, reading.columns
    held_out = table.split in ("val", "test")
    optional = held_out and among_others
    several = "," in chosen.label and chosen.label not in names
    wanted = [each.strip() for each in chosen.label.split(",")] if several else [chosen.label]
    asked = bool(chosen.label) and not optional
    labels = [
        label
        for each in wanted
        if (label := find_column("label", names, name, each, table.declared, asked))
    ]
    client = find_column(
        "client", names, name, chosen.client, required=bool(chosen.client) and not optional
    )
    spare = [each for each in names if each not in (table.input, *labels, client, table.coarse)]
    marks: Marks = {}
    if split := find_column("split", spare, name):
        marks = {split: None}
    elif not held_out and not chosen.format_1:  # No row of a test file becomes a training row.
        marks = split_columns.find(name, spare, table.values, bare_flags=bool(labels))
    if not labels and not chosen.label:
        labels = _class_columns(table, [each for each in spare if each and each not in marks])
    if not labels and not optional:
        find_column("label", names, name)  # Says that there is none, and how to name one.
    return Roles(labels, client, marks)


def _class_columns(table: Heading, spare: list[str]) -> list[str]:
    """The columns of 0 and 1, if there are several. `class_flags` refuses a stray word in one."""

    def fits(rows: Mapping[str, int]) -> bool:
        others = [text for text in rows if split_columns.truth(text) is None]
        stray = all(spelling.means_nothing(t) or not t.replace(".", "").isdigit() for t in others)
        flags = sum(rows[t] for t in rows if t not in others and t.lower() not in _NO_FLAGS)
        return stray and flags > sum(rows[text] for text in others)

    found = [name for name in spare if fits(table.values(name))]
    return found if len(found) > 1 else []


def class_flags(names: Sequence[str], cells: Sequence[str], where: str) -> list[bool]:
    """A row's texts in its class columns -> whether it has each class."""
    flags = [split_columns.truth(cell) for cell in cells]
    if None in flags:
        at = flags.index(None)
        raise InputError(
            f"{where}: the class column {names[at]!r} holds {cells[at]!r}, not 0 or 1."
        )
    return [bool(flag) for flag in flags]


def _note(table: Heading, roles: Roles, reading: Reading) -> None:
    reading.note(input=_listed([table.input]), label=_listed(roles.labels))
    if len(roles.labels) > 1:
        reading.note(label=f"{_listed(roles.labels)} of 0 and 1 (data.label_column takes a list)")
    if roles.client:
        reading.note(user=_listed([roles.client]))
    origins = ["the names of the files or their folders"] if table.split else []
    if origins := [_listed(list(roles.marks))] * bool(roles.marks) + origins:
        reading.note(split=", or else ".join(origins))
    used = {table.input, *roles.labels, roles.client, *roles.marks, table.coarse, ""}
    if unused := [name for name in table.columns if name not in used]:
        reading.leave_out(_listed(unused))
    for name in unused:
        rows = table.values(name)
        if len(roles.labels) > 1 and {True, False} <= {
            split_columns.truth(t) for t in rows if t[:1].isdigit()
        }:
            reading.warn(f"The column {name!r} is not a class, since it holds more than 0 and 1.")
    # A class that is called "train" is common, and one that is called "fold" is not.
    classes = [name for name in roles.labels if len(roles.labels) > 1 and not split_named(name)]
    for name in unused + classes if _all_rows_train(table, roles) else ():
        if which := split_columns.doubtful_rows(name, table.values(name)):
            reading.warn(
                f"All rows train, {which} in the column {name!r}. If that is "
                "the split, write train, val or test in each of its cells, and start a new run."
            )
    for name in (name for name, split in roles.marks.items() if split in ("val", "test")):
        rows = table.values(name)
        if 2 * sum(n for text, n in rows.items() if split_columns.truth(text)) > sum(rows.values()):
            reading.warn(
                f"The column {name!r} puts most rows in the {roles.marks[name]} split. If it means "
                "something else, rename it."
            )


def _all_rows_train(table: Heading, roles: Roles) -> bool:
    if roles.marks:
        return all(split_named(text) == "train" for n in roles.marks for text in table.values(n))
    return table.split is None


def _listed(names: Sequence[str]) -> str:
    return f"the column{'s' * (len(names) > 1)} {some(map(repr, names), 8)}"
