"""What several runs on the same users cost together, from their guarantees.

Runs of one seed or one secret draw the same cohorts, so a user is in all of them or in none. That
costs more than independent draws do, so their rounds are charged as one round with less noise.
The rounds are planned from any noisy count of the users, so its epsilon is simply added to theirs.
"""

import collections
import dataclasses
import itertools
import math
import pkgutil
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_dp import registry
from fedjax_dp.aliases import Json
from fedjax_dp.errors import InputError
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.accounting import Release
from fedjax_dp.privacy.aggregators import Aggregator
from fedjax_dp.privacy.blt import BufferedToeplitz
from fedjax_dp.privacy.plan import Plan, Stage
from fedjax_dp.privacy.samplers import make_sampler


class Run(NamedTuple):
    """Holds a run's guarantee, its model's digest if it has one, and its seed if that is known."""

    claim: Guarantee
    model: str
    seed: int | None


def composed(claims: Sequence[Guarantee], seeds: Sequence[Hashable] = ()) -> Guarantee:
    """Computes the guarantee of releasing all these runs, as they were executed.

    Runs with equal `seeds` share their cohorts. None, the default, is for a run that shares them
    with no other. The delta is the smallest of theirs.
    """
    terms = _common_terms(claims, math.inf, min(claim.delta for claim in claims))
    if not terms.private:
        return terms
    counts = of_counts(claims)
    rounds = accounting.epsilon(joint_releases(claims, seeds), terms.delta, terms.adjacency)
    return dataclasses.replace(terms, epsilon=counts + rounds, count_epsilon=counts)


def of_counts(claims: Sequence[Guarantee]) -> float:
    """Adds up the epsilons of the runs' noisy counts, once for runs that name the same draw."""
    draws = {(c.count_id or index, c.count_epsilon) for index, c in enumerate(claims)}
    return math.fsum(epsilon for _, epsilon in draws)


def added(claims: Sequence[Guarantee]) -> Guarantee:
    """Adds up the epsilons and the deltas of independent runs whose mechanisms are not at hand."""
    epsilon = sum(claim.as_executed.epsilon for claim in claims)
    return _common_terms(claims, epsilon, min(1.0, sum(claim.delta for claim in claims)))


def with_starts(runs: Sequence[Run]) -> tuple[list[Guarantee], list[Hashable]]:
    """Lists different runs and their starts, each once, as the arguments of `composed`.

    A run's cohorts follow its seed or its secret, and the model that it started from. One whose
    public seed is unknown, as a start's is, may have drawn those of any that started where it did.
    """
    listed = {run.model for run in runs if run.model}
    draws: list[tuple[Guarantee, str, int | None]] = []
    for run in runs:
        for index, start in enumerate(run.claim.earlier):
            if start.model not in listed:
                listed.add(start.model)
                draws.append((start, _start_digest(run.claim.earlier[:index]), None))
    draws += [(run.claim, _start_digest(run.claim.earlier), run.seed) for run in runs]
    unknown = {origin for claim, origin, seed in draws if seed is None and not claim.secret_seed}

    def cohorts(claim: Guarantee, origin: str, seed: int | None) -> Hashable:
        if claim.secret_seed:
            return (origin, claim.secret_id) if claim.secret_id else None
        return origin, None if origin in unknown else seed

    return [claim for claim, _, _ in draws], [cohorts(*draw) for draw in draws]


def best_guess(claim: Guarantee) -> float:
    """Bounds how often an attacker who has the model and its start guesses right at even odds.

    The counts move the odds by a factor of e^epsilon at most, and the rounds then remove at most
    their total variation from the chance of a mistake. Where their curve is not at hand, as for a
    random search, this is the bound that epsilon and delta give alone.
    """
    terms = claim.composed or claim.as_executed
    if not (releases := _releases_behind(claim)):
        return terms.best_guess_bound
    variation = accounting.total_variation(releases, terms.adjacency, terms.epsilon)
    odds = _odds_of_counts(claim)
    return min((odds + variation) / (odds + 1), terms.best_guess_bound)


def trade_off(claim: Guarantee, false_positives: np.ndarray) -> np.ndarray:
    """Bounds from below how often the attacker of `best_guess` misses, at these false alarms."""
    terms = claim.composed or claim.as_executed
    if not terms.private:
        return np.zeros_like(false_positives)
    bound = accounting.trade_off_of_pairs([terms.epsilon], [terms.delta], false_positives)
    if not (releases := _releases_behind(claim)):
        return bound
    # No count is over `odds` times as likely on one side, so it scales either error by no more.
    odds = _odds_of_counts(claim)
    alarms = np.append(false_positives, np.minimum(odds * false_positives, 1))
    misses = accounting.trade_off(releases, terms.adjacency, terms.epsilon, alarms).reshape(2, -1)
    return np.max([bound, misses[0] / odds, misses[1]], axis=0)


