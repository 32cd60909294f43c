"""Tables that list image files, with their labels and optionally their users and splits."""

import collections
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_dp.data import doubts, images, spelling
from fedjax_dp.data.readers import csv_table, label_cells, roles, split_columns
from fedjax_dp.data.readers.image_paths import ImagePaths
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Example, Label, Source, chunked, splits_mentioned, unglued
from fedjax_dp.errors import InputError, some

# Each in order of preference.
PATH_NAMES = (
    "path",
    "file",
    "filename",
    "file_name",
    "filepath",
    "file_path",
    "image_path",
    "image",
)
ID_NAMES = (
    *("img_path", "image_file", "image_name", "img_name", "fname", "img", "image_id", "imageid"),
    *("img_id", "name", "id"),
)


class Listing(NamedTuple):
    """One table as text.

    Attributes:
        split: the split that its name or folder gives it, if any.
        rows: (place, cells) for each.
        input: the column of paths, which start from `folder` or from the data set's `root`.
    """

    name: str
    split: str | None
    header: list[str]
    rows: list[tuple[str, list[str]]]
    input: str
    folder: Path
    root: Path

    def heading(self) -> roles.Heading:
        @functools.cache
        def values(name: str) -> dict[str, int]:
            index = self.header.index(name)
            counts = collections.Counter(cells[index] for _, cells in self.rows)
            return counts if len(counts) <= split_columns.FEW_VALUES else {}

        return roles.Heading(self.name, self.split, self.header, values, self.input)

    def image_paths(self) -> ImagePaths:
        first = self.rows[0][1][self.header.index(self.input)] if self.rows else ""
        return ImagePaths(self.folder, self.root, first)


class ListedImage(NamedTuple):
    image: Path
    label: Label
    client: str | None
    split: str
    where: str


class Listed(NamedTuple):
    images: list[ListedImage]
    class_names: list[str] | None


def listed_in(tables: list[Listing], reading: Reading) -> Listed:
    """The rows of a data set's tables, each with an image that exists."""
    found = roles.find([table.heading() for table in tables], reading)
    pairs = [(table, own) for table, own in zip(tables, found, strict=True) if own.labels]
    listed = [entry for pair in pairs for entry in _entries(*pair)]
    if not reading.columns.format_1:
        if not any(table.split or own.marks for table, own in pairs):
            listed = _split_by_folder(listed, tables[0].root, reading)
        listed = _without_unlabelled_splits(listed, reading)
    if "split" not in reading.found:
        root = tables[0].root
        inside = (
            each.image.relative_to(root) for each in listed if each.image.is_relative_to(root)
        )
        reading.warnings += doubts.about_places(name for path in inside for name in path.parts)
    counts = collections.Counter(entry.image for entry in listed)
    if repeated := [entry.where for entry in listed if counts[entry.image] > 1]:
        reading.warn(f"An image is listed more than once, and used each time: {some(repeated)}.")
    if pairs and len(class_names := pairs[0][1].labels) > 1:
        return Listed(listed, class_names)
    cells = (str(entry.label) for entry in listed)
    labels, width = label_cells.parse(cells, reading.columns.separators, reading)
    parsed: dict[str, Label] = {c: np.array(v, int) if width else v for c, v in labels.items()}
    listed = [entry._replace(label=parsed[str(entry.label)]) for entry in listed]
    return Listed(listed, [*map(str, range(width))] or None)


def read(name: str, listed: Listed) -> Source:
    def example(entry: ListedImage) -> Example:
        where = f"{entry.where} ({entry.image.name})"
        return Example(entry.split, images.read_file(entry.image), entry.label, where, entry.client)

    examples = map(example, listed.images)
    return Source(name, chunked(examples), listed.class_names, len(listed.images))


def _entries(table: Listing, own: roles.Roles) -> list[ListedImage]:
    names = [table.input, *own.labels, *own.marks, *filter(None, [own.client])]
    if twice := [name for name in names if table.header.count(name) > 1]:
        raise InputError(f"{table.name} has two columns named {twice[0]!r}. Remove one.")
    indices = {name: table.header.index(name) for name in names}
    found, image_at = [], table.image_paths()
    for where, cells in table.rows:
        row = {name: cells[index] for name, index in indices.items()}
        # NumPy breaks a long list into lines.
        if any("\n" in cell and not label_cells.is_list(cell) for cell in row.values()):
            raise InputError(f"{where}: a cell runs over several lines. {csv_table.QUOTE_HINT}")
        split = table.split or "train"
        if own.marks:
            split = split_columns.split_of(own.marks, [row[name] for name in own.marks], where)
        texts = [row[name] for name in own.labels]
        label: Label = texts[0]
        if len(texts) > 1:
            label = np.array(roles.class_flags(own.labels, texts, where))
        image = image_at(row[table.input], split, where)
        found.append(
            ListedImage(image, label, row[own.client] if own.client else None, split, where)
        )
    return found


def _split_by_folder(listed: list[ListedImage], root: Path, reading: Reading) -> list[ListedImage]:
    """For a table with no splits of its own, all of whose images lie in folders such as test/."""

    @functools.cache
    def split_of(folder: Path) -> str:
        names = (
            folder.relative_to(root).parts if folder.is_relative_to(root) else folder.parts[:-3:-1]
        )
        return next((min(s) for s in map(splits_mentioned, map(unglued, names)) if len(s) == 1), "")

    splits = [split_of(entry.image.parent) for entry in listed]
    if "" in splits or "train" not in splits or len(set(splits)) < 2:
        return listed
    reading.note(split="the folders of the images")
    return [entry._replace(split=split) for entry, split in zip(listed, splits, strict=True)]


def _without_unlabelled_splits(listed: list[ListedImage], reading: Reading) -> list[ListedImage]:
    labels = collections.defaultdict(set)
    for entry in listed:
        is_flags = isinstance(entry.label, np.ndarray)
        labels[entry.split].add("1" * bool(np.any(entry.label)) if is_flags else str(entry.label))
    classes = labels["train"] - {""}
    bare = [
        split
        for split, texts in labels.items()
        if classes and not texts & classes and all(map(spelling.means_nothing, texts))
    ]
    for split in bare:
        reading.leave_out_unlabelled(split)
    return [entry for entry in listed if entry.split not in bare]
