"""A CSV manifest with the columns path, label, and optionally client and split."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_dp.data import images
from fedjax_dp.data.readers import csv_table
from fedjax_dp.data.readers.table import find_column, plain
from fedjax_dp.data.source import Columns, Example, Label, Source, chunked, require_split
from fedjax_dp.errors import InputError, log, some

SUFFIXES = (".csv", ".tsv")
PATH_NAMES = (  # In order of preference.
    *("path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "image"),
)


class ListedImage(NamedTuple):
    image: Path
    label: Label
    client: str | None
    split: str
    where: str


def entries(path: Path, columns: Columns) -> list[ListedImage] | None:
    """The rows, each with an image that exists. None if the file has no column of paths."""
    wanted = (plain(columns.input),) if columns.input else PATH_NAMES
    table = csv_table.read(path, lambda row: len(row) > 1 and any(plain(c) in wanted for c in row))
    if table is None:
        return None
    path_name = next(name for each in wanted for name in table.header if plain(name) == each)
    rows = ((f"{path}, line {line}", cells) for line, cells in table.rows)
    return listed_in(str(path), path.parent, table.header, rows, columns._replace(input=path_name))


def listed_in(
    path: str,
    folder: Path,
    header: list[str],
    rows: Iterable[tuple[str, list[str]]],
    columns: Columns,
) -> list[ListedImage]:
    """`rows` gives (place, cells), and `columns.input` names the paths, relative to `folder`."""
    names = [
        find_column("input", header, path, columns.input),
        find_column("label", header, path, columns.label),
        find_column("client", header, path, columns.client),
    ]
    names.append(find_column("split", [name for name in header if name not in names], path))
    if twice := [name for name in names if name and header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Remove one.")
    indices = [None if name is None else header.index(name) for name in names]
    found = []
    for where, cells in rows:
        image, label, client, split = (None if i is None else cells[i] for i in indices)
        if any("\n" in (cell or "") for cell in (image, label, client)):
            raise InputError(f"{where}: a cell runs over several lines. {csv_table.QUOTE_HINT}")
        split = "train" if split is None else require_split(split, where)
        file = _existing(folder, image or "", where)
        found.append(ListedImage(file, label or "", client, split, where))
    counts = collections.Counter(entry.image for entry in found)
    if repeated := [entry.where for entry in found if counts[entry.image] > 1]:
        log.warning("An image is listed more than once, and used each time: %s.", some(repeated))
    return _with_label_lists(found, columns.separators)


def read(path: Path | str, listed: list[ListedImage]) -> Source:
    def example(entry: ListedImage) -> Example:
        where = f"{entry.where} ({entry.image.name})"
        return Example(entry.split, images.read_file(entry.image), entry.label, where, entry.client)

    first = listed[0].label if listed else None
    names = [str(i) for i in range(len(first))] if isinstance(first, np.ndarray) else None
    return Source(str(path), chunked(map(example, listed)), names, len(listed))


def _existing(folder: Path, text: str, where: str) -> Path:
    """Allows for Windows's backslashes, and for macOS's way of spelling accents."""
    forward = text.replace("\\", "/")
    for spelling in (text, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))):
        try:
            if (folder / spelling).is_file():
                return folder / spelling
        except OSError:  # Too long for a name.
            break
    raise InputError(f"{where}: there is no file {text!r}. Paths are relative to {folder}.")


def _with_label_lists(listed: list[ListedImage], separators: str) -> list[ListedImage]:
    """If any cell has several labels, every cell becomes a list, and an empty one means none.

    Cells that all hold the same number of zeros and ones are multi-hot vectors.
    """

    def labels(cell: str) -> list[str]:
        if not separators:
            return [cell]
        bracketed = re.fullmatch(r"""\[(\s*['"\d].*|)\]""", cell)  # As pandas writes a list.
        parts = re.split(f"[{re.escape(separators)}]", bracketed[1] if bracketed else cell)
        return [name for part in parts if (name := part.strip(" '\"" if bracketed else None))]

    lists = [labels(str(entry.label)) for entry in listed]
    pairs = list(zip(listed, lists, strict=True))
    one_width = len({*map(len, lists)}) == 1 and len(lists[0]) > 1
    if one_width and {*itertools.chain(*lists)} <= {"0", "1"}:
        return [entry._replace(label=np.array(bits, int)) for entry, bits in pairs]
    if several := next((entry for entry, names in pairs if len(names) > 1), None):
        fix = "If that is one name, set data.label_separators."
        cause = f"{several.where} has the labels {several.label!r}"
        log.info("The data is multi-label, since %s. %s", cause, fix)
    return [entry._replace(label=names if several else "".join(names)) for entry, names in pairs]
