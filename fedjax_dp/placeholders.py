"""Small files that stand where a large one should be, since it has not been fetched yet."""

import contextlib
from pathlib import Path

from fedjax_dp.errors import InputError

_BY_START = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer, not the file itself. Run `git annex get`",
    b"<!doctype html": "a web page, not the file itself. Download the raw file",
    b"<html": "a web page, not the file itself. Download the raw file",
}
_HEAD_BYTES = 64


def described(content: bytes) -> str | None:
    """What stands in for the file and how to get the real one, or None for any other content."""
    head = content[:_HEAD_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((text for start, text in _BY_START.items() if head.startswith(start)), None)


def refuse(path: Path) -> None:
    """Raises for a placeholder. A file that cannot be opened is left to its reader."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if found := described(file.read(_HEAD_BYTES)):
            raise InputError(f"{path} is {found}.")
