import json
import re

import dp_accounting
import pytest

from fedjax_dp import InputError, plan_privacy
from fedjax_dp.cli import main

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_the_cohort_and_the_population_that_reach_a_noise_level():
    question = {"rounds": 10, "epsilon": 2}
    answer = plan_privacy(population=1000, cohort_size=50, target_noise=0.009, **question)
    assert answer["noise_on_mean"] == answer["noise_multiplier"] / 50 > 0.009
    needed = answer["needed"]
    found = [
        (1000, needed["cohort_size"], 1),
        (needed["population"], needed["cohort_size_at_that_population"], 0.95),
    ]
    assert found[1][1] / found[1][0] == pytest.approx(0.05, rel=0.02)
    for population, cohort, shrink in found:
        enough = plan_privacy(population=population, cohort_size=cohort, **question)
        fewer = {"population": int(shrink * population), "cohort_size": int(0.95 * cohort)}
        assert enough["noise_on_mean"] <= 0.009 < plan_privacy(**fewer, **question)["noise_on_mean"]


def test_a_level_that_no_cohort_reaches(capsys):
    question = ["--population=100", "--cohort_size=100", "--rounds=1", "--target_noise=1e-4"]
    assert main(["privacy", *question, "--epsilon=1"]) == 0
    printed = capsys.readouterr().out
    assert "with this population: not possible" in printed
    assert "That is for privacy.declared_population=100" in printed
    with pytest.raises(InputError, match="finite epsilon"):
        plan_privacy(population=9, cohort_size=3, rounds=1, noise_multiplier=0, target_noise=1)


def test_a_simulated_cohort_shows_the_epsilon_of_the_executed_run(capsys):
    small = {"population": 500, "cohort_size": 20, "rounds": 50}
    answer = plan_privacy(**small, noise_cohort_size=100, noise_multiplier=3)
    executed = plan_privacy(**small, noise_multiplier=0.6)
    assert answer["executed"]["epsilon"] == pytest.approx(executed["epsilon"])
    assert executed["epsilon"] > 2 * answer["epsilon"]
    flags = [f"--{key}={value}" for key, value in small.items()]
    main(["privacy", *flags, "--noise_cohort_size=100", "--noise_multiplier=3"])
    assert "as executed: epsilon" in capsys.readouterr().out


def test_releases_of_everyone_share_the_total_as_gaussians_do():
    question = {"population": 500, "cohort_size": 500, "rounds": 3, "delta": 1e-6}
    answer = plan_privacy(**question, sampling="full", epsilon=8, releases=12)
    alone = dp_accounting.get_sigma_gaussian(8, 1e-6) * 12**0.5
    expected = dp_accounting.get_epsilon_gaussian(alone, 1e-6)
    assert 0.997 * expected < answer["epsilon"] <= expected
    assert 7.97 < answer["total"]["epsilon"] <= 8
    reverse = plan_privacy(**question, sampling="full", noise_multiplier=6, releases=12)
    assert reverse["total"]["epsilon"] == pytest.approx(dp_accounting.get_epsilon_gaussian(1, 1e-6))
    once = plan_privacy(**question, sampling="full", epsilon=8, releases=1)
    assert once["epsilon"] == once["total"]["epsilon"] == pytest.approx(8, rel=1e-3)


@pytest.mark.slow
def test_runs_with_the_printed_epsilon_keep_within_the_total(capsys):
    question = ["privacy", "--population=1000", "--cohort_size=100", "--rounds=10"]
    assert main([*question, "--epsilon=4", "--releases=12"]) == 0
    each = re.search(r"privacy: epsilon (\S+),", capsys.readouterr().out)[1]
    assert main([*question, f"--epsilon={each}", "--json"]) == 0
    run = json.loads(capsys.readouterr().out)
    noise = dp_accounting.GaussianDpEvent(run["noise_multiplier"])
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(0.1, noise), 12 * 10)
    assert 3.98 < accountant.get_epsilon(run["delta"]) <= 4


@pytest.mark.parametrize(
    "wrong", [{"releases": 0}, {"releases": 1.5}, {"releases": 2, "calibration": "published"}]
)
def test_releases_that_cannot_be_planned(wrong):
    with pytest.raises(InputError, match="releases"):
        plan_privacy(population=100, cohort_size=10, rounds=1, epsilon=1, **wrong)
