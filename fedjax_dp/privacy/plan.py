"""A run's stages under one budget: their samplers and aggregators, their noise, and its epsilon."""

import bisect
import dataclasses
import functools
import itertools
import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedjax_dp import registry
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.errors import InputError
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.accounting import Release
from fedjax_dp.privacy.aggregators import Aggregator, Correlation, make_aggregator
from fedjax_dp.privacy.samplers import Sampler, make_sampler

if TYPE_CHECKING:
    from fedjax_dp.engine.computation import Computation
    from fedjax_dp.methods.method import Workload

_EPSILON_GRID = 20  # Epsilon is computed at about this many rounds of a stage.


@dataclasses.dataclass(frozen=True)
class Stage:
    """Describes consecutive rounds with one computation, sampler, aggregator and noise level.

    Attributes:
        share: its weight when the budget is divided. Each stage is taken as one unsampled Gaussian
            of equal epsilon, whose 1/z^2 is in proportion to this. The run's epsilon is accounted
            from the noise itself, and does not rely on the shares.
        noise_cohort_size, noise_population: of a larger run whose noise level is simulated, or 0.
        noise_multiplier: the z that is accounted. `make_plan` sets it.
        steps: how often the server moves, if that is not in every round.
        trains: False for a stage that only prepares for a later one, and whose scores do not count.
        computation: builds what its users and its server compute, once the model is loaded.
            Accounting needs none.
        on_pretrained_features: it trains a bare head on the pretrained backbone's features,
            whatever `model.tune` says.
        chooses_layer: it is one of the first stages, which read the features of several layers.
    """

    name: str
    rounds: int
    sampler: Sampler
    aggregator: Aggregator
    share: float = 1.0
    noise_cohort_size: int = 0
    noise_multiplier: float = 0.0
    noise_population: int = 0
    steps: int = 0
    trains: bool = True
    computation: "Callable[[Workload], Computation] | None" = dataclasses.field(
        default=None, compare=False
    )
    on_pretrained_features: bool = False
    chooses_layer: bool = False

    @property
    def accounted_sampler(self) -> Sampler:
        """Returns the sampler that epsilon is computed for: that of any simulated larger run."""
        cohort_size = self.noise_cohort_size or self.sampler.cohort_size
        population = self.noise_population or self.sampler.population
        return dataclasses.replace(self.sampler, population=population, cohort_size=cohort_size)

    def on_fewer_users(self, users: int) -> "Stage":
        """Returns this stage run on fewer `users`, with the same noise level and accounting."""
        accounted, cohort_size = self.accounted_sampler, min(users, self.sampler.cohort_size)
        return dataclasses.replace(
            self,
            sampler=dataclasses.replace(self.sampler, population=users, cohort_size=cohort_size),
            noise_cohort_size=accounted.cohort_size,
            noise_population=accounted.population,
        )

    @property
    def applied_noise_multiplier(self) -> float:
        """Gives this cohort's mean the noise that the accounted cohort's mean would have."""
        real, accounted, spread = self.sampler, self.accounted_sampler, self.aggregator.spread
        shrink = real.cohort_size / accounted.cohort_size * (spread(accounted) / spread(real))
        return self.noise_multiplier * shrink

    @property
    def noise_on_mean(self) -> float:
        """Gives the noise's deviation on each coordinate of a round's mean, in clip bounds."""
        on_sum = self.applied_noise_multiplier * self.aggregator.spread(self.sampler)
        return on_sum / self.sampler.arrivals

    @property
    def applied_aggregator(self) -> Aggregator:
        return self.aggregator.with_noise(self.sampler, self.applied_noise_multiplier)

    def with_dropout(self, dropout: float) -> "Stage":
        return dataclasses.replace(self, sampler=dataclasses.replace(self.sampler, dropout=dropout))

    def in_silos(self, silos: int) -> "Stage":
        return dataclasses.replace(self, aggregator=self.aggregator.with_silos(silos))

    def drawing_from(self, users: int) -> "Stage":
        """Returns this stage for `users` real users, where its population is only declared."""
        if not self.sampler.independent_users:
            raise InputError(
                f"The guarantee of {self.sampler.name} sampling needs the true number of users. "
                "Set privacy.sampling to poisson or full, or privacy.declared_population=0."
            )
        return dataclasses.replace(self, sampler=dataclasses.replace(self.sampler, users=users))

    def with_length(self, length: int) -> "Stage":
        """Returns this stage prepared for users' vectors of `length` numbers."""
        aggregator = self.aggregator.with_length(
            self.accounted_sampler, self.noise_multiplier, length
        )
        return dataclasses.replace(self, aggregator=aggregator)

    def release(self, rounds: int, adjacency: str) -> Release:
        """Returns what the stage's first `rounds` rounds are charged for."""
        z = self.noise_multiplier / accounting.SENSITIVITY[adjacency]
        return self.aggregator.release(self.accounted_sampler, rounds, z)


