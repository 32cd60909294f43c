"""How users' vectors become a round's mean: what each user does, and what the server does."""

import abc
import contextlib
import dataclasses
import pkgutil
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fedjax_dp import registry
from fedjax_dp.aliases import Array, Json, PyTree, Scalar
from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.errors import InputError
from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.accounting import Release
from fedjax_dp.privacy.randomness import NoiseKey
from fedjax_dp.privacy.samplers import Sampler
from fedjax_dp.privacy.vectors import weighted_sum

MIN_CLIP, MAX_CLIP = 1e-12, 1e12  # Within these, the squares that matter fit in float32.
_MARGIN = 1 - 2.0**-15  # Covers the rounding error of a float32 norm and scaling.
_STEPS_PER_DEVIATION = {"float32": 32, "float64": 1024}  # Of the grid in `add_on_grid`.

Buffers = tuple[Array, ...]  # Earlier rounds' noise, each as long as a flattened vector.
Correlation = tuple[tuple[float, ...], ...]  # From `Aggregator.for_stage`. A run keeps it.


class Contribution(NamedTuple):
    """Holds what some users hand the server, summed over them.

    Attributes:
        vector: their weighted vectors, as a tree of arrays.
        weight: their weights.
        votes: +1/2 for each who was within the clip bound, and -1/2 for each other.
        integers: what they send instead under secure aggregation.
    """

    vector: PyTree
    weight: jax.Array
    votes: jax.Array
    integers: jax.Array | None = None


class Aggregate(NamedTuple):
    """Holds what the server makes of a cohort's `Contribution`, and the next clip and buffers.

    `wrapped` and `withheld` are diagnostics of secure aggregation, as in `round.Tally`.
    """

    vector: PyTree
    clip: Array
    buffers: Buffers
    wrapped: Array | float = 0.0
    withheld: Array | float = 0.0


@dataclasses.dataclass(frozen=True)
class Aggregator(abc.ABC):
    """Turns users' vectors into a round's mean, in a users' half and a server's half.

    Each kind is a frozen dataclass that is registered with JAX, as those below are. It is a pytree
    of numbers, so that runs which differ only in those share a compilation.

    Attributes:
        clip: the first bound on a user's norm.
        noise_multiplier, cohort_size: as they are applied. Only `Stage.applied_aggregator`
            has them, since the noise is calibrated after the stages are made.
        trust: who adds the noise, as in `privacy.trust`.
        adjacency: which data sets count as neighbours, if that is not the sampler's choice.
        needs_length: whether `with_length` must be called before it is used.
    """

    clip: Scalar = 1.0
    noise_multiplier: Scalar = float("nan")
    cohort_size: Scalar = 1.0

    clips: ClassVar[bool] = True
    trust: ClassVar[str] = "central"
    adjacency: ClassVar[str | None] = None
    needs_length: ClassVar[bool] = False

    @classmethod
    def from_config(cls, privacy: PrivacyConfig) -> Self:
        return cls(privacy.clip)

    @classmethod
    def with_unit_bound(cls, privacy: PrivacyConfig) -> Self:
        """Makes one with a fixed clip bound of 1, whatever the settings say of clipping."""
        return cls()

    @abc.abstractmethod
    def clip_and_sum(
        self, clip: jax.Array, vectors: PyTree, norms: Array, sizes: Array, keys: jax.Array
    ) -> Contribution:
        """Runs the users' half. Every argument but `clip` has [users] first, in each leaf.

        A size of 0 marks an empty place, and a norm that is not finite a vector to leave out.
        An executor may flatten the vectors, so the result must not depend on their tree.
        """

    @abc.abstractmethod
    def noisy_mean(
        self, clip: Array, buffers: Buffers, total: Contribution, key: NoiseKey
    ) -> Aggregate:
        """Runs the server's half on a `total` clipped to `clip`, with a `randomness.noise_key`."""

    def with_silos(self, silos: int) -> Self:
        """Prepares it for users who are grouped into so many silos."""
        return self

    def for_stage(self, sampler: Sampler, rounds: int, saved: Correlation | None) -> Self:
        """Prepares it for a stage, or refuses that. `saved` is a resumed run's `correlation`."""
        if self.trust != "central" and sampler.independent_rounds and sampler.rate < 1:
            raise InputError(
                f"Under privacy.trust={self.trust} the server sees who takes part, so "
                f"{sampler.name} sampling hides nobody from it. Set privacy.sampling to "
                "min_separation or full, and leave head.cohort_size at 0."
            )
        return self

    def with_length(self, sampler: Sampler, z: float, length: int) -> Self:
        """Prepares it for vectors of `length` numbers, once the noise is calibrated."""
        return self

    def with_noise(self, sampler: Sampler, z: float) -> Self:
        """Sets the noise multiplier, and divides the mean by the users expected to arrive."""
        return dataclasses.replace(self, noise_multiplier=z, cohort_size=sampler.arrivals)

    def for_measuring(self) -> Self:
        """Turns off whatever distorts a sum after its noise, for an audit of `sensitivity`."""
        return self

    @property
    def sensitivity(self) -> float:
        """Says how far one user's coming or going can move a sum, in clip bounds."""
        return 1.0

    def spread(self, sampler: Sampler) -> float:
        """Gives the usual deviation of a sum's noise, in units of z times the clip bound."""
        return 1.0

    def upload_bytes(self, numbers: int) -> int:
        return 4 * numbers

    @property
    def correlation(self) -> Correlation:
        """Gives the parameters that correlate the rounds' noise, or () if it is independent."""
        return ()

    def first_buffers(self, length: int) -> Buffers:
        return ()

    def release(self, sampler: Sampler, rounds: int, z: float) -> Release:
        """Returns what the first `rounds` rounds cost, with noise of z times the sensitivity."""
        return sampler.release(rounds, z)

    def describe(self) -> Json:
        """Returns what another accountant needs besides the noise multiplier, for the summary."""
        return {}


