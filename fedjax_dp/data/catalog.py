"""Finds the reader for a path or a named data set, and converts its data once into the cache."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.data import convert, store
from fedjax_dp.data.readers import digits, npz, parquet
from fedjax_dp.data.source import Columns, Source
from fedjax_dp.errors import InputError

_CONVERTER_VERSION = 1  # Raise it when the same files would convert to something else.


def load_store(name: str, path: str, columns: Columns) -> store.Store:
    """The data at `path` or, if that is empty, the data set `name`."""
    identity: object
    if path:
        root = Path(path).expanduser().resolve()
        paths, read = _detect(root, columns)
        identity = [_stamp(file) for file in paths]
    elif name == "digits":
        identity, read = name, digits.read
    else:
        raise InputError("There is no data to read. Pass --config.data.path=FILE_OR_FOLDER.")
    key = files.digest([store.FORMAT_VERSION, _CONVERTER_VERSION, identity, columns])
    folder = files.cache_dir("data") / key[:32]
    return store.open_store(files.build_once(folder, lambda to: convert.write_store(read(), to)))


def _stamp(file: Path) -> list[object]:
    """Changes whenever the file does. The ctime catches edits that restore the mtime."""
    status = file.stat()
    return [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _detect(root: Path, columns: Columns) -> tuple[list[Path], Callable[[], Source]]:
    """The files that hold the data, and the function that reads them."""
    if not root.exists():
        raise InputError(f"data.path: {root} does not exist.")
    paths = _visible_files(root) if root.is_dir() else [root]
    if tables := [path for path in paths if path.suffix.lower() in (".parquet", ".pq")]:
        return tables, functools.partial(parquet.read, root, tables, columns)
    archives = [path for path in paths if path.suffix.lower() == ".npz"]
    if len(archives) == 1:
        return archives, functools.partial(npz.read, archives[0])
    raise InputError(
        f"data.path: {root} is not an .npz file, a Parquet file or a folder of Parquet files."
    )


def _visible_files(root: Path) -> list[Path]:
    """Leaves out what operating systems and tools add: .DS_Store, ._*, .git, __MACOSX."""
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [s for s in subfolders if not s.startswith(".") and s != "__MACOSX"]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)
