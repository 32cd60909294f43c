"""Resident features and fused rounds, for heads.

The features, the labels and the users' Gram matrices are tables on each device. The host sends
only indices, for many rounds at a time, and one program loops over those rounds and their blocks.
While it runs, the host packs the next call's indices.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.data.columns import Column
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import feeding, packing
from fedjax_dp.engine.computation import gram_matrix
from fedjax_dp.engine.executors.base import Executor, sum_block
from fedjax_dp.engine.feeding import Table
from fedjax_dp.engine.hardware import AXIS
from fedjax_dp.engine.packing import Block, Layout
from fedjax_dp.engine.round import (
    MemberSettings,
    Placement,
    Report,
    RoundDraws,
    RoundResult,
    Rounds,
    State,
    Sums,
    Work,
    finish_round,
)

_MOST_ROUNDS = 64  # In one call.
_CALL_SECONDS = 0.25  # Calls are kept about this short, for the progress bar and for Ctrl-C.
_LEAST_INDICES = 2**16  # The room for one call's indices grows from this, in steps of 4.
_ROWS_AT_ONCE = 2048  # While the tables are made.
_SIZE, _ID, _GRAM_ROW, _EXTRA_COLUMNS = -3, -2, -1, 3  # A lane's indices are its rows, then these.


class _Tables(NamedTuple):
    """x [rows, d], y [rows, ...], and for each shape its users' Gram matrices or None."""

    x: Table
    y: Table
    grams: tuple[Table | None, ...]


class _Draws(NamedTuple):
    """A round's draws on the device. In a call of many rounds, each leads with [_MOST_ROUNDS]."""

    blocks: Array  # [shapes]: how many blocks of each shape the round has.
    user_key: Array
    noise_keys: Array


class _Packed(NamedTuple):
    """One round. `indices` [devices, n] has its blocks [lanes, slots + 3], end to end."""

    draws: RoundDraws
    indices: np.ndarray
    blocks: list[int]
    work: Work


