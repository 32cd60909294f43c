"""Users who send X'A, with the matrix itself in float64 as the oracle."""

import jax
import numpy as np
import pytest

from fedjax_dp.privacy import aggregators, vectors
from fedjax_dp.privacy.vectors import LowRank


@jax.jit
def clipped(x, a, clip):
    """Each user's norm, and each user's contribution as the engine would add it."""

    def one_user(x, a, clip):
        sent = {"kernel": LowRank(x[None], a[None], (x @ x.T)[None], np.array([len(x)]))}
        norm = vectors.norms(sent)
        return norm[0], vectors.weighted_sum(sent, aggregators.clip_factors(norm, clip))["kernel"]

    return jax.vmap(one_user)(x, a, clip)


def norms(matrices):
    return np.linalg.norm(np.asarray(matrices, float), axis=(1, 2))


def test_ordinary_users_lose_almost_nothing():
    rng = np.random.default_rng(0)
    x, a = np.float32(rng.random((20, 16, 512))), np.float32(rng.normal(size=(20, 16, 17)))
    exact = np.einsum("und,unk->udk", x.astype(float), a)
    norm, contributions = clipped(x, a, np.ones(20))
    assert (norm >= norms(exact)).all()
    assert (norm < 1.002 * norms(exact)).all()
    np.testing.assert_allclose(contributions, exact / np.asarray(norm)[:, None, None], atol=1e-5)


@pytest.mark.parametrize(("rows", "width"), [(2, 768), (16, 64), (100, 512)])
def test_near_duplicates_with_opposite_errors_stay_within_the_bound(rows, width):
    rng, users = np.random.default_rng(0), 200

    def scales(low, high):
        return 10 ** rng.uniform(low, high, (users, 1, 1))

    x = rng.random((users, 1, width)) + scales(-8, 0.5) * rng.normal(size=(users, rows, width))
    a = rng.normal(size=(users, 1, 3)) * (-1) ** np.arange(rows)[:, None]
    x, a = np.float32(x * scales(-30, 15)), np.float32(a * scales(-5, 25))
    exact = norms(np.einsum("und,unk->udk", x.astype(float), a))
    clip = np.float32(np.clip(exact / 10, aggregators.MIN_CLIP, aggregators.MAX_CLIP))
    found = norms(clipped(x, a, clip)[1])
    assert (found <= clip).all()
    assert (found > 0.9 * clip).any()


def test_a_user_whose_errors_are_nan_adds_nothing():
    x, a = np.ones((2, 2, 4), np.float32), np.ones((2, 2, 3), np.float32)
    a[0, 1, 2] = np.nan
    sent = {"kernel": LowRank(x, a, x @ x.swapaxes(1, 2), np.array([2, 2]))}
    total = vectors.weighted_sum(sent, aggregators.clip_factors(vectors.norms(sent), 99.0))
    np.testing.assert_array_equal(total["kernel"], np.full((4, 3), 2))
