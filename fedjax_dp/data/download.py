"""Downloads that resume, and archives that cannot escape their folder or fill the disk."""

import contextlib
import http.client
import lzma
import tarfile
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from fedjax_dp import files
from fedjax_dp.errors import InputError
from fedjax_dp.progress import progress_bar

MAX_UNPACKED_BYTES = 16 * 2**30
_BLOCK = 2**20
_ATTEMPTS = 3  # In a row that bring no new bytes.
_DAMAGE = (tarfile.TarError, lzma.LZMAError, zlib.error, EOFError)


def fetch(url: str, folder: Path, sha256: str = "") -> Path:
    """The file at `url`, kept in `folder`. It gets its name only once it is whole and checked."""
    path = folder / url.rpartition("/")[2]
    partial = path.with_name(path.name + ".partial")
    folder.mkdir(exist_ok=True)
    with files.locked(path):
        if path.exists():
            return path
        partial.touch()
        failures = 0
        while True:
            before = partial.stat().st_size
            try:
                _append(url, partial)
                break
            except (
                urllib.error.URLError,
                http.client.HTTPException,
                ConnectionError,
                TimeoutError,
            ) as error:
                failures = 0 if partial.stat().st_size > before else failures + 1
                if failures == _ATTEMPTS:
                    raise InputError(
                        f"Cannot download {url}: {error}. Run the command again to carry on, or "
                        "fetch the data elsewhere and pass --config.data.path=FILE_OR_FOLDER."
                    ) from error
        if sha256 and (found := files.file_digest(partial)) != sha256:
            partial.unlink()
            raise InputError(f"{url} has the SHA-256 {found}, not {sha256}. Try again.")
        return partial.rename(path)


def _append(url: str, partial: Path) -> None:
    """Fetches the rest of the file, or all of it if the server's copy is no longer the same."""
    tag = partial.with_suffix(".etag")
    start = partial.stat().st_size
    headers = {"Range": f"bytes={start}-"} if start else {}
    if start and tag.exists():
        headers["If-Range"] = tag.read_text()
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
                tag.write_text(etag)
            while block := response.read1(_BLOCK):
                file.write(block)
                bar.update(len(block))
    if total is not None and partial.stat().st_size < total:
        raise ConnectionError(f"it ended after {partial.stat().st_size:,} of {total:,} bytes")
    tag.unlink(missing_ok=True)


def unpack_lzma(archive: Path, target: Path) -> Path:
    with _reading(archive), lzma.open(archive) as stream:
        return copy_limited(stream, target, archive)


def copy_limited(stream: IO[bytes], target: Path, archive: Path) -> Path:
    with _reading(archive), target.open("wb") as file, progress_bar("Unpacking", None, "B") as bar:
        while block := stream.read(_BLOCK):
            if file.tell() + len(block) > MAX_UNPACKED_BYTES:
                raise InputError(f"{archive} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB.")
            bar.update(file.write(block))
    return target


def tar_files(archive: Path, max_bytes: int) -> Iterator[tuple[str, IO[bytes]]]:
    """Streams (base name, content) of the regular files. No path in the archive is ever used."""
    with _reading(archive), tarfile.open(archive, "r|*") as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            if member.size > max_bytes:
                raise InputError(f"{archive}: {member.name} is over {max_bytes:,} bytes.")
            if member.isfile() and not name.startswith(".") and (stream := tar.extractfile(member)):
                yield name, stream


def read_member(stream: IO[bytes], archive: Path) -> bytes:
    with _reading(archive):
        return stream.read()


@contextlib.contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{archive} is damaged or cut short: {error}. Fetch it again.") from error
