"""Privacy questions that need no data and no training."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from fedjax_dp.errors import InputError
from fedjax_dp.privacy.plan import Budget, Plan, StagePlan, make_plan
from fedjax_dp.settings import checked

_MOST_USERS = 10**10


def plan_privacy(
    *,
    population: int,
    cohort_size: int,
    rounds: int,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float | None = None,
    sampling: str = "poisson",
    noise_cohort_size: int = 0,
    calibration: str = "correct",
    noise: str = "independent",
    target_noise: float | None = None,
) -> dict[str, Any]:
    """The noise multiplier for an epsilon, or the epsilon of a noise multiplier.

    The arguments mean what the config keys of the same names do. The result is the "privacy" part
    of the summary that such a run would have. With `target_noise`, its "needed" has the cohort, or
    else the population, at which the same epsilon brings "noise_on_mean" down to that level.
    """
    if (epsilon is None) == (noise_multiplier is None):
        raise InputError("Give either epsilon or noise_multiplier.")

    def privacy(name: str, value: Any) -> Any:
        return checked(f"privacy.{name}", value, name)

    stage = StagePlan(
        "fedopt",
        checked("rounds", rounds),
        checked("cohort_size", cohort_size),
        privacy("sampling", sampling),
        privacy("noise_cohort_size", noise_cohort_size),
        noise=privacy("noise", noise),
    )
    budget = Budget(
        privacy("epsilon", "inf" if epsilon is None else epsilon),
        privacy("delta", delta),
        privacy("noise_multiplier", noise_multiplier),
        privacy("calibration", calibration),
    )
    target = None if target_noise is None else checked("privacy.clip", target_noise, "target_noise")
    if target and (stage.sampling == "min_separation" or budget.calibration != "correct"):
        raise InputError("target_noise is not for min_separation or the published calibration.")
    plan = make_plan(checked("cohort_size", population, "population"), [stage], budget)
    if not target:
        return plan.summary()
    if plan.guarantee == "none":
        raise InputError("target_noise needs a finite epsilon.")
    return plan.summary() | {"needed": _needed(plan, budget, target)}


def _needed(plan: Plan, budget: Budget, target: float) -> dict[str, Any]:
    """A cohort of m may have the multiplier target x m. Is that enough for the epsilon?"""
    (stage,) = plan.stages
    epsilon = budget.epsilon if budget.noise_multiplier is None else plan.epsilon
    rate = stage.accounted_cohort_size / plan.population

    def enough(population: int, cohort_size: int) -> bool:
        real = dataclasses.replace(stage, cohort_size=cohort_size, noise_cohort_size=0)
        noised = Budget(epsilon, budget.delta, target * cohort_size)
        return make_plan(population, [real], noised, quiet=True).epsilon <= epsilon

    def cohort_of(population: int) -> int:
        return max(1, round(rate * population))

    fewest = plan.population if stage.sampling == "full" else 1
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
