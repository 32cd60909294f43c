"""Fills flat batches of example slots with users' local steps, for `shared`.

A user holds a lane from its first step to its last. Its steps keep their order, so a flat batch
has examples of at most one of them, but one step may be spread over several flat batches. Users
with the most steps left go first, since they decide when the round ends.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_dp.engine.packing import Layout, Limits, Shape, least_steps

_PROGRAM_COST = 0.03  # Another program must save this share of the work to be worth compiling.
_FREE_STEPS = 1.1  # Times the least possible. Steps past that count as work.
_SIMULATED_STEPS = 400  # In all, for each layout that is tried.


class FlatBatch(NamedTuple):
    """What each lane puts into one flat batch of `slots` slots. Arrays are [devices, lanes].

    Attributes:
        user: an index into the cohort, or -1.
        epoch: the user's local epoch.
        start, count: it gives the examples start:start + count of that epoch's order.
        batch: the size of the local step that they belong to.
        ends_step, ends_user: whether they complete that step, and the user's last one.
    """

    slots: int
    user: np.ndarray
    epoch: np.ndarray
    start: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    batch: np.ndarray
    ends_step: np.ndarray
    ends_user: np.ndarray


def schedule(
    sizes: np.ndarray, batch_size: int, epochs: int, layout: Layout, devices: int
) -> Iterator[FlatBatch]:
    """One round, for a cohort whose users have `sizes` examples."""
    widths, lanes = np.array([shape.slots for shape in layout]), layout[0].lanes
    longest_first = np.argsort(-sizes, kind="stable")
    queues = [longest_first[device::devices] for device in range(devices)]
    work = np.array([epochs * sizes[queue].sum() for queue in queues])  # Example-steps left.
    user, (size, done) = np.full((devices, lanes), -1), np.zeros((2, devices, lanes), int)
    while work.any():
        for device, queue in enumerate(queues):
            free = np.flatnonzero(user[device] < 0)[: len(queue)]
            user[device, free], queues[device] = queue[: len(free)], queue[len(free) :]
            size[device, free], done[device, free] = sizes[queue[: len(free)]], 0
        epoch, start = np.divmod(done, np.maximum(size, 1))
        step_end = np.minimum((start // batch_size + 1) * batch_size, size)
        wanted = np.where(user >= 0, step_end - start, 0)
        steps_left = (epochs - epoch) * -(-size // batch_size) - start // batch_size
        width = _width(widths, wanted, steps_left, int(work.max()))

        order = np.argsort(-steps_left, axis=1, kind="stable")
        in_order = np.take_along_axis(wanted, order, 1)
        count = np.empty_like(wanted)
        np.put_along_axis(
            count, order, np.clip(width - in_order.cumsum(1) + in_order, 0, in_order), 1
        )
        done, work = done + count, work - count.sum(axis=1)
        ends_step = (count == wanted) & (count > 0)
        ends_user = ends_step & (done == epochs * size)
        batch = step_end - start // batch_size * batch_size
        yield FlatBatch(width, user, epoch, start, count, batch, ends_step, ends_user)
        user, size = np.where(ends_user, -1, user), np.where(ends_user, 0, size)


def _width(widths: np.ndarray, wanted: np.ndarray, steps_left: np.ndarray, work: int) -> int:
    """The narrowest that keeps pace with the longest user, so that others fill its last steps."""
    pace = work / max(steps_left.max(), work / widths[-1])
    on_offer = wanted.sum(axis=1).max()
    urgent = np.where(steps_left == steps_left.max(), wanted, 0).sum(axis=1).max()
    index = min(int(np.searchsorted(widths, min(max(pace, urgent), on_offer))), len(widths) - 1)
    half_empty = index > 0 and 2 * on_offer <= widths[index] and on_offer <= 2 * widths[index - 1]
    return int(widths[index - half_empty])


def choose_layout(
    cohorts: Sequence[np.ndarray], batch_size: int, epochs: int, devices: int, limits: Limits
) -> Layout:
    """Up to three widths that waste the least on `cohorts`, each of which is its users' sizes."""
    offered = max(1, *(-(-np.minimum(c, batch_size).sum() // devices) for c in cohorts))
    widest = int(min(limits.examples, offered))
    lanes = max(1, min(limits.users, widest, -(-max(map(len, cohorts)) // devices)))
    least = [least_steps(c, batch_size, epochs, limits.examples * devices) for c in cohorts]
    tried = max(1, int(np.searchsorted(np.cumsum(least), _SIMULATED_STEPS)))

    @functools.cache
    def cost(widths: tuple[int, ...]) -> float:
        """The slots computed for each real one, with a charge for steps and for programs."""
        layout = tuple(Shape(lanes, width) for width in widths)
        plans = (schedule(c, batch_size, epochs, layout, devices) for c in cohorts[:tried])
        slots = [batch.slots for batch in itertools.chain.from_iterable(plans)]
        real = epochs * sum(int(c.sum()) for c in cohorts[:tried])
        slowness = max(1.0, len(slots) / max(1, sum(least[:tried])) / _FREE_STEPS)
        return devices * sum(slots) / max(1, real) * slowness**2 + _PROGRAM_COST * len(widths)

    # The narrowest is for the end of a round, when only the longest users are left.
    paces = [epochs * c.sum() / devices / max(1, n) for c, n in zip(cohorts, least, strict=True)]
    options: set[tuple[int, ...]] = {(widest,)}
    if cost((widest,)) > 1 + 2 * _PROGRAM_COST:
        for top in {widest, min(widest, math.ceil(max(1, *paces)))}:
            low = min(batch_size, -(-top // 4))
            options |= {
                (top,),
                (low, top),
                (low, math.isqrt(low * top), top),
                (low, -(-top // 3), top),
            }
    best = min(sorted(tuple(sorted(set(option))) for option in options), key=cost)
    return tuple(Shape(lanes, width) for width in best)
