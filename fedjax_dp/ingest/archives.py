"""Downloads and opens archives, so that none can escape its folder, or fill disk or memory."""

import bz2
import contextlib
import gzip
import http.client
import io
import lzma
import tarfile
import urllib.error
import urllib.request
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
_ATTEMPTS = 3  # A download is given up after this many tries in a row that bring no new bytes.
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)
_Opener = Callable[..., io.BufferedIOBase]
_BY_MAGIC: dict[bytes, _Opener] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}


def fetch(url: str, folder: Path, sha256: str = "") -> Path:
    """Downloads `url` into `folder`. The file gets its name only once it is whole and checked."""
    path = folder / url.rpartition("/")[2]
    partial = path.with_name(path.name + ".partial")
    files.private_dir(folder, ours=True)
    with files.locked(path):
        if path.exists():
            return path
        partial.touch(0o600)
        failures = 0
        while True:
            before = partial.stat().st_size
            try:
                _append(url, partial)
                break
            except _NETWORK_ERRORS as error:
                failures = 0 if partial.stat().st_size > before else failures + 1
                if failures == _ATTEMPTS:
                    raise InputError(
                        f"Cannot download {url}: {error}. Run the command again to carry on, or "
                        "fetch the data elsewhere and pass --config.data.path=FILE_OR_FOLDER."
                    ) from error
        if sha256 and (actual := files.file_digest(partial)) != sha256:
            partial.unlink()
            raise InputError(f"{url} has the SHA-256 {actual}, not {sha256}. Try again.")
        return partial.rename(path)


def _append(url: str, partial: Path) -> None:
    """Fetches the rest of the file, or all of it if the server's copy is no longer the same."""
    etag_file = partial.with_suffix(".etag")
    start = partial.stat().st_size
    headers = {"Range": f"bytes={start}-"} if start else {}
    if start and etag_file.exists():
        headers["If-Range"] = etag_file.read_text()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial.write_bytes(b"")
        raise
    with response:
        start = start if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
        total = None if response.length is None else start + response.length
        with partial.open("ab") as file, progress_bar(partial.stem, total, "B", start) as bar:
            file.truncate(start)
            if etag := response.headers.get("ETag"):
                etag_file.write_text(etag)
            while block := response.read1(_BLOCK_BYTES):
                file.write(block)
                bar.update(len(block))
    if total is not None and partial.stat().st_size < total:
        raise ConnectionError(f"it ended after {partial.stat().st_size:,} of {total:,} bytes")
    etag_file.unlink(missing_ok=True)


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
        counted, declared = _BoundedStream(stream, archive), 0
        with tarfile.open(fileobj=counted, mode="r|") as tar:
            for member in tar:
                declared += member.size  # A sparse member grows beyond the bytes that are read.
                counted.check_size(declared)
                name = PurePosixPath(member.name.replace("\\", "/")).name
                wanted = member.isfile() and not name.startswith(".")
                if wanted and (content := tar.extractfile(member)):
                    yield name, content
        while counted.read(_BLOCK_BYTES):  # The checksum is at the very end.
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
