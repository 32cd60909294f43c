"""Distributed and local noise, and users who drop out."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize, special, stats

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy import accounting, randomness, skellam, vectors
from fedjax_dp.privacy.composition import composed
from fedjax_dp.privacy.samplers import make_sampler

TURNS = {"privacy.sampling": "min_separation"}
ONE_SUM = {"rounds": 1, "privacy.sampling": "full", "privacy.clip": 2, "privacy.clip_quantile": 0}
ONE_SUM |= {"server.optimizer": "sgd", "server.learning_rate": 1}
SKELLAM_NOISE = jax.jit(skellam.skellam_noise, static_argnums=2)


def test_the_rotation_is_a_hadamard_transform_of_signed_coordinates():
    matrix = np.asarray(jax.vmap(skellam.rotated)(jnp.eye(256)[:130, :130]))
    signs = np.sign(matrix[:, 0])
    np.testing.assert_allclose(matrix, signs[:, None] * linalg.hadamard(256)[:130] / 16, atol=1e-6)
    assert abs(signs.mean()) < 0.3
    np.testing.assert_allclose(skellam.unrotated(matrix[5]), np.eye(256)[5], atol=1e-6)


def test_rounding_is_unbiased_and_never_passes_its_bound():
    vector = np.float32(np.random.default_rng(0).normal(size=64))
    keys, norm = jax.random.split(jax.random.key(0), 4000), float(np.linalg.norm(vector))
    draw = jax.jit(jax.vmap(skellam.rounded, (None, None, 0)))
    np.testing.assert_allclose(draw(vector, 99.0, keys).mean(axis=0), vector, atol=0.035)
    bound = skellam.rounded_bound(norm, 64)
    assert np.linalg.norm(draw(vector, 99.0, keys), axis=1).max() > bound
    lengths = np.linalg.norm(draw(vector, bound, keys), axis=1)
    assert norm / 2 < lengths.min() and lengths.max() <= bound
    assert not draw(vector, 1.0, keys).any() and not draw(vector * np.nan, bound, keys).any()


@pytest.mark.parametrize("bits", [2, 8, 16, 32])
def test_sums_wrap_as_integers_do(bits):
    total = np.random.default_rng(0).integers(-(2**31), 2**31, 100)
    expected = (total + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    np.testing.assert_array_equal(skellam.wrapped(np.int32(total), bits), expected)


@pytest.mark.parametrize("variance", [3.0, 4000.0, 4096.1, 1e7, skellam._LARGEST_NOISE**2])
def test_the_skellam_noise_has_its_variance_and_tails(variance):
    count = 2**21
    draws = np.asarray(SKELLAM_NOISE(randomness.noise_key(0), jnp.float32(variance), count), float)
    assert draws.var() == pytest.approx(variance, rel=0.004)
    assert np.mean(draws % 2) == pytest.approx(0.5, abs=0.004)  # No lattice of float32's.
    for deviations in (1, 3, 4):
        edge = math.floor(deviations * variance**0.5)
        exact = stats.skellam(variance / 2, variance / 2) if variance < 5000 else None
        beyond = 2 * (exact.sf(edge) if exact else stats.norm.sf((edge + 0.5) / variance**0.5))
        assert abs((np.abs(draws) > edge).sum() - count * beyond) < 4 * (count * beyond) ** 0.5


@pytest.mark.parametrize("z", [0.5, 1, 4])
def test_the_renyi_curve_bounds_that_of_the_exact_distribution(z):
    """At the least bound, where Skellam is least Gaussian: one shift, and 256 small ones."""
    variance, orders = (16 * z) ** 2, (2, 3, 5)
    k = np.arange(-int(12 * 16 * z) - 80, int(12 * 16 * z) + 80)
    claimed = accounting.renyi(accounting.Release(accounting.SkellamEvent(z), 1, z, 1), orders)
    for shift, coordinates in ((16, 1), (1, 256)):
        p, q = (np.log(special.ive(np.abs(k - s), variance)) for s in (0, shift))
        exact = [coordinates * special.logsumexp(a * p + (1 - a) * q) / (a - 1) for a in orders]
        assert (exact <= claimed).all() and (claimed < 1.3 * np.array(exact)).all()


@pytest.mark.parametrize("variance", [0.0, 0.3, 64.0, 4096.0])
def test_the_skellam_table_is_exact_far_into_its_tails(monkeypatch, variance):
    """Normal draws just inside and just outside each quantile give neighbouring integers."""
    k = np.arange(1, 640)
    beyond = special.ive(np.arange(1, 2000), variance)[::-1].cumsum()[::-1][: len(k)]
    k, edges = k[beyond > 1e-20], stats.norm.isf(beyond[beyond > 1e-20])
    draws = np.float32([0.01, *(edges - 2e-5), *(-edges - 2e-5)])
    monkeypatch.setattr(randomness, "gaussian", lambda key, count: jnp.tile(draws, 2))
    noise = jax.jit(lambda v: skellam.skellam_noise(None, v, len(draws)))(jnp.float32(variance))
    assert noise.tolist() == [int(variance == 4096), *(k - 1), *-k]


@pytest.mark.parametrize("variance", [4096.05, 4100, 6000, 50_000])
def test_noise_beyond_the_table_is_close_to_skellam_and_within_its_renyi_curve(variance):
    k = np.arange(-4000, 4001)
    rounded = -np.diff(stats.norm.sf(np.arange(4002) - 0.5, scale=(variance - 4096) ** 0.5))
    drawn = np.convolve(special.ive(np.abs(k), 4096), rounded[np.abs(k)], "same")
    assert np.abs(drawn - special.ive(np.abs(k), variance)).sum() / 2 < 2e-5
    z, orders = variance**0.5 / 16, (2, 8, 16)
    claimed = accounting.renyi(accounting.Release(accounting.SkellamEvent(z), 1, z, 1), orders)
    log_p = np.log(drawn[np.abs(k) < 12 * variance**0.5])
    for shift, coordinates in ((16, 1), (1, 256)):
        p, q = log_p[shift:], log_p[:-shift]
        exact = [coordinates * special.logsumexp(a * p + (1 - a) * q) / (a - 1) for a in orders]
        assert (exact <= claimed).all()


@pytest.fixture
def one_sum(head_config, tmp_path):
    """The model after this run is the mean of 60 users' vectors of 3,003 numbers."""
    path = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=1000))
    return head_config | ONE_SUM | {"data.path": path}


