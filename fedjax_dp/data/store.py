"""The client store: a data set converted once into memory-mapped columns.

    meta.json          format_version, the labels, each split's shape and digests, readers' notes
    checksums.json     each other file's CRC-32, with its size and times when that was taken
    SPLIT/x.bin        uint8 images or float32 features in C order, or image files end to end
    SPLIT/x_ends.npy   for image files: the offsets between them
    SPLIT/y.npy        class indices [N], or a multi-hot matrix packed into bits
    SPLIT/client.npy   optional: each row's user, numbered by first appearance
    SPLIT/coarse.npy   optional: each row's coarse label
    SPLIT/silo.npy     optional: each row's silo, as an index into the split's "silos" in meta.json
    SPLIT/user_ids.npy optional, with client.npy: a 64-bit hash of each user's id
    SPLIT/row_keys.npy optional, with client.npy: a 64-bit checksum of each row's content
    SPLIT/image_keys.npy optional: a 64-bit checksum of each image's pixels

Rows keep the order of the source and users are an index over them. Every partition of a data set
therefore shares one store and one feature cache.
"""

import contextlib
import dataclasses
import fcntl
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.data.columns import Column, EncodedImages, MultiHot
from fedjax_dp.data.images import window_of
from fedjax_dp.errors import InputError, explained

FORMAT_VERSION = 3  # Stores have had checksums since 3.
# A larger file is checked only if its size or times have changed, as they do with any write.
_ALWAYS_CHECKED_BYTES = 2**28


class Silos(NamedTuple):
    """The sites that hold a split's users. `of_rows` [rows] indexes `names`."""

    names: list[str]
    of_rows: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ClientData:
    """Examples grouped by user: user i owns the rows `rows[offsets[i]:offsets[i + 1]]` of x and y.

    `ids` is uint64 [users], and stays with a user whoever else there is. `x_digest` names the
    content of the whole column x.
    """

    x: Column
    y: Column
    rows: np.ndarray
    offsets: np.ndarray
    ids: np.ndarray
    x_digest: str = ""
    silos: Silos | None = None

    @property
    def num_clients(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def select(self, keep: np.ndarray) -> "ClientData":
        """The users for whom the mask `keep` [num_clients] is true."""
        offsets = np.concatenate([[0], np.cumsum(self.sizes[keep])])
        rows = self.rows[np.repeat(keep, self.sizes)]
        return dataclasses.replace(self, rows=rows, offsets=offsets, ids=self.ids[keep])


class Split(NamedTuple):
    """A split as it is stored. `digest` names all of its content but users' ids and silos."""

    x: Column
    y: Column
    client: np.ndarray | None
    coarse: np.ndarray | None
    x_digest: str
    digest: str
    user_ids: np.ndarray | None = None
    row_keys: np.ndarray | None = None
    silos: Silos | None = None
    image_keys: np.ndarray | None = None


class Labels(NamedTuple):
    """A data set's classes."""

    names: list[str]
    multi_label: bool
    declared: bool  # Whether the format lists them, so that they are not just the labels seen.
    untrained: list[str]  # Those outside the training split only, and where each first occurs.


class Store(NamedTuple):
    """A converted data set."""

    splits: dict[str, Split]
    labels: Labels
    account: Json | None = None  # How the data was read, as `fedjax-dp data` shows it.
    objections: Sequence[str] = ()  # Why no model should be released from this reading.
    built_in: bool = False  # Whether it is one of the public data sets of `data.name`.
    classes_from_rows: bool = False  # Whether its `labels` were declared only by what rows hold.


def seal(folder: Path) -> None:
    """Makes a new store's files private, and adds their checksums."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in paths:
        path.chmod(0o600)
    # What a crash does to the smaller files is seen when they are opened.
    files.sync(path for path in paths if path.stat().st_size > _ALWAYS_CHECKED_BYTES)
    sums = {path.relative_to(folder).as_posix(): [_crc(path), _stamp(path)] for path in paths}
    (folder / "checksums.json").touch(0o600)
    (folder / "checksums.json").write_text(files.to_json(sums))


def open_store(folder: Path) -> Store:
    """Opens a store of any release, unless it is damaged. Its `account` is the readers' notes."""
    damage = (InputError, OSError, ValueError, LookupError, EOFError, TypeError, AttributeError)
    fix = ". Delete that folder, and it is converted again."
    with explained(f"The converted data in {folder} cannot be opened", *damage, end=fix):
        meta = files.read_json(folder / "meta.json")
        if meta["format_version"] > FORMAT_VERSION:
            raise ValueError(f"its format {meta['format_version']} needs a newer fedjax_dp")
        if meta["format_version"] >= 3 or (folder / "checksums.json").exists():
            _verify(folder)
        labels = Labels(**meta["labels"])
        splits = {n: _open_split(folder / n, info, labels) for n, info in meta["splits"].items()}
        return Store(splits, labels, meta.get("notes"))


def remove_unless_open(folder: Path) -> None:
    """Removes a store, unless a process has it open or the file system cannot tell."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        for path in folder.glob("*/x.bin"):
            fcntl.flock(held.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


def _verify(folder: Path) -> None:
    for name, (crc, stamp) in files.read_json(folder / "checksums.json").items():
        path = folder / name
        untouched = path.stat().st_size > _ALWAYS_CHECKED_BYTES and _stamp(path) == stamp
        if not untouched and _crc(path) != crc:
            raise ValueError(f"{name} is damaged")


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _claimed(path: Path) -> np.ndarray:
    """Maps a file's bytes with a shared lock, which lasts as long as any view of them."""
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_SH)
        return np.asarray(np.memmap(file, np.uint8, "r"))


def _open_split(folder: Path, info: Json, labels: Labels) -> Split:
    def column(name: str) -> np.ndarray:
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

    x: Column
    content = _claimed(folder / "x.bin")
    if info["dtype"] == "encoded":
        native, ends = tuple(info["shape"][1:]), column("x_ends")
        window = window_of(info.get("window", ""), info.get("bit_depth", 0))
        x = EncodedImages(folder / "x.bin", ends, native, window=window, claim=content)
        if len(content) != ends[-1]:
            raise ValueError(f"{x.file} is cut short")
    else:
        x = content.view(info["dtype"]).reshape(info["shape"])
    y = MultiHot(column("y"), len(labels.names)) if labels.multi_label else column("y")
    client, coarse = (column(n) if n in info["columns"] else None for n in ("client", "coarse"))
    identities = {name: column(name) for name in info.get("identities", ())}
    silos = Silos(info["silos"], column("silo")) if "silos" in info else None
    return Split(x, y, client, coarse, info["x_digest"], info["digest"], **identities, silos=silos)
