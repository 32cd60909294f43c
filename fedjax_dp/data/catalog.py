"""Converts the data at a path, or a named data set, once into the cache."""

import functools
import os
import shutil
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.data import convert, download, store
from fedjax_dp.data.detect import Reader, detect
from fedjax_dp.data.readers import digits, flair, folders
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Columns, Source
from fedjax_dp.errors import InputError, explained, strerror

_CONVERTER_VERSION = 4  # Raise it when the same files would convert to something else.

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


def load_store(name: str, path: str, columns: Columns) -> store.Store:
    """The data at `path` or, if that is empty, the data set `name`."""
    if not (path or name):
        raise InputError("There is no data to read. Pass --config.data.path=FILE_OR_FOLDER.")
    reading = Reading(columns, {"source": path or name})
    with reading.logged():
        identity: object = name
        read: Reader = functools.partial(_read_named, name)
        if path:
            root, paths, read = _at_path(path, reading)
            identity = [os.path.normpath(root), *map(_stamp, paths)]

        def build(folder: Path) -> None:
            # Only the conversion's own notes are kept. Other files in the folder may come and go.
            converting = Reading(columns)
            (folder / "scratch").mkdir()
            convert.write_store(read(converting, folder / "scratch"), folder, converting)
            shutil.rmtree(folder / "scratch")

        key = files.digest([store.FORMAT_VERSION, _CONVERTER_VERSION, identity, columns])
        return store.open_store(
            files.build_once(files.cache_dir("data") / key[:32], build), reading
        )


def _read_named(name: str, reading: Reading, scratch: Path) -> Source:
    if name == "digits":
        return digits.read(reading)
    folder = files.cache_dir("downloads") / name
    paths = [download.fetch(url, folder, sha256) for url, sha256 in DOWNLOADS[name].items()]
    return detect(folder, paths, reading)[1](reading, scratch)


def _stamp(file: Path) -> list[object]:
    """Changes whenever the file does. The ctime catches edits that restore the mtime."""
    with explained(f"Cannot read {file}", OSError, end=".", cause=strerror):
        status = file.stat()
    return [os.path.normpath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _at_path(path: str, reading: Reading) -> tuple[Path, list[Path], Reader]:
    """Where the data is, the files that hold it, and the function that reads them."""
    root = files.user_path(path)
    if path.startswith("tfds:") or (root / "features.json").is_file():
        from fedjax_dp.data.readers import tfds  # Slow to import.

        builder = tfds.prepare(path.removeprefix("tfds:") if path.startswith("tfds:") else root)
        root = Path(builder.data_dir)
        reading.note(format="a data set of TFDS")
        return root, folders.visible_files(root), lambda r, _: tfds.read(builder, r)
    if not root.exists():
        raise InputError(f"data.path: {root} does not exist.")
    root = root.parent if root.name == flair.METADATA else root
    paths = folders.visible_files(root) if root.is_dir() else [root]
    return root, *detect(root, paths, reading)
