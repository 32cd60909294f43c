"""A folder with a file for each round that has been released, so that none is released twice."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.errors import InputError, explained
from fedjax_dp.federation import messages
from fedjax_dp.federation.messages import MessageError


class Ledger:
    """Keeps round T's message in T.bin. The newest file is the count of the rounds spent.

    An empty file is named after their recipe and server, so that a damaged message costs only its
    own round.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        stems = (path.stem for path in folder.glob("*.bin"))
        self.newest = max((int(stem) for stem in stems if stem.isdecimal()), default=0)

    def is_open_to(self, header: Json) -> bool:
        """Says whether all that is spent went to the recipe and the server of this header."""
        if not self.newest:
            return True
        try:
            return self._mark(messages.header_of(self.stored(self.newest))) == self._mark(header)
        except InputError:
            if self._mark(header).exists():
                return True
            raise

    def stored(self, number: int) -> bytes:
        """Reads a round's message, or names its file if that is damaged."""
        with self.reading(number):
            message = self._path(number).read_bytes()
            if messages.header_of(message)["round"] != number:
                raise MessageError("It holds another round.")
        return message

    def reading(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Blames the round's file for a MessageError. That is for this machine's operator alone."""
        fix = " Restore it from a copy. Do not delete it: the round is spent, and to answer it "
        fix += "again with other noise would void the guarantee."
        return explained(f"Cannot use {self._path(number)}", InputError, end=fix)

    def once(self, number: int, compute: Callable[[], bytes]) -> bytes:
        """Returns a round's message, which is computed the first time only, and is on the disk."""
        if number > self.newest:
            message = compute()
            self._mark(messages.header_of(message)).touch(0o600)
            files.write_atomically(self._path(number), message, mode=0o600)
            self.newest = number
        elif not self._path(number).exists():  # It was missed or deleted, and nothing tells which.
            raise MessageError(
                f"Round {number} is not stored, and a later one is. It stays closed."
            )
        files.sync([self._folder, self._folder.parent])
        return self.stored(number)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.bin"

    def _mark(self, header: Json) -> Path:
        return self._folder / f"{files.digest([header['recipe'], header['server']])}.run"


@contextlib.contextmanager
def open_ledger(folder: Path) -> Iterator[Ledger]:
    """Holds the ledger for this process alone. Another one waits its turn."""
    files.private_dir(folder, ours=True)
    with files.locked(folder / "ledger"):
        yield Ledger(folder)
