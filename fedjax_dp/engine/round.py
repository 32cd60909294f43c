"""The round: sample users, map each to a vector, aggregate privately, and update.

Several members of a sweep can go through the same rounds side by side. They share the cohorts, and
each has noise of its own, so the arrays here lead with an axis of members. One run has one member.

A stage's `Computation` is a pair of pure functions: `client`, which gives a user's vector, and
`update`, the server's step. Its `Aggregator` clips, sums and noises the vectors between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Json, Params, PyTree
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import hosts
from fedjax_dp.engine.computation import Computation, Hyper
from fedjax_dp.engine.packing import Layout
from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.aggregators import Aggregate, Aggregator, Buffers, Contribution
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.privacy.randomness import NoiseKey

if TYPE_CHECKING:
    from fedjax_dp.engine.executors.base import Executor

T = TypeVar("T")


def run_round(
    placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
) -> tuple[State, Report]:
    """Takes one round. For many, an executor's `run` overlaps or fuses these two halves."""
    sums = sum_cohort(placement, state, settings, draws)
    return finish_round(placement.executor.computation, state, settings, sums, draws.noise_keys)


def sum_cohort(
    placement: Placement, state: State, settings: MemberSettings, draws: RoundDraws
) -> Sums:
    """Runs the users' half: each user of `draws.cohort` computes its vector, which is clipped.

    Returns:
        The sums over the cohort. They have no noise yet, and so must not be released.
    """
    return placement.executor.sum_cohort(placement, state, settings, draws)


def finish_round(
    computation: Computation,
    state: State,
    settings: MemberSettings,
    sums: Sums,
    noise_keys: NoiseKey,
) -> tuple[State, Report]:
    """Runs the server's half: the noise, and then the step. It is pure, and can be compiled.

    Under `pmap`, a `randomness.SharedKey` has each device draw only its part of the noise. All take
    the whole step, so the server's optimiser may be any function.
    """
    noisy = add_noise(state, settings, sums.contribution, noise_keys)
    return take_step(computation, state._replace(users=sums.users), settings, noisy, sums.tally)


def add_noise(
    state: State, settings: MemberSettings, total: Contribution, noise_keys: NoiseKey
) -> Aggregate:
    """Turns the cohort's `total` into what may be released: a noised mean, and the next bound."""
    of_one = type(settings.aggregator).noisy_mean
    return over_members(of_one, settings.aggregator, state.clip, state.noise, total, noise_keys)


def take_step(
    computation: Computation, state: State, settings: MemberSettings, noisy: Aggregate, tally: Tally
) -> tuple[State, Report]:
    """Moves the model by the noised mean, which is all that it ever sees of the users."""
    params, server = over_members(
        computation.update, state.params, state.server, settings.hyper, noisy.vector
    )
    after = State(state.round + 1, params, server, noisy.clip, noisy.buffers, state.users)
    tally = tally._replace(wrapped=jnp.float32(noisy.wrapped), withheld=jnp.float32(noisy.withheld))
    return after, Report(tally, state.clip, over_members(_is_finite, params))


def run_rounds(
    job: Job, state: State, pauses: Callable[[int], bool] = lambda done: False
) -> Rounds:
    """Yields each round from `state` to the last stage's end.

    `pauses` takes the rounds done, and says whether the caller will score or save at that point.
    """
    plan, done = job.members[0].plan, int(state.round[0])
    if len({tuple((s.sampler, s.rounds) for s in m.plan.stages) for m in job.members}) > 1:
        raise ValueError("Members that run together must sample alike.")
    for index in range(plan.stage_index(done), len(plan.stages)):
        first, placement = plan.first_round(index), job.placements[index]
        if index > 0 and done <= first:  # A new stage keeps only the parameters.
            state = _begin(job, index, state.params)
        numbers = range(max(done, first), plan.first_round(index + 1))
        rounds = (draw_round(job, t, pauses(t + 1)) for t in numbers)
        for result in placement.executor.run(placement, state, settings_for(job, index), rounds):
            yield result
        state = result.state()


def draw_round(job: Job, t: int, pause: bool = False) -> RoundDraws:
    """Derives the cohort and the keys of round t, counted from 0, from the job's seed."""
    cohort = job.members[0].plan.cohort(job.seed, t)
    cohort = cohort[hosts.owns(job.placements[0].users.ids[cohort])]
    user_key = randomness.key_data(job.seed, "users", t)
    noise_keys = [randomness.noise_key(job.seed, "noise", m.fingerprint, t) for m in job.members]
    return RoundDraws(job.seed, t, cohort, user_key, np.stack(noise_keys), pause)


def initial_state(job: Job, params: Params, stage: int = 0) -> State:
    """Returns the state in which `stage` begins, with the same `params` for every member."""
    return _begin(job, stage, _stack([params] * len(job.members)))


def settings_for(job: Job, stage: int) -> MemberSettings:
    """Stacks the members' settings, and their aggregators with the calibrated noise."""
    pairs = ((m.hypers[stage], m.plan.stages[stage].applied_aggregator) for m in job.members)
    return _stack([MemberSettings(hyper, aggregator) for hyper, aggregator in pairs])


