import jax
import numpy as np
import pytest
from scipy import stats

from fedjax_dp.privacy import randomness, vectors
from fedjax_dp.privacy.aggregators import Gaussian, clip_factors
from fedjax_dp.privacy.samplers import make_sampler


def sampler(sampling):
    return make_sampler(sampling, 200, 30)


def test_poisson_sampling_is_an_independent_coin_per_user():
    poisson = sampler("poisson")
    present = np.zeros((3000, 200), int)
    for t in range(3000):
        np.add.at(present[t], poisson.draw(0, t), 1)
    assert present.max() == 1
    assert present.mean() == pytest.approx(0.15, rel=0.01)
    assert stats.chisquare(present.sum(axis=0)).pvalue > 0.01
    assert present.sum(axis=1).var() == pytest.approx(200 * 0.15 * 0.85, rel=0.1)
    assert abs(np.corrcoef(present[1:].ravel(), present[:-1].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("sampling", "size"), [("fixed", 30), ("fixed_as_poisson", 30), ("full", 200)]
)
def test_other_samplers_have_a_fixed_size(sampling, size):
    assert {len(set(sampler(sampling).draw(0, t))) for t in range(50)} == {size}


def test_all_bits_of_a_seed_count():
    seeds = (5, 5 + 2**32, 5 + 2**255)
    assert len({tuple(sampler("poisson").draw(seed, 0)) for seed in seeds}) == 3
    assert len({tuple(randomness.key_data(seed, "noise", 0)) for seed in seeds}) == 3


@pytest.mark.parametrize("z", [0.01, 1.0, 2.0, 2.1, 500.0])
def test_vector_and_votes_together_cost_the_accounted_noise(z):
    z_v, s = map(float, Gaussian(1.0, z, 20, quantile=0.1).noise_levels())  # s is 1 by default.
    assert (z_v**-2 + (2 * s) ** -2) ** -0.5 == pytest.approx(z)
    assert z < z_v < 1.16 * z


@jax.jit
def contribution(vector, clip):
    sent = {"a": vector[None, :100], "b": vector[None, 100:]}
    return vectors.weighted_sum(sent, clip_factors(vectors.norms(sent), clip))


def true_norm(vector, clip):
    parts = contribution(np.float32(vector), np.float32(clip))
    return np.linalg.norm(np.concatenate([parts["a"], parts["b"]]).astype(float))


def test_contributions_stay_within_the_bound_at_every_scale():
    rng = np.random.default_rng(0)
    for _ in range(500):
        vector = rng.standard_cauchy(3000).clip(-1e4, 1e4) * 10 ** rng.uniform(-40, 34)
        clip = 10 ** rng.uniform(-12, 12)
        assert true_norm(vector, clip) <= clip


@pytest.mark.parametrize("small", [2e-4, 5e-5, 1e-5, 2e-6])
@pytest.mark.parametrize("large", [1, 64, 4096])
def test_small_values_cannot_hide_behind_large_ones(small, large):
    """Added one by one in float32, the small squares would all be lost."""
    vector = np.full(2**23, small)
    vector[100 : 100 + large] = 1
    assert 0.4999 < true_norm(vector, 0.5) <= 0.5
