"""Gathers the examples of packed users from the store."""

from typing import NamedTuple

import numpy as np

from fedjax_dp.aliases import Array
from fedjax_dp.arrays import aligned_empty
from fedjax_dp.data.columns import Column
from fedjax_dp.data.store import ClientData
from fedjax_dp.privacy import randomness


class Block(NamedTuple):
    """Every array leads with [devices, lanes]. An empty lane has size 0.

    Attributes:
        x, y: [..., slots, ...]. Slots past a user's size repeat its first example, so that a lane
            holds nothing of any other user. An empty lane borrows an example, and has no weight.
        size: the number of real examples.
        id: the low 32 bits of the user's id, from which its random key derives.
        gram: [..., slots, slots], if it is kept.
    """

    x: Array
    y: Array
    size: Array
    id: Array
    gram: Array | None = None


class Selection(NamedTuple):
    """A block before its examples are read: their `rows` [..., slots] in the store."""

    rows: np.ndarray
    size: np.ndarray
    id: np.ndarray


def select(
    data: ClientData, users: np.ndarray, slots: int, cap: int, seed: int, t: int
) -> Selection:
    """For the indices `users` in round t. A user with over `cap` examples gives a fresh sample."""
    present = users >= 0
    users = np.where(present, users, users.max(initial=0))
    starts = data.offsets[users]
    owned = np.where(present, data.offsets[users + 1] - starts, 0)
    size = np.minimum(owned, cap)
    positions = np.where(np.arange(slots) < size[..., None], np.arange(slots), 0)
    for lane in zip(*np.nonzero(owned > cap), strict=True):
        rng = randomness.generator(seed, "cap", t, int(data.ids[users[lane]]))
        positions[lane][:cap] = rng.choice(owned[lane], cap, replace=False)
    rows = data.rows[starts[..., None] + positions]
    return Selection(rows, size.astype(np.int32), data.ids[users].astype(np.uint32))


def gather(data: ClientData, users: np.ndarray, slots: int, cap: int, seed: int, t: int) -> Block:
    rows, size, ids = select(data, users, slots, cap, seed, t)
    return Block(take(data.x, rows), data.y[rows], size, ids)


def take(column: Column, rows: np.ndarray) -> np.ndarray:
    """`column[rows]`, aligned so that XLA on a CPU uses it where it lies instead of copying it."""
    if not isinstance(column, np.ndarray) or not column.flags.c_contiguous:
        return column[rows]
    out = aligned_empty((*rows.shape, *column.shape[1:]), column.dtype)
    return column.take(rows, axis=0, out=out, mode="clip")  # The default mode would buffer.
