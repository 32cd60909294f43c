"""Shared batches, for users who train few parameters on images.

All users share the frozen weights, so one step is one flat batch of example slots. Each slot names
its owner's lane, gathers that owner's small delta, and adds its gradient back to it. A user is
clipped and summed in the call in which it finishes. One program serves every cohort.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import packing, shuffling
from fedjax_dp.engine.computation import LocalSteps
from fedjax_dp.engine.executors.base import sum_users
from fedjax_dp.engine.executors.vmapped import Call, VmappedUsers
from fedjax_dp.engine.packing import Layout, Shape
from fedjax_dp.engine.round import (
    MemberSettings,
    Placement,
    RoundDraws,
    State,
    Sums,
    over_members,
)
from fedjax_dp.privacy import randomness

_SMALL_USER = 4  # Examples.
_ROWS_A_KERNEL = 16


class Slots(NamedTuple):
    """One call's inputs. After the axis of devices, the first arrays lead with [slots].

    Attributes:
        lane: the owner's. An empty slot has one past the last.
        id, epoch, position: the owner's id and epoch, and the example's place among the owner's.
        batch: [lanes], as are the rest: the size of the step that a lane completes, or 0.
        size, steps: the examples and all the steps of a user who finishes, or 0.
        user: the id of the user in the lane.
    """

    x: Array
    y: Array
    lane: Array
    id: Array
    epoch: Array
    position: Array
    batch: Array
    size: Array
    steps: Array
    user: Array


class Lanes(NamedTuple):
    """The users in training. `delta` and `gradient` are flat, [lanes, parameters].

    `gradient` and `step_loss` [lanes] are sums over the step so far, and `loss` over the steps.
    """

    delta: jax.Array
    gradient: jax.Array
    step_loss: jax.Array
    loss: jax.Array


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


class SharedBatches(VmappedUsers):
    """Streams its calls as the plain executor does, but each is one step of a flat batch."""

    @property
    def _local(self) -> LocalSteps:
        assert self.computation.local_steps
        return self.computation.local_steps

    def lay_out(self, users: ClientData, cohort_size: int) -> Layout:
        """Returns one shape for everyone, as wide as a cohort of small users can fill."""
        share = self.share_of(cohort_size)
        width = min(self.limits.examples, share * min(self.batch_size, _SMALL_USER))
        return (Shape(min(self.limits.users, share, width), width),)

    def halved(self, layout: Layout, settings: MemberSettings) -> Layout:
        """Whether the one shape fits does not depend on the users, so any run may halve it."""
        if jax.process_count() > 1:
            return layout
        return tuple(Shape(max(1, lanes // 2), max(1, slots // 2)) for lanes, slots in layout)

    def widest_step(self, cohort_sizes: np.ndarray) -> int:
        return self.limits.examples

    def calls(self, users: ClientData, layout: Layout, draws: RoundDraws) -> Iterator[Call]:
        (shape,), epochs = layout, self.batching.epochs
        sizes, ids = self.sizes(users)[draws.cohort], users.ids[draws.cohort].astype(np.uint32)
        all_rows, all_positions = self._in_order_of_training(users, draws, sizes, ids)
        first = epochs * (sizes.cumsum() - sizes)  # Where each user begins in those.
        devices, slot = self.device_count, np.arange(shape.slots)
        for flat in schedule(sizes, self.batch_size, epochs, shape, devices):
            ends = flat.count.cumsum(axis=1)
            lane = np.stack([np.searchsorted(row, slot, side="right") for row in ends])
            real = lane < shape.lanes
            at = np.arange(devices)[:, None], np.where(real, lane, 0)
            user, epoch = flat.user[at], flat.epoch[at]
            in_epoch = flat.start[at] + slot - (ends - flat.count)[at]
            index = first[user] + epoch * sizes[user] + in_epoch
            index = np.where(real, index, index[real][0])  # An empty slot adds no gradient.
            rows, size = all_rows[index], np.where(flat.ends_user, sizes[flat.user], 0)
            of_slots = np.array([lane, ids[user], epoch, all_positions[index]], np.uint32)
            of_lanes = flat.ends_step * flat.batch, size, epochs * -(-size // self.batch_size)
            by_lane = *np.array(of_lanes, np.int32), ids[flat.user]
            slots = Slots(rows, users.y[rows], *of_slots, *by_lane)
            yield Call(shape, np.array([1, shape.slots * devices]), slots)

    def _in_order_of_training(
        self, users: ClientData, draws: RoundDraws, sizes: np.ndarray, ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lists every user's examples in every epoch: their rows, and their places in the user."""
        # One batch may hold a user's examples in any order. Larger users shuffle in each epoch.
        large, epochs = sizes > self.batch_size, self.batching.epochs
        given = draws.user_key, ids[large], sizes[large], epochs, self.max_examples
        orders, sample = shuffling.on_host(*given), (self.max_examples, draws.seed, draws.number)
        rows, positions = [np.zeros(0, int)], [np.zeros(0, int)]
        for user, size in zip(draws.cohort.tolist(), sizes.tolist(), strict=True):
            in_order = size <= self.batch_size
            order = np.arange(epochs * size) % size if in_order else next(orders)[:, :size]
            positions.append(order.ravel())
            rows.append(packing.rows_of(users, user, *sample)[positions[-1]])
        return np.concatenate(rows), np.concatenate(positions)

    def widest_call(self, layout: Layout) -> int:
        return layout[0].slots

    def add(
        self,
        scratch: PyTree,
        frozen: Params,
        inputs: PyTree,
        user_key: Array,
        state: State,
        settings: MemberSettings,
    ) -> tuple[Sums, PyTree]:
        member = functools.partial(_step, self._local, frozen, inputs, user_key)
        return over_members(member, scratch, state.params, state.clip, settings, in_turn=True)

    def shapes(
        self, placement: Placement, state: State, settings: MemberSettings
    ) -> tuple[Sums, PyTree]:
        def member(params: Params, clip: jax.Array, settings: MemberSettings) -> tuple[Sums, Lanes]:
            flat, unravel = ravel_pytree(self._local.trained(params))
            zeros = jnp.zeros(placement.layout[0].lanes)
            delta = jnp.zeros((len(zeros), flat.size))
            keys = jax.random.split(jax.random.key(0), len(zeros))
            sums = sum_users(settings.aggregator, clip, delta, zeros, zeros, keys)
            return _as_tree(sums, unravel), Lanes(delta, delta, zeros, zeros)

        return jax.eval_shape(jax.vmap(member), state.params, state.clip, settings)


