"""What the executors share: their interface, one block's users, and the count of their work.

All use `pmap`, because a bare `shard_map` would sum the gradients of replicated parameters across
devices, and so mix users before they are clipped.
"""

import abc
import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import memory, packing
from fedjax_dp.engine.computation import Batching, Computation, User
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Block, Layout, Limits, Shape
from fedjax_dp.engine.round import (
    MemberSettings,
    Placement,
    RoundDraws,
    Rounds,
    State,
    Sums,
    Tally,
    Work,
    over_members,
)
from fedjax_dp.privacy import randomness, vectors
from fedjax_dp.privacy.aggregators import Aggregator


@dataclasses.dataclass(eq=False)
class Executor(abc.ABC):
    """Lays a cohort's work on the devices. Which one does it changes results by rounding only.

    A user trains on at most `max_examples` in a round, and `limits` is what one device takes.
    """

    computation: Computation
    frozen: Params
    hardware: Hardware
    limits: Limits
    max_examples: int

    def lay_out(self, users: ClientData, cohort_size: int) -> Layout:
        """Returns the block shapes that these users need. None depends on the other users."""
        batching, share = self.computation.batching, self.share_of(cohort_size)
        layout = packing.lay_out(users.sizes, batching, self.max_examples, share, self.limits)
        return memory.with_room_for_inputs(layout, users, self.hardware)

    def sum_cohort(
        self, placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
    ) -> Sums:
        """Returns the sums over one cohort, with smaller blocks if memory runs out."""

        def attempt(layout: Layout) -> Iterator[Sums]:
            sums = self._sum_cohort(placement._replace(layout=layout), state, settings, draws)
            yield jax.block_until_ready(sums)

        return next(
            memory.halving(attempt, placement.layout, lambda tried: self.halved(tried, settings))
        )

    def run(
        self,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Rounds:
        """Yields the result of `sum_cohort` and `finish_round` for each of the `rounds`.

        If memory runs out, it goes on from its last result with smaller blocks. An unfinished round
        has released nothing, so it can be repeated with the same draws.
        """
        rounds, last = iter(rounds), None
        unfinished: collections.deque[RoundDraws] = collections.deque()

        def remaining() -> Iterator[RoundDraws]:
            yield from list(unfinished)
            for draws in rounds:
                unfinished.append(draws)
                yield draws

        def attempt(layout: Layout) -> Rounds:
            nonlocal last
            placed, start = placement._replace(layout=layout), last.state() if last else state
            with contextlib.closing(self._run(placed, start, settings, remaining())) as results:
                for last in results:
                    unfinished.popleft()
                    yield last

        return memory.halving(attempt, placement.layout, lambda tried: self.halved(tried, settings))

    @abc.abstractmethod
    def _sum_cohort(
        self, placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
    ) -> Sums:
        """Does what `sum_cohort` does, without a second try."""

    @abc.abstractmethod
    def _run(
        self,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Rounds:
        """Does what `run` does, without a second try."""

    def halved(self, layout: Layout, settings: MemberSettings) -> Layout:
        """Returns what to try once a device has run out of memory, or `layout` if nothing may be.

        One large user can be the cause, and in a private run must not change the others' shapes.
        Other processes would have gone on to rounds that this one has to repeat.
        """
        if settings.aggregator.clips or jax.process_count() > 1:
            return layout
        return tuple(Shape(max(1, lanes // 2), slots) for lanes, slots in layout)

    @functools.cached_property
    def frozen_on_devices(self) -> Params:
        return self.hardware.replicate(self.frozen)

    @property
    def device_count(self) -> int:
        return len(self.hardware.devices)

    @property
    def batching(self) -> Batching:
        return self.computation.batching or Batching()

    @property
    def batch_size(self) -> int:
        """The most examples in a user's step. Without minibatches, more than any padded size."""
        return self.batching.batch_size or 2 * self.max_examples

    def share_of(self, cohort_size: int) -> int:
        """Says about how many of a cohort's users a device gets.

        A cohort of everyone is the population, which may shape a user only as its power of two.
        """
        return -(-packing.padded(cohort_size) // (self.device_count * jax.process_count()))

    def sizes(self, users: ClientData) -> np.ndarray:
        """Counts the examples [users] that each trains on in a round."""
        return np.minimum(users.sizes, self.max_examples)

    def block_steps(self, sizes: np.ndarray, slots: int) -> np.ndarray:
        """Counts (steps, slots computed) for blocks of users with `sizes` [..., devices, lanes]."""
        width = min(slots, self.batch_size)
        steps = self.batching.epochs * int((-(-sizes.max(axis=(-2, -1)) // width)).sum())
        return np.array([steps, steps * width * self.device_count * sizes.shape[-1]])

    def widest_step(self, cohort_sizes: np.ndarray) -> int:
        """Counts the examples of a step. It has a user's whole batch, even one over the limit."""
        return max(self.limits.examples, min(self.batch_size, int(cohort_sizes.max(initial=0))))

    def work(self, cohort_sizes: np.ndarray, counts: np.ndarray, programs: int) -> Work:
        """Describes a round, from the `counts` of its steps and of the slots computed."""
        (steps, slots), epochs = counts.tolist(), self.batching.epochs
        examples = epochs * int(cohort_sizes.sum())
        capacity = self.widest_step(cohort_sizes) * self.device_count
        longest_user = epochs * -(-int(cohort_sizes.max(initial=0)) // self.batch_size)
        return Work(examples, slots, steps, max(longest_user, -(-examples // capacity)), programs)


def train_users(
    computation: Computation,
    frozen: Params,
    block: Block,
    user_key: Array,
    state: State,
    settings: MemberSettings,
) -> tuple[PyTree, ...]:
    """Runs one member's client on the users of a block, who are vmapped.

    `state.users` [lanes, ...] has what they kept. All that the client returns leads with [lanes].
    """
    x = computation.inputs(state.params, block.x) if computation.inputs else block.x
    received = computation.broadcast(state.params, state.server)
    public = {"round": state.round + 1, "clip": state.clip if settings.aggregator.clips else None}

    def client(user: User) -> tuple[PyTree, ...]:
        return computation.client(frozen, received, settings.hyper, user._replace(**public))  # type: ignore[arg-type]

    keys, ids = randomness.user_keys(user_key, block.id), jnp.int32(block.id & 0x7FFFFFFF)
    users = User(x, block.y, block.size, keys, block.gram, state=state.users, id=ids)  # type: ignore[arg-type]
    # Under vmap, even a single lane would select over its whole delta after each local step.
    return over_members(client, users)


def sum_block(
    computation: Computation,
    frozen: Params,
    block: Block,
    user_key: Array,
    state: State,
    settings: MemberSettings,
) -> Sums:
    """Returns each member's sums over one device's block, with the next states of its users."""

    def member(state: State, settings: MemberSettings) -> Sums:
        sent, losses, *kept = train_users(computation, frozen, block, user_key, state, settings)
        keys = randomness.user_keys(user_key, block.id)
        sums = sum_users(settings.aggregator, state.clip, sent, losses, block.size, keys)
        if not kept:
            return sums
        # A user whose vector is left out keeps the state that it had.
        if_finite = functools.partial(jax.vmap(jnp.where), jnp.isfinite(vectors.norms(sent)))
        return sums._replace(users=jax.tree.map(if_finite, *kept, state.users))

    def swapped(states: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), states)

    # On images, members take turns: each fills the device, and JAX cannot batch the gradient of a
    # convolution's kernel over both members and users.
    on_images = any(leaf.ndim > 3 for leaf in jax.tree.leaves(block.x))
    sums = over_members(
        member, state._replace(users=swapped(block.state)), settings, in_turn=on_images
    )
    return sums._replace(users=swapped(sums.users))


def sum_users(
    aggregator: Aggregator, clip: Array, sent: PyTree, losses: Array, sizes: Array, keys: jax.Array
) -> Sums:
    """Clips and sums one member's users. Their vectors `sent` and the rest lead with [users].

    A size of 0 marks an empty place. A user whose vector holds NaN or infinity is counted as
    `dropped`, and the aggregator takes its whole vector as zero.
    """
    norms, present = vectors.norms(sent), sizes > 0
    kept = present & jnp.isfinite(norms)
    # Not a product with the mask, since 0 x NaN is NaN. One sum compiles sooner than five.
    measures = jnp.where(kept, jnp.stack([norms > clip, norms, losses]), 0)
    by_user = jnp.vstack([present, present & ~kept, measures])
    users, dropped, clipped, norm, loss = by_user.sum(axis=1, dtype=jnp.float32)
    tally = Tally(users, dropped, clipped, norm, loss, jnp.float32(0), jnp.float32(0))
    return Sums(aggregator.clip_and_sum(jnp.asarray(clip), sent, norms, sizes, keys), tally)
