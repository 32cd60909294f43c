"""Config -> a run's stages: their Plan, what each computes, and the numbers that each is given.

    fedopt        fedopt
    closed_form   mean, covariance, class_statistics
    whitened      mean, covariance, head
    FILE.py:NAME  custom

Where `model.tune` trains more than the head, `closed_form` and `whitened` go on with fedopt.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_dp.config import has_own_algorithm, whitens
from fedjax_dp.engine import hosts, packing
from fedjax_dp.engine.loop import Stage
from fedjax_dp.engine.rounds import Algorithm
from fedjax_dp.experiment import own_algorithm
from fedjax_dp.experiment.parts import fill
from fedjax_dp.experiment.task import Task
from fedjax_dp.methods import heads, moments
from fedjax_dp.methods.fedopt import Hyper, fedopt, holding
from fedjax_dp.methods.local_sgd import ClientOptions, ClientRates
from fedjax_dp.methods.server import ServerOptions, ServerRates
from fedjax_dp.models import whitening
from fedjax_dp.privacy.correlated import Correlation
from fedjax_dp.privacy.mechanism import MAX_CLIP
from fedjax_dp.privacy.plan import Budget, Plan, StagePlan, make_plan

OF_A_HEAD = ("mean", "covariance", "class_statistics", "head")
_SAMPLE_COHORTS = 32
_MEAN_SHARE = 1 / 6  # Of the whitening's.


def plan_for(config: Any, population: int, record: dict[str, Any] | None = None) -> Plan:
    """`record` is that of a run that resumes. No new calibration may change its noise."""
    privacy, record = config.privacy, record or {}
    budget = fill(Budget, privacy)
    correlation = Correlation(*map(tuple, record.get("correlation", ())))
    stages = [
        StagePlan(
            name="custom" if has_own_algorithm(config) else "fedopt",
            rounds=config.rounds,
            cohort_size=config.cohort_size,
            sampling=privacy.sampling,
            noise_cohort_size=privacy.noise_cohort_size,
            clip=privacy.clip,
            clip_quantile=privacy.clip_quantile,
            clip_learning_rate=privacy.clip_learning_rate,
            # The optimiser may have found that no correlation is best.
            noise="independent" if record and not correlation.decay else privacy.noise,
            correlation=correlation,
        )
    ]
    if whitens(config):
        after = dataclasses.replace(stages[0], share=1 / config.head.share - 1)
        if np.isinf(budget.epsilon) and budget.noise_multiplier is None:
            budget = budget._replace(noise_multiplier=0.0)  # The head relies on the clipping.
            after = dataclasses.replace(after, clip=MAX_CLIP, clip_quantile=0.0)
        stages = _head_plans(config, population) + [after] * (config.model.tune != "head")
    if "rounds" in record:
        pairs = zip(stages, record["rounds"], strict=True)
        stages = [dataclasses.replace(stage, rounds=rounds) for stage, rounds in pairs]
    if any(multipliers := record.get("noise_multipliers", ())):
        uncalibrated = make_plan(population, stages, budget._replace(noise_multiplier=1.0))
        return uncalibrated.with_noise(multipliers)
    return make_plan(population, stages, budget)


def _head_plans(config: Any, population: int) -> list[StagePlan]:
    """Everyone takes part with a bound of 1. The shares add up to 1."""
    share = config.head.whitening_share
    last = ("class_statistics", 1)
    if config.algorithm == "whitened":
        last = ("head", config.head.rounds or heads.default_rounds(population))
    parts = [
        ("mean", 1, share * _MEAN_SHARE),
        ("covariance", 1, share * (1 - _MEAN_SHARE)),
        (*last, 1 - share),
    ]
    return [StagePlan(name, rounds, population, "full", share=s) for name, rounds, s in parts]


def stages_for(
    config: Any,
    tasks: Sequence[Task],
    plan: Plan,
    devices: int,
    layouts: Sequence[packing.Layout] = (),
    own: Algorithm | None = None,
) -> list[Stage]:
    """`layouts` are those of a run that resumes. Other shapes would round differently."""
    stages = []
    for index, task in enumerate(tasks):
        algorithm = own or algorithm_for(config, task, plan.stages[index])
        layout = layouts[index] if layouts else layout_for(config, task, plan, index, devices)
        users, cap = task.splits["train"], config.client.max_examples
        stages.append(Stage(algorithm, task.model.frozen, users, cap, layout))
    return stages


def hypers_for(config: Any, plan: Plan) -> list[Any]:
    """The traced numbers of each stage."""
    if has_own_algorithm(config):
        return [own_algorithm.settings_for(config, traced=True)]
    return [
        Hyper(fill(ClientRates, config.client), fill(ServerRates, config.server))
        if stage.name == "fedopt"
        else moments.Hyper(
            stage.noise_multiplier / plan.population, config.head.ridge, config.head.step
        )
        for stage in plan.stages
    ]


def algorithm_for(config: Any, task: Task, stage: StagePlan) -> Algorithm:
    match stage.name:
        case "mean":
            return moments.MEAN
        case "covariance":
            return moments.COVARIANCE
        case "class_statistics":
            return heads.class_statistics(task.multi_label)
        case "head":
            return heads.descent(stage.rounds, task.multi_label)
    algorithm = fedopt(
        task.train_locally,
        fill(ClientOptions, config.client, clips_gradients=config.client.clip_norm > 0),
        fill(ServerOptions, config.server, rounds=stage.rounds),
        task.precompute,
    )
    return holding(whitening.TENSORS, algorithm) if whitens(config) else algorithm


def layout_for(config: Any, task: Task, plan: Plan, index: int, devices: int) -> packing.Layout:
    stage, limits = plan.stages[index], task.limits
    sizes = np.minimum(task.splits["train"].sizes, config.client.max_examples)
    # All stages but fedopt take a user's examples as one batch.
    batch_size = config.client.batch_size if stage.name == "fedopt" else int(sizes.max())
    if block_size := config.engine.block_size:
        limits = packing.Limits(block_size, max(limits.examples, block_size * batch_size))
    # Drawn with a constant seed, so that runs which differ in their seed compile the same shapes.
    first, count = plan.first_round(index), 1 if stage.sampling == "full" else _SAMPLE_COHORTS
    rounds = range(first, first + min(stage.rounds, count))
    cohorts = [hosts.own_users(plan.cohort(0, t), 0) for t in rounds]
    _, *row = task.splits["train"].x.shape
    boundary = row[0] if len(row) == 1 else 0  # Up to the feature width, a vector is `LowRank`.
    return packing.choose_layout(
        sizes, cohorts, batch_size, devices, limits, stage.name == "custom", boundary
    )