def schedule(
    sizes: np.ndarray, batch_size: int, epochs: int, shape: Shape, devices: int
) -> Iterator[FlatBatch]:
    """Fills one round's flat batches with the local steps of users who have `sizes` examples.

    A user holds a lane from its first step to its last. Its steps keep their order, so a flat batch
    has examples of at most one of them, but one step may be spread over several flat batches. Users
    with the most steps left go first, since they decide when the round ends.
    """
    lanes, width = shape
    queues = _balanced(sizes, devices)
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
        room = width - in_order.cumsum(1) + in_order  # What the lanes before each one leave.
        np.put_along_axis(count, order, np.clip(room, 0, in_order), 1)
        done, work = done + count, work - count.sum(axis=1)
        ends_step = (count == wanted) & (count > 0)
        ends_user = ends_step & (done == epochs * size)
        batch = step_end - start // batch_size * batch_size
        yield FlatBatch(user, epoch, start, count, batch, ends_step, ends_user)
        user, size = np.where(ends_user, -1, user), np.where(ends_user, 0, size)


def _balanced(sizes: np.ndarray, devices: int) -> list[np.ndarray]:
    """Gives each user, the largest first, to the device that has the fewest examples so far."""
    loads, longest_first = [0] * devices, np.argsort(-sizes, kind="stable")
    owners = np.empty(len(sizes), int)
    for place, size in enumerate(sizes[longest_first].tolist()):
        owners[place] = device = loads.index(min(loads))
        loads[device] += size
    return [longest_first[owners == device] for device in range(devices)]


