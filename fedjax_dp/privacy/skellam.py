"""Distributed noise under secure aggregation: the Skellam mechanism (Agarwal, Kairouz, Liu 2021).

    user:    clip, rotate, scale and round; add a share of the noise; send that modulo 2^bits
    server:  learn only the sum modulo 2^bits; unscale and rotate it back

This is the arithmetic of secure aggregation, without its cryptography. The encoding as integers is
that of Kairouz, Liu and Steinke (2021).
"""

import dataclasses
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import linalg

from fedjax_dp.aliases import Array, Json, PyTree, Scalar
from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.errors import InputError
from fedjax_dp.privacy import accounting, randomness
from fedjax_dp.privacy.aggregators import (
    Aggregate,
    Buffers,
    Contribution,
    Correlation,
    Gaussian,
    clip_factors,
)
from fedjax_dp.privacy.randomness import NoiseKey
from fedjax_dp.privacy.samplers import Sampler
from fedjax_dp.privacy.vectors import weighted_sum

_DEVIATIONS = 4  # So many standard deviations of a summed coordinate fit into the bits.
_LARGEST_SCALE = 2.0**24  # Beyond it, float32 has no finer integers to offer.
_LARGEST_NOISE = 2.0**17  # A deviation up to which float32 draws reach every integer evenly.
_IMPOSSIBLE_NOISE = 2.0**20  # Even the smallest scale may leave more noise than that one.
_ROUNDING_STREAM = 2**32 - 1  # Apart from the streams that a user's training takes from its key.
_VARIANCE_MARGIN = 1 + 2.0**-20  # Computed in float32, the variance must not come out too low.
_TABLED_VARIANCE, _TABLE_SIZE = 64.0**2, 768  # The table reaches twelve deviations.
_LARGEST_FACTOR = 64  # The side of the largest Hadamard matrix that is formed.
_MOST_DRAWS = 32  # Of a rounding. Each succeeds with a chance of at least 39%.
_NORM_MARGIN = 1 - 2.0**-15  # Covers the rounding error of a float32 sum of squares.


