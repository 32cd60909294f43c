"""Opens archives and HDF5 files so that none can escape its folder, or fill disk or memory."""

import bz2
import contextlib
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import h5py

from fedjax_dp import files
from fedjax_dp.errors import InputError, explained
from fedjax_dp.progress import progress_bar

HDF5_SUFFIXES = (".h5", ".hdf5")
_MAX_BYTES, _MAX_ROWS = 2**31, 2**20  # FLAIR's largest user has 4,151 images, in 0.8 GB.
_MAX_RATIO = 500  # Images as floats compress about 20 times; a run of zeros by over 1,000.
_ALWAYS_ALLOWED = 2**26  # Up to this many unpacked bytes, the ratio is not checked.
_BLOCK_BYTES = 2**20
_Opener = Callable[..., io.BufferedIOBase]
_BY_MAGIC: dict[bytes, _Opener] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}


class _BoundedStream(io.RawIOBase):
    """Counts an archive's bytes as they are unpacked, since tarfile itself sets no limit."""

    def __init__(self, stream: io.BufferedIOBase, archive: Path) -> None:
        self._stream, self._archive, self._count = stream, archive, 0
        self._max_bytes = max(_ALWAYS_ALLOWED, _MAX_RATIO * archive.stat().st_size)

    def read(self, size: int = -1) -> bytes:
        with _reading(self._archive, OSError, lzma.LZMAError, zlib.error, EOFError):
            block = self._stream.read(size)
        self._count += len(block)
        self.check_size(self._count)
        return block

    def check_size(self, unpacked: int) -> None:
        fix = "Unpack it yourself."
        files.check_unpacked(self._archive, unpacked, fix)
        if unpacked > self._max_bytes:
            raise InputError(f"{self._archive} unpacks to over {_MAX_RATIO} times its size. {fix}")


def unpack_lzma(archive: Path, target: Path) -> Path:
    with lzma.open(archive) as stream:
        return copy(_BoundedStream(stream, archive), target, archive)


def copy(stream: IO[bytes] | _BoundedStream, target: Path, archive: Path) -> Path:
    with _reading(archive), target.open("wb") as file, progress_bar("Unpacking", None, "B") as bar:
        while block := stream.read(_BLOCK_BYTES):
            bar.update(file.write(block))
    return target


def tar_files(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Streams (base name, content) of the regular files. No path in the archive is ever used."""
    with archive.open("rb") as file:
        opener = _BY_MAGIC.get(file.read(2), open)
    with opener(archive, "rb") as stream, _reading(archive):
        bounded, declared = _BoundedStream(stream, archive), 0
        with tarfile.open(fileobj=bounded, mode="r|") as tar:
            for member in tar:
                declared += member.size  # A sparse member grows beyond the bytes that are read.
                bounded.check_size(declared)
                name = PurePosixPath(member.name.replace("\\", "/")).name
                wanted = member.isfile() and not name.startswith(".")
                if wanted and (content := tar.extractfile(member)):
                    yield name, content
        while bounded.read(_BLOCK_BYTES):  # The checksum is at the very end.
            pass


def read_member(stream: IO[bytes], archive: Path, max_bytes: int) -> bytes:
    with _reading(archive):
        content = stream.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"{archive} holds a file of over {max_bytes >> 20} MiB.")
    return content


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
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


def _reading(archive: Path, *errors: type[Exception]) -> contextlib.AbstractContextManager[None]:
    problem = f"{archive} is damaged or cut short"
    return explained(problem, tarfile.TarError, *errors, end=". Fetch it again.")
