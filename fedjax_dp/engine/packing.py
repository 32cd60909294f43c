"""Ragged users -> blocks of a few fixed shapes, each of which compiles once.

Users of up to one batch are padded to the next power of two. Larger ones are padded to a power of
two of batches, but run only the steps that they have. Neighbouring sizes share a shape where the
padding costs less than another block would.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# Costs are counted in slots of one local step.
_BLOCK_COST = 1 / 8  # Of dispatching a block, as a share of the largest step allowed.
_LOADING_COST = 1 / 4  # Of gathering a slot.


class Shape(NamedTuple):
    """A block holds `lanes` users on each device, with room for `slots` examples each."""

    lanes: int
    slots: int


Layout = tuple[Shape, ...]  # In ascending order of slots.


class Limits(NamedTuple):
    """What one device takes at a time: users, and examples in one local step of all of them."""

    users: int
    examples: int


def choose_layout(
    sizes: np.ndarray,
    cohorts: Sequence[np.ndarray],
    batch_size: int,
    devices: int,
    limits: Limits,
    by_own_size: bool = False,
    boundary: int = 0,
) -> Layout:
    """The shapes for users with `sizes` examples, with lanes that suit the sample `cohorts`.

    With `by_own_size` a user gets `padded(size)` slots, whoever else there is. Then not even an
    algorithm that fails to mask the padding can make one user's vector depend on another.

    An algorithm may treat blocks of over `boundary` slots in another way. Whether a user is in
    such a block then depends on its own size alone.
    """
    largest_first = [np.sort(sizes[cohort])[::-1] for cohort in cohorts]

    def cheapest(fewer: int, slots: int) -> tuple[float, Shape]:
        """One shape for the users with over `fewer` and up to `slots` examples, and its cost."""
        width = min(slots, batch_size)
        own = [each[(each > fewer) & (each <= slots)] for each in largest_first]
        steps = np.zeros((len(own), max(map(len, own))), int)  # [cohorts, users]
        for row, each in zip(steps, own, strict=True):
            row[: len(each)] = -(-each // width)

        def cost(lanes: int) -> float:
            longest = steps[:, :: lanes * devices]  # A block runs for as long as its first user.
            per_block = _BLOCK_COST * limits.examples + _LOADING_COST * lanes * slots
            return longest.sum() * lanes * width + np.count_nonzero(longest) * per_block

        most = max(1, min(limits.users, limits.examples // width, steps.shape[1]))
        lanes = min(np.unique(np.geomspace(1, most, 128).round().astype(int)).tolist(), key=cost)
        return cost(lanes), Shape(lanes, slots)

    if by_own_size:
        counts = sorted(set(map(padded, np.unique(sizes).tolist())))
        return tuple(cheapest(slots // 2, slots)[1] for slots in counts)
    best: dict[int, tuple[float, Layout]] = {0: (0.0, ())}  # For all users up to each size.
    if boundary > batch_size:
        boundary -= boundary % batch_size  # A user of several batches is padded to whole ones.
    below = _slot_counts(sizes[sizes <= boundary], batch_size)
    for slots in below + _slot_counts(sizes[sizes > boundary], batch_size):
        options = []
        for fewer, (total, layout) in best.items():
            if slots > boundary and fewer < max(below, default=0):
                continue
            added, shape = cheapest(fewer, slots)
            options.append((total + added, (*layout, shape)))
        best[slots] = min(options, key=lambda option: option[0])
    return best[max(best)][1]


def padded(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


def pack(
    cohort: np.ndarray, sizes: np.ndarray, layout: Layout, devices: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Yields (users [devices, lanes], slots) until everyone has a lane. -1 is an empty lane."""
    # Sorted, so that the users of a block take about the same number of steps.
    cohort = cohort[np.argsort(sizes[cohort], kind="stable")]
    ends = np.searchsorted(sizes[cohort], [shape.slots for shape in layout], side="right")
    if ends[-1] < len(cohort):
        raise ValueError(f"No block of {layout} holds {sizes[cohort[-1]]} examples.")
    for shape, users in zip(layout, np.split(cohort, ends[:-1]), strict=True):
        padding = np.full(-len(users) % (devices * shape.lanes), -1)
        for block in np.concatenate([users[::-1], padding]).reshape(-1, shape.lanes, devices):
            yield block.T, shape.slots


def _slot_counts(sizes: np.ndarray, batch_size: int) -> list[int]:
    """For each class of sizes that occurs, the slots that its largest user needs."""
    largest = {}
    for size in np.unique(sizes).tolist():
        batches = -(-size // batch_size)
        if batches == 1:
            largest[0, (size - 1).bit_length()] = size
        else:
            largest[1, (batches - 1).bit_length()] = batches * batch_size
    return sorted(largest.values())
