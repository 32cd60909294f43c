"""One round: map each user to a vector, clip, sum, add noise, update.

A cohort streams through in blocks into one float32 sum per device, so memory does not depend on
its size. One psum, one noise draw and one update finish the round. The axes are, from the outside
in: devices (pmap), sweep members (vmap) and the users of a block (vmap).
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.engine import hosts
from fedjax_dp.engine.blocks import Block
from fedjax_dp.engine.constants import Precompute
from fedjax_dp.engine.devices import AXIS, replicate, send, shard
from fedjax_dp.privacy import mechanism, randomness

_BLOCKS_IN_FLIGHT = 2


class User(NamedTuple):
    """One lane of a block: x and y [slots, ...], of which the first `size` are real.

    `constant` is `Algorithm.precompute` of x, or None if the engine did not keep that.
    """

    x: jax.Array
    y: jax.Array
    size: jax.Array
    key: jax.Array
    constant: Any = None


class Algorithm(NamedTuple):
    """Pure functions. `hyper` is any tree of numbers, which may differ between members.

    Attributes:
        init: (params, hyper) -> server state.
        client: (frozen, params, hyper, user) -> (vector, loss). The vector is any tree of
            arrays and `LowRank` matrices.
        update: (params, server state, hyper, mean) -> (params, server state). In a private run
            it never sees anything but the noised mean.
        precompute: optionally, in NumPy, a part of `client` that needs only a user's own inputs.
    """

    init: Callable[[Any, Any], Any]
    client: Callable[[Any, Any, Any, User], tuple[Any, jax.Array]]
    update: Callable[[Any, Any, Any, Any], tuple[Any, Any]]
    precompute: Precompute | None = None


class State(NamedTuple):
    """All that a round changes. Every array leads with the sweep axis [members]."""

    round: Any
    params: Any
    server: Any
    clip: Any
    noise: Any = ()  # The buffers of correlated noise.


class Knobs(NamedTuple):
    """The numbers in which members may differ. Every array leads with [members]."""

    hyper: Any
    mechanism: mechanism.Mechanism


class Tally(NamedTuple):
    """Sums over a cohort, without noise. They are diagnostics and never reach the model."""

    users: Any
    dropped: Any
    clipped: Any
    norm: Any
    loss: Any


class Report(NamedTuple):
    """How a round went, as NumPy arrays [members]. `clip` is the bound that it used."""

    tally: Tally
    clip: Any
    finite: Any


class _Sums(NamedTuple):
    vector: Any
    weight: Any
    votes: Any
    tally: Tally


def _sum_block(
    algorithm: Algorithm,
    clips: bool,
    frozen: Any,
    block: Block,
    key_data: jax.Array,
    params: Any,
    clip: jax.Array,
    hyper: Any,
) -> _Sums:
    """One member's sums over the users of one device's block."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(randomness.as_key(key_data), block.id)
    client = functools.partial(algorithm.client, frozen, params, hyper)
    vectors, losses = jax.vmap(client)(User(block.x, block.y, block.size, keys, block.constant))

    norm = mechanism.norms(vectors)
    present = block.size > 0
    kept = present & jnp.isfinite(norm)
    weights = mechanism.clip_factors(norm, clip) if clips else block.size.astype(jnp.float32)
    weights = jnp.where(kept, weights, 0.0)

    def total(values: Any, mask: jax.Array) -> jax.Array:
        return jnp.where(mask, values, 0).sum(dtype=jnp.float32)

    tally = Tally(
        users=total(1, present),
        dropped=total(1, present & ~kept),
        clipped=total(norm > clip, kept),
        norm=total(norm, kept),
        loss=total(losses, kept),
    )
    votes = total(mechanism.votes(norm, clip), present)
    return _Sums(mechanism.weighted_sum(vectors, weights), weights.sum(), votes, tally)


