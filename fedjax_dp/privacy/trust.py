"""Gaussian noise without a trusted server: each silo, or each user, adds all of it itself.

Independent draws add up to one with a larger deviation, so a simulation draws only that one.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Array, Json, PyTree, Scalar
from fedjax_dp.errors import InputError
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.aggregators import Aggregate, Buffers, Contribution, Gaussian
from fedjax_dp.privacy.randomness import NoiseKey
from fedjax_dp.privacy.samplers import Sampler


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SiloGaussian(Gaussian):
    """Has each of S silos add the central noise to its own sum and votes.

    A user is in one silo, whose message is the central mechanism for it. The other silos' messages
    do not depend on that user, so the accounting is the central one (Lowy and Razaviyayn 2021).
    """

    silos: Scalar = 1

    trust = "silo"

    def with_silos(self, silos: int) -> Self:
        return dataclasses.replace(self, silos=silos)

    def for_stage(self, sampler: Sampler, rounds: int, saved: object) -> Self:
        if not sampler.independent_users:
            raise InputError(
                f"Under privacy.trust=silo each silo draws its own users, which {sampler.name} "
                "sampling cannot do. Set privacy.sampling to poisson or full."
            )
        return self

    def spread(self, sampler: Sampler) -> float:
        return float(self.silos) ** 0.5

    def describe(self) -> Json:
        return {"silos": self.silos}

    def noise_levels(self) -> tuple[jax.Array, jax.Array]:
        """Returns z_v and s for the sum over all silos."""
        summed = self.noise_multiplier * jnp.sqrt(self.silos)
        return Gaussian.noise_levels(dataclasses.replace(self, noise_multiplier=summed))

    def one_silo(self) -> "OneSilo":
        return OneSilo(**dataclasses.asdict(self))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OneSilo(SiloGaussian):
    """Adds one silo's part of the noise. A real site does that, and an audit attacks the result."""

    def spread(self, sampler: Sampler) -> float:
        return 1.0

    def noise_levels(self) -> tuple[jax.Array, jax.Array]:
        z_v, s = super().noise_levels()
        return z_v / jnp.sqrt(self.silos), s / jnp.sqrt(self.silos)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalGaussian(Gaussian):
    """Has each user add noise of z C. Any two of its data sets give vectors within 2 C."""

    trust = "local"
    adjacency = accounting.REPLACE

    def spread(self, sampler: Sampler) -> float:
        return sampler.arrivals**0.5

    def release(self, sampler: Sampler, rounds: int, z: float) -> accounting.Release:
        return accounting.gaussian(z, sampler.most_turns(rounds))

    def clip_and_sum(
        self, clip: jax.Array, vectors: PyTree, norms: Array, sizes: Array, keys: jax.Array
    ) -> Contribution:
        """Clips and sums. The weight counts all users, as one left out still sends noise."""
        total = super().clip_and_sum(clip, vectors, norms, sizes, keys)
        return total._replace(weight=(sizes > 0).sum(dtype=jnp.float32))

    def noisy_mean(
        self, clip: Array, buffers: Buffers, total: Contribution, key: NoiseKey
    ) -> Aggregate:
        summed = self.noise_multiplier * total.weight**0.5
        everyone = dataclasses.replace(self, noise_multiplier=summed)
        return Gaussian.noisy_mean(everyone, clip, buffers, total, key)
