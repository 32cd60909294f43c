import math
import tracemalloc

import dp_accounting
import numpy as np
import pytest
from scipy import optimize, stats

import helpers
from fedjax_dp import InputError, plan_privacy
from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.calibration import make_plan
from fedjax_dp.privacy.samplers import make_sampler


def analytic_epsilon(sigma, delta):
    """Balle and Wang (2018), for a sensitivity of 1."""

    def excess(epsilon):
        a, b = 1 / (2 * sigma), epsilon * sigma
        return stats.norm.cdf(a - b) - math.exp(epsilon) * stats.norm.cdf(-a - b) - delta

    return optimize.brentq(excess, 0, 300)


@pytest.mark.parametrize(
    ("population", "cohort_size", "rounds", "epsilon", "expected"),
    [(500, 100, 500, 8, 2.254), (3400, 100, 500, 8, 0.699), (41131, 5000, 5000, 2, 17.36)],
)
def test_the_papers_settings(population, cohort_size, rounds, epsilon, expected):
    answer = plan_privacy(
        population=population,
        cohort_size=cohort_size,
        rounds=rounds,
        epsilon=epsilon,
        paper_delta=True,
    )
    assert answer["noise_multiplier"] == pytest.approx(expected, rel=0.003)
    assert answer["delta"] == population**-1.1
    assert 0.998 * epsilon < answer["epsilon"] <= epsilon
    # Checked from the summary alone, with the accountant's own fine default grid.
    (stage,) = answer["stages"]
    noise = dp_accounting.GaussianDpEvent(stage["noise_multiplier"])
    event = dp_accounting.PoissonSampledDpEvent(stage["sampling_rate"], noise)
    other = dp_accounting.pld.PLDAccountant().compose(event, stage["rounds"])
    assert other.get_epsilon(answer["delta"]) == pytest.approx(answer["epsilon"], rel=1e-3)
    assert other.get_epsilon(answer["delta"]) <= epsilon


@pytest.mark.parametrize(("sampling", "sensitivity"), [("poisson", 1), ("full", 1), ("fixed", 2)])
def test_everyone_in_every_round_is_the_analytic_gaussian(sampling, sensitivity):
    answer = plan_privacy(
        population=50, cohort_size=50, rounds=4, noise_multiplier=3, delta=1e-5, sampling=sampling
    )
    assert answer["epsilon"] == pytest.approx(analytic_epsilon(3 / 2 / sensitivity, 1e-5))


def test_fixed_cohorts_have_twice_the_sensitivity_in_the_rdp_accountant_too():
    question = {"population": 1000, "cohort_size": 20, "rounds": 300, "delta": 1e-5}
    found = plan_privacy(**question, noise_multiplier=3, sampling="fixed")["epsilon"]
    event = dp_accounting.SampledWithoutReplacementDpEvent(
        1000, 20, dp_accounting.GaussianDpEvent(1.5)
    )
    rdp = dp_accounting.rdp.RdpAccountant(
        range(2, 33), dp_accounting.NeighboringRelation.REPLACE_ONE
    )
    expected = rdp.compose(event, 300).get_epsilon(1e-5)
    assert found == pytest.approx(expected, rel=0.01)


def test_one_subsampled_round_matches_the_amplification_formula():
    rate, delta = 0.1, 1e-6
    expected = math.log1p(rate * math.expm1(analytic_epsilon(0.8, delta / rate)))
    found = accounting.epsilon(
        (make_sampler("poisson", 100, 10).release(1, 0.8),), delta, "add_or_remove"
    )
    assert expected <= found < 1.002 * expected


def contour_delta(rate, rounds, z, epsilon):
    """Delta for removing a user, by inverting the privacy loss's moment generating function."""
    u = np.linspace(-14, 20, 1361)
    weights = stats.norm.pdf(u) / stats.norm.pdf(u).sum()
    loss = np.log1p(rate * np.expm1(u / z - 0.5 / z**2))

    def log_integrand(t):
        moment = 1 + np.expm1(np.multiply.outer(t + 1, loss)) @ weights
        return rounds * np.log(moment) - epsilon * t - np.log(t * (t + 1))

    spread = rate * math.sqrt(rounds * math.expm1(z**-2))
    saddle = optimize.minimize_scalar(log_integrand, bounds=(0.1 / spread, 12 / spread)).x
    heights, step = np.linspace(-12 / spread, 12 / spread, 241, retstep=True)
    return np.exp(log_integrand(saddle + 1j * heights)).real.sum() * step / (2 * math.pi)


@pytest.mark.parametrize(
    ("rate", "rounds", "z", "delta", "tightness"),
    [
        (0.2, 500, 2.254, 1e-3, 0.99),
        (0.1, 1000, 10, 1e-8, 0.99),
        (0.1, 400, 5, 1e-12, 0.5),
        (0.01, 100_000, 5, 3e-10, 0.5),
        (0.1, 100_000, 30, 1e-12, 0.01),  # Rounding alone would put this one at 1.9.
    ],
)
def test_epsilon_is_an_upper_bound_even_at_a_tiny_delta(rate, rounds, z, delta, tightness):
    releases = (make_sampler("poisson", 1000, round(1000 * rate)).release(rounds, z),)
    epsilon = accounting.epsilon(releases, delta, "add_or_remove")
    assert tightness < contour_delta(rate, rounds, z, epsilon) / delta <= 1