def trained(config, folder):
    return fedjax_dp.train(config, folder), helpers.flat(helpers.tensors(folder))


def test_distributed_epsilon_and_noise_are_those_of_the_paper(one_sum, tmp_path):
    config = one_sum | {"privacy.trust": "distributed", "client.learning_rate": 0}
    summary, noise = trained(config | {"client.dropout": 0.2}, tmp_path / "run")
    claim, (row,) = summary["privacy"], helpers.metrics(tmp_path / "run")
    (stage,) = claim["stages"]
    d, scale, d2 = (stage["skellam"][key] for key in ("length", "scale", "bound"))
    variance, a = (stage["noise_multiplier"] * d2) ** 2, np.arange(2, 17)
    assert d == 4096 and d2**2 == pytest.approx(scale**2 + d / 4 + scale + d**0.5 / 2)
    d1 = d2 * min(d**0.5, d2)
    excess = np.minimum(((2 * a - 1) * d2**2 + 6 * d1) / (4 * variance**2), 1.5 * d1 / variance)
    curve = a * d2**2 / (2 * variance) + excess
    epsilon = (curve + np.log1p(-1 / a) - np.log(claim["delta"] * a) / (a - 1)).min()
    assert epsilon <= claim["epsilon"] <= min(8, 1.04 * epsilon)
    assert (claim["trust"], claim["adjacency"], row["trust"]) == (
        "distributed",
        "zero_out",
        "distributed",
    )
    assert composed([Guarantee.from_json(claim)], [0]).epsilon == claim["epsilon"]

    fewest, arrived = stage["fewest_arrivals"], row["unprotected"]["cohort_size"]
    assert stats.binom.cdf(fewest - 1, 60, 0.8) < 1e-4 <= stats.binom.cdf(fewest, 60, 0.8)
    on_sum = (variance * arrived / fewest) ** 0.5 / scale
    assert noise.std() == pytest.approx(2 * on_sum / 48, rel=0.04)
    assert claim["noise_on_mean"] == pytest.approx(on_sum * (48 / arrived) ** 0.5 / 48)
    assert summary["communication"]["upload_bytes"] == 4096 * 2


def test_local_epsilon_and_noise_are_those_of_each_users_turns(one_sum, tmp_path):
    config = one_sum | TURNS | {"privacy.trust": "local", "client.learning_rate": 0, "rounds": 7}
    summary, noise = trained(config, tmp_path / "run")
    claim = summary["privacy"]
    z = claim["noise_multiplier"]
    mu = 2 * 3**0.5 / z  # Three turns, and two data sets' vectors are up to two bounds apart.

    def excess(e):
        delta = stats.norm.cdf(mu / 2 - e / mu) - np.exp(e) * stats.norm.cdf(-mu / 2 - e / mu)
        return delta - claim["delta"]

    assert claim["epsilon"] == pytest.approx(optimize.brentq(excess, 0, 20), rel=1e-6)
    assert (claim["trust"], claim["adjacency"]) == ("local", "replace")
    assert noise.std() == pytest.approx(2 * z * (7 * 20) ** 0.5 / 20, rel=0.04)
    assert composed([Guarantee.from_json(claim)], [0]).epsilon == claim["epsilon"]


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_pilot_has_the_noise_of_the_deployment(one_sum, tmp_path, trust):
    config = one_sum | {"privacy.trust": trust, "client.learning_rate": 0}
    summary, noise = trained(config | {"privacy.population": 240}, tmp_path / "run")
    z = summary["privacy"]["noise_multiplier"]
    assert noise.std() == pytest.approx(
        2 * z * (240**0.5 if trust == "local" else 1) / 240, rel=0.04
    )


