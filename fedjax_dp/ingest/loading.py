"""Converts the data at a path, a named data set, or data in memory, into the cache."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data.store import FORMAT_VERSION, Store, open_store
from fedjax_dp.errors import InputError, explained, log, strerror
from fedjax_dp.ingest import convert, download
from fedjax_dp.ingest.detect import Reader, detect
from fedjax_dp.ingest.image_files import visible_files
from fedjax_dp.ingest.readers import flair, memory, npz
from fedjax_dp.ingest.readers.memory import InMemory
from fedjax_dp.ingest.reading import TABLE_SETTINGS, Reading, Rules
from fedjax_dp.ingest.source import Source

_CONVERTER_VERSION = 5  # Raise it when the same files would convert to something else.
_TODAY = Rules()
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


def load_store(config: DataConfig, data: InMemory | None = None, rules: Rules = _TODAY) -> Store:
    """Reads a data set. Files are converted once, and data in memory on every call.

    Args:
        config: says where the data is, and how to read it.
        data: data in memory, which takes the place of `config.path` and `config.name`.
        rules: other rules than today's, for an older run.

    Returns:
        The store, with the account of how the data was read.
    """
    source = (config.path or config.name) if data is None else "the data in memory"
    if not source:
        raise InputError("There is no data to read. Pass --config.data.path=FILE_OR_FOLDER.")
    reading = Reading(config, rules, rules.image_index(Path.cwd()), {"source": source})
    try:
        folder = _from_files(reading) if data is None else _from_memory(data, reading)
        store = open_store(folder, reading.take)
        return store._replace(built_in=data is None and not config.path)
    finally:  # Also before an error, which the warnings may explain.
        for text in dict.fromkeys(reading.warnings):
            log.warning("%s", text)


def reading_settings(config: DataConfig) -> tuple[object, ...]:
    """Gives the values of the settings that shape a store, as the partition's do not."""
    others = "silo_column", "classes", "label_separators", "bit_depth"
    return tuple(getattr(config, key) for key in (*TABLE_SETTINGS, *others))


def _from_files(reading: Reading) -> Path:
    config = reading.config
    identity: object = config.name
    read: Reader = _read_named
    if config.path:
        root, paths, read = _at_path(config.path, reading)
        identity = [os.path.normpath(root), _stamp(paths)]

    def build(folder: Path) -> None:
        # Only the conversion's own notes are kept. Other files in the folder may come and go.
        converting = Reading(config, reading.rules, reading.index)
        (folder / "scratch").mkdir()
        convert.write_store(read(converting, folder / "scratch"), folder, converting)
        shutil.rmtree(folder / "scratch")

    versions = [FORMAT_VERSION, _CONVERTER_VERSION, reading.rules.name]
    key = files.digest([versions, identity, reading_settings(config)])
    return files.build_once(files.cache_dir("data") / key[:32], build)


def _from_memory(data: InMemory, reading: Reading) -> Path:
    """Nothing tells whether an object has changed, so the store is named after its own files."""
    cache = files.cache_dir("data")
    with files.writing(cache), tempfile.TemporaryDirectory(".partial", dir=cache) as scratch:
        converted = Path(scratch) / "store"
        converted.mkdir()
        convert.write_store(memory.read(data, reading), converted, reading)
        paths = (path for path in converted.rglob("*") if path.is_file())
        key = files.digest({str(p.relative_to(converted)): files.file_digest(p) for p in paths})
        with files.locked(folder := cache / key[:32]):
            if not folder.exists():
                converted.rename(folder)
    return folder


def _read_named(reading: Reading, scratch: Path) -> Source:
    if (name := reading.config.name) == "digits":
        return npz.digits(reading)
    folder = files.cache_dir("downloads") / name
    paths = [str(download.fetch(url, folder, sha256)) for url, sha256 in DOWNLOADS[name].items()]
    return detect(folder, paths, reading)[1](reading, scratch)


def _stamp(paths: Iterable[str]) -> str:
    """Changes whenever a file does. The ctime catches edits that restore the mtime."""
    digest = hashlib.sha256()
    for path in paths:
        with explained(f"Cannot read {path}", OSError, end=".", cause=strerror):
            status = os.stat(path)  # noqa: PTH116
        stamp = os.path.normpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest.update(ascii(stamp).encode())
    return digest.hexdigest()


def _at_path(path: str, reading: Reading) -> tuple[Path, list[str], Reader]:
    """Where the data is, the files that hold it, and the function that reads them."""
    root = files.user_path(path)
    if path.startswith("tfds:") or (root / "features.json").is_file():
        from fedjax_dp.ingest.readers import tfds  # Slow to import.

        builder = tfds.prepare(path.removeprefix("tfds:") if path.startswith("tfds:") else root)
        root = Path(builder.data_dir)
        reading.note(format="a data set of TFDS")
        return root, visible_files(root), lambda own, _: tfds.read(builder, own)
    if not root.exists():
        raise InputError(f"data.path: {root} does not exist.")
    root = root.parent if root.name == flair.METADATA else root
    return root, *detect(root, visible_files(root) if root.is_dir() else [str(root)], reading)
