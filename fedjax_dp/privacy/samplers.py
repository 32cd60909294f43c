"""Who takes part in a round. A sampler owns both its draw and its accounting, so the two agree."""

import abc
import dataclasses
import functools
import math
import pkgutil
from typing import ClassVar

import dp_accounting
import numpy as np
from scipy import stats

from fedjax_dp import registry
from fedjax_dp.aliases import Json
from fedjax_dp.errors import InputError
from fedjax_dp.privacy import accounting, randomness
from fedjax_dp.privacy.accounting import Release

_SHORTFALL = 1e-4  # The chance that fewer than `fewest_arrivals` users arrive in a round.


@dataclasses.dataclass(frozen=True)
class Sampler(abc.ABC):
    """Draws `cohort_size` of `population` users a round, or that many on average.

    Attributes:
        name: its key in the registry.
        dropout: the chance that a drawn user sends nothing. `release` takes no credit for it,
            since a server sees who drops out.
        users: how many there are to draw from, if `population` is only declared. It is not public.
        adjacency: which data sets count as neighbours. None suits whatever other stages need.
        guarantee: "formal", or "approximate" if `release` is not a proven account of `draw`.
        independent_rounds: whether each round is drawn afresh. Only then can a stage stand beside
            others, or simulate a larger cohort.
        independent_users: whether each user is drawn whoever else there is. Only then can the
            population be declared, or can silos draw their own users.
    """

    name: str
    population: int
    cohort_size: int
    dropout: float = 0.0
    users: int = 0

    adjacency: ClassVar[str | None] = accounting.ADD_OR_REMOVE
    guarantee: ClassVar[str] = "formal"
    independent_rounds: ClassVar[bool] = True
    independent_users: ClassVar[bool] = False
    reads_cohort_size: ClassVar[bool] = True

    @property
    def drawn_from(self) -> int:
        return self.users or self.population

    @property
    def rate(self) -> float:
        return self.cohort_size / self.population

    @property
    def arrivals(self) -> float:
        """Gives the number of users that a round can expect to hear from."""
        return self.cohort_size * (1 - self.dropout)

    @functools.cached_property
    def fewest_arrivals(self) -> int:
        """Gives the number of the `cohort_size` drawn users who are nearly sure to arrive."""
        return max(1, int(stats.binom.ppf(_SHORTFALL, self.cohort_size, 1 - self.dropout)))

    def arriving(self, seed: int, round_index: int) -> np.ndarray:
        """Draws a round's users, and leaves out those who drop out."""
        drawn = self.draw(seed, round_index)
        if not self.dropout:
            return drawn
        coins = randomness.generator(seed, "dropout", round_index).random(len(drawn))
        return drawn[coins >= self.dropout]

    def most_turns(self, rounds: int) -> int:
        """Counts in how many of the first `rounds` rounds one user can be drawn."""
        return rounds

    @abc.abstractmethod
    def draw(self, seed: int, round_index: int) -> np.ndarray:
        """Draws the indices of a round's users, in ascending order."""

    @abc.abstractmethod
    def release(self, rounds: int, z: float) -> Release:
        """Returns what `rounds` rounds cost, each with fresh noise of z times the sensitivity."""

    def describe(self, rounds: int) -> Json:
        """Returns what another accountant needs besides the rate, for the summary."""
        return {}


def sampler_class(name: str) -> type[Sampler]:
    return pkgutil.resolve_name(registry.SAMPLERS[name])


def make_sampler(name: str, population: int, cohort_size: int) -> Sampler:
    kind = sampler_class(name)
    if kind.reads_cohort_size and cohort_size > population:
        raise InputError(
            f"cohort_size is {cohort_size:,}, but the population is {population:,} training "
            "users. Lower cohort_size, or set privacy.sampling=full."
        )
    return kind(name, population, cohort_size if kind.reads_cohort_size else population)


class Poisson(Sampler):
    """Tosses an independent coin for each user."""

    independent_users = True

    def draw(self, seed: int, round_index: int) -> np.ndarray:
        return randomness.generator(seed, "cohort", round_index).heads(self.drawn_from, self.rate)

    def release(self, rounds: int, z: float) -> Release:
        event = dp_accounting.PoissonSampledDpEvent(self.rate, dp_accounting.GaussianDpEvent(z))
        return Release(event, rounds, z, self.rate)


class FixedSize(Sampler):
    """Draws a uniform subset of exactly `cohort_size` users."""

    adjacency = accounting.REPLACE

    def draw(self, seed: int, round_index: int) -> np.ndarray:
        rng = randomness.generator(seed, "cohort", round_index)
        return np.sort(rng.subset(self.population, self.cohort_size))

    def release(self, rounds: int, z: float) -> Release:
        event = dp_accounting.SampledWithoutReplacementDpEvent(
            self.population, self.cohort_size, dp_accounting.GaussianDpEvent(z)
        )
        return Release(event, rounds, z, self.rate)


class FixedAsPoisson(Sampler):
    """Draws cohorts of a fixed size and accounts them as Poisson samples, as the paper does."""

    guarantee = "approximate"
    draw = FixedSize.draw
    release = Poisson.release


class Everyone(Sampler):
    adjacency = None
    independent_users = True
    reads_cohort_size = False

    def draw(self, seed: int, round_index: int) -> np.ndarray:
        return np.arange(self.drawn_from)

    def release(self, rounds: int, z: float) -> Release:
        return accounting.gaussian(z, rounds)


class InTurns(Sampler):
    """Has users take turns in one random order. The accounting takes no credit for that order."""

    adjacency = accounting.ZERO_OUT
    independent_rounds = False

    @property
    def separation(self) -> int:
        """Gives the fewest rounds from a user's turn to its next."""
        return self.population // self.cohort_size

    def most_turns(self, rounds: int) -> int:
        return -(-rounds * self.cohort_size // self.population)

    def draw(self, seed: int, round_index: int) -> np.ndarray:
        turns = round_index * self.cohort_size + np.arange(self.cohort_size)
        return np.sort(_order(seed, self.population)[turns % self.population])

    def release(self, rounds: int, z: float) -> Release:
        return accounting.gaussian(z / math.sqrt(self.most_turns(rounds)))

    def describe(self, rounds: int) -> Json:
        return {"min_separation": self.separation, "max_participations": self.most_turns(rounds)}


@functools.lru_cache(maxsize=1)
def _order(seed: int, population: int) -> np.ndarray:
    return randomness.generator(seed, "order").permutation(population)
