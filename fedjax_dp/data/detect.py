"""Tells the format of a file or folder, and which of its files are the data."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from fedjax_dp import placeholders
from fedjax_dp.data import images
from fedjax_dp.data.readers import (
    flair,
    folders,
    hdf5,
    leaf,
    manifest,
    manifest_files,
    npz,
    parquet,
    tff,
)
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Source, hints_held_out
from fedjax_dp.errors import InputError, some

# A reader is given a scratch folder, which lasts until the conversion ends.
Reader = Callable[[Reading, Path], Source]

# Models, logs and results come in these containers too. Each has a quick look that tells.
_HOLDS_DATA: dict[tuple[str, ...], Callable[[Path], bool]] = {
    parquet.SUFFIXES: parquet.holds_inputs,
    hdf5.SUFFIXES: hdf5.holds_examples,
    (".sqlite",): tff.is_database,
    (".tar.bz2",): tff.is_archive,
    (".npz",): npz.holds_splits,
}
_CONTAINERS = (*(each for suffixes in _HOLDS_DATA for each in suffixes), ".sqlite.lzma")
_DATA_SUFFIXES = (*_CONTAINERS, *manifest_files.SUFFIXES, *images.SUFFIXES)


def detect(root: Path, paths: list[Path], reading: Reading) -> tuple[list[Path], Reader]:
    """The files that hold the data, and their reader. `paths` are all that are in `root`."""
    strays = {path for path in _ending(paths, *_CONTAINERS) if _is_stray(path)}
    # Where there is no other data, a stray file's own reader says best what is wrong with it.
    if not (found := _format(root, paths, strays, reading) or _format(root, paths, set(), reading)):
        for path in paths:
            if path == root or path.suffix.lower() not in (".html", ".htm"):
                placeholders.refuse(path)
        if tables := _ending(paths, *manifest_files.SUFFIXES):
            raise InputError(f"{tables[0]} needs a header row with the columns path and label.")
        raise InputError(
            f"data.path: {root} is in no known format. Give an .npz, Parquet, a CSV manifest, a "
            "folder of images, LEAF's JSON, TFF's SQLite or HDF5, FLAIR's files, or tfds:NAME."
        )
    _note_unused(root, paths, found[0], reading)
    return found


def _note_unused(root: Path, paths: list[Path], used: list[Path], reading: Reading) -> None:
    """Warns of all that is not used in image folders, and elsewhere of what could be data."""
    unused, in_folders = sorted(set(paths) - set(used)), reading.found["format"] == folders.FORMAT
    suspect = set(_ending(unused, *_DATA_SUFFIXES, used[0].suffix))
    if alarming := [p for p in unused if in_folders or p in suspect or hints_held_out(p.stem)]:
        source = "the image folders" if in_folders else used[0]
        reading.warn(f"The data is read from {source}, so these are not used: {some(alarming)}.")
    if unused:
        reading.leave_out(some((repr(str(path.relative_to(root))) for path in unused), 3))


def _ending(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def _is_stray(path: Path) -> bool:
    """A file that cannot be opened may well be the data, unless it is named like a model."""
    looks = (look for suffixes, look in _HOLDS_DATA.items() if _ending([path], *suffixes))
    try:
        return not all(look(path) for look in looks)
    except InputError:
        return bool(re.search("model|weight|checkpoint", path.stem.lower()))


def _format(
    root: Path, paths: list[Path], strays: set[Path], reading: Reading
) -> tuple[list[Path], Reader] | None:
    ending = functools.partial(_ending, [path for path in paths if path not in strays])
    columns = reading.columns

    def only(found: list[Path]) -> Path:
        if len(found) > 1:
            raise InputError(f"data.path: {root} holds {some(found)}. Name the one to use.")
        return found[0]

    def read_as(
        name: str, found: list[Path], read: Reader, has_columns: bool = False
    ) -> tuple[list[Path], Reader]:
        if not has_columns and (columns.input or columns.label or columns.client):
            raise InputError(f"{root} has no columns to choose from. Leave data.*_column empty.")
        reading.note(format=name)
        return found, read

    for path in ending(*_CONTAINERS, flair.METADATA):
        placeholders.refuse(path)
    if found := ending(*parquet.SUFFIXES):
        return read_as("Parquet", found, lambda r, _: parquet.read(root, found, r), True)
    if found := ending(flair.METADATA):
        return read_as("FLAIR", paths, lambda r, _: flair.read_raw(only(found), paths, r), True)
    if (found := ending(*hdf5.SUFFIXES)) and hdf5.is_tff(found[0]):
        return read_as("TFF's HDF5", found, lambda r, _: tff.read_hdf5(found, r))
    if found:
        return read_as("FLAIR's HDF5", found, lambda r, _: flair.read_hdf5(only(found), r), True)
    if found := ending(".sqlite") or ending(".sqlite.lzma"):
        return read_as("TFF's SQLite", found, lambda r, tmp: tff.read_sqlite(only(found), tmp, r))
    if found := ending(".tar.bz2"):
        return read_as("TFF's HDF5", found, lambda r, tmp: tff.read_archive(only(found), tmp, r))
    if found := ending(".npz"):
        return read_as("NumPy arrays", found, lambda r, _: npz.read(only(found), r))
    if tables := manifest_files.find(root, _ending(paths, *manifest_files.SUFFIXES), columns):
        listed = manifest.listed_in(list(tables.values()), reading)
        found = [*tables, *(entry.image for entry in listed.images)]
        return read_as("a manifest", found, lambda *_: manifest.read(str(root), listed), True)
    if not columns.format_1 and (found := leaf.find(root, ending(".json"))):
        return read_as("LEAF's JSON", found, lambda r, _: leaf.read(root, found, r))
    if root.is_dir() and (found := ending(*images.SUFFIXES)):
        return read_as(folders.FORMAT, found, lambda r, _: folders.read(root, found, r))
    return None
