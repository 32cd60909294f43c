"""Fills flat batches of example slots with users' local steps, for `shared`.

A user holds a lane from its first step to its last. Its steps keep their order, so a flat batch
has examples of at most one of them, but one step may be spread over several flat batches. Users
with the most steps left go first, since they decide when the round ends.

All batches have one width. Programs of other widths round differently, so a width that followed the
cohort would let one user change the others' gradients, which unstable local training amplifies.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_dp.engine.packing import Layout, Limits, Shape, least_steps

_FREE_STEPS = 1.1  # Times the least possible. Steps past that count as work.
_SIMULATED_STEPS = 400  # In all, for each shape that is tried.


class FlatBatch(NamedTuple):
    """What each lane puts into one flat batch. Arrays are [devices, lanes].

    Attributes:
        user: an index into the cohort, or -1.
        epoch: the user's local epoch.
        start, count: it gives the examples start:start + count of that epoch's order.
        batch: the size of the local step that they belong to.
        ends_step, ends_user: whether they complete that step, and the user's last one.
    """

    user: np.ndarray
    epoch: np.ndarray
    start: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    batch: np.ndarray
    ends_step: np.ndarray
    ends_user: np.ndarray


def schedule(
    sizes: np.ndarray, batch_size: int, epochs: int, shape: Shape, devices: int
) -> Iterator[FlatBatch]:
    """One round, for a cohort whose users have `sizes` examples."""
    lanes, width = shape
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
        yield FlatBatch(user, epoch, start, count, batch, ends_step, ends_user)
        user, size = np.where(ends_user, -1, user), np.where(ends_user, 0, size)


def choose_layout(
    cohorts: Sequence[np.ndarray], batch_size: int, epochs: int, devices: int, limits: Limits
) -> Layout:
    """The one shape that wastes the least on `cohorts`, each of which is its users' sizes.

    Its width is a power of two or the limit, so that one user more in the data seldom changes it.
    """
    offered = max(1, *(-(-np.minimum(c, batch_size).sum() // devices) for c in cohorts))
    users = max(1, min(limits.users, -(-max(map(len, cohorts)) // devices)))
    least = [least_steps(c, batch_size, epochs, limits.examples * devices) for c in cohorts]
    tried = max(1, int(np.searchsorted(np.cumsum(least), _SIMULATED_STEPS)))

    def cost(shape: Shape) -> float:
        """The slots that a device computes, with a charge for steps."""
        plans = (schedule(c, batch_size, epochs, shape, devices) for c in cohorts[:tried])
        steps = sum(1 for _ in itertools.chain.from_iterable(plans))
        slowness = max(1.0, steps / max(1, sum(least[:tried])) / _FREE_STEPS)
        return shape.slots * steps * slowness**2

    widest = min(limits.examples, 2 ** math.ceil(math.log2(offered)))
    widths = [widest, *(2**n for n in reversed(range((widest - 1).bit_length())))]
    shapes = [Shape(min(users, width), width) for width in widths]
    best, least_cost = shapes[0], cost(shapes[0])
    for shape in shapes[1:]:
        if (found := cost(shape)) >= least_cost:
            break
        best, least_cost = shape, found
    return (best,)
