"""Resident features and fused rounds, for heads.

The features, the labels and the users' Gram matrices are tables on each device. The host sends
only indices, for many rounds at a time, and one program loops over those rounds and their blocks.
While it runs, the host packs the next call's indices.

Which rungs there are, and whether the tables fit, depends on all users. So a block is always
computed in a branch of a conditional: XLA moves nothing out of one, and compiles it alike anywhere.

A device's indices are its blocks end to end, with a 0 after each round. A block is its rung,
counted from 1, and then each lane's rows, size, id and place in the rung's table of Gram matrices.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.data.columns import Column
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import feeding, memory, packing
from fedjax_dp.engine.computation import gram_matrix
from fedjax_dp.engine.executors.base import Executor, sum_block
from fedjax_dp.engine.executors.vmapped import Call, VmappedUsers
from fedjax_dp.engine.hardware import AXIS
from fedjax_dp.engine.packing import Block, Layout, Lazy, Shape
from fedjax_dp.engine.round import (
    MemberSettings,
    Placement,
    Report,
    RoundDraws,
    RoundResult,
    Rounds,
    State,
    Sums,
    Tally,
    Work,
    finish_round,
)
from fedjax_dp.privacy.randomness import SharedKey

_MOST_ROUNDS = 64  # In one call.
_CALL_SECONDS = 0.25  # Calls are kept about this short, for the progress bar and for Ctrl-C.
_LEAST_INDICES = 2**18  # The room for one call's indices grows from this, in steps of 4.
_ROWS_AT_ONCE = 2048  # While the tables are made.


class _Tables(NamedTuple):
    """x [rows, d], y [rows, ...], and Gram matrices [users, slots, slots] by their slots."""

    x: Column
    y: Column
    grams: dict[int, Column]


# The tables, each user's place among those of its rung, and what streams if the tables do not fit.
_Prepared = tuple[_Tables, np.ndarray, Placement | None]


class _Packed(NamedTuple):
    """One round, with each device's `indices`. The longest have this `length`."""

    draws: RoundDraws
    indices: list[np.ndarray]
    length: int
    work: Work


