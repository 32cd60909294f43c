"""Downloads that resume."""

import http.client
import urllib.error
import urllib.request
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.errors import InputError
from fedjax_dp.progress import progress_bar

_BLOCK_BYTES = 2**20
_ATTEMPTS = 3  # A download is given up after this many tries in a row that bring no new bytes.
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)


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