def test_enormous_noise_has_an_answer():
    question = {"population": 1000, "cohort_size": 100, "rounds": 100, "delta": 1e-12}
    assert plan_privacy(**question, noise_multiplier=1e9, sampling="fixed")["epsilon"] < 1e-6


@pytest.mark.parametrize("epsilon", [0.01, 2, 100])
@pytest.mark.parametrize("cohort_size", [1, 100_000])
@pytest.mark.slow
def test_extreme_budgets_and_rates(epsilon, cohort_size):
    tracemalloc.start()
    answer = plan_privacy(population=100_000, cohort_size=cohort_size, rounds=1000, epsilon=epsilon)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**29
    assert 0.95 * epsilon < answer["epsilon"] <= epsilon


def test_zero_noise_gives_no_guarantee():
    answer = plan_privacy(population=100, cohort_size=10, rounds=5, noise_multiplier=0)
    assert (answer["epsilon"], answer["guarantee"]) == (math.inf, "none")


@pytest.mark.parametrize(
    "wrong",
    [
        {"epsilon": math.nan},
        {"epsilon": -1},
        {"epsilon": 0},
        {"noise_multiplier": -1, "epsilon": None},
        {"noise_multiplier": math.nan, "epsilon": None},
        {"noise_multiplier": 1},
        {"delta": 0},
        {"delta": 1},
        {"delta": math.nan},
        {"rounds": 0},
        {"population": -5},
        {"cohort_size": 101},
        {"noise_cohort_size": 5},
        {"noise_cohort_size": 101},
        {"sampling": "uniform"},
    ],
)
def test_impossible_questions_are_refused_by_name(wrong):
    question = {"population": 100, "cohort_size": 10, "rounds": 5, "epsilon": 1}
    with pytest.raises(InputError, match=next(iter(wrong))):
        plan_privacy(**question | wrong)


@pytest.mark.parametrize(
    ("extra", "guarantee", "adjacency"),
    [
        ({}, "formal", "add_or_remove"),
        ({"sampling": "full"}, "formal", "add_or_remove"),
        ({"sampling": "fixed"}, "formal", "replace"),
        ({"sampling": "fixed_as_poisson"}, "approximate", "add_or_remove"),
        ({"noise_cohort_size": 50}, "simulated", "add_or_remove"),
        ({"noise_cohort_size": 10}, "formal", "add_or_remove"),
        ({"sampling": "fixed_as_poisson", "noise_cohort_size": 50}, "simulated", "add_or_remove"),
    ],
)
def test_each_guarantee_is_labelled(extra, guarantee, adjacency):
    answer = plan_privacy(population=100, cohort_size=10, rounds=5, noise_multiplier=2, **extra)
    assert (answer["guarantee"], answer["adjacency"]) == (guarantee, adjacency)
    assert guarantee in Guarantee.from_json(answer).one_line


def test_a_printed_epsilon_is_rounded_up():
    answer = plan_privacy(population=100, cohort_size=10, rounds=5, noise_multiplier=2)
    assert Guarantee.from_json(answer | {"epsilon": 1.00001}).one_line.startswith("epsilon 1.001 ")


def test_stages_compose_and_share_the_budget():
    stages = [
        helpers.stage_plan(500, 1, 500, share=0.1),
        helpers.stage_plan(500, 1, 500, share=0.9),
    ]
    plan = make_plan(stages, PrivacyConfig(8.0))
    inverse = np.array([stage.noise_multiplier**-2 for stage in plan.stages])
    assert inverse[0] / inverse.sum() == pytest.approx(0.1)
    assert analytic_epsilon(inverse.sum() ** -0.5, plan.delta) == pytest.approx(8, rel=1e-3)


def test_every_round_has_an_upper_bound_on_its_epsilon():
    plan = make_plan([helpers.stage_plan(200, 45, 20)], PrivacyConfig(4.0))
    logged = [plan.epsilon_after(t) for t in range(1, 46)]
    for t in (1, 2, 17, 30, 44):
        exact = accounting.epsilon(plan.releases(t), plan.delta, plan.adjacency)
        assert exact <= logged[t - 1] < 1.3 * exact
    assert logged == sorted(logged)
    assert logged[-1] == plan.epsilon <= 4


def test_a_stage_of_few_users_leaves_the_others_their_share():
    stages = [
        helpers.stage_plan(40_000, 4, 40_000, share=0.8),
        helpers.stage_plan(40_000, 100, 100, share=0.2),
    ]
    plan = make_plan(stages, PrivacyConfig(8.0))
    assert 7.99 < plan.epsilon <= 8
    alone = dp_accounting.get_sigma_gaussian(8, plan.delta)
    assert 0.75 < 4 * (alone / plan.stages[0].noise_multiplier) ** 2 < 1


def test_other_noise_is_not_accounted_as_gaussian():
    release = accounting.Release(dp_accounting.LaplaceDpEvent(10.0), 1, 10.0, 1.0)
    assert 0.1 <= accounting.epsilon((release,), 1e-12, "add_or_remove") < 0.12