def _step(
    local: LocalSteps,
    frozen: Params,
    slots: Slots,
    user_key: Array,
    lanes: Lanes,
    params: Params,
    clip: jax.Array,
    settings: MemberSettings,
) -> tuple[Sums, Lanes]:
    """One member's flat batch. Lanes meet only through gathers and scatters, so no NaN spreads."""
    _, unravel = ravel_pytree(local.trained(params))

    def example(delta: Array, x: Array, y: Array, key: PyTree, epoch: Array, row: Array) -> PyTree:
        keys = shuffling.example_keys(key, epoch, row[None])
        return jax.value_and_grad(
            lambda d: local.loss(frozen, params, unravel(d), x[None], y[None], keys)
        )(delta)

    def descend(delta: jax.Array, gradient: jax.Array) -> jax.Array:
        if not local.by_tensor:
            return local.descend(settings.hyper.client, delta, gradient)
        moved = local.descend(settings.hyper.client, unravel(delta), unravel(gradient))
        return ravel_pytree(moved)[0]

    deltas = lanes.delta.at[slots.lane].get(mode="fill", fill_value=0)
    examples = slots.x, slots.y, randomness.user_keys(user_key, slots.id)
    losses, gradients = jax.vmap(example)(deltas, *examples, slots.epoch, slots.position)
    longest = min(settings.hyper.client.batch_size, len(losses))
    gradient = jax.lax.platform_dependent(
        lanes.gradient,
        slots.lane,
        gradients,
        cpu=add_by_scatter,
        default=functools.partial(add_by_gathers, longest=longest),
    )
    step_loss = add_by_scatter(lanes.step_loss, slots.lane, losses)

    steps, batch = slots.batch > 0, jnp.maximum(slots.batch, 1)
    moved = jax.vmap(descend)(lanes.delta, gradient / batch[:, None])
    delta = jnp.where(steps[:, None], moved, lanes.delta)
    loss = lanes.loss + jnp.where(steps, step_loss / batch, 0)
    mean_loss, keys = loss / jnp.maximum(slots.steps, 1), randomness.user_keys(user_key, slots.user)
    sums = sum_users(settings.aggregator, clip, delta, mean_loss, slots.size, keys)

    ends = slots.size > 0
    after = Lanes(
        delta=jnp.where(ends[:, None], 0, delta),
        gradient=jnp.where(steps[:, None], 0, gradient),
        step_loss=jnp.where(steps, 0, step_loss),
        loss=jnp.where(ends, 0, loss),
    )
    return _as_tree(sums, unravel), after


def add_by_scatter(sums: jax.Array, lane: Array, rows: jax.Array) -> jax.Array:
    """Adds `rows` [slots, ...] to the `sums` [lanes, ...] of their `lane`s. A CPU goes in order."""
    return sums.at[lane].add(rows, mode="drop")


def add_by_gathers(sums: jax.Array, lane: Array, rows: jax.Array, longest: int) -> jax.Array:
    """Does the same, in order on any device, for sorted lanes that have at most `longest` rows.

    A GPU's scatter adds in whatever order its threads arrive, which follows the other users.
    """
    edges = jnp.searchsorted(lane, jnp.arange(len(sums) + 1), method="compare_all")

    def add_next(k: Array, sums: jax.Array) -> jax.Array:
        places = edges[:-1] + k
        added = sums + rows.at[places].get(mode="clip")
        return jnp.where((places < edges[1:])[:, None], added, sums)

    return jax.lax.fori_loop(0, longest, add_next, sums, unroll=min(longest, _ROWS_A_KERNEL))


def _as_tree(sums: Sums, unravel: PyTree) -> Sums:
    contribution = sums.contribution
    return sums._replace(contribution=contribution._replace(vector=unravel(contribution.vector)))
