"""The last bits of a noised sum must not show the sum."""

import jax
import numpy as np
import pytest
from scipy import stats

from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.aggregators import Contribution, Gaussian, add_on_grid
from fedjax_dp.privacy.blt import BufferedToeplitz
from fedjax_dp.privacy.skellam import Skellam
from fedjax_dp.privacy.trust import LocalGaussian, OneSilo

LENGTH = 200_000
KEY = randomness.noise_key(0, "noise")
SUM = np.float32(np.random.default_rng(0).normal(size=LENGTH))  # Scaled to 1% of the noise.


def lattice_score(message, guess, deviation):
    """Is 1 if `message - guess` lies on the lattice of float32 draws, and about 0 if not."""
    residuals = np.abs(np.float64(message) - np.float64(guess)) / deviation
    near = residuals[residuals < 0.02]
    assert len(near) > 1000
    return np.cos(2 * np.pi * 2**25 * stats.norm.cdf(-near)).mean()


def total_of(vector, votes=3):
    return Contribution(vector, np.float32(1), np.float32(votes))


def step_of(values):
    """The largest power of two that divides all of them."""
    mantissas, exponents = np.frexp(np.float64(values[values != 0]))
    integers = np.int64(mantissas * 2**53)
    return np.ldexp(np.float64(integers & -integers), exponents - 53).min()


def test_the_score_tells_the_sum_under_noise_that_is_not_rounded():
    plain = SUM / 100 + np.float32(0.7) * np.asarray(randomness.gaussian(KEY, LENGTH + 1))[:-1]
    assert lattice_score(plain, SUM / 100, np.float32(0.7)) > 0.9
    assert abs(lattice_score(plain, SUM[::-1] / 100, np.float32(0.7))) < 0.08


@pytest.mark.parametrize(("z", "clip"), [(0.7, 1.0), (1e-3, 1e-12), (3e4, 0.37), (1e6, 1e12)])
@pytest.mark.parametrize("quantile", [0.0, 0.5])
def test_no_noised_sum_shows_what_is_under_it(z, clip, quantile):
    aggregator = OneSilo(clip, z, 100.0, quantile, silos=4)
    z_v, s = map(float, aggregator.noise_levels())
    deviation = float(np.float32(z_v) * np.float32(clip))
    total = total_of(SUM * np.float32(deviation / 100))
    sent = aggregator.noised_for_sending(clip, total, KEY)
    simulated, _ = jax.jit(OneSilo.add_noise)(aggregator, np.float32(clip), (), total, KEY)
    for noised, steps in ((sent, 1024), (simulated, 32)):
        vector, votes = np.asarray(noised.vector), np.asarray(noised.votes)
        assert abs(lattice_score(vector, total.vector, deviation)) < 0.08
        assert steps <= deviation / step_of(vector) < 2 * steps
        assert np.std(np.float64(vector)) == pytest.approx(deviation, rel=0.01)
        assert step_of(votes[None]) > s / steps / 2 if quantile else votes == 0


def test_what_leaves_a_site_has_float64_noise():
    """Rounding the same draws in float32 would differ from this in dozens of places."""
    words = np.asarray(jax.jit(randomness.chacha20)(KEY, np.arange(LENGTH // 8, dtype="u4")))
    high, low = words.T.reshape(-1, 2).T
    noise = np.where(high & 1, 1, -1) * stats.norm.ppf(((high >> 1) + (low + 0.5) / 2**32) / 2**32)
    sent = OneSilo(1.0, 0.7, 100.0).noised_for_sending(1.0, total_of(SUM), KEY)
    np.testing.assert_array_equal(sent.vector, np.round((SUM + 0.7 * noise) * 2048) / 2048)


@pytest.mark.parametrize(
    "aggregator",
    [Gaussian(1, 0.7), LocalGaussian(1, 0.7), BufferedToeplitz(1, 0.7, decay=(0.9,), scale=(0.4,))],
    ids=["central", "local", "blt"],
)
def test_every_rounds_mean_is_on_the_grid(aggregator):
    buffers, release = aggregator.first_buffers(999), jax.jit(aggregator.noisy_mean)
    for t in range(3):
        result = release(1.0, buffers, total_of(SUM[:999]), randomness.noise_key(0, t))
        buffers = result.buffers
        assert step_of(np.asarray(result.vector)) == 1 / 64
    assert all(step_of(np.asarray(kept)) < 1e-6 for kept in buffers)


@pytest.mark.parametrize("aggregator", [Gaussian(), LocalGaussian(), Skellam(length=8)])
def test_no_noise_calls_back_to_the_host(aggregator):
    total = total_of(SUM[:7])._replace(integers=np.zeros(8, np.int32))
    assert "callback" not in str(jax.make_jaxpr(aggregator.noisy_mean)(1.0, (), total, KEY))


def test_a_sum_without_noise_or_far_above_it_is_left_as_it_is():
    values, noise = np.float32([0, 1e-30, -0.3, 1e30]), np.ones(4, np.float32)
    np.testing.assert_array_equal(add_on_grid(values, np.float32(0), noise), values)
    np.testing.assert_array_equal(add_on_grid(values, np.float32(1e-20), noise)[2:], values[2:])


@pytest.mark.parametrize(("value", "deviation"), [(0.0123, 1.999), (-3.21, 1.0)])
def test_each_step_of_the_float32_grid_has_its_ideal_chance(value, deviation):
    """Counts every float32 draw with a tail probability from 1/8 to 1/2, not a sample of them."""

    @jax.jit
    def noised(high):
        noise = randomness.gaussian_from_tail(randomness.tail_from_bits(high, 0 * high))
        return add_on_grid(np.float32(value), np.float32(deviation), noise)

    tails = np.arange(2**29, 2**31, 2**6, dtype=np.uint32)  # Times 2^-32.
    steps = np.rint(32 * (np.asarray(noised(2 * tails)))).astype(np.int32)
    chances = np.bincount(steps - steps.min())[1:-1] * 2.0**-26
    edges = (np.arange(steps.min(), steps.max()) + 0.5) / 32
    errors = chances / np.diff(stats.norm.cdf(edges, np.float32(value), np.float32(deviation))) - 1
    assert np.sqrt(np.mean(errors**2)) < 2e-5