def releases_of(claim: Guarantee) -> tuple[Release, ...]:
    """Returns the releases that the run, as it was executed, is charged for."""
    plan = _plan_of(claim)
    return plan.releases(plan.rounds)


def joint_releases(
    claims: Sequence[Guarantee], seeds: Sequence[Hashable] = ()
) -> tuple[Release, ...]:
    """Returns the releases that `composed` charges for. Equal ones are merged, which is quicker."""
    by_seed = collections.defaultdict(list)
    for claim, seed in itertools.zip_longest(claims, seeds):
        by_seed[object() if seed is None else seed].append(_plan_of(claim))
    rounds: collections.Counter[Release] = collections.Counter()
    for plans in by_seed.values():
        for release in _same_seed_releases(plans):
            rounds[release._replace(rounds=1)] += release.rounds
    return tuple(release._replace(rounds=count) for release, count in rounds.items())


def _common_terms(claims: Sequence[Guarantee], epsilon: float, delta: float) -> Guarantee:
    """Gives an epsilon the label, adjacency and trust under which it holds for all these runs."""
    adjacencies = {claim.adjacency for claim in claims}
    # Sending nothing is a special case both of leaving and of having one's data replaced.
    adjacency = adjacencies.pop() if len(adjacencies) == 1 else accounting.ZERO_OUT
    label = min((c.as_executed.label for c in claims), key=("none", "approximate", "formal").index)
    # Local noise holds against everyone. Of two other kinds, each trusts what the other does not.
    trusts = {claim.trust for claim in claims} - {"local"} or {"local"}
    trust = trusts.pop() if len(trusts) == 1 else "central"
    terms = Guarantee(epsilon, delta, label, adjacency, trust)
    return terms.as_approximate() if any(claim.regrouped for claim in claims) else terms


def _start_digest(earlier: Sequence[Guarantee]) -> str:
    return earlier[-1].model if earlier else ""


def _odds_of_counts(claim: Guarantee) -> float:
    return math.exp(min(of_counts([*claim.earlier, claim]), 700))  # More would overflow.


def _releases_behind(claim: Guarantee) -> tuple[Release, ...]:
    """Returns the releases of a run and its start, or none if they are not at hand."""
    if not (claim.composed or claim.as_executed).private or claim.search:
        return ()
    try:
        return joint_releases([*claim.earlier, claim])
    except InputError:  # The aggregator is unknown.
        return ()


def _plan_of(claim: Guarantee) -> Plan:
    """Rebuilds the plan of a private run as it was executed, as far as accounting needs it."""
    stages = (
        Stage(
            stage["name"],
            stage["rounds"],
            make_sampler(stage["sampling"], claim.as_executed.population, stage["cohort_size"]),
            _aggregator(stage),
            noise_multiplier=stage["applied_noise_multiplier"],
        )
        for stage in claim.stages
    )
    return Plan(tuple(stages), claim.delta)


def _aggregator(stage: Json) -> Aggregator:
    if stage["aggregator"] == "blt":
        return BufferedToeplitz(**{key: tuple(v) for key, v in stage["blt"].items()})  # type: ignore[arg-type]
    if place := (registry.AGGREGATORS | registry.WITHOUT_A_TRUSTED_SERVER).get(stage["aggregator"]):
        rebuilt: Aggregator = pkgutil.resolve_name(place)().with_silos(stage.get("silos", 1))
        # One that is sized for its vectors was accounted before it was sized.
        if rebuilt.needs_length or rebuilt.describe().items() <= stage.items():
            return rebuilt
    raise InputError(
        f"The stage {stage['name']} has an aggregator ({stage['aggregator']}) that this "
        "installation cannot rebuild, so its epsilon cannot be composed with another. Register it "
        "as it was."
    )


def _same_seed_releases(plans: Sequence[Plan]) -> Iterator[Release]:
    """Yields the releases of runs that share a seed, and so draw the same cohorts."""
    sampled = []  # (first round, end, sampler, z) of the stages that take credit for their draws.
    for plan in plans:
        for index, release in enumerate(plan.releases(plan.rounds)):
            if release.rate == 1:
                yield release
                continue
            first, sampler = plan.first_round(index), plan.stages[index].sampler
            sampled.append((first, first + release.rounds, sampler, release.noise_multiplier))
    cuts = sorted({edge for first, end, _, _ in sampled for edge in (first, end)})
    for start, stop in itertools.pairwise(cuts):
        if now := [(sampler, z) for first, end, sampler, z in sampled if first <= start < end]:
            samplers, z = {sampler for sampler, _ in now}, sum(z**-2 for _, z in now) ** -0.5
            if len(samplers) == 1:
                yield samplers.pop().release(stop - start, z)
            else:  # Different samplers on one random stream are neither equal nor independent.
                yield accounting.gaussian(z, stop - start)