def make_aggregator(privacy: PrivacyConfig) -> Aggregator:
    return (aggregator_class(privacy) if privacy.enabled else WeightedMean).from_config(privacy)


def aggregator_class(privacy: PrivacyConfig) -> type[Aggregator]:
    """Looks up an aggregator that clips. Without privacy, `privacy.trust` is ignored."""
    untrusted = registry.WITHOUT_A_TRUSTED_SERVER.get(privacy.trust) if privacy.enabled else None
    return pkgutil.resolve_name(untrusted or registry.AGGREGATORS[privacy.noise])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightedMean(Aggregator):
    """Averages without privacy: users count by their examples, with no clipping or noise."""

    clips = False

    def clip_and_sum(
        self, clip: jax.Array, vectors: PyTree, norms: Array, sizes: Array, keys: jax.Array
    ) -> Contribution:
        weights = jnp.where(jnp.isfinite(norms), sizes, 0).astype(jnp.float32)
        return Contribution(weighted_sum(vectors, weights), weights.sum(), jnp.float32(0))

    def noisy_mean(
        self, clip: Array, buffers: Buffers, total: Contribution, key: NoiseKey
    ) -> Aggregate:
        mean = jax.tree.map(lambda leaf: leaf / jnp.maximum(total.weight, 1), total.vector)
        return Aggregate(mean, clip, buffers)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian(Aggregator):
    """Implements DP-FedAvg, with the adaptive bound of Andrew et al. (2021) if `quantile` > 0.

    A user contributes its vector, scaled to a norm of at most C, and a vote of +1/2 if the norm was
    within C or else -1/2. Both sums get Gaussian noise, and are divided by the expected cohort m:

        mean = (sum of vectors + N(0, (z_v C)^2)) / m
        C   <- C exp(-rate (clamp((sum of votes + N(0, s^2)) / m + 1/2, 0, 1) - quantile))

    Together they are one Gaussian release with the multiplier z = (z_v^-2 + (2 s)^-2)^-1/2.
    """

    quantile: Scalar = 0.0
    clip_learning_rate: Scalar = 0.2

    @classmethod
    def from_config(cls, privacy: PrivacyConfig) -> Self:
        return cls(
            privacy.clip,
            quantile=privacy.clip_quantile,
            clip_learning_rate=privacy.clip_learning_rate,
        )

    def clip_and_sum(
        self, clip: jax.Array, vectors: PyTree, norms: Array, sizes: Array, keys: jax.Array
    ) -> Contribution:
        weights = jnp.where(sizes > 0, clip_factors(norms, clip), 0.0)
        votes = jnp.where(sizes > 0, jnp.where(norms <= clip, 0.5, -0.5), 0.0)
        return Contribution(weighted_sum(vectors, weights), weights.sum(), votes.sum())

    def noisy_mean(
        self, clip: Array, buffers: Buffers, total: Contribution, key: NoiseKey
    ) -> Aggregate:
        noised, buffers = self.add_noise(clip, buffers, total, key)
        return self.mean_of(clip, buffers, noised)

    def add_noise(
        self, clip: Array, buffers: Buffers, total: Contribution, key: NoiseKey
    ) -> tuple[Contribution, Buffers]:
        """Noises a sum in its own precision, and drops the weight, which no noise protects."""
        z_v, s = self.noise_levels()
        flat, unravel = ravel_pytree(total.vector)
        draws = randomness.gaussian(key, len(flat) + 1, flat.dtype)
        noise, buffers = self.correlate(buffers, draws[:-1])
        # Written out once, or XLA would compute it again, and round it anew, for each of its uses.
        noised = jax.lax.optimization_barrier(add_on_grid(flat, z_v * clip, noise))
        # With a fixed bound the budget does not pay for the votes, so they are dropped too.
        votes = jnp.where(self.quantile > 0, add_on_grid(total.votes, s, draws[-1]), 0)
        return Contribution(unravel(noised), jnp.float32(0), votes), buffers

    def noised_for_sending(self, clip: Array, total: Contribution, key: Array) -> Contribution:
        """Noises a sum that leaves a real machine, in float64. It cannot be called under `jit`.

        The result is float32 again, which is only one more rounding of what is private already.
        """
        with float64_arithmetic():
            wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (self, clip, (), total))
            noised, _ = jax.jit(Gaussian.add_noise)(*wide, key)
            return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), noised)

    def mean_of(self, clip: Array, buffers: Buffers, noised: Contribution) -> Aggregate:
        """Divides a sum that has its noise already, and moves the bound by its votes."""
        mean = jax.tree.map(lambda leaf: leaf / self.cohort_size, noised.vector)
        return Aggregate(mean, self.next_clip(clip, noised.votes), buffers)

    def next_clip(self, clip: Array, noised_votes: Array) -> jax.Array:
        within = jnp.clip(noised_votes / self.cohort_size + 0.5, 0, 1)
        rate = jnp.where(self.quantile > 0, self.clip_learning_rate, 0)
        return jnp.clip(clip * jnp.exp(-rate * (within - self.quantile)), MIN_CLIP, MAX_CLIP)

    def noise_levels(self) -> tuple[jax.Array, jax.Array]:
        """Returns z_v and s. With a fixed bound the votes go unused, and z_v is z itself."""
        z = self.noise_multiplier
        # Andrew et al. give the votes noise of m/20, which cannot be paid for once z >= m/10.
        # Raising it to z where need be keeps z_v within 16% of z.
        s = jnp.maximum(self.cohort_size / 20, z)
        z_v = jnp.where(self.quantile > 0, z / jnp.sqrt(1 - (z / (2 * s)) ** 2), z)
        return z_v, jnp.where(z > 0, s, 0)

    def correlate(self, buffers: Buffers, fresh: jax.Array) -> tuple[jax.Array, Buffers]:
        """Returns a round's noise from its `fresh` draws, and the next buffers."""
        return fresh, buffers


