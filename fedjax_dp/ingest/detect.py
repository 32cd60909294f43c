"""Tells the format of a file or folder, and which of its files are the data."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from fedjax_dp import placeholders
from fedjax_dp.data import images
from fedjax_dp.data.spelling import split_named
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import archives, layout, manifests, names
from fedjax_dp.ingest.examples import Source, from_tables
from fedjax_dp.ingest.image_files import ImageIndex, is_image
from fedjax_dp.ingest.readers import arrays, flair, parquet, tff
from fedjax_dp.ingest.reading import COLUMN_SETTINGS, Reading

# A reader is given a scratch folder, which lasts until the conversion ends.
Reader = Callable[[Reading, Path], Source]
Found = tuple[list[str], Reader]  # The files that hold the data, and their reader.

_HDF5 = archives.HDF5_SUFFIXES
_FOLDERS = "image folders"
_CONTAINERS = (*parquet.SUFFIXES, *_HDF5, ".sqlite", ".sqlite.lzma", ".tar.bz2", ".npz")
_KNOWN = "an .npz, Parquet, a CSV manifest, image folders, the files of LEAF, TFF or FLAIR"
_COCO = "COCO JSON, which is not read. List each file_name with its categories in a CSV file"
_WEBDATASET = "a tar file. WebDataset is not read: run `tar -xf`, and list the images in a CSV file"


def detect(root: Path, paths: list[str], reading: Reading) -> Found:
    """Finds the data among `paths`, which are all the files in `root`, or `root` itself."""
    reading.index = ImageIndex(root, paths) if root.is_dir() else ImageIndex(root.parent)
    others = [Path(path) for path in paths if not is_image(path)]
    likely = [path for path in others if not _is_stray(path, reading)]
    found = _container(root, paths, likely, reading) or _loose_files(root, others, reading)
    if not found:
        for path in others or map(Path, paths):
            _refuse_by_name(path, root)
        # Where there is no other data, a stray file's own reader says best what is wrong with it.
        found = _container(root, paths, others, reading)
    if not found:
        if tables := _ending(others, *manifests.SUFFIXES):
            raise InputError(f"{tables[0]} needs a header row, and a column that names images.")
        raise InputError(f"data.path: {root} is in no known format. Give {_KNOWN}, or tfds:NAME.")
    _note_unused(root, paths, found[0], reading)
    return found


def _container(root: Path, paths: list[str], others: list[Path], reading: Reading) -> Found | None:
    """Finds files that hold the inputs themselves. They are read only if the cache lacks them."""
    ending = functools.partial(_ending, others)

    def only(hits: list[Path]) -> Path:
        if len(hits) > 1:
            raise InputError(f"data.path: {root} holds {some(hits)}. Name the one to use.")
        return hits[0]

    def read_as(name: str, used: Iterable[object], read: Reader) -> Found:
        if name.startswith("FLAIR"):
            reading.refuse_table_settings(root, *COLUMN_SETTINGS)
        elif name.startswith("TFF"):
            reading.refuse_table_settings(root)
        reading.note(format=name)
        return [*map(str, used)], read

    for path in ending(*_CONTAINERS, flair.METADATA):
        placeholders.refuse(path)
    if hits := ending(*parquet.SUFFIXES):
        tables = functools.partial(parquet.read, root, hits)
        return read_as("Parquet", hits, lambda r, _: from_tables(str(root), tables(r), r))
    if hits := ending(flair.METADATA):
        return read_as("FLAIR", paths, lambda r, _: flair.read_raw(only(hits), paths, r))
    if (hits := ending(*_HDF5)) and _hdf5_layout(hits[0]) == "TFF":
        return read_as("TFF's HDF5", hits, lambda r, _: tff.read_hdf5(hits, r))
    if hits:
        return read_as("FLAIR's HDF5", hits, lambda r, _: flair.read_hdf5(only(hits), r))
    if hits := ending(".sqlite") or ending(".sqlite.lzma"):
        return read_as("TFF's SQLite", hits, lambda r, tmp: tff.read_sqlite(only(hits), tmp, r))
    if hits := ending(".tar.bz2"):
        return read_as("TFF's HDF5", hits, lambda r, tmp: tff.read_archive(only(hits), tmp, r))
    if hits := ending(".npz"):
        return read_as("NumPy arrays", hits, lambda r, _: arrays.read_npz(only(hits), r))
    return None


def _loose_files(root: Path, others: list[Path], reading: Reading) -> Found | None:
    """Finds manifests, LEAF's files or image folders. Only a table's rows tell its files."""
    candidates = _ending(others, *manifests.SUFFIXES, *manifests.OTHER_SUFFIXES)
    tables, lists = manifests.find(root, candidates, reading)
    reading.note(format="a manifest" if tables else _FOLDERS)
    if not tables:
        if leaf := arrays.find_leaf(root, _ending(others, ".json")):
            reading.note(format="LEAF's JSON")
            return [*map(str, leaf)], lambda r, _: arrays.read_leaf(root, leaf, r)
        if not (root.is_dir() and reading.index.images):
            return None
        if not reading.config.layout and (coco := next(filter(_is_coco, others), None)):
            raise InputError(f"{coco} is {_COCO}, or set data.layout to go by the folders.")
    source = from_tables(str(root), tables or [layout.folders_as_table(reading)], reading, lists)
    used = source.files if tables else reading.index.images
    return [*(table.name for table in tables + lists), *used], lambda *_: source


def _ending(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def _is_stray(path: Path, reading: Reading) -> bool:
    """Models, logs and results come in the same containers as data. A quick look tells."""
    looks: dict[tuple[str, ...], Callable[[Path], object]] = {
        parquet.SUFFIXES: lambda file: parquet.holds_inputs(file, reading),
        _HDF5: _hdf5_layout,
        (".sqlite",): tff.is_database,
        (".tar.bz2",): tff.is_archive,
        (".npz",): arrays.holds_splits,
    }
    try:
        return not all(look(path) for suffixes, look in looks.items() if _ending([path], *suffixes))
    except InputError:  # It may well be the data, unless it is named like a model.
        return bool(re.search("model|weight|checkpoint", path.stem.lower()))


def _hdf5_layout(path: Path) -> str | None:
    """Tells by its groups whether a file is "TFF" or "FLAIR", or holds no examples."""
    with archives.open_hdf5(path) as file:
        is_flair = "metadata" in file and any(map(split_named, file))
        return "TFF" if "examples" in file else "FLAIR" if is_flair else None


def _is_coco(path: Path) -> bool:
    keys = "annotations", "categories", "file_name"
    return path.suffix == ".json" and arrays.has_keys(path, *keys)


def _refuse_by_name(path: Path, root: Path) -> None:
    if path == root or path.suffix.lower() not in (".html", ".htm"):
        placeholders.refuse(path)
    with contextlib.suppress(OSError), path.open("rb") as file:
        known = _COCO if _is_coco(path) else _WEBDATASET if path.suffix == ".tar" else None
        if known := known or images.unread_format(file.read(images.MAGIC_BYTES)):
            raise InputError(f"{path} is {known}.")


def _note_unused(root: Path, paths: list[str], used: list[str], reading: Reading) -> None:
    """Warns of all that is not used in image folders, and elsewhere of what could be data."""
    known, in_folders = set(map(os.path.normpath, used)), reading.found["format"] == _FOLDERS
    unused = [path for path in paths if os.path.normpath(path) not in known]
    kinds = (*_CONTAINERS, *manifests.SUFFIXES, *images.SUFFIXES, Path(used[0]).suffix)
    hinted = {p for p in unused if not is_image(p) and names.hints_held_out(Path(p).stem)}
    if alarming := [p for p in unused if in_folders or p in hinted or p.lower().endswith(kinds)]:
        source = "the image folders" if in_folders else used[0]
        reading.warn(f"The data is read from {source}, so these are not used: {some(alarming)}.")
    if unused:
        reading.leave_out(some((repr(path.removeprefix(f"{root}{os.sep}")) for path in unused), 3))
