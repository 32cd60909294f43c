"""Opens HDF5 files for the readers of TFF's and FLAIR's layouts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from fedjax_dp.errors import InputError

SUFFIXES = (".h5", ".hdf5")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except InputError:
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a complete HDF5 file in the layout of TFF or FLAIR: {error}"
        ) from error


def is_tff(path: Path) -> bool:
    with opened(path) as file:
        return "examples" in file
