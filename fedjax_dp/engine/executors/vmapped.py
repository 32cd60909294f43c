"""The plain executor: blocks of users, streamed from the host and vmapped under `pmap`.

It runs any computation, and the other executors must equal it to rounding. A cohort goes through in
calls that add into one float32 sum per device, so memory does not depend on its size. Threads load
the next calls meanwhile, and a round's report is read only once the next round is under way.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import feeding, hosts, memory, packing
from fedjax_dp.engine.executors.base import Executor, sum_block, train_users
from fedjax_dp.engine.feeding import Request, RowCache
from fedjax_dp.engine.hardware import AXIS
from fedjax_dp.engine.packing import Block, Layout, Shape
from fedjax_dp.engine.round import (
    MemberSettings,
    Placement,
    Report,
    RoundDraws,
    RoundResult,
    Rounds,
    State,
    Sums,
    finish_round,
)
from fedjax_dp.privacy.randomness import SharedKey

_Rows = tuple[np.ndarray, PyTree]  # Users' indices [...], and their states [..., members, ...].


class Call(NamedTuple):
    """One call of a compiled program."""

    shape: Shape
    counts: np.ndarray  # Its local steps, and the slots that it computes.
    inputs: PyTree  # A named tuple of arrays [devices, ...], whose x holds only row numbers yet.
    users: np.ndarray = np.zeros(0, int)  # Their indices [devices, lanes], or -1.


class Task(NamedTuple):
    """A call with the rows that the devices lack, or, without a call, the end of a round."""

    draws: RoundDraws
    call: Call | None = None
    request: Request = Request(None)
    loaded: PyTree = None


class VmappedUsers(Executor):
    """A subclass can fill the calls in another way, and carry `scratch` from one to the next."""

    def calls(self, users: ClientData, layout: Layout, draws: RoundDraws) -> Iterator[Call]:
        """Yields the calls of one round, in order."""
        sizes, sample = self.sizes(users), (self.max_examples, draws.seed, draws.number)
        for shape, of_shape in packing.pack(draws.cohort, sizes, layout, self.device_count):
            for indices in of_shape:
                rows, size, ids = packing.select(users, indices, shape.slots, *sample)
                block = Block(rows, users.y[rows], size, ids)
                yield Call(shape, self.block_steps(size, shape.slots), block, indices)

    def widest_call(self, layout: Layout) -> int:
        """Counts the most rows that a device needs for one call."""
        return max(lanes * slots for lanes, slots in layout)

    def add(
        self,
        scratch: PyTree,
        frozen: Params,
        inputs: PyTree,
        user_key: Array,
        state: State,
        settings: MemberSettings,
    ) -> tuple[Sums, PyTree]:
        """On one device, returns the sums over the users who finish, and the next scratch."""
        return sum_block(self.computation, frozen, inputs, user_key, state, settings), scratch

    def shapes(
        self, placement: Placement, state: State, settings: MemberSettings
    ) -> tuple[Sums, PyTree]:
        """Returns the shapes of the sums and the scratch that are carried from call to call."""
        nobody, slots = np.full(1, -1), placement.layout[0].slots
        empty = packing.gather(placement.users, nobody, slots, self.max_examples, 0, 0)
        empty = empty._replace(state=jax.tree.map(lambda leaf: leaf[None, :, 0], state.users))
        key, state = np.zeros(2, np.uint32), state._replace(users=None)
        sums, scratch = self._traced((), self.frozen_on_devices, empty, key, state, settings)
        return sums._replace(users=None), scratch

    def _sum_cohort(
        self, placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
    ) -> Sums:
        with contextlib.closing(_Stream(self, placement, state, settings, [draws])) as stream:
            for task in stream.tasks:
                if task.call:
                    stream.add(task.call, task)
            return self._total(stream.sums)._replace(users=stream.kept.end_round()())

    def _run(
        self,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Rounds:
        sizes, counts = self.sizes(placement.users), np.zeros(2, int)
        unread: list[RoundResult] = []
        programs: set[Shape] = set()
        compiles = True  # In this round. The first compiles `_finish` at least.
        with contextlib.closing(_Stream(self, placement, state, settings, rounds)) as stream:
            for task in stream.tasks:
                if task.call:
                    if task.call.shape not in programs:
                        yield from _read(unread)  # Or the compilation would count as its time.
                        programs.add(task.call.shape)
                        compiles = True
                    stream.add(task.call, task)
                    counts += task.call.counts
                    yield from _read(unread)
                    continue
                yield from _read(unread)
                table = stream.kept.end_round()
                (stream.state, report), stream.sums = self._finish(
                    stream.sums, stream.state, stream.settings, task.draws.noise_keys
                )
                work = self.work(sizes[task.draws.cohort], counts, len(programs))
                whole = functools.partial(_with_users, stream.state, table)
                unread.append(RoundResult(whole, report, work, compiles))
                if task.draws.pause or compiles or stream.kept:  # Users' states must be written.
                    yield from _read(unread)
                table()
                counts[:], compiles = 0, False
        yield from _read(unread)

    def vectors(
        self, placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
    ) -> PyTree:
        """Returns one member's unclipped deltas [cohort, ...], in the tree of its parameters."""
        state, settings = jax.tree.map(lambda leaf: np.asarray(leaf)[0], (state, settings))
        deltas = jax.tree.map(
            lambda leaf: np.zeros((len(draws.cohort), *leaf.shape), np.float32), state.params
        )
        for call in self.calls(placement.users, placement.layout, draws):
            block = call.inputs._replace(x=packing.take(placement.users.x, call.inputs.x))
            sent = self._train(self.frozen_on_devices, block, draws.user_key, state, settings)[0]
            real = call.users >= 0
            for leaf, part in zip(jax.tree.leaves(deltas), jax.tree.leaves(sent), strict=True):
                leaf[np.searchsorted(draws.cohort, call.users[real])] = np.asarray(part)[real]
        return deltas

    def stream(
        self, users: ClientData, layout: Layout, rounds: Iterable[RoundDraws], cache: RowCache
    ) -> Generator[Task, None, None]:
        """Yields each round's calls and then its end. Threads load the rows of later calls."""

        def load(task: Task) -> Task:
            rows = task.request.missing
            return task if rows is None else task._replace(loaded=packing.take(users.x, rows))

        def tasks() -> Iterator[Task]:
            for draws in rounds:
                for call in self.calls(users, layout, draws):
                    yield Task(draws, call, cache.request(call.inputs.x))
                yield Task(draws)

        return feeding.prefetch(load, tasks())

    @functools.cached_property
    def _traced(self) -> Callable[..., tuple[Sums, PyTree]]:
        """Gives the shapes that `add` returns, and traces it only once for each kind of input."""
        return jax.jit(self.add).eval_shape

    @functools.cached_property
    def _add(self) -> Callable[..., tuple[tuple[Sums, PyTree], jax.Array, PyTree]]:
        def add(carried: tuple[Sums, PyTree], *arguments: PyTree) -> PyTree:
            """`carried` is donated to the next call, so there is a second output to wait on."""
            added, scratch = self.add(carried[1], *arguments)
            sums = jax.tree.map(jnp.add, carried[0], added._replace(users=None))
            return (sums, scratch), added.tally.users, added.users

        devices, axes = self.hardware.devices, (0, None, 0, None, None, None)
        return jax.pmap(add, AXIS, in_axes=axes, devices=devices, donate_argnums=0)

    @functools.cached_property
    def _train(self) -> Callable[..., tuple[PyTree, ...]]:
        train, axes = functools.partial(train_users, self.computation), (None, 0, None, None, None)
        return jax.pmap(train, AXIS, in_axes=axes, devices=self.hardware.devices)

    # Only these two programs cross processes, so each process can make its own number of calls.

    @functools.cached_property
    def _total(self) -> Callable[[Sums], Sums]:
        devices = hosts.all_devices(self.hardware.devices)
        return jax.pmap(lambda sums: jax.lax.psum(sums, AXIS), AXIS, out_axes=None, devices=devices)

    @functools.cached_property
    def _finish(self) -> Callable[..., tuple[tuple[State, Report], Sums]]:
        def finish(sums: Sums, state: State, settings: MemberSettings, keys: Array) -> PyTree:
            total, shared = jax.lax.psum(sums, AXIS), SharedKey(keys, AXIS)
            result = finish_round(self.computation, state, settings, total, shared)
            return result, jax.tree.map(jnp.zeros_like, sums)

        devices, axes = hosts.all_devices(self.hardware.devices), (0, None, None, None)
        return jax.pmap(
            finish, AXIS, in_axes=axes, out_axes=(None, 0), devices=devices, donate_argnums=0
        )


