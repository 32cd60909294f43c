"""The noisy count of the users, against the two-sided geometric distribution."""

import numpy as np
import pytest
from scipy import stats

from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.privacy.calibration import delta_for
from fedjax_dp.privacy.count import count_epsilon, draw_count


def noise(users=1000, epsilon=0.5, context=None, draws=4000):
    counts = [draw_count(users, epsilon, secret, context).users for secret in range(draws)]
    return np.array(counts) - users


@pytest.mark.parametrize("epsilon", [0.16, 1.0])
def test_the_noise_is_two_sided_geometric(epsilon):
    edges = np.unique(np.round(np.arange(-3, 4) / epsilon))
    observed = np.bincount(np.searchsorted(edges, noise(epsilon=epsilon)))
    expected = np.diff([0, *stats.dlaplace.cdf(edges, epsilon), 1]) * observed.sum()
    assert stats.chisquare(observed, expected).pvalue > 0.001


@pytest.mark.parametrize("other", [{"users": 1001}, {"epsilon": 0.6}, {"context": "other data"}])
def test_two_counts_under_one_secret_share_no_draw(other):
    assert abs(np.corrcoef(noise(draws=1000), noise(draws=1000, **other))[0, 1]) < 0.1


def test_a_count_is_at_least_one():
    assert (noise(users=2, epsilon=0.02, draws=100) + 2).min() == 1


@pytest.mark.parametrize(
    ("privacy", "cost"),
    [
        ({"epsilon": 2}, 0.04),
        ({"epsilon": np.inf}, 0),
        ({"epsilon": np.inf, "noise_multiplier": 1}, 0.16),
        ({"noise_multiplier": 0}, 0),
    ],
)
def test_what_a_count_costs(privacy, cost):
    assert count_epsilon(PrivacyConfig(**privacy)) == pytest.approx(cost)


@pytest.mark.parametrize(
    ("users", "privacy", "delta"),
    [
        (5, {}, 1e-5),
        (10**6, {}, 10**-6.6),
        (500, {"paper_delta": True}, 500**-1.1),
        (500, {"paper_delta": True, "delta": 1e-3}, 1e-3),
    ],
)
def test_the_default_delta(users, privacy, delta):
    assert delta_for(PrivacyConfig(**privacy), users) == pytest.approx(delta)