def _finish(
    algorithm: Algorithm, clips: bool, sums: _Sums, state: State, knobs: Knobs, key_data: jax.Array
) -> tuple[State, Report]:
    """One member's release and update, from the sums over the whole cohort."""
    clip, noise = state.clip, state.noise
    if clips:
        mean, clip, noise = mechanism.release(
            knobs.mechanism, clip, noise, sums.vector, sums.votes, randomness.as_key(key_data)
        )
    else:
        mean = jax.tree.map(lambda total: total / jnp.maximum(sums.weight, 1), sums.vector)
    params, server = algorithm.update(state.params, state.server, knobs.hyper, mean)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()
    report = Report(sums.tally, state.clip, finite)
    return State(state.round + 1, params, server, clip, noise), report


def _over_members(function: Callable[..., Any], *trees: Any) -> Any:
    """`vmap`, except for a single member.

    That traces faster, and JAX cannot yet batch a first layer's kernel gradient over members.
    """
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    result = function(*jax.tree.map(lambda leaf: leaf[0], trees))
    return jax.tree.map(lambda leaf: leaf[None], result)


class Engine:
    """The compiled rounds of one algorithm. `frozen` is held once on each device."""

    def __init__(self, algorithm: Algorithm, clips: bool, frozen: Any, devices: list[Any]) -> None:
        def sum_block(frozen: Any, block: Block, key_data: jax.Array, members: Any) -> _Sums:
            member = functools.partial(_sum_block, algorithm, clips, frozen, block, key_data)
            return _over_members(member, *members)

        def accumulate(sums: _Sums, *arguments: Any) -> tuple[_Sums, jax.Array]:
            added = sum_block(*arguments)
            # `sums` is donated to the next call, so it takes a second output to wait on.
            return jax.tree.map(jnp.add, sums, added), added.weight

        def finish(sums: _Sums, *arguments: Any) -> tuple[tuple[State, Report], _Sums]:
            member = functools.partial(_finish, algorithm, clips)
            result = _over_members(member, jax.lax.psum(sums, AXIS), *arguments)
            return result, jax.tree.map(jnp.zeros_like, sums)

        self._sum_block = sum_block
        # Only `finish` crosses processes, so each can work through its own number of blocks.
        self._accumulate = jax.pmap(
            accumulate, AXIS, in_axes=(0, None, 0, None, None), devices=devices, donate_argnums=0
        )
        self._finish = jax.pmap(
            finish,
            AXIS,
            in_axes=(0, None, None, None),
            out_axes=(None, 0),
            devices=hosts.all_devices(devices),
        )
        self._frozen = replicate(frozen, devices)
        self._devices = devices

    def start(self, state: State, knobs: Knobs, empty_blocks: Sequence[Block]) -> _Sums:
        """Compiles for the shape of each block, and returns empty sums for the first round."""
        rest = np.zeros(2, np.uint32), (state.params, state.clip, knobs.hyper)
        one_device = jax.tree.map(lambda leaf: leaf[0], empty_blocks[0])
        shapes = jax.eval_shape(self._sum_block, self._frozen, one_device, *rest)
        zeros = jax.tree.map(lambda s: np.zeros((len(self._devices), *s.shape), s.dtype), shapes)
        sums = shard(zeros, self._devices)
        for block in empty_blocks:
            sums, _ = self._accumulate(sums, self._frozen, send(block, self._devices), *rest)
        return sums

    def round(
        self,
        sums: _Sums,
        state: State,
        knobs: Knobs,
        blocks: Iterable[Block],
        keys: tuple[np.ndarray, np.ndarray],
    ) -> tuple[_Sums, State, Report]:
        """Uses up the empty `sums` and returns new ones, with the next state.

        `keys` holds the key data for the users [2] and for the members' noise [members, 2].
        """
        user_key, noise_keys = keys
        members = state.params, state.clip, knobs.hyper
        in_flight: collections.deque[jax.Array] = collections.deque()
        for block in blocks:
            sums, done = self._accumulate(sums, self._frozen, block, user_key, members)
            in_flight.append(done)
            if len(in_flight) > _BLOCKS_IN_FLIGHT:  # Or the whole cohort would queue on the device.
                in_flight.popleft().block_until_ready()
        (state, report), sums = self._finish(sums, state, knobs, noise_keys)
        return sums, state, jax.device_get(report)