def configured_stage(
    name: str, rounds: int, cohort_size: int, population: int, privacy: PrivacyConfig
) -> Stage:
    """Makes a stage with the sampler and the aggregator that the `privacy` settings name."""
    sampler = make_sampler(privacy.sampling, population, cohort_size)
    simulated = privacy.noise_cohort_size
    if simulated and not sampler.independent_rounds:
        raise InputError(
            f"privacy.sampling={sampler.name} can simulate no cohort. "
            "Set privacy.noise_cohort_size=0."
        )
    if simulated and not sampler.cohort_size <= simulated <= population:
        raise InputError(
            f"privacy.noise_cohort_size is {simulated:,}. It must lie between the cohort size "
            f"({sampler.cohort_size:,}) and the population ({population:,}), or be 0."
        )
    return Stage(name, rounds, sampler, make_aggregator(privacy), noise_cohort_size=simulated)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Holds a run's stages under one budget. Rounds count from 0, on through the stages.

    Training without privacy has a Plan too, whose epsilon is infinite. So is that of a run that
    `start_is_unprotected`: from a model that holds users' data without a guarantee.
    `count_epsilon` is what the noisy count of the users cost, before the first round.
    """

    stages: tuple[Stage, ...]
    delta: float
    start_is_unprotected: bool = False
    count_epsilon: float = 0.0

    @property
    def population(self) -> int:
        """Gives the number of users that epsilon is computed for."""
        return self.stages[0].accounted_sampler.population

    @property
    def rounds(self) -> int:
        return self.first_round(len(self.stages))

    @property
    def choosing_rounds(self) -> int:
        """Counts the first rounds, which choose the layer."""
        return sum(stage.rounds for stage in self.stages if stage.chooses_layer)

    @property
    def adjacency(self) -> str:
        needed = (s.aggregator.adjacency or s.sampler.adjacency for s in self.stages)
        return next(filter(None, needed), accounting.ADD_OR_REMOVE)

    @property
    def trust(self) -> str:
        return self.stages[0].aggregator.trust

    @property
    def guarantee(self) -> str:
        if math.isinf(self.epsilon):
            return "none"
        if any(stage.accounted_sampler != stage.sampler for stage in self.stages):
            return "simulated"
        labels = (stage.sampler.guarantee for stage in self.stages)
        return next((label for label in labels if label != "formal"), "formal")

    @property
    def epsilon(self) -> float:
        if self.start_is_unprotected:
            return math.inf
        return self.count_epsilon + self.epsilon_of_rounds

    @functools.cached_property
    def epsilon_of_rounds(self) -> float:
        return accounting.epsilon(
            self.releases(self.rounds), self.delta, self.adjacency, rough=False
        )

    @property
    def executed(self) -> "Plan":
        """Returns the plan as it is really trained, without any larger run that it simulates."""
        stages = tuple(
            dataclasses.replace(
                s,
                noise_cohort_size=0,
                noise_population=0,
                noise_multiplier=s.applied_noise_multiplier,
            )
            for s in self.stages
        )
        return dataclasses.replace(self, stages=stages)

    @property
    def noise_multipliers(self) -> list[float]:
        return [stage.noise_multiplier for stage in self.stages]

    @property
    def correlation(self) -> Correlation:
        """Gives the correlation of the noise. Only a run of one stage can have any."""
        return self.stages[-1].aggregator.correlation

    def with_noise(self, multipliers: Sequence[float]) -> "Plan":
        pairs = zip(self.stages, multipliers, strict=True)
        stages = tuple(dataclasses.replace(stage, noise_multiplier=z) for stage, z in pairs)
        return dataclasses.replace(self, stages=stages)

    def stage_index(self, round_index: int) -> int:
        ends = list(itertools.accumulate(stage.rounds for stage in self.stages))
        return bisect.bisect_right(ends, round_index)

    def first_round(self, stage_index: int) -> int:
        return sum(stage.rounds for stage in self.stages[:stage_index])

    def takes_a_step(self, round_index: int) -> bool:
        """Says whether the round trains the model, rather than prepare or add to an average."""
        index = self.stage_index(round_index)
        stage, done = self.stages[index], round_index + 1 - self.first_round(index)
        return stage.trains and done % (stage.rounds // (stage.steps or stage.rounds)) == 0

    def cohort(self, seed: int, round_index: int) -> np.ndarray:
        return self.stages[self.stage_index(round_index)].sampler.arriving(seed, round_index)

    def releases(self, rounds: int) -> tuple[Release, ...]:
        """Returns what the first `rounds` rounds are charged for."""
        return tuple(
            stage.release(min(stage.rounds, left), self.adjacency)
            for i, stage in enumerate(self.stages)
            if (left := rounds - self.first_round(i)) > 0
        )

    def epsilon_after(self, rounds: int) -> float:
        """Bounds the epsilon that `rounds` rounds have spent, exactly at each stage's end.

        An accountant's call costs more than a round, so this is the epsilon at the next point of
        a sparse grid.
        """
        if self.start_is_unprotected:
            return math.inf
        grid, spent = self._spending
        return self.count_epsilon + spent[bisect.bisect_left(grid, rounds)]

    @functools.cached_property
    def _spending(self) -> tuple[list[int], list[float]]:
        sampled = sum(stage.accounted_sampler.rate < 1 for stage in self.stages)
        points = -(-_EPSILON_GRID // max(1, sampled) ** 2)  # Each point composes each such stage.
        fractions = (np.arange(1, points + 1) / points) ** 2  # Epsilon ~ sqrt(t).
        grid = sorted(
            {
                self.first_round(i) + math.ceil(fraction * stage.rounds)
                for i, stage in enumerate(self.stages)
                for fraction in fractions
            }
        )
        ends, spend = [self.first_round(i + 1) for i in range(len(self.stages))], accounting.epsilon
        spent = [
            spend(self.releases(t), self.delta, self.adjacency, rough=t not in ends) for t in grid
        ]
        return grid, np.minimum.accumulate(spent[::-1])[::-1].tolist()

    def claim(self) -> Guarantee:
        """Returns the guarantee, with all that another accountant needs to check it."""
        claim = dataclasses.replace(
            self._terms(),
            noise_on_mean=None if self.correlation else self.stages[-1].noise_on_mean,
            stages=tuple(map(self._described, self.stages)),
            count_epsilon=self.count_epsilon,
            public_population=self.adjacency != accounting.ADD_OR_REMOVE,
        )
        simulated = claim.label == "simulated"
        return dataclasses.replace(claim, executed=self.executed._terms() if simulated else None)

    def _terms(self) -> Guarantee:
        terms = self.epsilon, self.delta, self.guarantee, self.adjacency, self.trust
        return Guarantee(*terms, self.population, self.stages[-1].noise_multiplier)

    def _described(self, stage: Stage) -> Json:
        described = {
            "name": stage.name,
            "share": stage.share / sum(other.share for other in self.stages),
            "sampling": stage.sampler.name,
            "sampling_rate": stage.accounted_sampler.rate,
            "rounds": stage.rounds,
            "noise_multiplier": stage.noise_multiplier,
            "cohort_size": stage.sampler.cohort_size,
            "applied_noise_multiplier": stage.applied_noise_multiplier,
            "aggregator": _registered_name(type(stage.aggregator)),
        }
        described |= _dropout_summary(stage) | stage.accounted_sampler.describe(stage.rounds)
        return described | stage.aggregator.describe()


def _registered_name(kind: type[Aggregator]) -> str:
    """Returns the aggregator's key in the registry, or else its class's name."""
    places = registry.AGGREGATORS | registry.WITHOUT_A_TRUSTED_SERVER
    names = (
        name
        for name, place in places.items()
        if place.endswith(f":{kind.__name__}") and pkgutil.resolve_name(place) is kind
    )
    return next(names, kind.__name__)


def _dropout_summary(stage: Stage) -> Json:
    if not stage.sampler.dropout:
        return {}
    shared = stage.aggregator.trust == "distributed"
    fewest = {"fewest_arrivals": stage.accounted_sampler.fewest_arrivals} if shared else {}
    return {"dropout": stage.sampler.dropout, **fewest}
