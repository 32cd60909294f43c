"""Opens HDF5 files for the readers of TFF's and FLAIR's layouts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py

from fedjax_dp.data.source import split_named
from fedjax_dp.errors import InputError, explained

SUFFIXES = (".h5", ".hdf5")
_MAX_BYTES, _MAX_ROWS = 2**31, 2**20  # FLAIR's largest user has 4,151 images, in 0.8 GB.


@contextlib.contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    problem = f"{path} is not a complete HDF5 file in the layout of TFF or FLAIR"
    damage = (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError)
    with explained(problem, *damage), h5py.File(path, "r") as file:
        yield file


def bounded(array: h5py.Dataset) -> h5py.Dataset:
    """Checks an array's size before it is read, since a tiny file can declare any shape."""
    if array.nbytes > _MAX_BYTES or max(array.shape, default=0) > _MAX_ROWS:
        raise InputError(
            f"{array.file.filename}: {array.name} has the shape {array.shape}. The most is "
            f"{_MAX_BYTES >> 30} GiB, and {_MAX_ROWS:,} along an axis."
        )
    return array


def holds_examples(path: Path) -> bool:
    """Whether it has the groups of TFF's layout or of FLAIR's."""
    with opened(path) as file:
        return "examples" in file or ("metadata" in file and any(map(split_named, file)))


def is_tff(path: Path) -> bool:
    with opened(path) as file:
        return "examples" in file
