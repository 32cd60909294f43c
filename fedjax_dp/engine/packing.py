"""Ragged users -> blocks of a few fixed shapes, each of which compiles once.

Users of up to one batch are padded to the next power of two. Larger ones are padded to a power of
two of batches, but run only the steps that they have.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_DISPATCH_COST = 1 / 8  # Of the time of the largest block allowed.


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
    sizes: np.ndarray, cohorts: Sequence[np.ndarray], batch_size: int, devices: int, limits: Limits
) -> Layout:
    """The shapes for users with `sizes` examples, with lanes that suit the sample `cohorts`."""
    slots = _slot_counts(sizes, batch_size)
    counts = np.array(
        [np.bincount(np.searchsorted(slots, sizes[c]), minlength=len(slots)) for c in cohorts]
    )
    layout = []
    for slot_count, users in zip(slots, counts.T, strict=True):
        most = max(1, min(limits.users, limits.examples // min(slot_count, batch_size)))
        # Many lanes waste time on the last block's padding, and few on dispatch.
        lanes = np.arange(1, most + 1)
        blocks = -(-users[:, None] // (lanes * devices))
        cost = blocks.sum(axis=0) * (lanes + _DISPATCH_COST * most)
        layout.append(Shape(int(lanes[cost.argmin()]), slot_count))
    return tuple(layout)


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
        for block in np.concatenate([users, padding]).reshape(-1, shape.lanes, devices):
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
