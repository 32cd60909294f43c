"""What several runs on the same users cost together, from the `privacy` parts of their summaries.

Runs of one seed draw the same cohorts, so a user is in all of them or in none. That costs more than
independent draws do, and their rounds are therefore charged as one round with less noise.
"""

import collections
import itertools
import math
import pkgutil
from collections.abc import Hashable, Iterator, Sequence

from fedjax_dp import registry
from fedjax_dp.aliases import Json
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.accounting import Release
from fedjax_dp.privacy.aggregators import Aggregator, Gaussian
from fedjax_dp.privacy.blt import BufferedToeplitz
from fedjax_dp.privacy.plan import Plan, StagePlan
from fedjax_dp.privacy.samplers import make_sampler

# What reading a guarantee raises, if it was edited or damaged.
DAMAGE = (AttributeError, KeyError, TypeError, ValueError, ArithmeticError, StopIteration)


def chain_of(claim: Json) -> list[Json]:
    """The runs that a model went through by `model.start`, oldest first, each as it was alone."""
    alone = {key: value for key, value in claim.items() if key not in ("earlier", "composed")}
    return [*claim.get("earlier", ()), alone]


def composed(claims: Sequence[Json], seeds: Sequence[Hashable]) -> Json:
    """The epsilon, with its terms, of releasing all these runs, as executed.

    `seeds` has each run's seed, or None for a run whose draws no other shares (a secret seed). The
    delta is the smallest of theirs.
    """
    executed = [claim.get("executed", claim) for claim in claims]
    delta = min(claim["delta"] for claim in claims)
    adjacencies = {claim["adjacency"] for claim in claims}
    # Sending nothing is a special case both of leaving and of having one's data replaced.
    adjacency = adjacencies.pop() if len(adjacencies) == 1 else accounting.ZERO_OUT
    labels = {claim["guarantee"] for claim in executed}
    label = next(each for each in ("none", "approximate", "formal") if each in labels)
    epsilon = math.inf
    if label != "none":
        by_seed = collections.defaultdict(list)
        for index, (claim, seed) in enumerate(zip(claims, seeds, strict=True)):
            by_seed[seed, index if seed is None else 0].append(plan_of(claim))
        releases = (release for plans in by_seed.values() for release in _together(plans))
        epsilon = accounting.epsilon(_merged(releases), delta, adjacency)
    trusts = {claim.get("trust", "central") for claim in claims}
    trust = next(each for each in ("central", "distributed", "local") if each in trusts)
    terms = {"guarantee": label, "adjacency": adjacency, "trust": trust}
    return {"epsilon": epsilon, "delta": delta, **terms}


def releases_of(claim: Json) -> tuple[Release, ...]:
    """What the run, as executed, is charged for."""
    plan = plan_of(claim)
    return plan.releases(plan.rounds)


def plan_of(claim: Json) -> Plan:
    """A private run as it was executed, with all that its accounting needs and no more."""
    population = claim.get("executed", {}).get("population", claim["population"])
    stages = (
        StagePlan(
            stage["name"],
            stage["rounds"],
            make_sampler(stage["sampling"], population, stage["cohort_size"]),
            _aggregator(stage, claim.get("trust", "central")),
            noise_multiplier=stage["applied_noise_multiplier"],
        )
        for stage in claim["stages"]
    )
    return Plan(tuple(stages), claim["delta"])


def _aggregator(stage: Json, trust: str) -> Aggregator:
    if trust != "central":
        return pkgutil.resolve_name(registry.WITHOUT_A_TRUSTED_SERVER[trust])()
    if blt := stage.get("blt"):
        return BufferedToeplitz(decay=tuple(blt["decay"]), scale=tuple(blt["scale"]))
    return Gaussian()


def _together(plans: Sequence[Plan]) -> Iterator[Release]:
    """The releases of runs that share a seed."""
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
            # Different samplers on one random stream are neither equal nor independent.
            alike = len(samplers) == 1
            yield (
                now[0][0].release(stop - start, z)
                if alike
                else accounting.gaussian(z, stop - start)
            )


def _merged(releases: Iterator[Release]) -> tuple[Release, ...]:
    """Equal rounds in one release each, since the accountant's time goes by their number."""
    rounds: collections.Counter[Release] = collections.Counter()
    for release in releases:
        rounds[release._replace(rounds=1)] += release.rounds
    return tuple(release._replace(rounds=count) for release, count in rounds.items())
