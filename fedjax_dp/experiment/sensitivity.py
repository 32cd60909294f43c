"""Measures how far one user can move a round's sum, on a config's own model and data."""

import dataclasses
from typing import Any

import jax
import numpy as np

from fedjax_dp.data import dataset, users
from fedjax_dp.data.columns import Reindexed
from fedjax_dp.data.neighbours import neighbours
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import loop
from fedjax_dp.experiment import parts, stages
from fedjax_dp.experiment.group import Group
from fedjax_dp.privacy.plan import Plan

_MOST_USERS = 20_000  # In a larger cohort, the sum's own float32 rounding would show.


@dataclasses.dataclass(frozen=True)
class _GivenCohort(Plan):
    present: Any = None

    def cohort(self, seed: int, round_index: int) -> np.ndarray:
        return self.present


def sensitivities(group: Group, config: Any) -> list[dict[str, Any]]:
    """For each stage and neighbour, the move of the noise-free sum over the clip bound."""
    plan, params, found = group.plan(config), group.task.model.params, []
    for index in range(len(plan.stages)):
        params, rows = _stage(group, config, plan, index, params)
        found += rows
    return found


def _stage(group: Group, config: Any, plan: Plan, index: int, params: Any) -> Any:
    how = parts.fill(dataset.Partitioning, config.data)
    split = dataset.with_users(parts.store_for(config), how)
    stage_plan, tasks = plan.stages[index], group.tasks(plan)
    base, hyper = tasks[index].splits["train"], stages.hypers_for(config, plan)[index]
    count = min(stage_plan.cohort_size, _MOST_USERS)
    absent = base.ids[np.random.default_rng(0).permutation(base.num_clients)[count:]]
    own = group.own.algorithm if group.own else None

    def one_round(data: ClientData, params: Any, clip: float) -> tuple[np.ndarray, loop.Step]:
        task = tasks[index]._replace(splits={"train": data})
        sized = tuple(
            dataclasses.replace(s, cohort_size=min(s.cohort_size, data.num_clients))
            for s in plan.stages
        )
        resized = dataclasses.replace(plan, population=data.num_clients, stages=sized)
        algorithm = own or stages.algorithm_for(config, task, stage_plan)
        layout = stages.layout_for(config, task, resized, index, len(group.devices))

        def keep_mean(params: Any, state: Any, hyper: Any, mean: Any) -> Any:
            return algorithm.update(params, state, hyper, mean)[0], mean

        probe = algorithm._replace(update=keep_mean)
        stage = loop.Stage(probe, task.model.frozen, data, config.client.max_examples, layout)
        quiet = dataclasses.replace(stage_plan, rounds=1, noise_multiplier=0.0, clip=clip)
        present = np.flatnonzero(~np.isin(data.ids, absent))
        given = _GivenCohort(data.num_clients, (quiet,), plan.delta, True, present)
        run = loop.Run([stage], [loop.Member(given, [hyper], "")], 0, group.devices)
        (step,) = loop.run_rounds(run, loop.initial_state(run, params))
        mean = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(step.state.server)])
        return mean.astype(float) * stage_plan.cohort_size, step

    _, step = one_round(base, params, clip := stage_plan.clip)
    params = jax.tree.map(lambda leaf: np.asarray(leaf)[0], step.state.params)
    if stage_plan.clip_quantile:
        clip = max(1e-12, min(clip, float(step.report.tally.norm[0]) / count / 10))
    total, _ = one_round(base, params, clip)
    everyone = users.grouped(split).ids
    new_id = next(i for i in range(2**63, 2**64) if i not in everyone)
    training, held_out = np.setdiff1d(base.ids, absent), np.setdiff1d(everyone, base.ids)
    rows = []
    for change, changed, source in neighbours(
        split, training, held_out, new_id, config.client.max_examples
    ):
        train = dataset.hold_out(users.grouped(changed), how)["train"]
        data = dataclasses.replace(train, x=Reindexed(base.x, source))
        ratio = float(np.linalg.norm(one_round(data, params, clip)[0] - total) / clip)
        rows.append({"stage": stage_plan.name, "change": change, "ratio": ratio})
    return params, rows
