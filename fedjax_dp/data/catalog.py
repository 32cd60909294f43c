"""Finds the reader for a path or a named data set, and converts its data once into the cache."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.data import convert, download, images, store
from fedjax_dp.data.readers import digits, flair, folders, hdf5, manifest, npz, parquet, tff
from fedjax_dp.data.source import Columns, Source
from fedjax_dp.errors import InputError, explained, log, some, strerror

_CONVERTER_VERSION = 2  # Raise it when the same files would convert to something else.

_TFF = "https://storage.googleapis.com/tff-datasets-public"
_FLAIR = "https://docs-assets.developer.apple.com/ml-research/datasets/flair"
_CIFAR100_SHA256 = "23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939"
# URL -> SHA-256, where one is published.
DOWNLOADS = {
    "cifar100": {f"{_TFF}/cifar100.sqlite.lzma": _CIFAR100_SHA256},
    "emnist": {f"{_TFF}/emnist_all.sqlite.lzma": ""},
    "flair": {f"{_FLAIR}/labels/{flair.METADATA}": ""}
    | {f"{_FLAIR}/images/small/small_images-{i:02}.tar.gz": "" for i in range(43)},
}

# A reader is given a scratch folder, which lasts until the conversion ends.
Reader = Callable[[Path], Source]


def load_store(name: str, path: str, columns: Columns) -> store.Store:
    """The data at `path` or, if that is empty, the data set `name`."""
    identity: object
    if path:
        root, paths, read = _at_path(path, columns)
        identity = [os.path.normpath(root), *map(_stamp, paths)]
    elif name:
        identity, read = name, lambda scratch: _read_named(name, columns, scratch)
    else:
        raise InputError("There is no data to read. Pass --config.data.path=FILE_OR_FOLDER.")

    def build(folder: Path) -> None:
        (folder / "scratch").mkdir()
        convert.write_store(read(folder / "scratch"), folder)
        shutil.rmtree(folder / "scratch")

    key = files.digest([store.FORMAT_VERSION, _CONVERTER_VERSION, identity, columns])
    return store.open_store(files.build_once(files.cache_dir("data") / key[:32], build))


def _read_named(name: str, columns: Columns, scratch: Path) -> Source:
    if name == "digits":
        return digits.read()
    folder = files.cache_dir("downloads") / name
    paths = [download.fetch(url, folder, sha256) for url, sha256 in DOWNLOADS[name].items()]
    return _detect(folder, paths, columns)[1](scratch)


def _stamp(file: Path) -> list[object]:
    """Changes whenever the file does. The ctime catches edits that restore the mtime."""
    with explained(f"Cannot read {file}", OSError, end=".", cause=strerror):
        status = file.stat()
    return [os.path.normpath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _at_path(path: str, columns: Columns) -> tuple[Path, list[Path], Reader]:
    """Where the data is, the files that hold it, and the function that reads them."""
    root = files.user_path(path)
    if path.startswith("tfds:") or (root / "features.json").is_file():
        from fedjax_dp.data.readers import tfds  # Slow to import.

        builder = tfds.prepare(path.removeprefix("tfds:") if path.startswith("tfds:") else root)
        root = Path(builder.data_dir)
        return root, folders.visible_files(root), lambda _: tfds.read(builder, columns)
    if not root.exists():
        raise InputError(f"data.path: {root} does not exist.")
    root = root.parent if root.name == flair.METADATA else root
    paths = folders.visible_files(root) if root.is_dir() else [root]
    used, read = _detect(root, paths, columns)
    unused = set(paths) - set(used)
    if pictures := sorted(path for path in unused if path.suffix.lower() in images.SUFFIXES):
        log.warning("The data is read from %s, so these are not used: %s.", used[0], some(pictures))
    return root, used, read


def _detect(root: Path, paths: list[Path], columns: Columns) -> tuple[list[Path], Reader]:
    """Tells the format from `paths`, and returns the files that it uses and their reader."""

    def ending(*suffixes: str) -> list[Path]:
        return [path for path in paths if path.name.lower().endswith(suffixes)]

    def only(found: list[Path]) -> Path:
        if len(found) > 1:
            raise InputError(f"data.path: {root} holds {some(found)}. Name the one to use.")
        return found[0]

    def without_columns(found: list[Path], read: Reader) -> tuple[list[Path], Reader]:
        if columns.input or columns.label or columns.client:
            raise InputError(f"{root} has no columns to choose from. Leave data.*_column empty.")
        return found, read

    if found := ending(".parquet", ".pq"):
        return found, lambda _: parquet.read(root, found, columns)
    if found := ending(flair.METADATA):
        return paths, lambda _: flair.read_raw(only(found), paths, columns.label)
    if (found := ending(*hdf5.SUFFIXES)) and hdf5.is_tff(found[0]):
        return without_columns(found, lambda _: tff.read_hdf5(found))
    if found:
        return found, lambda _: flair.read_hdf5(only(found), columns.label)
    if found := ending(".sqlite") or ending(".sqlite.lzma"):
        return without_columns(found, lambda scratch: tff.read_sqlite(only(found), scratch))
    if found := ending(".tar.bz2"):
        return without_columns(found, lambda scratch: tff.read_archive(only(found), scratch))
    if found := ending(".npz"):
        return without_columns(found, lambda _: npz.read(only(found)))
    tables = [path for path in ending(*manifest.SUFFIXES) if root in (path, path.parent)]
    parsed = {path: manifest.entries(path, columns) for path in tables}
    if manifests := {path: lines for path, lines in parsed.items() if lines is not None}:
        table = only(list(manifests))
        listed = manifests[table]
        return [table, *(entry.image for entry in listed)], lambda _: manifest.read(table, listed)
    if root.is_dir() and ending(*images.SUFFIXES):
        found = folders.images_among(paths)
        return without_columns(found, lambda _: folders.read(root, found))
    if tables:
        raise InputError(f"{tables[0]} needs a header row with the columns path and label.")
    raise InputError(
        f"data.path: {root} is in no known format. Give an .npz, Parquet, a CSV manifest, a folder "
        "of images, TFF's SQLite or HDF5, FLAIR's files, or tfds:NAME."
    )
