"""The ladder of shapes that users are computed in, and the packing of a cohort into blocks of them.

A lane is one user's place in a block, and a slot one example's place in a lane. Programs of other
shapes round differently, and local SGD can amplify that without limit. So a user's shape must never
follow the other users: its slots come from its own size, and the lanes from the settings and the
hardware. The others' sizes decide only which rungs of this ladder are compiled, and how often each
runs.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from fedjax_dp import arrays
from fedjax_dp.aliases import Array, PyTree
from fedjax_dp.data.columns import Column
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine.computation import Batching
from fedjax_dp.privacy import randomness


class Shape(NamedTuple):
    """A block holds `lanes` users on each device, with room for `slots` examples each."""

    lanes: int
    slots: int


Layout = tuple[Shape, ...]  # The rungs that someone stands on, in ascending order of slots.


class Limits(NamedTuple):
    """What one device takes at a time.

    Attributes:
        users: the most in a block.
        examples: the most in one local step of all of them.
        overhead: the fixed cost of a block, as the number of slots that take as long to compute.
    """

    users: int
    examples: int
    overhead: float = math.inf


def padded(size: int) -> int:
    """Rounds up to a power of two."""
    return 1 << (size - 1).bit_length()


def slots_for(size: int, batching: Batching | None, max_examples: int) -> int:
    """Counts the slots of a user with `size` examples.

    Local SGD gets a power of two of examples, or else of batches, and runs only the steps that the
    user has. A client of one step pays for every slot, and gets 1, 2, 5, 10, 20 and so on, which
    fits simulated users of a round size exactly. The user's own code gets a power of two.
    """
    size = min(size, max_examples)
    if batching is None:
        return padded(size)
    if (batch_size := batching.batch_size) is None:
        steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        slots = next(step for step in steps if step >= size)
        return slots if 1.25 * slots < max_examples else max_examples
    if size <= batch_size:
        return min(padded(size), batch_size, max_examples)
    return batch_size * min(padded(-(-size // batch_size)), -(-max_examples // batch_size))


def lanes_for(slots: int, batch_size: int | None, cohort_size: int, limits: Limits) -> int:
    """Counts the lanes of a rung, for about `cohort_size` users on each device.

    Few lanes mean many blocks, each with its overhead. Many lanes waste more in the last block,
    which is partly empty. The two costs are equal at the square root below.
    """
    balanced = math.sqrt(cohort_size * limits.overhead / slots)
    most = min(limits.users, limits.examples // min(slots, batch_size or slots))
    return max(1, min(math.ceil(min(balanced, cohort_size)), most))


def lay_out(
    sizes: np.ndarray,
    batching: Batching | None,
    max_examples: int,
    cohort_size: int,
    limits: Limits,
) -> Layout:
    """Returns the padded block shapes that users of these `sizes` need."""
    rungs = {slots_for(size, batching, max_examples) for size in np.unique(sizes).tolist()}
    batch_size = batching.batch_size if batching else None
    return tuple(Shape(lanes_for(n, batch_size, cohort_size, limits), n) for n in sorted(rungs))


def short_ladder(
    sizes: np.ndarray, batching: Batching, max_examples: int, cohort_size: int, limits: Limits
) -> Layout:
    """Does what `lay_out` does with fewer rungs, where users of several batches are `Lazy`.

    Those pay only for their real steps, so a rung holds up to 32 times the one below. Their lanes
    share no arithmetic, and are only as many as make up for the fixed cost of a step.
    """
    batch = batching.batch_size or max_examples
    tops = np.append(np.minimum(4 ** np.arange(16), batch), batch * 32 ** np.arange(7))
    rounded = tops[np.searchsorted(tops, sizes)]
    layout = lay_out(rounded, batching, max_examples, cohort_size, limits)
    return tuple(
        Shape(math.ceil(min(lanes, limits.overhead / batch)) if slots > batch else lanes, slots)
        for lanes, slots in layout
    )


def pack(
    cohort: np.ndarray, sizes: np.ndarray, layout: Layout, devices: int
) -> Iterator[tuple[Shape, np.ndarray]]:
    """Yields each shape with its users [blocks, devices, lanes]. -1 is an empty lane."""
    # Sorted, so that the users of a block take about the same number of steps.
    cohort = cohort[np.argsort(sizes[cohort], kind="stable")]
    ends = np.searchsorted(sizes[cohort], [shape.slots for shape in layout], side="right")
    if ends[-1] < len(cohort):
        raise ValueError(f"No block of {layout} holds {sizes[cohort[-1]]} examples.")
    for shape, users in zip(layout, np.split(cohort, ends[:-1]), strict=True):
        padding = np.full(-len(users) % (devices * shape.lanes), -1)
        in_blocks = np.concatenate([users[::-1], padding]).reshape(-1, shape.lanes, devices)
        yield shape, in_blocks.swapaxes(1, 2)


class Block(NamedTuple):
    """Some users' examples. Every array leads with [devices, lanes].

    Attributes:
        x, y: [..., slots, ...]. Slots past a user's size repeat its first example, so that a lane
            holds nothing of any other user. An empty lane borrows an example, and has no weight.
        size: the number of real examples, which is 0 in an empty lane.
        id: the low 32 bits of the user's id, from which its random key derives.
        gram: [..., slots, slots], if it is kept.
        state: [..., members, ...], what users keep between their turns, if anything.
    """

    x: PyTree
    y: Array
    size: Array
    id: Array
    gram: Array | None = None
    state: PyTree = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lazy:
    """Stands for the examples `read(rows)`. A step takes its own `rows`, and reads only those."""

    rows: jax.Array
    read: Callable[[jax.Array], jax.Array] = dataclasses.field(metadata={"static": True})


def gather(data: ClientData, users: np.ndarray, slots: int, cap: int, seed: int, t: int) -> Block:
    """Reads the block that `select` describes."""
    rows, size, ids = select(data, users, slots, cap, seed, t)
    return Block(take(data.x, rows), data.y[rows], size, ids)


def select(
    data: ClientData, users: np.ndarray, slots: int, cap: int, seed: int, t: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows [..., slots], sizes and ids of a block of the indices `users` in round t."""
    present = users >= 0
    users = np.where(present, users, users.max(initial=0))
    starts = data.offsets[users]
    owned = np.where(present, data.offsets[users + 1] - starts, 0)
    size = np.minimum(owned, cap)
    positions = np.where(np.arange(slots) < size[..., None], np.arange(slots), 0)
    rows = data.rows[starts[..., None] + positions]
    for lane in zip(*np.nonzero(owned > cap), strict=True):
        rows[lane][:cap] = rows_of(data, users[lane], cap, seed, t)
    return rows, size.astype(np.int32), data.ids[users].astype(np.uint32)


def rows_of(data: ClientData, user: int, cap: int, seed: int, t: int) -> np.ndarray:
    """Returns the rows that a user trains on in round t: all its own, or a sample of `cap`."""
    rows = data.rows[data.offsets[user] : data.offsets[user + 1]]
    if len(rows) <= cap:
        return rows
    rng = randomness.generator(seed, "cap", t, int(data.ids[user]))
    return rows[rng.subset(len(rows), cap)]


def take(columns: PyTree, rows: np.ndarray) -> PyTree:
    """Reads `rows` of a column or a tree of them, aligned so that XLA need not copy them."""

    def read(column: Column) -> np.ndarray:
        if isinstance(column, np.ndarray) and column.flags.c_contiguous:
            return arrays.take(np.asarray(column), rows)
        return column[rows]

    return jax.tree.map(read, columns)
