"""Converts the data at a path, a named data set, or data in memory, into the cache."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data.images import window_of
from fedjax_dp.data.store import FORMAT_VERSION, Store, open_store, remove_unless_open, seal
from fedjax_dp.errors import InputError, explained, log, strerror
from fedjax_dp.ingest import archives, convert
from fedjax_dp.ingest.detect import Reader, detect
from fedjax_dp.ingest.examples import Source
from fedjax_dp.ingest.image_files import ImageIndex, visible_files
from fedjax_dp.ingest.readers import memory, paper
from fedjax_dp.ingest.readers.memory import InMemory
from fedjax_dp.ingest.reading import TABLE_SETTINGS, Reading

_CONVERTER_VERSION = 9  # Raise it when the same files would convert to something else.
# The settings that shape a store, as the partition's do not.
READING_SETTINGS = (
    *TABLE_SETTINGS,
    *("silo_column", "classes", "label_separators", "encoding", "window", "bit_depth"),
    *("multi_label", "mixed_sizes", "user_ids"),
)


def load_store(config: DataConfig, data: InMemory | None = None) -> Store:
    """Reads a data set. Files are converted once, and data in memory on every call.

    Args:
        config: says where the data is, and how to read it.
        data: data in memory, which takes the place of `config.path` and `config.name`.

    Returns:
        The store, with the account of how the data was read.
    """
    source = (config.path or config.name) if data is None else "the data in memory"
    if not source:
        raise InputError("There is no data to read. Pass --config.data.path=FILE_OR_FOLDER.")
    window_of(config.window, config.bit_depth)  # Refuses a wrong one before any file is read.
    reading = Reading(config, ImageIndex(Path.cwd()), described={"source": source})
    try:
        store = _from_files(reading) if data is None else _from_memory(data, reading)
        account = reading.account(store.account or reading.notes())
        built_in = data is None and not config.path
        facts = reading.objections, built_in, reading.classes_from_rows
        return Store(store.splits, store.labels, account, *facts)
    finally:  # Also before an error, which the warnings may explain.
        for text in dict.fromkeys(reading.warnings):
            log.warning("%s", text)


def reading_settings(config: DataConfig) -> tuple[object, ...]:
    return tuple(getattr(config, key) for key in READING_SETTINGS)


def _from_files(reading: Reading) -> Store:
    config = reading.config
    origin, stamp = config.name, ""
    read: Reader = _read_named
    if config.path:
        root, paths, read = _at_path(config.path, reading)
        origin, stamp = os.path.normpath(root), _stamp(paths)

    def build(folder: Path) -> None:
        # Only the conversion's own notes are kept. Other files in the folder may come and go.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            converting = Reading(config, reading.index, Path(scratch))
            convert.write_store(read(converting), folder, converting)

    return _cached([origin, reading_settings(config)], stamp, build)


def _from_memory(data: InMemory, reading: Reading) -> Store:
    """Nothing tells whether an object has changed, so the store is named after its own files."""
    cache = files.cache_dir("data")
    with files.writing(cache), tempfile.TemporaryDirectory(".partial", dir=cache) as scratch:
        converted = files.private_dir(Path(scratch) / "store")
        convert.write_store(memory.read(data, reading), converted, reading)
        paths = (path for path in converted.rglob("*") if path.is_file())
        content = {str(path.relative_to(converted)): files.file_digest(path) for path in paths}
        return _cached("memory", content, converted.replace)


def _cached(origin: object, version: object, build: Callable[[Path], object]) -> Store:
    """Opens a store in the cache, which is built if it is missing or damaged.

    Args:
        origin: where the data is and how it is read. A new store replaces the others of its origin.
        version: changes whenever the data does.
        build: writes the store into an empty folder.
    """
    cache, family = files.cache_dir("data"), files.digest(origin)[:16]
    folder = cache / f"{family}-{files.digest([FORMAT_VERSION, _CONVERTER_VERSION, version])[:32]}"
    with contextlib.suppress(InputError):
        return open_store(folder)
    with files.locked(cache / family), files.writing(cache):
        try:  # Another process may have built it meanwhile.
            return open_store(folder)
        except InputError as error:
            if folder.exists():
                log.warning("Converting again, since %s is damaged: %s", folder, error.__cause__)
        partial = cache / f"{family}.partial"
        for leftover in (folder, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            build(files.private_dir(partial))
            seal(partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        for older in set(cache.glob(f"{family}-*")) - {folder}:
            remove_unless_open(older)
        return open_store(folder)


def _read_named(reading: Reading) -> Source:
    if (name := reading.config.name) == "digits":
        return paper.digits(reading)
    folder = files.cache_dir("downloads") / name
    paths = [archives.fetch(url, folder, sha256) for url, sha256 in paper.DOWNLOADS[name].items()]
    _, read = detect(folder, [*map(str, paths)], reading)
    return read(reading)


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
        return root, visible_files(root), lambda converting: tfds.read(builder, converting)
    if not root.exists():
        raise InputError(f"data.path: {root} does not exist.")
    root = root.parent if root.name == paper.FLAIR_LIST else root
    return root, *detect(root, visible_files(root) if root.is_dir() else [str(root)], reading)
