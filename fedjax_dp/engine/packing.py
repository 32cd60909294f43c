"""Ragged users -> blocks of a few fixed shapes, each of which compiles once.

Users of up to one batch are padded to the next power of two. Larger ones are padded to a power of
two of batches, but run only the steps that they have. Neighbouring sizes share a shape where the
padding costs less than another block would. A lane is one user's place in a block, and a slot one
example's place in a lane.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# Costs are counted in slots of one local step.
_BLOCK_COST = 1 / 16  # Dispatching a block costs this share of the largest step allowed.
_LOADING_COST = 1 / 4  # Gathering a slot costs this share of computing it.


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
    boundary: int = 0,
) -> Layout:
    """The cheapest shapes for users with `sizes` examples, in `cohorts` like these.

    Whether a user gets over `boundary` slots depends on its own size alone.
    """
    largest_first = [np.sort(sizes[cohort])[::-1] for cohort in cohorts]
    if boundary > batch_size:
        boundary -= boundary % batch_size  # A user of several batches is padded to whole ones.
    below = _slot_counts(sizes[sizes <= boundary], batch_size)
    best: dict[int, tuple[float, Layout]] = {0: (0.0, ())}  # For all users up to each size.
    for slots in below + _slot_counts(sizes[sizes > boundary], batch_size):
        options = []
        for fewer, (total, layout) in best.items():
            if slots <= boundary or fewer >= max(below, default=0):
                cost, shape = _cheapest(largest_first, fewer, slots, batch_size, devices, limits)
                options.append((total + cost, (*layout, shape)))
        best[slots] = min(options, key=lambda option: option[0])
    return best[max(best)][1]


def layout_by_own_size(
    sizes: np.ndarray, cohorts: Sequence[np.ndarray], devices: int, limits: Limits
) -> Layout:
    """A user gets `padded(size)` slots, whoever else there is, and takes them in one step.

    Then not even a client that fails to mask the padding can make one user depend on another.
    """
    largest_first = [np.sort(sizes[cohort])[::-1] for cohort in cohorts]
    counts = sorted(set(map(padded, np.unique(sizes).tolist())))
    return tuple(_cheapest(largest_first, n // 2, n, n, devices, limits)[1] for n in counts)


def _cheapest(
    cohorts: list[np.ndarray], fewer: int, slots: int, batch_size: int, devices: int, limits: Limits
) -> tuple[float, Shape]:
    """One shape for the users with over `fewer` and up to `slots` examples, and its cost.

    Each of `cohorts` is its users' sizes, largest first.
    """
    width = min(slots, batch_size)
    own = [each[(each > fewer) & (each <= slots)] for each in cohorts]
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


def padded(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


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


def least_steps(sizes: np.ndarray, batch_size: int, epochs: int, slots: int) -> int:
    """No schedule is shorter than its longest user, or than all examples over the `slots`."""
    longest = epochs * -(-int(sizes.max(initial=0)) // batch_size)
    return max(longest, -(-epochs * int(sizes.sum()) // slots))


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