@dataclasses.dataclass(eq=False)
class ResidentFeatures(Executor):
    """Trains heads on features kept on the devices of one process, many rounds a call."""

    _kept: tuple[Placement, _Prepared] | None = None
    _index_capacity: int = _LEAST_INDICES

    def lay_out(self, users: ClientData, cohort_size: int) -> Layout:
        sizes, share = self.sizes(users), self.share_of(cohort_size)
        if self.limits.overhead < np.inf:  # No rung is kept that saves less than a block costs.
            sizes = np.maximum(sizes, min(int(self.limits.overhead / share), self.batch_size))
        ladder = packing.short_ladder if self.batching.reads_lazily else packing.lay_out
        layout = ladder(sizes, self.batching, self.max_examples, share, self.limits)
        return memory.with_room_for_inputs(layout, users, self.hardware)

    def _sum_cohort(
        self, placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
    ) -> Sums:
        tables, places, streamed = self._prepare(placement, state.params)
        if streamed:
            return streamed.executor._sum_cohort(streamed, state, settings, draws)
        packed = self._pack(placement, self.sizes(placement.users), places, draws)
        inputs = self.frozen_on_devices, tables, *self.hardware.replicate((state, settings))
        return self._program(placement.layout, *inputs, *self._inputs([packed]), None)

    def _run(
        self,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Rounds:
        tables, places, streamed = self._prepare(placement, state.params)
        if streamed:
            yield from streamed.executor._run(streamed, state, settings, rounds)
            return
        state, settings = self.hardware.replicate((state, settings))
        sizes = self.sizes(placement.users)
        packed = (self._pack(placement, sizes, places, draws) for draws in rounds)
        upcoming, rounds_per_call = next(packed, None), 1
        capacities: set[int] = set()  # Each is a program.
        unread: Iterable[RoundResult] = ()
        while upcoming:
            started, chunk, used = time.monotonic(), [upcoming], upcoming.length
            while upcoming := next(packed, None):
                used += upcoming.length
                full = len(chunk) >= rounds_per_call or used > self._index_capacity
                if full or chunk[-1].draws.pause:
                    break
                chunk.append(upcoming)
            if compiles := self._index_capacity not in capacities:
                yield from unread  # Or the compilation would count as their time.
            capacities.add(self._index_capacity)
            inputs = self.frozen_on_devices, tables, state, settings, *self._inputs(chunk)
            call = functools.partial(self._program, placement.layout, *inputs)
            state, reports = call(np.int32(len(chunk)))
            yield from unread  # The device works on this call while the host reads the one before.
            unread = _results(chunk, call, state, reports, compiles, len(capacities))
            if chunk[-1].draws.pause or compiles or not upcoming:
                yield from unread
            in_time = int(_CALL_SECONDS / (time.monotonic() - started) * len(chunk))
            rounds_per_call = max(1, min(2 * rounds_per_call, in_time, _MOST_ROUNDS))

    def _prepare(self, placement: Placement, params: Params) -> _Prepared:
        """Makes the tables. They are kept for a sweep's next run, unless they depend on params."""
        if self._kept and self._kept[0] == placement:
            return self._kept[1]
        self._kept, users, room = None, placement.users, feeding.table_room(self.hardware)
        tables = _Tables(self._features(users.x, params, room), users.y, {})
        rungs = np.searchsorted([shape.slots for shape in placement.layout], self.sizes(users))
        places = np.empty(len(rungs), np.int32)
        for rung, (_, slots) in enumerate(placement.layout):
            indices = np.flatnonzero(rungs == rung)
            places[indices] = np.arange(len(indices))
            wanted = self.batching.reads_gram and not _is_lazy(self, slots)
            if wanted and slots <= tables.x.shape[1] and len(indices):
                share = room // 2 // len(placement.layout)
                tables.grams[slots] = self._grams(tables.x, users, indices, slots, share)
        streamed = None
        if sum(t.shape[0] * feeding.row_bytes(t) for t in jax.tree.leaves(tables)) <= room:
            tables = self.hardware.replicate(jax.tree.map(_as_array, tables))
        else:
            parts = self.frozen, self.hardware, self.limits, self.max_examples, tables.grams, places
            streamed = placement._replace(
                executor=_Streamed(self.computation._replace(inputs=None), *parts),
                users=dataclasses.replace(users, x=tables.x),
            )
        prepared = tables, places, streamed
        self._kept = None if self.computation.inputs else (placement, prepared)
        return prepared

    def _features(self, x: Column, params: Params, room: int) -> Column:
        """Returns what the clients read, for every row."""
        if not self.computation.inputs:
            return x
        if len(jax.tree.leaves(params)[0]) > 1:
            raise ValueError("A computation with `inputs` needs a job of one member.")
        params = jax.tree.map(lambda leaf: np.asarray(leaf)[0], params)
        inputs = functools.partial(jax.jit(self.computation.inputs), jax.device_put(params))
        return feeding.computed(lambda rows: inputs(x[rows]), x.shape[0], _ROWS_AT_ONCE, room)

    def _grams(
        self, x: Column, users: ClientData, indices: np.ndarray, slots: int, room: int
    ) -> Column:
        """Computes these users' Gram matrices. One who is sampled afresh in each round gets -1."""
        step = max(1, _ROWS_AT_ONCE // slots)
        # In whole steps, so that data of nearly the same size shares a compiled program.
        indices = np.resize(indices, -(-len(indices) // step) * step)
        rows = packing.select(users, indices, slots, self.max_examples, 0, 0)[0]
        resampled = users.sizes[indices, None, None] > self.max_examples

        def grams(some: np.ndarray) -> np.ndarray:
            return np.where(resampled[some], -1, _gram_matrices(x[rows[some]]))

        return feeding.computed(grams, len(rows), step, room)

    def _pack(
        self, placement: Placement, sizes: np.ndarray, places: np.ndarray, draws: RoundDraws
    ) -> _Packed:
        """Gives each block, the longest first, to the device that has the least to do so far."""
        blocks, slots_computed = [], 0
        sample, epochs = (self.max_examples, draws.seed, draws.number), self.batching.epochs
        packed = packing.pack(draws.cohort, sizes, placement.layout, 1)
        for rung, ((lanes, slots), users) in enumerate(packed, 1):
            if len(users):
                rows, size, ids = packing.select(placement.users, users, slots, *sample)
                extra = np.stack([size, ids, np.where(size, places[users], 0)], axis=-1)
                by_lane = np.concatenate([rows, extra], axis=-1).reshape(len(users), -1)
                width = min(slots, self.batch_size)
                steps = (epochs * -(-size.max(axis=(1, 2)) // width)).tolist()
                slots_computed += sum(steps) * width * lanes
                for count, indices in zip(steps, by_lane, strict=True):
                    rows_read = lanes * (count * width if _is_lazy(self, slots) else slots)
                    blocks.append((rows_read, count, ([rung], indices)))
        queues: list[list[PyTree]] = [[] for _ in range(self.device_count)]
        loads, steps = [0] * len(queues), [0] * len(queues)
        for rows_read, count, parts in sorted(blocks, key=lambda block: -block[0]):
            device = loads.index(min(loads))
            queues[device] += parts
            loads[device] += rows_read
            steps[device] += count
        work = self.work(sizes[draws.cohort], np.array([max(steps), slots_computed]), 1)
        joined = [np.concatenate([*queue, [0]]).astype(np.int32) for queue in queues]
        length = max(map(len, joined))
        while self._index_capacity < max(2 * length, *map(_length, placement.layout)):
            self._index_capacity *= 4
        return _Packed(draws, joined, length, work)

    def _inputs(self, chunk: list[_Packed]) -> tuple[np.ndarray, ...]:
        """Returns the indices [devices, capacity], and both kinds of keys [_MOST_ROUNDS, ...]."""
        indices = np.zeros((self.device_count, self._index_capacity), np.int32)
        for device, row in enumerate(indices):
            joined = np.concatenate([packed.indices[device] for packed in chunk])
            row[: len(joined)] = joined
        keys = itertools.cycle((p.draws.user_key, p.draws.noise_keys) for p in chunk)
        return indices, *map(np.array, zip(*itertools.islice(keys, _MOST_ROUNDS), strict=True))

    @functools.cached_property
    def _program(self) -> Callable[..., PyTree]:
        return jax.pmap(
            self._on_a_device,
            AXIS,
            in_axes=(None, None, None, None, None, 0, None, None, None),
            out_axes=None,
            static_broadcasted_argnums=(0,),
            devices=self.hardware.devices,
        )

    def _on_a_device(
        self,
        layout: Layout,
        frozen: Params,
        tables: _Tables,
        state: State,
        settings: MemberSettings,
        indices: jax.Array,
        user_keys: jax.Array,
        noise_keys: jax.Array,
        count: jax.Array | None,
    ) -> Sums | tuple[State, jax.Array]:
        """Takes `count` rounds, and stacks their reports as [_MOST_ROUNDS, fields, members].

        Without a count, it stops at the first round's sums.
        """
        computation = self.computation._replace(inputs=None)  # The tables have been through that.

        # Compiled in line. As a function of its own, the first shape's is traced once, not twice.
        @functools.partial(jax.jit, static_argnums=0)
        def sum_at(shape: Shape, offset: Array, user_key: Array, state: State) -> Sums:
            """Sums the block whose indices begin at `offset`."""
            lanes = jax.lax.dynamic_slice_in_dim(indices, offset + 1, _length(shape) - 1)
            lanes = lanes.reshape(shape.lanes, -1)
            rows, (size, ids, places) = lanes[:, :-3], lanes[:, -3:].T
            gram = _read(tables.grams[shape.slots], places) if shape.slots in tables.grams else None
            block = Block(rows, _read(tables.y, rows), size, ids.view(jnp.uint32), gram)
            block = _with_features(self, block, functools.partial(_read, tables.x))
            return sum_block(computation, frozen, block, user_key, state, settings)

        start, lengths = jnp.int32(0), jnp.array([1, *map(_length, layout)])
        shapes = sum_at.eval_shape(layout[0], start, user_keys[0], state)
        nobody, unflatten = _flattened(optax.tree.zeros_like(shapes))
        branches = [lambda *_: nobody]  # It is never taken, and keeps a single rung in a branch.
        branches += [lambda *given, s=shape: _flattened(sum_at(s, *given))[0] for shape in layout]

        def sum_cohort(t: Array | int, offset: Array, state: State) -> tuple[Sums, Array]:
            """Also returns where the next round's indices begin."""

            def add(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
                sums, offset = carry
                added = jax.lax.switch(indices[offset], branches, offset, user_keys[t], state)
                return optax.tree.add(sums, added), offset + lengths[indices[offset]]

            sums, end = jax.lax.while_loop(lambda c: indices[c[1]] > 0, add, (nobody, offset))
            return unflatten(jax.lax.psum(sums, AXIS)), end + 1

        def one_round(t: Array, carry: PyTree) -> PyTree:
            state, offset, reports = carry
            sums, offset = sum_cohort(t, offset, state)
            keys = SharedKey(noise_keys[t], AXIS)
            state, report = finish_round(computation, state, settings, sums, keys)
            return state, offset, reports.at[t].set(jnp.stack(jax.tree.leaves(report)))

        if count is None:
            return sum_cohort(0, start, state)[0]
        reports = jnp.zeros((_MOST_ROUNDS, len(Tally._fields) + 2, len(state.clip)))
        state, _, reports = jax.lax.fori_loop(0, count, one_round, (state, start, reports))
        return state, reports


@dataclasses.dataclass(eq=False)
class _Streamed(VmappedUsers):
    """Sends the same blocks from the host. Whether tables fit depends on all users' sizes."""

    grams: dict[int, Column]
    places: np.ndarray

    def calls(self, users: ClientData, layout: Layout, draws: RoundDraws) -> Iterator[Call]:
        for call in super().calls(users, layout, draws):
            if call.shape.slots in self.grams:
                places = np.where(call.users >= 0, self.places[call.users], 0)
                gram = self.grams[call.shape.slots][places]
                call = call._replace(inputs=call.inputs._replace(gram=gram))
            yield call

    def add(self, scratch: PyTree, frozen: Params, inputs: PyTree, *rest: PyTree) -> PyTree:
        def branch() -> Sums:
            block = _with_features(self, inputs, jax.lax.optimization_barrier)
            return sum_block(self.computation, frozen, block, *rest)

        nobody = optax.tree.zeros_like(jax.eval_shape(branch))
        return jax.lax.cond(inputs.size.any(), branch, lambda: nobody), scratch


_gram_matrices = jax.jit(jax.vmap(gram_matrix))


def _length(shape: Shape) -> int:
    """Counts a block's indices."""
    return 1 + shape.lanes * (shape.slots + 3)


def _is_lazy(executor: Executor, slots: int) -> bool:
    return executor.batching.reads_lazily and slots > executor.batch_size


def _as_array(column: Column) -> np.ndarray:
    return column if isinstance(column, np.ndarray) else column[np.arange(column.shape[0])]


def _read(table: PyTree, rows: jax.Array) -> jax.Array:
    """Returns `table[rows]`, and keeps XLA from fusing that into what follows."""
    taken = table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jax.lax.optimization_barrier(taken)


def _flattened(sums: Sums) -> tuple[PyTree, Callable[[PyTree], Sums]]:
    """Joins sums into one vector if all are floats, since devices meet once for each array."""
    return ravel_pytree(sums) if sums.contribution.integers is None else (sums, lambda same: same)


def _with_features(executor: Executor, block: Block, read: Callable[..., jax.Array]) -> Block:
    """Gives a block the features `read(block.x)`, and any Gram matrices that it lacks."""
    slots, kept = block.x.shape[1], block.gram
    if _is_lazy(executor, slots):
        return block._replace(x=Lazy(block.x, read))
    x = read(block.x)
    if kept is None or slots < executor.max_examples:
        return block._replace(x=x)
    lacks = kept[:, :1, :1] < 0  # The other lanes keep theirs, bit for bit.

    def mixed() -> jax.Array:
        return jnp.where(lacks, _gram_matrices(x), kept)

    return block._replace(x=x, gram=jax.lax.cond(lacks.any(), mixed, lambda: kept))


def _results(
    chunk: list[_Packed],
    call: Callable[..., tuple[State, jax.Array]],
    last: State,
    reports: jax.Array,
    compiled: bool,
    programs: int,
) -> Rounds:
    """The state after a round in the middle of a call is computed again, if it is asked for."""
    for i, (*tally, clip, finite) in enumerate(np.asarray(reports)[: len(chunk)]):

        def state(count: int = i + 1) -> State:
            return last if count == len(chunk) else call(np.int32(count))[0]

        report = Report(Tally(*tally), clip, finite > 0)
        yield RoundResult(state, report, chunk[i].work._replace(programs=programs), compiled)
