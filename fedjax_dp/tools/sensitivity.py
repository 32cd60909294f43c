"""Measures how far one user can move a round's sum, on a config's own model and data."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from fedjax_dp.aliases import Json, Params
from fedjax_dp.data import dataset, users
from fedjax_dp.data.columns import Reindexed
from fedjax_dp.data.store import ClientData, Split
from fedjax_dp.engine import packing
from fedjax_dp.engine.round import (
    Job,
    Placement,
    State,
    Sums,
    add_noise,
    draw_round,
    finish_round,
    initial_state,
    settings_for,
    sum_cohort,
)
from fedjax_dp.privacy.aggregators import MIN_CLIP
from fedjax_dp.run import build

_MOST_USERS = 20_000  # In a larger cohort, the sum's own float32 rounding would show.


def sensitivities(setup: build.Setup) -> list[Json]:
    """Measures how far each neighbour moves each stage's noise-free sum, over the clip bound."""
    plan = build.make_plan(setup.config, setup.data, setup)
    member = build.member_of(setup.config, plan, "")
    quiet = tuple(dataclasses.replace(stage, noise_multiplier=0.0) for stage in plan.stages)
    member = member._replace(
        plan=dataclasses.replace(plan, stages=quiet),
        hypers=[dataclasses.replace(hyper, rounds_a_step=1) for hyper in member.hypers],
    )
    job = build.make_job(setup, [member], 0)
    params, moves = setup.first_params(plan.stages[0]), []
    for index, stage in enumerate(plan.stages):
        if plan.first_round(index) == plan.choosing_rounds:  # The pilots pass on no parameters.
            params = setup.first_params(stage)
        params, ratios = _measure(setup, job, index, params)
        moves += [{"stage": stage.name, "change": c, "ratio": r} for c, r in ratios.items()]
    return moves


def _measure(
    setup: build.Setup, job: Job, index: int, params: Params
) -> tuple[Params, dict[str, float]]:
    """Returns the parameters after one round of a stage, and each neighbour's ratio at those."""
    config, stage, plan = setup.config, job.placements[index], job.members[0].plan.stages[index]
    training, computation = stage.users, stage.executor.computation
    settings, draws = settings_for(job, index), draw_round(job, 0)
    settings = settings._replace(aggregator=settings.aggregator.for_measuring())
    cohort_size = min(max(1, round(plan.sampler.rate * training.num_clients)), _MOST_USERS)
    absent = np.random.default_rng(0).permutation(training.ids)[cohort_size:]
    added = _sizes_to_add(job.placements[index], config.client.max_examples)

    def sums_of(data: ClientData, params: Params, clip: float) -> tuple[State, Sums]:
        """Sums all but the `absent` users, in the layout that a run on `data` would have."""
        # With unused rows up to one length, all neighbours share a compiled program.
        rows = np.resize(np.arange(data.x.shape[0]), training.x.shape[0] + max(added))
        data = dataclasses.replace(data, x=Reindexed(data.x, rows), y=Reindexed(data.y, rows))
        layout = stage.executor.lay_out(data, plan.sampler.cohort_size)  # That size is public.
        placed = stage._replace(users=data, layout=layout)
        on_data = job._replace(placements=[placed] * len(job.placements))
        state = initial_state(on_data, params, index)
        state = state._replace(clip=np.array([clip], np.float32))
        present = draws._replace(cohort=np.flatnonzero(~np.isin(data.ids, absent)))
        sums = sum_cohort(placed, state, settings, present)
        if computation.init_user:  # Again with what users kept, but with the same released values.
            sums = sum_cohort(placed, state._replace(users=sums.users), settings, present)
        return state._replace(users=None), sums._replace(users=None)

    def total_of(data: ClientData) -> np.ndarray:
        """Returns the sum as the server decodes it, over what one user may add to it."""
        state, sums = sums_of(data, params, clip)
        mean = decode(state, settings, sums.contribution, draws.noise_keys).vector
        flat = np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(mean)])
        return flat * plan.sampler.arrivals / (clip * plan.aggregator.sensitivity)

    # From zero, a head passes no gradient to the backbone, so one round comes first.
    clip, decode = float(plan.aggregator.clip), jax.jit(add_noise)
    state, sums = sums_of(training, params, clip)
    finish = jax.jit(functools.partial(finish_round, computation))
    after, report = jax.device_get(finish(state, settings, sums, draws.noise_keys))
    params = jax.tree.map(lambda leaf: leaf[0], after.params)
    if after.clip[0] != report.clip[0]:  # The bound adapts, and may come to clip everyone.
        clip = max(MIN_CLIP, min(clip, float(report.tally.norm[0]) / cohort_size / 10))
    total = total_of(training)

    split = dataset.with_users(setup.data.store, config.data)
    held_out = np.setdiff1d(users.grouped(split).ids, training.ids)
    sampled, ratios = np.setdiff1d(training.ids, absent), {}
    seed = config.data.partition_seed
    for change, changed, source in neighbours(split, sampled, held_out, added, seed):
        data = dataset.hold_out(users.grouped(changed), config.data)["train"]
        data = dataclasses.replace(data, x=Reindexed(training.x, source))
        ratios[change] = float(np.linalg.norm(total_of(data) - total))
    return params, ratios