def test_enough_bits_give_the_plain_sum_and_too_few_are_reported(one_sum, tmp_path, caplog):
    config = one_sum | {"privacy.noise_multiplier": 0, "privacy.clip_quantile": 0.5, "rounds": 2}
    _, plain = trained(config, tmp_path / "plain")
    config |= {"privacy.trust": "distributed", "engine.num_devices": 2}
    summary, found = trained(config, tmp_path / "16")
    assert np.linalg.norm(found - plain) < 2e-3 * np.linalg.norm(plain)
    clips = [helpers.metrics(tmp_path / name)[1]["clip"] for name in ("plain", "16")]
    assert clips[0] != 2 and clips[1] == pytest.approx(clips[0], rel=2e-3)
    assert summary["secure_aggregation"]["wrapped_share"] == 0 and "wrapped" not in caplog.text
    summary, _ = trained(config | {"privacy.bits": 4}, tmp_path / "4")
    assert summary["secure_aggregation"]["wrapped_share"] > 0.05 and "too few" in caplog.text


def test_a_round_with_too_few_users_releases_nothing_and_a_nan_harms_nobody():
    sampler = make_sampler("full", 3, 3)
    aggregator = skellam.Skellam(quantile=0.1).with_length(sampler, 0.0, 5).with_noise(sampler, 0.0)
    sent, key = jnp.array([[0.3] * 5, [np.nan] * 5, [1e30] * 5]), jax.random.key(0)

    @jax.jit
    def finish(sizes):
        keys = jax.random.split(key, 3)
        total = aggregator.clip_and_sum(1.0, sent, vectors.norms(sent), sizes, keys)
        return aggregator.noisy_mean(1.0, (), total, randomness.noise_key(0))

    whole, short = finish(np.array([1, 1, 1])), finish(np.array([1, 1, 0]))
    np.testing.assert_allclose(whole.vector, 0.1, atol=1e-3)
    assert not whole.withheld and whole.clip != 1
    assert short.withheld and short.clip == 1 and not short.vector.any()


def test_dropout_thins_cohorts_rescales_the_mean_and_earns_no_epsilon(one_sum, tmp_path):
    sampler = dataclasses.replace(make_sampler("fixed", 200, 100), dropout=0.3)
    sizes = [len(sampler.arriving(0, t)) for t in range(2000)]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((70, 21), rel=0.08)
    assert set(sampler.arriving(0, 0)) < set(sampler.draw(0, 0))

    config = one_sum | {"client.learning_rate": 0}
    usual, _ = trained(config, tmp_path / "all")
    summary, noise = trained(config | {"client.dropout": 0.5}, tmp_path / "half")
    z = summary["privacy"]["noise_multiplier"]
    assert (z, summary["privacy"]["epsilon"]) == tuple(
        usual["privacy"][key] for key in ("noise_multiplier", "epsilon")
    )
    assert noise.std() == pytest.approx(2 * z / 30, rel=0.04)
    assert 15 < helpers.metrics(tmp_path / "half")[0]["unprotected"]["cohort_size"] < 45


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"privacy.trust": "local"}, "sees who takes part"),
        ({"privacy.trust": "distributed", "privacy.sampling": "fixed"}, "sees who takes part"),
        ({"privacy.trust": "local", "algorithm": "whitened", "head.cohort_size": 9}, "sees who"),
        ({"privacy.trust": "distributed", "privacy.noise": "blt"} | TURNS, "trusts none"),
        (TURNS | {"privacy.trust": "distributed", "privacy.noise_multiplier": 1e9}, "too large"),
        (
            {"privacy.trust": "distributed", "privacy.sampling": "full"}
            | {"privacy.declared_population": 61},
            "true number, 60",
        ),
        ({"algorithm": "whitened", "head.cohort_size": 61}, "head.cohort_size is 61"),
    ],
)
def test_what_has_no_sound_accounting_is_refused(head_config, tmp_path, changes, reason):
    with pytest.raises(InputError, match=reason):
        fedjax_dp.train(head_config | changes, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        TURNS | {"privacy.trust": "distributed", "client.dropout": 0.1},
        TURNS | {"privacy.trust": "local", "algorithm": "mime_lite"},
        {"algorithm": "closed_form", "head.cohort_size": 20, "client.dropout": 0.1},
    ],
    ids=["distributed", "local mime_lite", "cohorts"],
)
def test_each_resumes_and_sweeps_on_several_devices(head_config, tmp_path, monkeypatch, changes):
    config = head_config | changes | {"checkpoint_every": 1, "engine.num_devices": 2}
    fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "cut", monkeypatch, after=5)
    fedjax_dp.train(config, tmp_path / "cut")
    assert helpers.results(tmp_path / "cut") == helpers.results(tmp_path / "whole")
    fedjax_dp.sweep(config | {"engine.num_devices": 1}, tmp_path / "s", {"privacy.epsilon": [4, 8]})
    (member,) = (tmp_path / "s").glob("epsilon=8*")
    alone, swept = (helpers.flat(helpers.tensors(each)) for each in (tmp_path / "whole", member))
    assert np.linalg.norm(swept - alone) < 0.02 * np.linalg.norm(alone)