def over_members(function: Callable[..., T], *trees: PyTree, in_turn: bool = False) -> T:
    """Maps over the leading axis. A single entry is called directly, which is quicker."""
    if len(jax.tree.leaves(trees)[0]) == 1:
        result = function(*jax.tree.map(lambda leaf: leaf[0], trees))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)
    if in_turn:
        return jax.lax.map(lambda member: function(*member), trees)
    return jax.vmap(function)(*trees)


def of_member(tree: T, index: int | slice) -> T:
    """Takes one member's part of arrays that lead with [members], on the host."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def _begin(job: Job, index: int, params: Params) -> State:
    placement, plan, settings = job.placements[index], job.members[0].plan, settings_for(job, index)
    server = jax.jit(jax.vmap(placement.executor.computation.init))(params, settings.hyper)
    first = np.full(len(job.members), plan.first_round(index), np.int32)
    buffers = plan.stages[index].aggregator.first_buffers(placement.vector_length)
    clip = np.array([m.plan.stages[index].aggregator.clip for m in job.members], np.float32)
    state = State(first, params, server, clip, _stack([buffers] * len(job.members)))
    if not (init_user := placement.executor.computation.init_user):
        return state

    def for_all(leaf: Array) -> np.ndarray:
        """Returns a view, which takes no memory until the executor copies it."""
        shape = (len(leaf), placement.users.num_clients, *leaf.shape[1:])
        return np.broadcast_to(np.asarray(leaf)[:, None], shape)

    one_user = jax.jit(jax.vmap(init_user))(params, settings.hyper)
    return state._replace(users=jax.tree.map(for_all, one_user))


def _stack(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: np.array(leaves, np.float32), *trees)


def _is_finite(params: Params) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()


# What goes into a round.


class Placement(NamedTuple):
    """The users of one stage, laid out for the executor that computes their vectors."""

    executor: Executor
    users: ClientData
    layout: Layout  # The shapes of the blocks in which they go through a device.
    vector_length: int = 0  # The numbers in a user's vector, for noise that keeps buffers.


class Member(NamedTuple):
    """One run of a sweep."""

    plan: Plan  # Its stages, with their samplers and their noise.
    hypers: Sequence[Hyper]  # Each stage's learning rates and other plain numbers.
    fingerprint: str  # A digest of its settings and data, so that no other run gets its noise.


class Job(NamedTuple):
    """Members that train side by side. Their plans must draw the same cohorts."""

    placements: Sequence[Placement]  # One for each stage.
    members: Sequence[Member]
    seed: int


class State(NamedTuple):
    """All that a round changes, and so all that a checkpoint holds."""

    round: Array  # How many are done.
    params: Params
    server: PyTree  # The state of `Computation.update`.
    clip: Array  # The clip bound.
    noise: Buffers = ()  # What correlated noise keeps of earlier rounds.
    users: PyTree = None  # [members, users, ...] what they keep; `sum_cohort` changes it in place.


class MemberSettings(NamedTuple):
    """The values in which members may differ."""

    hyper: Hyper
    aggregator: Aggregator


class RoundDraws(NamedTuple):
    """One round's draws. Its keys are uint32 data: one for users, and each member's for noise."""

    seed: int
    number: int  # From 0.
    cohort: np.ndarray  # The indices of this process's users in it.
    user_key: np.ndarray
    noise_keys: np.ndarray = np.zeros(0, np.uint32)  # `sum_cohort` needs none.
    pause: bool = False  # The caller will score or save after this round, so none may run ahead.


# What comes out of it.


class Tally(NamedTuple):
    """Sums over a cohort, without noise. They are diagnostics, and never reach the model."""

    users: Array
    dropped: Array  # Those whose vector held NaN or infinity.
    clipped: Array
    norm: Array
    loss: Array
    wrapped: Array  # Under secure aggregation, the share of the sum that wrapped around.
    withheld: Array  # Under secure aggregation, 1 if too few users arrived to release the sum.

    def diagnostics(self, clips: bool) -> Json:
        """Gives one member's counts, and its means over the users who were not dropped."""
        kept = float(self.users - self.dropped) or float("nan")
        return {
            "cohort_size": int(self.users),
            "dropped": int(self.dropped),
            "train_loss": float(self.loss) / kept,
            "update_norm": float(self.norm) / kept,
            "clipped_share": float(self.clipped) / kept if clips else None,
        }


class Sums(NamedTuple):
    """What the users' half hands to the server's half."""

    contribution: Contribution
    tally: Tally
    users: PyTree = None  # The next `State.users`.


class Report(NamedTuple):
    """A round's tally, its clip bound, and whether it left the model finite."""

    tally: Tally
    clip: Array
    finite: Array


class Work(NamedTuple):
    """A round's schedule on this process's devices."""

    real: int  # The examples that went through a local step.
    slots: int  # The places for examples that were computed.
    steps: int  # The steps that were taken one after another.
    critical_path: int  # The fewest steps possible.
    programs: int  # How many have been compiled for the stage's users so far.


class RoundResult(NamedTuple):
    """A finished round. `state()` is cheap if the round had a `pause`, and may be costly if not."""

    state: Callable[[], State]
    report: Report
    work: Work
    includes_compilation: bool


Rounds = Generator[RoundResult, None, None]