def _static_field(default: int) -> int:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Skellam(Gaussian):
    """Has users add shares of noise, which reach a variance of (z D)^2 once `fewest` arrive.

    A user's vote on the clip bound is one more coordinate within the same bound, with the share of
    it that `Gaussian` gives the votes.

    Attributes:
        votes: how many coordinates that takes, 1 or 0.
        length: of a vector once it is rotated.
        scale: the length in integer steps of a vector at the clip bound.
        bound: D, which no rounded vector is longer than.
        fewest: the users that the shares are sized for. A round with fewer releases nothing.
    """

    bits: int = _static_field(16)
    votes: int = _static_field(1)
    length: int = _static_field(0)
    scale: Scalar = accounting.LEAST_SKELLAM_BOUND
    bound: Scalar = accounting.LEAST_SKELLAM_BOUND
    fewest: Scalar = 0.0

    trust = "distributed"
    adjacency = accounting.ZERO_OUT  # A user who left would take its share of the noise along.
    needs_length = True

    @classmethod
    def from_config(cls, privacy: PrivacyConfig) -> Self:
        return dataclasses.replace(super().from_config(privacy), bits=privacy.bits)

    @classmethod
    def with_unit_bound(cls, privacy: PrivacyConfig) -> Self:
        return cls(bits=privacy.bits, votes=0)

    def for_stage(self, sampler: Sampler, rounds: int, saved: Correlation | None) -> Self:
        if sampler.drawn_from != sampler.population:
            raise InputError(
                "Under privacy.trust=distributed the users' shares of noise are sized for their "
                f"true number, {sampler.drawn_from:,}, and a round with fewer releases nothing. "
                "That number counts as public there, so set privacy.declared_population=0."
            )
        return super().for_stage(sampler, rounds, saved)

    def with_length(self, sampler: Sampler, z: float, length: int) -> Self:
        """Picks the largest scale x at which a noised sum of aligned vectors fits the bits.

        A summed coordinate has a variance of x^2 m^2 / d + m / 4 + (z D)^2, and D^2 is about
        x^2 + x + d / 4 + sqrt(d) / 2. Below x = sqrt(d) / 4, rounding would swamp every vector, so
        the sum is left to wrap around.
        """
        d, m = padded_length(length + self.votes), sampler.cohort_size
        noise = z**2 * m / sampler.fewest_arrivals
        room = (2 ** (self.bits - 1) / _DEVIATIONS) ** 2 - m / 4 - noise * (d / 4 + d**0.5 / 2)
        a = m**2 / d + noise
        fitting = (math.sqrt(noise**2 + 4 * a * max(room, 0)) - noise) / (2 * a)
        most = min(_LARGEST_SCALE, _LARGEST_NOISE / max(noise, 1e-30) ** 0.5)
        scale = float(np.float32(max(min(fitting, most), d**0.5 / 4)))
        bound = max(rounded_bound(scale, d), accounting.LEAST_SKELLAM_BOUND)
        if noise**0.5 * bound > _IMPOSSIBLE_NOISE:
            raise InputError(
                f"A noise multiplier of {z:.3g} is too large to draw exactly under "
                "privacy.trust=distributed. Raise privacy.epsilon, or lower the noise multiplier."
            )
        return dataclasses.replace(self, length=d, scale=scale, bound=float(np.float32(bound)))

    def with_noise(self, sampler: Sampler, z: float) -> Self:
        return dataclasses.replace(super().with_noise(sampler, z), fewest=sampler.fewest_arrivals)

    def for_measuring(self) -> Self:
        """Uses all 32 bits and withholds nothing. Either would move a sum far, after its noise."""
        return dataclasses.replace(self, bits=32, fewest=0 * self.fewest)

    @property
    def sensitivity(self) -> float:
        return float(self.bound / self.scale)

    def spread(self, sampler: Sampler) -> float:
        return self.sensitivity * math.sqrt(sampler.arrivals / max(1, sampler.fewest_arrivals))

    def upload_bytes(self, numbers: int) -> int:
        return -(-self.length * self.bits // 8)

    def release(self, sampler: Sampler, rounds: int, z: float) -> accounting.Release:
        return accounting.Release(accounting.SkellamEvent(z), sampler.most_turns(rounds), z, 1.0)

    def describe(self) -> Json:
        return {
            "skellam": {key: getattr(self, key) for key in ("bits", "length", "scale", "bound")}
        }

    def clip_and_sum(
        self, clip: jax.Array, vectors: PyTree, norms: Array, sizes: Array, keys: jax.Array
    ) -> Contribution:
        """Encodes and sums the users one at a time, since each vector must be formed in full."""
        of_vector, of_vote = self._parts_of_the_bound()

        def add(total: jax.Array, user: PyTree) -> jax.Array:
            vector, norm, key = user
            key = jax.random.fold_in(key, _ROUNDING_STREAM)
            alone = jax.tree.map(lambda leaf: leaf[None], vector)
            flat, _ = ravel_pytree(weighted_sum(alone, clip_factors(norm, clip)[None]))
            vote = jnp.full(self.votes, jnp.where(norm <= clip, of_vote, -of_vote))
            unit = jnp.concatenate([flat * (of_vector / clip), vote])
            return total + rounded(self.scale * rotated(unit), self.bound, key)

        def step(total: jax.Array, lane: PyTree) -> tuple[jax.Array, None]:
            size, *user = lane
            return jax.lax.cond(size > 0, add, lambda total, _: total, total, user), None

        start = jnp.zeros(self.length, jnp.int32)
        total, _ = jax.lax.scan(step, start, (sizes, vectors, norms, keys))
        # The server gets no real-valued sum. These zeros only tell it the vectors' tree.
        tree = jax.tree.map(jnp.zeros_like, jax.eval_shape(weighted_sum, vectors, norms))
        return Contribution(tree, (sizes > 0).sum(dtype=jnp.float32), jnp.float32(0), total)

    def noisy_mean(
        self, clip: Array, buffers: Buffers, total: Contribution, key: NoiseKey
    ) -> Aggregate:
        """Adds the users' shares of noise as one Skellam draw, and decodes the sum."""
        assert total.integers is not None
        shares = total.weight / jnp.maximum(self.fewest, 1)
        variance = _VARIANCE_MARGIN * shares * jnp.square(self.noise_multiplier * self.bound)
        exact = total.integers + skellam_noise(key, variance, self.length)
        seen, enough = wrapped(exact, self.bits), total.weight >= self.fewest
        decoded = jnp.where(enough, unrotated(seen.astype(jnp.float32)) / self.scale, 0)
        flat, unravel = ravel_pytree(total.vector)
        of_vector, of_vote = self._parts_of_the_bound()
        mean = unravel(decoded[: len(flat)] * (clip / of_vector / self.cohort_size))
        votes = decoded[len(flat) : len(flat) + self.votes].sum() / jnp.maximum(2 * of_vote, 1e-9)
        next_clip = jnp.where(enough, self.next_clip(clip, votes), clip)
        wrapped_share = (seen != exact).mean(dtype=jnp.float32)
        return Aggregate(mean, next_clip, buffers, wrapped_share, withheld=jnp.float32(~enough))

    def _parts_of_the_bound(self) -> tuple[jax.Array, jax.Array]:
        """Returns the lengths of a clipped vector and of a vote, whose squares add up to 1."""
        usual = jnp.clip(10 * self.noise_multiplier / self.cohort_size, 0.01, 0.5)
        of_vote = jnp.where(self.quantile > 0, usual, 0) * self.votes
        return jnp.sqrt(1 - of_vote**2), of_vote


def skellam_noise(key: NoiseKey, variance: jax.Array, count: int) -> jax.Array:
    """Draws int32 [count] from a `randomness.noise_key`.

    Up to a variance of 64^2, this inverts the distribution's own table. A sum of Skellam draws is
    one too, and any further variance is added as rounded Gaussian noise. The result is then within
    2e-5 of Skellam's in total variation, and within the Renyi curve that is accounted. The tabled
    part also hides the lattice of the other's float32 draws.
    """
    tabled = jnp.minimum(variance, _TABLED_VARIANCE)

    def ratio(next_ratio: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives P(k) / P(k - 1), by the recurrence of the Bessel functions I_k."""
        value = tabled / (2 * k + tabled * next_ratio)
        return value, value

    k = jnp.arange(1, _TABLE_SIZE + 1, dtype=jnp.float32)
    _, ratios = jax.lax.scan(ratio, jnp.float32(0), k, reverse=True, unroll=16)
    beyond = jax.lax.cumsum(jnp.cumprod(ratios), reverse=True)  # P(at least k) / P(0).
    edges = -jax.scipy.special.ndtri(beyond / (1 + 2 * beyond[0]))
    fine, coarse = randomness.gaussian(key, 2 * count).reshape(2, count)
    from_table = jnp.where(fine < 0, -1, 1) * jnp.searchsorted(edges, jnp.abs(fine))
    return from_table + jnp.round(jnp.sqrt(variance - tabled) * coarse).astype(jnp.int32)


def padded_length(length: int) -> int:
    return 1 << (length - 1).bit_length()


def rotated(vector: jax.Array) -> jax.Array:
    """Rotates [d] into [padded_length(d)], to spread its norm evenly over the coordinates."""
    length = padded_length(len(vector))
    return _hadamard(_signs(length) * jnp.pad(vector, (0, length - len(vector))))


def unrotated(vector: jax.Array) -> jax.Array:
    """Undoes `rotated`, but keeps the padding."""
    return _signs(len(vector)) * _hadamard(vector)


def rounded_bound(norm: float, length: int) -> float:
    """Bounds the norm after rounding. One draw keeps within it with a chance of 1 - e^-1/2."""
    root = math.sqrt(length)
    return min(norm + root, math.sqrt(norm**2 + length / 4 + norm + root / 2))


def rounded(vector: jax.Array, bound: Scalar, key: jax.Array) -> jax.Array:
    """Rounds to int32 without bias, and draws again until the norm is within `bound`.

    If every draw fails, or the vector is not finite, the result is zero.
    """

    def too_long(draw: jax.Array) -> jax.Array:
        return ~(jnp.square(draw).sum() <= _NORM_MARGIN * bound**2)

    def again(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, low = carry[0], jnp.floor(vector)
        up = jax.random.uniform(jax.random.fold_in(key, count), vector.shape) < vector - low
        return count + 1, low + up

    first = jnp.int32(0), jnp.full_like(vector, jnp.inf)
    _, draw = jax.lax.while_loop(lambda c: too_long(c[1]) & (c[0] < _MOST_DRAWS), again, first)
    return jnp.where(too_long(draw), 0, draw).astype(jnp.int32)


def wrapped(total: Array, bits: int) -> jax.Array:
    """Reduces the int32 `total` modulo 2^bits, to the range from -2^(bits - 1) upwards."""
    return (jnp.asarray(total) << (32 - bits)) >> (32 - bits)


def _signs(length: int) -> jax.Array:
    """Draws the rotation's signs. They need not be secret, so one draw serves every round."""
    with jax.ensure_compile_time_eval():
        return jax.random.rademacher(jax.random.key(0), (length,), jnp.int8)


def _hadamard(vector: jax.Array) -> jax.Array:
    """Applies the orthogonal Walsh-Hadamard transform, as a Kronecker product of small ones."""
    left = len(vector)
    while left > 1:
        side = min(left, _LARGEST_FACTOR)
        vector = jnp.matmul(vector.reshape(side, -1).T, _matrix(side), precision="highest").ravel()
        left //= side
    return vector


@functools.cache
def _matrix(side: int) -> np.ndarray:
    return (linalg.hadamard(side) / math.sqrt(side)).astype(np.float32)