def add_on_grid(values: Array, deviation: Array, noise: jax.Array) -> jax.Array:
    """Rounds `values + deviation * noise` to multiples of a power of two that is public.

    Floating-point noise lies on a lattice, so the last bits of a noised sum would show the sum
    (Mironov 2012). Rounding costs no privacy, and hides that lattice if each step of the grid holds
    very many of its points. In float32 they are about 1e-7 deviations apart. A step of 1/64 to 1/32
    deviations then has its ideal chance to about one part in 100,000, for under 0.01% more
    variance. The step follows the deviation alone, so that holds at every noise level and bound.
    Correlated noise keeps its unrounded draws, and its fresh part has this deviation.
    """
    noised = values + deviation * noise
    largest = jnp.float32(deviation / _STEPS_PER_DEVIATION[noise.dtype.name])
    step = (largest.view(jnp.uint32) & 0x7F800000).view(jnp.float32)  # The exponent alone.
    # Larger numbers are on the grid already, and dividing could overflow. A step of 0 rounds none.
    off_grid = jnp.abs(noised) * jnp.finfo(noise.dtype).eps < step
    return jnp.where(off_grid, jnp.round(noised / step) * step, noised)


@contextlib.contextmanager
def float64_arithmetic() -> Iterator[None]:
    """Turns on float64, on the CPU unless JAX_PLATFORMS leaves that out. A TPU only imitates it."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        device = None
    with jax.enable_x64(), jax.default_device(device):
        yield


def clip_factors(norms: Array, clip: Scalar) -> jax.Array:
    """Returns the factor that clips each vector, or zero where its norm is not finite."""
    limit = clip * _MARGIN
    return jnp.where(jnp.isfinite(norms), limit / jnp.maximum(norms, limit), 0.0)