@dataclasses.dataclass(eq=False)
class ResidentFeatures(Executor):
    """Trains heads on features kept on the devices of one process, many rounds a call."""

    _kept: tuple[ClientData, Layout, _Tables] | None = None
    _index_capacity: int = _LEAST_INDICES

    def _sum_cohort(
        self, placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
    ) -> Sums:
        tables, pack = self._prepare(placement.users, placement.layout, state.params)
        packed = pack(draws)
        self._make_room(placement.layout, packed)
        inputs = self.frozen_on_devices, tables, *self.hardware.replicate((state, settings))
        return self._program(placement.layout, *inputs, *self._inputs([packed]), None)

    def _run(
        self,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Rounds:
        state, settings = self.hardware.replicate((state, settings))
        tables, pack = self._prepare(placement.users, placement.layout, state.params)
        packed = map(pack, rounds)
        upcoming, rounds_per_call = next(packed, None), 1
        capacities: set[int] = set()  # Each is a program.
        unread: Iterable[RoundResult] = ()
        while upcoming:
            started, chunk, used = time.monotonic(), [upcoming], upcoming.indices.shape[1]
            self._make_room(placement.layout, upcoming)
            while upcoming := next(packed, None):
                used += upcoming.indices.shape[1]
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

    def _prepare(
        self, users: ClientData, layout: Layout, params: Params
    ) -> tuple[_Tables, Callable[[RoundDraws], _Packed]]:
        """Returns the tables on the devices, and a function that packs a round's indices."""
        sizes = self.sizes(users)
        shape_of = np.searchsorted([shape.slots for shape in layout], sizes)
        of_shape = [np.flatnonzero(shape_of == index) for index in range(len(layout))]
        gram_rows = np.empty(len(sizes), np.int32)  # Each user's place among those of its shape.
        for indices in of_shape:
            gram_rows[indices] = np.arange(len(indices))
        gram_rows[users.sizes > self.max_examples] = -1  # Their examples change in each round.
        pack = functools.partial(self._pack, users, sizes, gram_rows, layout)
        return self._tables(users, layout, of_shape, params), pack

    def _make_room(self, layout: Layout, packed: _Packed) -> None:
        largest_block = max(lanes * (slots + _EXTRA_COLUMNS) for lanes, slots in layout)
        while self._index_capacity < max(2 * packed.indices.shape[1], largest_block):
            self._index_capacity *= 4

    def _tables(
        self, users: ClientData, layout: Layout, of_shape: list[np.ndarray], params: Params
    ) -> _Tables:
        """Gram matrices are kept for a sweep's next run, unless they depend on its parameters."""
        if self._kept and self._kept[:2] == (users, layout):
            return self._kept[2]
        self._kept, room = None, feeding.table_room(self.hardware)
        x = self._features(users.x, params, room)
        grams: list[Table | None] = []
        for (_, slots), indices in zip(layout, of_shape, strict=True):
            if not (self.batching.reads_gram and slots <= x.shape[1] and len(indices)):
                grams.append(None)
                continue
            rows = packing.select(users, indices, slots, self.max_examples, 0, 0)[0]
            grams.append(self._grams(x, rows, room // 2 // len(layout)))
        x_table, y_table = (feeding.placed(column, self.hardware, room) for column in (x, users.y))
        tables = _Tables(x_table, y_table, tuple(grams))
        self._kept = None if self.computation.inputs else (users, layout, tables)
        return tables

    def _features(self, x: Column, params: Params, room: int) -> Column:
        """Returns what the clients read, for every row."""
        if not self.computation.inputs:
            return x
        if len(jax.tree.leaves(params)[0]) > 1:
            raise ValueError("A computation with `inputs` needs a job of one member.")
        params = jax.tree.map(lambda leaf: leaf[0], params)
        inputs = functools.partial(jax.jit(self.computation.inputs), params)
        return feeding.computed(lambda rows: inputs(x[rows]), x.shape[0], _ROWS_AT_ONCE, room)

    def _grams(self, x: Column, rows: np.ndarray, room: int) -> Table:
        """Returns Gram matrices [users, slots, slots] for the `rows` [users, slots] of x."""
        step = max(1, _ROWS_AT_ONCE // rows.shape[1])
        # In whole steps, so that data of nearly the same size shares a compiled program.
        rows = np.resize(rows, (-(-len(rows) // step) * step, rows.shape[1]))
        grams = feeding.computed(
            lambda users: _gram_matrices(x[rows[users]]), len(rows), step, room
        )
        return feeding.placed(grams, self.hardware, room)

    def _pack(
        self,
        users: ClientData,
        sizes: np.ndarray,
        gram_rows: np.ndarray,
        layout: Layout,
        draws: RoundDraws,
    ) -> _Packed:
        parts, counts, sample = [], np.zeros(2, int), (self.max_examples, draws.seed, draws.number)
        packed = list(packing.pack(draws.cohort, sizes, layout, self.device_count))
        for shape, indices in packed:
            if len(indices):
                rows, size, ids = packing.select(users, indices, shape.slots, *sample)
                extra = np.stack(
                    [size, ids.view(np.int32), np.where(size, gram_rows[indices], 0)], -1
                )
                lanes = np.concatenate([rows, extra], axis=-1, dtype=np.int32)
                parts.append(lanes.swapaxes(0, 1).reshape(self.device_count, -1))
                counts += self.block_steps(size, shape.slots)
        joined = np.hstack([np.zeros((self.device_count, 0), np.int32), *parts])
        work = self.work(sizes[draws.cohort], counts, 1)
        return _Packed(draws, joined, [len(indices) for _, indices in packed], work)

    def _inputs(self, chunk: list[_Packed]) -> tuple[np.ndarray, _Draws]:
        indices = np.zeros((self.device_count, self._index_capacity), np.int32)
        joined = np.hstack([packed.indices for packed in chunk])
        indices[:, : joined.shape[1]] = joined
        rows = [(np.array(p.blocks, np.int32), p.draws.user_key, p.draws.noise_keys) for p in chunk]
        padded = itertools.islice(itertools.cycle(rows), _MOST_ROUNDS)
        return indices, _Draws(*map(np.array, zip(*padded, strict=True)))

    @functools.cached_property
    def _program(self) -> Callable[..., PyTree]:
        return jax.pmap(
            self._on_a_device,
            AXIS,
            in_axes=(None, None, None, None, None, 0, None, None),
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
        draws: _Draws,
        count: jax.Array | None,
    ) -> Sums | tuple[State, Report]:
        """Takes `count` rounds, whose reports lead with [_MOST_ROUNDS].

        Without a count, it stops at the first round's sums.
        """
        computation = self.computation._replace(inputs=None)  # The tables have been through that.
        widths = [lanes * (slots + _EXTRA_COLUMNS) for lanes, slots in layout]

        # Compiled in line. As a function of its own, the first shape's is traced once, not twice.
        @functools.partial(jax.jit, static_argnums=0)
        def sum_at(index: int, offset: Array, user_key: Array, state: State) -> Sums:
            """Sums the block of the shape `layout[index]` whose indices begin at `offset`."""
            lanes = jax.lax.dynamic_slice_in_dim(indices, offset, widths[index])
            block = self._block(tables, index, lanes.reshape(layout[index].lanes, -1))
            return sum_block(computation, frozen, block, user_key, state, settings)

        start = jnp.int32(0)
        shapes = jax.eval_shape(functools.partial(sum_at, 0), start, draws.user_key[0], state)

        def sum_cohort(t: Array | int, offset: Array, state: State) -> tuple[Sums, Array]:
            """Also returns where the next round's indices begin."""
            carry = jax.tree.map(jnp.zeros_like, shapes), offset
            for index in range(len(layout)):

                def add(_: Array, carry: PyTree, index: int = index) -> PyTree:
                    added = sum_at(index, carry[1], draws.user_key[t], state)
                    return jax.tree.map(jnp.add, carry[0], added), carry[1] + widths[index]

                carry = jax.lax.fori_loop(0, draws.blocks[t, index], add, carry)
            return jax.lax.psum(carry[0], AXIS), carry[1]

        def one_round(t: Array, carry: PyTree) -> PyTree:
            state, offset, reports = carry
            sums, offset = sum_cohort(t, offset, state)
            state, report = finish_round(computation, state, settings, sums, draws.noise_keys[t])
            return (
                state,
                offset,
                jax.tree.map(lambda rows, row: rows.at[t].set(row), reports, report),
            )

        if count is None:
            return sum_cohort(0, start, state)[0]
        report = Report(shapes.tally, state.clip, state.clip > 0)
        reports = jax.tree.map(
            lambda leaf: jnp.zeros((_MOST_ROUNDS, *leaf.shape), leaf.dtype), report
        )
        state, _, reports = jax.lax.fori_loop(0, count, one_round, (state, start, reports))
        return state, reports

    def _block(self, tables: _Tables, index: int, lanes: jax.Array) -> Block:
        """Reads a block of the layout's shape `index`, from its indices [lanes, slots + 3]."""
        rows, places = lanes[:, :-_EXTRA_COLUMNS], lanes[:, _GRAM_ROW]
        x, y = feeding.read(tables.x, rows), feeding.read(tables.y, rows)
        gram = None
        if (table := tables.grams[index]) is not None:
            gram = feeding.read(table, jnp.maximum(places, 0))
            if rows.shape[1] >= self.max_examples:
                gram = _with_fresh_grams(gram, x, places < 0)
        return Block(x, y, lanes[:, _SIZE], lanes[:, _ID].view(jnp.uint32), gram)


_gram_matrices = jax.jit(jax.vmap(gram_matrix))


def _results(
    chunk: list[_Packed],
    call: Callable[..., tuple[State, Report]],
    last: State,
    reports: Report,
    compiled: bool,
    programs: int,
) -> Rounds:
    """The state after a round in the middle of a call is computed again, if it is asked for."""
    leaves, structure = jax.tree.flatten(jax.device_get(reports))
    for i, packed in enumerate(chunk):

        def state(count: int = i + 1) -> State:
            return last if count == len(chunk) else call(np.int32(count))[0]

        report = jax.tree.unflatten(structure, [leaf[i] for leaf in leaves])
        yield RoundResult(state, report, packed.work._replace(programs=programs), compiled)


def _with_fresh_grams(kept: jax.Array, x: jax.Array, resampled: jax.Array) -> jax.Array:
    """Computes the Gram matrices of the `resampled` lanes. The others keep theirs, bit for bit."""

    def mixed() -> jax.Array:
        return jnp.where(resampled[:, None, None], _gram_matrices(x), kept)

    return jax.lax.cond(resampled.any(), mixed, lambda: kept)
