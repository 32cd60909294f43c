"""ChaCha20 for noise on the device, and SHAKE-256 for cohorts on the host."""

import collections
import hashlib

import jax
import numpy as np
import pytest
from scipy import stats

import fedjax_dp
import helpers
from fedjax_dp.privacy import randomness, samplers

SEED = 2**255 + 1
KEY = randomness.noise_key(SEED, "noise")
# RFC 8439, appendix A.1, vectors 1 to 4: the key, the block's number and its 64 bytes.
RFC_BLOCKS = [
    (
        bytes(32),
        0,
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
        "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586",
    ),
    (
        bytes(32),
        1,
        "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
        "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f",
    ),
    (
        bytes(31) + b"\x01",
        1,
        "3aeb5224ecf849929b9d828db1ced4dd832025e8018b8160b82284f3c949aa5a"
        "8eca00bbb4a73bdad192b5c42f73f2fd4e273644c8b36125a64addeb006c13a0",
    ),
    (
        b"\x00\xff" + bytes(30),
        2,
        "72d54dfbf12ec44b362692df94137f328fea8da73990265ec1bbbea1ae9af0ca"
        "13b25aa26cb4a648cb9b9d1be65b2c0924a66c54d545ec1b7374f4872e99f096",
    ),
]


def test_the_stream_is_that_of_rfc_8439():
    blocks = jax.jit(randomness.chacha20)
    for key, number, expected in RFC_BLOCKS:
        words = blocks(np.frombuffer(key, "<u4"), np.uint32([7, number]))
        assert np.asarray(words, "<u4")[:, 1].tobytes().hex() == expected


def test_each_draw_has_two_words_of_its_own_whatever_the_tiles():
    words = np.asarray(jax.jit(randomness.chacha20)(KEY, np.arange(2501, dtype="u4"))).T.ravel()
    high, low = words.reshape(-1, 2)[:20_001].T
    tail = ((high >> 1) + (low + 0.5) / 2**32) / 2**32
    expected = np.where(high & 1, 1, -1) * stats.norm.ppf(tail)
    np.testing.assert_allclose(randomness.gaussian(KEY, 20_001), expected, atol=2e-6)
    with jax.enable_x64():
        np.testing.assert_allclose(randomness.gaussian(KEY, 9, float), expected[:9], atol=1e-14)


@pytest.mark.parametrize(("devices", "count"), [(1, 3), (4, 3), (3, 40_001)])
def test_devices_that_share_a_key_all_get_the_noise_of_one(devices, count):
    def draw(key):
        return randomness.gaussian(randomness.SharedKey(key, "devices"), count)

    shared = jax.pmap(draw, "devices", devices=helpers.hardware(devices).devices)
    alone = np.tile(randomness.gaussian(KEY, count), (devices, 1))
    np.testing.assert_array_equal(shared(np.tile(KEY, (devices, 1))), alone)


def test_the_noise_is_gaussian_and_every_word_of_its_key_counts():
    keys = np.vstack([KEY, KEY ^ np.eye(8, dtype=np.uint32)])
    noise = np.asarray(jax.vmap(lambda key: randomness.gaussian(key, 20_001))(keys))
    assert KEY.nbytes == 32 and stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(noise) - np.eye(9)).max() < 0.03
    np.testing.assert_allclose(noise[0], randomness.gaussian(KEY, 20_001), atol=1e-6)


def test_the_noise_reaches_nine_deviations():
    high, low = np.uint32([[0, 1, 0, 2**32 - 1, 2**20], [0, 0, 2**31, 2**32 - 1, 0]])
    expected = stats.norm.ppf([2.0**-65, 2.0**-65, 2.0**-33, 0.5, 2.0**-13]) * [-1, 1, -1, 1, -1]
    draws = jax.jit(randomness.gaussian_from_tail)(randomness.tail_from_bits(high, low))
    np.testing.assert_allclose(draws, expected, atol=1e-5)
    assert draws[0] > 9


def test_the_hosts_draws_are_shake_256_and_never_repeat():
    generator = randomness.Generator(b"key")
    words = np.frombuffer(hashlib.shake_256(b"key" + bytes(8)).digest(40), "<u8")
    assert generator.random(5).tolist() == [(int(word) >> 11) / 2**53 for word in words]
    assert len({generator.random(1)[0] for _ in range(50)}) == 50


@pytest.mark.parametrize("rate", [0, 0.3, 7, 5000])
def test_poisson_draws_have_their_distribution(rate):
    draws = randomness.generator(SEED).poisson(rate, 10_000)
    points = stats.poisson.ppf([0.001, 0.1, 0.5, 0.9, 0.999], rate)
    expected, seen = stats.poisson.cdf(points, rate), (draws[:, None] <= points).mean(axis=0)
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / len(draws))).all()


@pytest.mark.parametrize(("name", "spread"), [("poisson", 4.8**0.5), ("fixed", 0)])
def test_every_user_is_drawn_at_the_rate(name, spread):
    cohorts = [samplers.make_sampler(name, 30, 6).draw(SEED, t) for t in range(3000)]
    assert all((np.diff(cohort) > 0).all() for cohort in cohorts)
    np.testing.assert_allclose(np.bincount(np.concatenate(cohorts)) / 3000, 0.2, atol=0.03)
    assert np.std([len(cohort) for cohort in cohorts]) == pytest.approx(spread, abs=0.1)


@pytest.mark.parametrize("n", [4, 8])
def test_every_ordered_subset_is_equally_likely(n):
    generator = randomness.generator(SEED)
    counts = collections.Counter(tuple(generator.subset(n, 2)) for _ in range(4000))
    assert len(counts) == n * (n - 1) and stats.chisquare(list(counts.values())).pvalue > 0.01


def test_coins_are_tossed_to_the_end_however_many_are_heads(monkeypatch):
    generator = randomness.generator(SEED)
    monkeypatch.setattr(generator, "random", np.zeros)
    assert generator.heads(100, 0.01).tolist() == list(range(100))


@pytest.mark.parametrize("name", ["poisson", "fixed"])
def test_a_cohort_takes_no_memory_for_the_population(name):
    cohort = samplers.make_sampler(name, 10**12, 1000).draw(SEED, 0)
    assert 900 < len(cohort) < 1100 and stats.kstest(cohort / 10**12, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    "changes",
    [
        {"client.dropout": 0.1},
        pytest.param(
            {"privacy.trust": "distributed", "privacy.sampling": "min_separation"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_uses_no_other_generator_and_resumes_exactly(
    head_config, tmp_path, monkeypatch, changes
):
    config = head_config | {"privacy.secret_seed": True, "checkpoint_every": 2} | changes
    monkeypatch.setattr("secrets.randbits", lambda bits: 2**255 + 171)
    monkeypatch.setattr(np.random, "default_rng", None)
    monkeypatch.setattr(jax.random, "bits", None)  # Users of one batch shuffle nothing.
    fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 3)
    fedjax_dp.train(config, tmp_path / "run")
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")
