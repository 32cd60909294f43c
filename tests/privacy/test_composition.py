import json
import math

import dp_accounting
import pytest

from fedjax_dp import files, plan_privacy
from fedjax_dp.privacy.composition import composed

DELTA = 1e-5


def claim(rounds=10, z=2.0, cohort_size=100, **more):
    found = plan_privacy(
        population=1000,
        cohort_size=cohort_size,
        rounds=rounds,
        noise_multiplier=z,
        delta=DELTA,
        **more,
    )
    return json.loads(files.to_json(found))


def by_pld(*parts):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for rate, z, rounds in parts:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
        accountant.compose(event, rounds)
    return pytest.approx(accountant.get_epsilon(DELTA), rel=5e-3)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"sampling": "full"},
        {"sampling": "fixed"},
        {"sampling": "min_separation"},
        {"noise_cohort_size": 200},
    ],
)
def test_one_run_costs_its_own_executed_epsilon(more):
    own = claim(**more)
    own, found = own.get("executed", own), composed([own], [0])
    assert found == {key: pytest.approx(own[key]) for key in found}


def test_runs_that_share_their_cohorts_cost_more_than_independent_ones():
    runs = [claim(10), claim(10), claim(15)]
    apart, shared = (composed(runs, seeds)["epsilon"] for seeds in ([0, None, None], [0, 0, 0]))
    assert apart == by_pld((0.1, 2, 35))
    assert shared == by_pld((0.1, 2 / math.sqrt(3), 10), (0.1, 2, 5))
    assert shared > 1.3 * apart


def test_different_samplers_on_one_seed_take_no_credit_for_sampling():
    found = composed([claim(), claim(cohort_size=50)], [3, 3])["epsilon"]
    assert found == pytest.approx(dp_accounting.get_epsilon_gaussian(2 / math.sqrt(20), DELTA))


def test_the_weakest_terms_hold_for_the_whole():
    mixed = composed([claim(), claim(sampling="fixed")], [0, 1])
    assert mixed["adjacency"] == "zero_out"
    assert claim(sampling="fixed")["epsilon"] < mixed["epsilon"] < math.inf
    rough = composed([claim(), claim(sampling="fixed_as_poisson")], [0, 1])
    assert rough["guarantee"] == "approximate"
    bare = composed([claim(), claim(z=0)], [0, 1])
    assert (bare["epsilon"], bare["guarantee"]) == (math.inf, "none")