def _sizes_to_add(placement: Placement, max_examples: int) -> list[int]:
    """Gives a size of 1, the largest of each block shape in use, and one above all others."""
    sizes, batching = placement.users.sizes, placement.executor.computation.batching
    occupied = {*sizes.tolist(), 4 * int(sizes.max())}
    tops = {packing.slots_for(size, batching, max_examples) for size in occupied}
    tops |= {shape.slots for shape in placement.layout}  # Heads have a shorter ladder.
    return sorted({1, *(min(top, max_examples) for top in tops)})


class Neighbour(NamedTuple):
    """A training split before any user is held out. Its input i is the original's `source[i]`."""

    change: str
    split: Split
    source: np.ndarray


def _rewritten(change: str, split: Split, source: np.ndarray, owners: np.ndarray) -> Neighbour:
    """Gives what a file with the rows `source` and the user ids `owners` [rows] converts to."""
    ids, first, owner = np.unique(owners, return_index=True, return_inverse=True)
    by_appearance = np.argsort(first)
    columns = split._replace(
        x=Reindexed(split.x, source),
        y=Reindexed(split.y, source),
        client=np.argsort(by_appearance)[owner],
        user_ids=ids[by_appearance],
        row_keys=source if split.row_keys is None else split.row_keys[source],
    )
    return Neighbour(change, columns, source)


def neighbours(
    split: Split, training: np.ndarray, held_out: np.ndarray, added: Iterable[int], seed: int
) -> Iterator[Neighbour]:
    """Yields the changes that are most likely to disturb other users.

    Args:
        split: with a user for each row.
        training: ids of users who train, of whom one is moved and two are removed.
        held_out: ids of users who do not, of whom one is removed.
        added: the sizes of the users to add, who have others' inputs and wrong labels.
        seed: that by which users are held out.
    """
    assert split.client is not None
    owners = (split.client if split.user_ids is None else split.user_ids[split.client]).astype("u8")
    rows = np.arange(len(owners))
    ids, sizes = np.unique(owners[np.isin(owners, training)], return_counts=True)
    first = owners[np.isin(owners, training).argmax()]

    moved = np.concatenate([rows[owners != first], rows[owners == first][::-1]])
    yield _rewritten("move a user to the end", split, moved, owners[moved])

    removed = {ids[sizes.argmax()]: "remove the largest user", first: "remove an early user"}
    removed |= dict.fromkeys(held_out[:1], "remove a held-out user")
    if len(ids) > 1:
        for user, change in removed.items():
            yield _rewritten(change, split, rows[owners != user], owners[owners != user])

    rng = np.random.default_rng(0)
    unused = np.setdiff1d(2**63 + np.arange(1000, dtype=np.uint64), owners)
    new_id = unused[users.holdout_rank(unused, seed).argmax()]  # Held out, it would test no shape.
    for size in added:
        source = np.concatenate([rng.choice(rows, size, replace=size > len(rows)), rows])
        new_owners = np.concatenate([np.full(size, new_id, np.uint64), owners])
        neighbour = _rewritten(f"add a user of {size}", split, source, new_owners)
        # With the right labels, it would point as the others do, and mask a shrinking of theirs.
        labels = np.concatenate([rng.choice(rows, size), rows])
        yield neighbour._replace(split=neighbour.split._replace(y=Reindexed(split.y, labels)))
