"""The plain executor: users vmapped in blocks, under `pmap`.

A cohort streams through in blocks into one float32 sum per device, so memory does not depend on
its size. One psum, one noise draw and one update finish the round. The axes are, from the outside
in: devices (pmap), sweep members, and the users of a block (vmap).

It is `pmap` because a bare `shard_map` would sum the gradients of replicated parameters across
devices, and so mix users before they are clipped.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import blocks, hosts, packing
from fedjax_dp.engine.blocks import Block
from fedjax_dp.engine.computation import Computation, User
from fedjax_dp.engine.feeding import prefetch
from fedjax_dp.engine.grams import GramTables
from fedjax_dp.engine.hardware import AXIS, Hardware
from fedjax_dp.engine.packing import Layout, Limits
from fedjax_dp.engine.rounds import (
    MemberSettings,
    Report,
    RoundDraws,
    State,
    Sums,
    finish_round,
    sum_users,
)
from fedjax_dp.privacy import randomness

T = TypeVar("T")
_END_OF_ROUND = None
_BLOCKS_IN_FLIGHT = 2
_GRAM_SHARE = 8  # Gram matrices may take one part in so many of the memory.


class MemberInputs(NamedTuple):
    """What users need of each member of a sweep. Arrays lead with [members]."""

    params: Params
    clip: Array
    settings: MemberSettings


class VmappedUsers:
    """`frozen` is held once on each device. A user trains on at most `max_examples` in a round."""

    def __init__(
        self,
        computation: Computation,
        frozen: Params,
        hardware: Hardware,
        limits: Limits,
        max_examples: int,
    ) -> None:
        self.computation = computation
        self._frozen = hardware.replicate(frozen)
        self._hardware, self._limits, self._cap = hardware, limits, max_examples
        self._grams: dict[tuple[ClientData, Layout], GramTables] = {}
        # Only `_finish` crosses processes, so each can work through its own number of blocks.
        self._add_block = jax.pmap(
            functools.partial(_add_block, computation),
            AXIS,
            in_axes=(0, None, 0, None, None),
            devices=hardware.devices,
            donate_argnums=0,
        )
        self._finish = jax.pmap(
            functools.partial(_finish, computation),
            AXIS,
            in_axes=(0, None, None, None),
            out_axes=(None, 0),
            devices=hosts.all_devices(hardware.devices),
        )

    def lay_out(self, users: ClientData, cohorts: Sequence[np.ndarray]) -> Layout:
        sizes, devices = np.minimum(users.sizes, self._cap), len(self._hardware.devices)
        if (padding := self.computation.padding) is None:
            return packing.layout_by_own_size(sizes, cohorts, devices, self._limits)
        batch_size = padding.batch_size or self._cap
        return packing.choose_layout(
            sizes, cohorts, batch_size, devices, self._limits, padding.boundary
        )

    def run(
        self,
        users: ClientData,
        layout: Layout,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Generator[tuple[State, Report], None, None]:
        state, settings = self._hardware.replicate((state, settings))
        sums = self._compile(users, layout, MemberInputs(state.params, state.clip, settings))
        in_flight: collections.deque[jax.Array] = collections.deque()
        with contextlib.closing(self._stream(users, layout, rounds)) as stream:
            for draws, block in stream:
                if block is _END_OF_ROUND:
                    (state, report), sums = self._finish(sums, state, settings, draws.noise_keys)
                    yield state, jax.device_get(report)
                    continue
                members = MemberInputs(state.params, state.clip, settings)
                sums, done = self._add_block(sums, self._frozen, block, draws.user_key, members)
                in_flight.append(done)
                if len(in_flight) > _BLOCKS_IN_FLIGHT:  # Or the whole cohort would queue up.
                    in_flight.popleft().block_until_ready()

    def _stream(
        self, users: ClientData, layout: Layout, rounds: Iterable[RoundDraws]
    ) -> Generator[tuple[RoundDraws, Block | None], None, None]:
        """Each round's blocks and then its end, loaded ahead on threads."""
        sizes, devices = np.minimum(users.sizes, self._cap), len(self._hardware.devices)

        def tasks() -> Iterator[tuple[RoundDraws, np.ndarray | None, int]]:
            for draws in rounds:
                for indices, slots in packing.pack(draws.cohort, sizes, layout, devices):
                    yield draws, indices, slots
                yield draws, _END_OF_ROUND, 0

        def load(
            task: tuple[RoundDraws, np.ndarray | None, int],
        ) -> tuple[RoundDraws, Block | None]:
            draws, indices, slots = task
            if indices is None:
                return draws, _END_OF_ROUND
            return draws, self._load(users, layout, indices, slots, draws.seed, draws.number)

        return prefetch(load, tasks())

    def _load(
        self,
        users: ClientData,
        layout: Layout,
        indices: np.ndarray,
        slots: int,
        seed: int = 0,
        t: int = 0,
    ) -> Block:
        block = blocks.gather(users, indices, slots, self._cap, seed, t)
        padding = self.computation.padding
        if padding and padding.reads_gram and self._hardware.keeps_grams:
            if (users, layout) not in self._grams:  # Only the latest are kept.
                tables = GramTables(
                    users, self._cap, layout, self._hardware.capacity // _GRAM_SHARE
                )
                self._grams = {(users, layout): tables}
            block = self._grams[users, layout].attach(block)
        return self._hardware.send(block)

    def _compile(self, users: ClientData, layout: Layout, members: MemberInputs) -> Sums:
        """Runs an empty block of each shape, and returns the empty sums for the first round."""
        devices, key = len(self._hardware.devices), np.zeros(2, np.uint32)
        empty = [self._load(users, layout, np.full((devices, n), -1), slots) for n, slots in layout]
        one_device = jax.tree.map(lambda leaf: leaf[0], empty[0])
        summing = functools.partial(_sum_block, self.computation)
        shapes = jax.eval_shape(summing, self._frozen, one_device, key, members)
        zeros = jax.tree.map(lambda leaf: np.zeros((devices, *leaf.shape), leaf.dtype), shapes)
        sums = self._hardware.shard(zeros)
        for block in empty:
            sums, _ = self._add_block(sums, self._frozen, block, key, members)
        return sums


