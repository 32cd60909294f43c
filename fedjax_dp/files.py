"""Private folders, and writes that are never half done and never replace a user's file."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from fedjax_dp.aliases import PathLike
from fedjax_dp.errors import InputError, explained, log, some, strerror

MAX_UNPACKED_BYTES = 16 * 2**30
# One slash is enough, since pathlib merges the two. One letter would be a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")
_PRIVATE_KINDS = ("data", "features", "pixels", "compiled")  # The rest of the cache is public.
_ENTRY_PREFIX = re.compile(r"[0-9a-f]{32}|tmp|jit_|pmap_|\.lock")  # Of what the cache writes.


def check_unpacked(path: Path, size: int, fix: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. {fix}")


def user_path(text: PathLike) -> Path:
    """Makes a user's path absolute and expands ~, but leaves an unknown ~name as it is.

    Every path that a user gives comes through here, so that no URL becomes a local folder.
    """
    if not isinstance(text, str | os.PathLike):
        raise InputError(f"A file or folder must be given as a path, not as {text!r}.")
    if _URL.match(os.fspath(text)):
        raise InputError(
            f"{text} is a URL, where a local path is needed. Download it, or mount the bucket (as "
            "with gcsfuse) and give that folder. launch/tpu.py copies a run to --results=gs://..."
        )
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def private_dir(path: Path, ours: bool = False) -> Path:
    """Makes and returns a folder that only its owner can enter, with any parents.

    A folder that exists keeps its mode, unless the caller knows that it is `ours` and no user's.
    """
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if ours and path.stat().st_mode & 0o077:
        with contextlib.suppress(OSError):  # It may be read-only, or another account's.
            path.chmod(0o700)
    return path


def cache_dir(kind: str) -> Path:
    """Makes and returns the subfolder `kind` of $FEDJAX_DP_CACHE or the user's cache folder."""
    given = os.environ.get("FEDJAX_DP_CACHE")
    root = user_path(given or platformdirs.user_cache_dir("fedjax_dp"))
    fix = ". Set FEDJAX_DP_CACHE to a writable folder."
    with explained(f"Cannot use the cache folder {root / kind}", OSError, end=fix, cause=strerror):
        _close_cache(private_dir(root, ours=not given))
        return private_dir(root / kind, ours=not given)


def _close_cache(root: Path) -> None:
    """Makes a cache private that others can read. It may lie among a user's own folders."""

    def holds_only_entries(folder: Path) -> bool:
        return all(_ENTRY_PREFIX.match(path.name) for path in folder.iterdir())

    with contextlib.suppress(OSError):  # Another account's folder cannot be closed.
        folders = [root / kind for kind in _PRIVATE_KINDS if (root / kind).is_dir()]
        exposed = [folder for folder in folders if folder.stat().st_mode & 0o077]
        ours = [folder for folder in exposed if holds_only_entries(folder)]
        if any(any(folder.iterdir()) for folder in ours):
            if set(root.iterdir()) <= {*ours, root / "downloads", root / "blt"}:
                ours.append(root)
            for folder in ours:
                folder.chmod(0o700)


