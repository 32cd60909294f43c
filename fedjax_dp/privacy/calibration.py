"""Finds the least noise with which a run's stages keep within its privacy budget."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.errors import InputError
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.aggregators import Correlation
from fedjax_dp.privacy.plan import Plan, Stage

MIN_DELTA = 1e-12  # Below this, the accountant's own rounding would matter.
_MAX_DEFAULT_DELTA = 1e-5


class SavedNoise(NamedTuple):
    """Holds the noise of a run that resumes, which no new calibration may change."""

    multipliers: Sequence[float]
    correlation: Correlation


def delta_for(privacy: PrivacyConfig, population: int) -> float:
    """Returns `privacy.delta`, or its default for so many users."""
    papers = max(population**-1.1, MIN_DELTA)
    return privacy.delta or (papers if privacy.paper_delta else min(papers, _MAX_DEFAULT_DELTA))


def make_plan(
    stages: Sequence[Stage],
    privacy: PrivacyConfig,
    saved: SavedNoise | None = None,
    count_epsilon: float = 0.0,
) -> Plan:
    """Gives the stages the noise that `privacy` asks for, less what a noisy count has cost.

    A `privacy.noise_multiplier` is the last stage's. The others' follow from their shares.
    """
    delta = delta_for(privacy, stages[0].accounted_sampler.population)
    _check_stages(stages)
    if not privacy.enabled:
        return Plan(tuple(stages), delta)
    if delta >= 1:
        raise InputError("With one user, the paper's delta is 1. Add users or set privacy.delta.")
    correlation = saved.correlation if saved else None
    fitted = (
        dataclasses.replace(
            s, aggregator=s.aggregator.for_stage(s.accounted_sampler, s.rounds, correlation)
        )
        for s in stages
    )
    plan = Plan(tuple(fitted), delta, count_epsilon=count_epsilon)
    if saved:
        return plan.with_noise(saved.multipliers)
    z = _calibrated(plan, privacy) if privacy.noise_multiplier is None else privacy.noise_multiplier
    return _with_last_noise(plan, z)


def _check_stages(stages: Sequence[Stage]) -> None:
    samplers = [stage.sampler for stage in stages]
    if len(stages) > 1 and (alone := [s.name for s in samplers if not s.independent_rounds]):
        raise InputError(
            f"privacy.sampling={alone[0]} is for a method of one stage, such as fedopt."
        )
    if len({sampler.adjacency for sampler in samplers} - {None}) > 1:
        raise InputError("The stages' samplers have no adjacency in common. Use one kind.")


def _with_last_noise(plan: Plan, z: float) -> Plan:
    *earlier, last = plan.stages
    if not earlier:
        return plan.with_noise([z])
    release = dataclasses.replace(last, noise_multiplier=z).release(last.rounds, plan.adjacency)
    single = accounting.equivalent_noise(release, plan.delta, plan.adjacency)
    others = [_noise_for_share(stage, single, last.share) for stage in earlier]
    # Rounded, so that another machine's last bits give the same noise.
    return plan.with_noise([*(float(f"{other:.6g}") for other in others), z])


def _noise_for_share(stage: Stage, single: float, share: float) -> float:
    """Finds a stage's multiplier, if one unsampled sum with noise `single` costs `share`.

    Sampled rounds go by their central limit (Bu et al. 2020). That only divides the budget.
    """
    unsampled = single * math.sqrt(stage.rounds * share / stage.share)
    rate = stage.accounted_sampler.rate
    if rate == 1 or unsampled == 0:
        return unsampled
    return math.log1p((rate * unsampled) ** -2) ** -0.5


def _calibrated(plan: Plan, privacy: PrivacyConfig) -> float:
    """Finds the last stage's noise multiplier for `privacy.epsilon`."""
    budget = privacy.epsilon - plan.count_epsilon
    if budget <= 0:
        z = math.inf
    elif privacy.calibration == "correct":
        z = accounting.calibrate(lambda z: _with_last_noise(plan, z).epsilon_of_rounds, budget)
    elif len(plan.stages) == 1 and plan.adjacency == accounting.ADD_OR_REMOVE:
        sampler, rounds = plan.stages[0].accounted_sampler, plan.rounds
        z = accounting.calibrate_as_published(
            sampler.population, sampler.cohort_size, rounds, budget, plan.delta
        )
    else:
        raise InputError(
            "privacy.calibration=published is for algorithm=fedopt with poisson or "
            "fixed_as_poisson sampling. Set it to correct."
        )
    if math.isinf(z):
        raise InputError(
            f"No noise level gives an epsilon as low as {privacy.epsilon:g}. Raise it."
        )
    return z