def _sum_block(
    computation: Computation, frozen: Params, block: Block, user_key: Array, members: MemberInputs
) -> Sums:
    """Each member's sums over the users of one device's block."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(randomness.as_key(user_key), block.id)
    users = User(block.x, block.y, block.size, keys, block.gram)  # type: ignore[arg-type]

    def member(params: Params, clip: jax.Array, settings: MemberSettings) -> Sums:
        client = functools.partial(computation.client, frozen, params, settings.hyper)
        vectors, losses = jax.vmap(client)(users)
        return sum_users(settings.aggregator, clip, vectors, losses, block.size)

    # On images, members take turns: each fills the device, and JAX cannot batch the gradient of a
    # convolution's kernel over both members and users.
    return over_members(member, *members, in_turn=block.x.ndim > 3)


def _add_block(
    computation: Computation,
    sums: Sums,
    frozen: Params,
    block: Block,
    key: Array,
    members: MemberInputs,
) -> tuple[Sums, Array]:
    """`sums` is donated to the next call, so there is a second output to wait on."""
    added = _sum_block(computation, frozen, block, key, members)
    return jax.tree.map(jnp.add, sums, added), added.tally.users


def _finish(
    computation: Computation, sums: Sums, state: State, settings: MemberSettings, noise_keys: Array
) -> tuple[tuple[State, Report], Sums]:
    """Also returns empty sums for the next round."""
    member = functools.partial(finish_round, computation)
    result = over_members(member, jax.lax.psum(sums, AXIS), state, settings, noise_keys)
    return result, jax.tree.map(jnp.zeros_like, sums)


def over_members(function: Callable[..., T], *trees: PyTree, in_turn: bool = False) -> T:
    """Maps over the leading axis. A single member is called directly, which traces faster."""
    if len(jax.tree.leaves(trees)[0]) == 1:
        result = function(*jax.tree.map(lambda leaf: leaf[0], trees))
        return jax.tree.map(lambda leaf: leaf[None], result)
    if in_turn:
        return jax.lax.map(lambda member: function(*member), trees)
    return jax.vmap(function)(*trees)