class _Stream:
    """The `tasks` of some rounds, and what stays on the devices while they go through."""

    def __init__(
        self,
        executor: VmappedUsers,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> None:
        self._executor, hardware = executor, executor.hardware
        self.kept = UserStates(state.users)
        self.state, self.settings = hardware.replicate((state._replace(users=None), settings))
        shapes = executor.shapes(placement, self.state._replace(users=state.users), self.settings)
        zeros = jax.tree.map(lambda s: np.zeros((executor.device_count, *s.shape), s.dtype), shapes)
        self.sums, self._scratch = hardware.shard(zeros)
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._cache = RowCache(placement.users.x, hardware, executor.widest_call(placement.layout))
        self.tasks = executor.stream(placement.users, placement.layout, rounds, self._cache)
        self.close = self.tasks.close

    def add(self, call: Call, task: Task) -> None:
        """Starts a call, which adds its users to `sums`."""
        inputs = call.inputs._replace(x=self._cache.fetch(task.request, task.loaded))
        if self.kept:
            inputs = inputs._replace(state=self.kept.take(call.users))
        given = self._executor.frozen_on_devices, inputs, task.draws.user_key, self.state
        carried, done, states = self._executor._add(
            (self.sums, self._scratch), *given, self.settings
        )
        self.sums, self._scratch = carried
        if self.kept:
            self.kept.put(call.users, states)
        self._in_flight.append(done)
        if len(self._in_flight) > memory.CALLS_IN_FLIGHT:  # Or the whole cohort would queue up.
            self._in_flight.popleft().block_until_ready()


class UserStates:
    """Lends out the rows of a `table` [members, users, ...], and changes it in place.

    A row is read and written by its own user's lane alone. It has no noise, so only checkpoints may
    hold it. Each process holds the whole table, so the first can save it and any number can resume.
    """

    def __init__(self, table: PyTree) -> None:
        self._table = jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), table)
        self._by_user = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), self._table)
        self._changes: list[_Rows] = []

    def __bool__(self) -> bool:
        return bool(jax.tree.leaves(self._table))

    def take(self, users: np.ndarray) -> PyTree:
        """Returns the states [..., members, ...] of `users` [...]. An empty lane borrows one."""
        return jax.tree.map(lambda leaf: leaf[users], self._by_user)

    def put(self, users: np.ndarray, states: PyTree) -> None:
        """Notes a call's new states, and takes the call before's off the devices."""
        self._changes[-1:] = [*map(_on_host, self._changes[-1:]), (users, states)]

    def end_round(self) -> Callable[[], PyTree]:
        """Returns a function that writes the round's changes, and returns the table.

        Until that is called the table is the last round's, and it is safe to call again. So a
        signal or a failure at any moment leaves a whole round to save or to go on from.
        """
        self._changes[-1:] = map(_on_host, self._changes[-1:])
        changes, self._changes = self._changes, []
        if self and jax.process_count() > 1:
            nobody = np.zeros(0, int)
            changes.append((nobody, self.take(nobody)))  # This process may have had no user.
            changes = hosts.gather_rows(jax.tree.map(lambda *a: np.concatenate(a), *changes))

        def written() -> PyTree:
            for users, states in changes:
                for leaf, rows in zip(*map(jax.tree.leaves, (self._by_user, states)), strict=True):
                    leaf[users] = rows
            changes.clear()
            return self._table

        return written


def _on_host(rows: _Rows) -> _Rows:
    """Leaves out the empty lanes."""
    users, states = rows
    return users[users >= 0], jax.tree.map(lambda leaf: np.asarray(leaf)[users >= 0], states)


def _with_users(state: State, table: Callable[[], PyTree]) -> State:
    return state._replace(users=table())


def _read(unread: list[RoundResult]) -> Iterator[RoundResult]:
    """Takes the results out, and waits for their reports."""
    while unread:
        result = unread.pop(0)
        yield result._replace(report=jax.device_get(result.report))
