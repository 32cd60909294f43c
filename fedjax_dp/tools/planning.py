"""Privacy questions that need no data and no training."""

import dataclasses
import decimal
import functools
import math
from collections.abc import Callable

from fedjax_dp.aliases import Json
from fedjax_dp.config.rules import POSITIVE, integer
from fedjax_dp.config.schema import SETTINGS, PrivacyConfig
from fedjax_dp.errors import InputError, log
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.calibration import make_plan
from fedjax_dp.privacy.plan import Plan, configured_stage

_MOST_USERS = 10**10


def plan_privacy(
    *,
    population: int,
    cohort_size: int,
    rounds: int,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float | None = None,
    paper_delta: bool = False,
    sampling: str = "poisson",
    noise_cohort_size: int = 0,
    calibration: str = "correct",
    noise: str = "independent",
    target_noise: float | None = None,
    releases: int | None = None,
) -> Json:
    """Finds the noise multiplier for an epsilon, or the epsilon of a noise multiplier.

    Args:
        population: the number of training users, as in `privacy.declared_population`. A run
            that declares none also pays for a noisy count.
        cohort_size, rounds: as in the config.
        epsilon, noise_multiplier: give one, and the other is found.
        delta, paper_delta, sampling, noise_cohort_size, calibration, noise: as in `privacy`.
        target_noise: also find how many users bring "noise_on_mean" down to this level.
        releases: plan this many such runs on the same users. `epsilon` is then their total.

    Returns:
        The "privacy" part of the summary that such a run would have. With `target_noise`, "needed"
        has the cohort, and the population, that reach it at the same epsilon. With `releases`, it
        is that of each run, and "total" has the guarantee of them all.
    """
    if (epsilon is None) == (noise_multiplier is None):
        raise InputError("Give either epsilon or noise_multiplier.")

    given = {
        "epsilon": math.inf if epsilon is None else epsilon,
        "noise_multiplier": noise_multiplier,
        "delta": delta,
        "paper_delta": paper_delta,
        "sampling": sampling,
        "noise_cohort_size": noise_cohort_size,
        "calibration": calibration,
        "noise": noise,
        "clip_quantile": 0,  # An adaptive bound is paid for from the same noise multiplier.
    }
    privacy = PrivacyConfig(**{k: SETTINGS[f"privacy.{k}"].checked(v, k) for k, v in given.items()})
    population = integer(1).check(population, "population")
    cohort_size = integer(1).check(cohort_size, "cohort_size")
    rounds = SETTINGS["rounds"].checked(rounds, "rounds")
    plan_for = functools.partial(_plan, population, cohort_size, rounds)
    if releases is not None:
        releases = integer(1, 10_000).check(releases, "releases")
        if releases > 1 and math.isfinite(privacy.epsilon):
            privacy = _share_of_each(plan_for, privacy, releases)
    plan = plan_for(privacy)
    claim = plan.claim()
    for line in claim.caveats:
        log.warning("%s", line)
    answer = claim.to_json()
    if releases:
        total = claim.to_row() | {"epsilon": _repeated(plan, releases)}
        answer |= {"releases": releases, "total": total}
    if target_noise is None:
        return answer
    target = POSITIVE.check(target_noise, "target_noise")
    if not plan.stages[0].sampler.independent_rounds or privacy.calibration != "correct":
        raise InputError("target_noise is not for min_separation or the published calibration.")
    if not claim.private:
        raise InputError("target_noise needs a finite epsilon.")
    return answer | {"needed": _needed(plan, privacy, target)}


def _plan(population: int, cohort_size: int, rounds: int, privacy: PrivacyConfig) -> Plan:
    stage = configured_stage("fedopt", rounds, cohort_size, population, privacy)
    return make_plan([stage], privacy)


def _repeated(plan: Plan, times: int) -> float:
    """Computes the epsilon of so many runs of the plan, each with draws of its own."""
    releases = tuple(r._replace(rounds=r.rounds * times) for r in plan.releases(plan.rounds))
    return accounting.epsilon(releases, plan.delta, plan.adjacency)


def _share_of_each(
    plan_for: Callable[[PrivacyConfig], Plan], privacy: PrivacyConfig, times: int
) -> PrivacyConfig:
    """Lowers `privacy.epsilon`, so that this many runs that are calibrated to it keep within it."""
    if privacy.calibration != "correct":
        raise InputError("releases is not for the published calibration. Set it to correct.")
    unit = plan_for(dataclasses.replace(privacy, noise_multiplier=1.0))
    z = accounting.calibrate(lambda z: _repeated(unit.with_noise([z]), times), privacy.epsilon)
    most = unit.with_noise([z]).epsilon if math.isfinite(z) else 0.0
    digits = decimal.Context(4, decimal.ROUND_FLOOR)  # As many as are printed, and so copied.
    while epsilon := float(digits.create_decimal(most)):
        share = dataclasses.replace(privacy, epsilon=epsilon)
        if _repeated(plan_for(share), times) <= privacy.epsilon:
            return share
        most = 0.999 * epsilon
    raise InputError(
        f"A total of {privacy.epsilon:g} leaves each of {times:,} runs no epsilon above 0 at this "
        "delta. Raise epsilon, or lower releases or delta."
    )


def _needed(plan: Plan, privacy: PrivacyConfig, target: float) -> Json:
    """The least cohort, and the least population, at which the noise on the mean is `target`."""
    sampler = plan.stages[0].accounted_sampler
    epsilon = privacy.epsilon if privacy.noise_multiplier is None else plan.epsilon

    def enough(population: int, cohort_size: int) -> bool:
        z = target * cohort_size
        noised = dataclasses.replace(privacy, noise_multiplier=z, noise_cohort_size=0)
        return _plan(population, cohort_size, plan.rounds, noised).epsilon <= epsilon

    def cohort_of(population: int) -> int:
        return max(1, round(sampler.rate * population))

    fewest = 1 if sampler.reads_cohort_size else plan.population
    cohort_size = _least(lambda m: enough(plan.population, m), fewest, plan.population)
    population = _least(lambda n: enough(n, cohort_of(n)), 2, _MOST_USERS)
    return {
        "noise_on_mean": target,
        "cohort_size": cohort_size,
        "population": population,
        "cohort_size_at_that_population": population and cohort_of(population),
    }


def _least(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """A number for which `holds` is true, within 1% of the least. None if even `high` fails."""
    if not holds(high):
        return None
    low -= 1
    while high > max(low + 1, 1.01 * low):
        middle = max(low + 1, math.isqrt(low * high))
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