def to_json(value: object, indent: int | None = None) -> str:
    """Writes strict JSON, in which infinity becomes the text "inf" and NaN becomes null."""

    def strict(item: object) -> object:
        if isinstance(item, dict):
            return {key: strict(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [strict(entry) for entry in item]
        if isinstance(item, float) and not math.isfinite(item):
            return None if math.isnan(item) else str(item)
        return item

    return json.dumps(strict(value), indent=indent, allow_nan=False)


def read_json(path: Path) -> Any:
    with explained(f"Cannot read {path}", OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes())


def json_bytes(value: object) -> bytes:
    return f"{to_json(value, indent=2)}\n".encode()


def write_json(path: Path, value: object, mode: int = 0o666) -> None:
    write_atomically(path, json_bytes(value), mode)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Writes a file so that no reader sees a part of it. The caller holds the folder's lock."""
    partial = path.with_name(f".{path.name}.partial")
    opener = functools.partial(os.open, mode=mode)
    try:
        with writing(path), open(partial, "wb", opener=opener) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Outputs:
    """Writes a command's files. It replaces or deletes only what it wrote and nobody changed.

    A hidden record in the folder lists the SHA-256 of each file. It is extended before a file is
    written, so that the file is known whenever the process is killed.

    Args:
        folder: where the files go.
        command: names the record, so that several commands can share a folder.
        flag: the option that chooses the folder, for messages.
        used_before: whether the folder has signs of this command's files. Without a record, as
            before release 0.4, edits cannot be told, so a copy is kept of each that is replaced.
    """

    def __init__(
        self, folder: Path, command: str, flag: str = "--out", used_before: bool = False
    ) -> None:
        self.folder, self._command, self._flag = folder, command, flag
        self._record = folder / f".fedjax_dp_{command}"
        self.digests: dict[str, list[str]] = {}  # What each file may hold, if it is ours.
        with contextlib.suppress(InputError, AttributeError, TypeError):
            self.digests = {name: list(known) for name, known in read_json(self._record).items()}
        self._unrecorded = used_before and not self.digests

    def check(self, names: Iterable[str]) -> None:
        """Refuses if a file of these names is a user's. Call it before any long computation."""
        if foreign := [name for name in names if self._is_foreign(name)]:
            raise InputError(
                f"`{self._command}` would overwrite {some(foreign)} in {self.folder}, which it did "
                f"not write or which changed since. Move that away, or choose another {self._flag}."
            )

    def write(
        self, contents: Mapping[str, bytes | None], refuse: bool = True, mode: int = 0o666
    ) -> None:
        """Writes the files, or refuses before it writes any.

        Args:
            contents: by path within the folder. None deletes a file that was written earlier.
            refuse: if false, a user's file is left as it is, with a warning, and the rest written.
            mode: the files' permissions, before the umask.
        """
        written = {name: content for name, content in contents.items() if content is not None}
        new = {name: hashlib.sha256(content).hexdigest() for name, content in written.items()}
        changing = [name for name in new if self._digest(name) != new[name]]
        deleted = [name for name in contents if name not in written]
        changing += [name for name in deleted if name in self.digests or self._unrecorded]
        if refuse:
            self.check(changing)
        elif foreign := [name for name in changing if self._is_foreign(name)]:
            log.warning("Leaving %s in %s as it is: it was edited.", some(foreign), self.folder)
            changing = [name for name in changing if name not in foreign]
        fix = f". Choose another {self._flag}."
        for folder in sorted({(self.folder / name).parent for name in new}):
            with explained(f"Cannot make the folder {folder}", OSError, end=fix, cause=strerror):
                folder.mkdir(parents=True, exist_ok=True)
        present = {name: digest for name in changing if (digest := self._digest(name))}
        if self._unrecorded and present:
            self._keep_copies(present)
        digests = self.digests | {name: [digest] for name, digest in new.items()}
        self._save(digests | {n: [digest, new.get(n, "")] for n, digest in present.items()})
        for name in changing:
            if name in written:
                write_atomically(self.folder / name, written[name], mode)
            else:
                (self.folder / name).unlink(missing_ok=True)
                digests.pop(name, None)
        self._save(digests)

    def _digest(self, name: str) -> str:
        path = self.folder / name
        return file_digest(path) if path.is_file() and not path.is_symlink() else ""

    def _is_foreign(self, name: str) -> bool:
        if not (digest := self._digest(name)):
            return os.path.lexists(self.folder / name)  # A folder or a link is never ours.
        return not self._unrecorded and digest not in self.digests.get(name, ())

    def _keep_copies(self, names: Iterable[str]) -> None:
        folders = (self.folder / f"earlier_{self._command}_{n}" for n in itertools.count(1))
        copies = next(folder for folder in folders if not os.path.lexists(folder))
        private_dir(copies)
        for name in names:
            private_dir((copies / name).parent)
            write_atomically(copies / name, (self.folder / name).read_bytes())
        log.info("The files that are replaced may have edits, so %s has copies.", copies)

    def _save(self, digests: dict[str, list[str]]) -> None:
        if digests != self.digests:
            write_json(self._record, digests)
            self.digests, self._unrecorded = dict(digests), False


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds `path` to an OSError that names no file, as the error for a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def sync(paths: Iterable[Path]) -> None:
    """Returns once these files, or these folders' lists of files, would outlast a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def digest(value: object) -> str:
    """Returns the SHA-256 of anything that JSON can hold, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def contains(path: Path, text: bytes) -> bool:
    return path.is_file() and text in path.read_bytes()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lets one process at a time work on a cache entry. A killed holder frees the lock."""
    lock = filelock.FileLock(path.with_name(path.name + ".lock"))
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        log.warning("Waiting for another process that is preparing %s", path)
        held = lock.acquire()
    with held:
        yield
