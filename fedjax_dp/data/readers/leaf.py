"""LEAF's JSON (Caldas et al. 2018): files with "users", and "user_data" with each one's x and y."""

import collections
import contextlib
import json
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedjax_dp import placeholders
from fedjax_dp.data import doubts, images
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Chunk, Source, rows_of, split_in, splits_in
from fedjax_dp.errors import InputError, explained, some

MAX_BYTES = 2**30
_FEMNIST_SIDE = 28


def find(root: Path, paths: list[Path]) -> list[Path]:
    """The JSON files in the folders that hold LEAF's, so that a damaged one is not passed over."""
    folders = {path.parent for path in paths if path == root or _is_leaf(path)}
    found = [
        p
        for p in paths
        if p.parent in folders and (p.parent != root or split_in(p, root) or _is_leaf(p))
    ]
    # LEAF keeps the data from before its split beside train/ and test/.
    splits = splits_in(found, root, format_1=False)
    found = [path for path in found if splits[path]] or found
    homes = {(splits[path], path.parent) for path in found}
    if len(homes) > len(dict(homes)):
        raise InputError(f"data.path: {root} holds {some(sorted(folders))}. Name the one to use.")
    return found


def _is_leaf(path: Path) -> bool:
    with (
        contextlib.suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return all(content.find(key) >= 0 for key in (b'"user_data"', b'"x"', b'"y"'))
    return False


def read(root: Path, paths: list[Path], reading: Reading) -> Source:
    reading.note(input="x", label="y", user="the keys of user_data")
    splits = splits_in(paths, root, format_1=False)
    if any(splits.values()):
        reading.note(split="the names of the files or their folders")
    else:
        reading.warnings += doubts.about_places(n for p in paths for n in p.relative_to(root).parts)
    chunks = (c for path in paths for c in _chunks(path, splits[path] or "train", reading))
    return Source(str(root), _watched(chunks, reading))


def _watched(chunks: Iterator[Chunk], reading: Reading) -> Iterator[Chunk]:
    """LEAF puts each user in one file, and a second run of it leaves the first's files there."""
    users: collections.Counter[str] = collections.Counter()
    for chunk in chunks:
        if chunk.split == "train" and chunk.client is not None:
            users[str(chunk.client[0])] += 1
        yield chunk
    if repeated := [user for user, count in users.items() if count > 1]:
        reading.warn(
            f"The user {repeated[0]!r} is in several train files, which are joined. If they come "
            "from different runs of LEAF's scripts, keep one run's, or test rows may train."
        )


def _chunks(path: Path, split: str, reading: Reading) -> Iterator[Chunk]:
    placeholders.refuse(path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB. Share its users among more files.")
    damage = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with explained(f"{path} is not a complete JSON file in LEAF's layout", *damage, cause=repr):
        content = json.loads(path.read_bytes())
        data = content["user_data"]
        if len(listed := content.get("users", ())) > len(data):
            raise InputError(f"{path} lists {len(listed)} users, and has the data of {len(data)}.")
        users = [(user, np.array(own["x"]), list(own["y"])) for user, own in data.items()]
    for user, x, y in users:
        name = f"{path}, user {user!r}"
        if x.shape[:1] != (len(y),):
            raise InputError(f"{name}: x and y differ in length.")
        if not y:
            continue
        if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf":
            raise InputError(
                f"{name}: x must hold features or pixels. List files in a CSV manifest."
            )
        if not all(label is None or isinstance(label, str | int | float) for label in y):
            raise InputError(f"{name}: y must hold one number or text for each example.")
        if x.shape[1:] == (_FEMNIST_SIDE**2,):
            x = x.reshape(-1, _FEMNIST_SIDE, _FEMNIST_SIDE)
            reading.note(input="x, as images of 28 x 28")
        if x.ndim > 2:  # JSON does not tell 1.0 from 1.
            x = x.astype(float) if x.max() <= 1 else x
            scale = images.pixel_scale([x], name, reading.columns.bit_depth)
            x = images.to_uint8(images.channels_last(x, name), scale)
        yield Chunk(split, x, y, rows_of(name), [user] * len(y))
