import dataclasses
import json
import math

import dp_accounting
import numpy as np
import pyarrow
import pytest
from scipy import special, stats

import fedjax_dp
import helpers
from fedjax_dp import InputError, files, plan_privacy
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy.composition import Run, added, best_guess, composed, trade_off, with_starts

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
    return Guarantee.from_json(json.loads(files.to_json(found)))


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
    assert composed([own], [0]).to_row() == pytest.approx(own.as_executed.to_row())


def test_runs_that_share_their_cohorts_cost_more_than_independent_ones():
    runs = [claim(10), claim(10), claim(15)]
    apart, shared = (composed(runs, seeds).epsilon for seeds in ([0, None, None], [0, 0, 0]))
    assert apart == by_pld((0.1, 2, 35))
    assert shared == by_pld((0.1, 2 / math.sqrt(3), 10), (0.1, 2, 5))
    assert shared > 1.3 * apart


def counted(own, epsilon, draw=""):
    return dataclasses.replace(
        own, epsilon=own.epsilon + epsilon, count_epsilon=epsilon, count_id=draw
    )


@pytest.mark.parametrize(
    ("counts", "cost"),
    [
        ([(0.5, "a"), (0.5, "a"), (0.5, "a")], 0.5),
        ([(0.5, "a"), (0.5, "b"), (0.25, "c")], 1.25),
        ([(0.5, ""), (0.5, ""), (0.5, "a")], 1.5),  # Unnamed draws may all be different.
        ([(0.5, "a"), (0.0, "a"), (0.0, "")], 0.5),
    ],
)
def test_each_count_is_added_once(counts, cost):
    together = composed([counted(claim(), *count) for count in counts])
    assert together.count_epsilon == cost
    assert together.epsilon - cost == by_pld((0.1, 2, 30))


def test_only_runs_of_one_secret_and_one_start_share_their_cohorts():
    def run(secret, model, earlier=()):
        facts = {"secret_seed": True, "secret_id": secret, "earlier": earlier}
        return Run(dataclasses.replace(claim(), **facts), model, None)

    start = dataclasses.replace(run("a", "").claim, model="start")
    runs = [run("a", "1"), run("b", "2"), run("", "3"), run("", "4"), run("a", "5", (start,))]
    assert composed(*with_starts(runs)).epsilon == by_pld((0.1, 2**0.5, 10), (0.1, 2, 40))


def test_different_samplers_on_one_seed_take_no_credit_for_sampling():
    found = composed([claim(), claim(cohort_size=50)], [3, 3]).epsilon
    assert found == pytest.approx(dp_accounting.get_epsilon_gaussian(2 / math.sqrt(20), DELTA))


def test_the_weakest_terms_hold_for_the_whole():
    mixed = composed([claim(), claim(sampling="fixed")], [0, 1])
    assert mixed.adjacency == "zero_out"
    assert claim(sampling="fixed").epsilon < mixed.epsilon < math.inf
    rough = composed([claim(), claim(sampling="fixed_as_poisson")], [0, 1])
    assert rough.label == "approximate"
    bare = composed([claim(), claim(z=0)], [0, 1])
    assert (bare.epsilon, bare.label) == (math.inf, "none")


@pytest.mark.parametrize(("rounds", "z"), [(1, 0.6), (9, 4.0), (4, 50.0)])
def test_the_best_guess_against_gaussians(rounds, z):
    expected = stats.norm.cdf(math.sqrt(rounds) / z / 2)
    assert best_guess(claim(rounds, z, sampling="full")) == pytest.approx(expected)


def test_the_best_guess_against_sampled_rounds():
    one = 0.5 + 0.1 * (stats.norm.cdf(0.5 / 0.8) - 0.5)  # Sampling scales the total variation.
    assert one <= best_guess(claim(1, 0.8)) < one + 1e-4
    # The total variation is the mean of (1 - likelihood ratio)+ over outcomes without the user.
    x = 0.8 * np.random.default_rng(0).normal(size=(200_000, 20))
    ratio = np.prod(0.9 + 0.1 * np.exp((2 * x - 1) / (2 * 0.8**2)), axis=1)
    expected = (1 + np.maximum(1 - ratio, 0).mean()) / 2
    assert best_guess(claim(20, 0.8)) == pytest.approx(expected, abs=1.5e-3)


def test_the_best_guess_counts_the_start_and_the_run_as_executed():
    first, then = claim(3, sampling="full"), claim(6, sampling="full")
    chain = dataclasses.replace(then, earlier=(first,), composed=composed([first, then], [0, 1]))
    assert best_guess(chain) == pytest.approx(stats.norm.cdf(3 / 2 / 2))
    assert best_guess(claim(noise_cohort_size=200)) == pytest.approx(best_guess(claim(z=1.0)))
    assert best_guess(claim(z=0)) == 1


@pytest.mark.parametrize("name", ["laplace", "WeightedMean", "unnamed"])
def test_an_unknown_aggregator_is_not_taken_for_a_gaussian(name):
    known = claim()
    unknown = dataclasses.replace(known, stages=(known.stages[0] | {"aggregator": name},))
    with pytest.raises(InputError, match=f"aggregator .{name}. that this installation cannot"):
        composed([known, unknown], [0, 1])
    factor = math.exp(known.epsilon)
    assert best_guess(unknown) == pytest.approx((factor + DELTA) / (factor + 1))


def test_another_column_of_users_leaves_the_composed_epsilon_unproven(head_config, tmp_path):
    arrays = helpers.feature_arrays()
    table = {"x": list(arrays["train_x"]), "label": arrays["train_y"]}
    table |= {"patient": arrays["train_client"], "ward": arrays["train_client"] // 2}
    config, labels = head_config | {"data.path": "", "rounds": 1}, []
    for name, column in (("start", "patient"), ("same", "patient"), ("other", "ward")):
        start = "" if name == "start" else tmp_path / "start"
        changes = {"data.client_column": column, "data.input_column": "x", "model.start": start}
        privacy = fedjax_dp.train(config | changes, tmp_path / name, data=pyarrow.table(table))[
            "privacy"
        ]
        labels.append(privacy.get("composed", privacy)["guarantee"])
    assert labels == ["formal", "formal", "approximate"]


ALARMS = np.array([0, 1e-4, 1e-3, 0.01, 0.1, 0.3, 0.5, 0.9, 1])


@pytest.mark.parametrize(("rounds", "z"), [(1, 0.6), (9, 4.0), (4, 50.0), (400, 0.1)])
def test_the_trade_off_against_gaussians(rounds, z):
    expected = stats.norm.cdf(stats.norm.isf(ALARMS) - math.sqrt(rounds) / z)
    assert trade_off(claim(rounds, z, sampling="full"), ALARMS) == pytest.approx(expected)


@pytest.mark.parametrize(("count", "mu"), [(0.02, 0.3), (0.16, 1.5), (1.0, 0.5)])
def test_the_bounds_allow_for_the_counts_of_a_run_and_its_start(count, mu):
    """The best test has a threshold on the privacy loss: a Gaussian one, plus or minus `count`."""
    half = counted(claim(1, 2**0.5 / mu, sampling="full"), count / 2)
    one = counted(claim(2, 2**0.5 / mu, sampling="full"), count)
    chain = dataclasses.replace(half, earlier=(half,), composed=composed([half, half]))
    likelier, thresholds = special.expit(count), np.linspace(-15, 15, 200_001)
    above = [stats.norm.sf(thresholds - sign * count, -(mu**2) / 2, mu) for sign in (1, -1)]
    alarms = (1 - likelier) * above[0] + likelier * above[1]
    misses = alarms[::-1]  # By symmetry.
    exact, right = np.interp(ALARMS, alarms[::-1], misses[::-1]), 1 - (alarms + misses).min() / 2
    assert right > stats.norm.cdf(mu / 2)
    for own in (one, chain):
        assert right <= best_guess(own) <= right + count / 4
        bound = trade_off(own, ALARMS)
        assert (bound <= exact + 1e-9).all() and (bound >= exact * math.exp(-count) - 1e-6).all()


def test_the_trade_off_against_one_sampled_round():
    """A threshold is the best test between N(0, z^2) and its mixture with N(1, z^2)."""
    thresholds = np.linspace(-8, 8, 100_001)
    without = stats.norm.sf(thresholds / 0.8)
    missed = 1 - 0.9 * without - 0.1 * stats.norm.sf((thresholds - 1) / 0.8)
    adding = np.interp(ALARMS, without[::-1], missed[::-1])
    removing = np.interp(ALARMS, missed, without)
    best, found = np.minimum(adding, removing), trade_off(claim(1, 0.8), ALARMS)
    assert (found <= best + 1e-7).all()
    # Between these, the two directions' curves are joined by a line, which lies below both.
    ends = (ALARMS <= 0.1) | (ALARMS >= 0.9)
    assert found[ends] == pytest.approx(best[ends], abs=2e-4)


@pytest.mark.parametrize("sampling", ["poisson", "full", "fixed"])
def test_the_trade_off_and_the_best_guess_agree(sampling):
    own, alarms = claim(sampling=sampling), np.linspace(0, 1, 2001)
    right = 1 - (alarms + trade_off(own, alarms)) / 2
    assert best_guess(own) - 0.02 * (sampling == "fixed") - 1e-3 < right.max()
    assert right.max() < best_guess(own) + 1e-9
    assert not trade_off(claim(z=0, sampling=sampling), alarms).any()


@pytest.mark.parametrize(
    ("trusts", "common"),
    [
        (["local", "local"], "local"),
        (["local", "silo"], "silo"),
        (["distributed", "local"], "distributed"),
        (["silo", "distributed"], "central"),
        (["central", "silo"], "central"),
    ],
)
def test_runs_together_trust_whom_any_of_them_trusts(trusts, common):
    claims = [Guarantee(1.5, DELTA, "formal", "add_or_remove", trust) for trust in trusts]
    assert added(claims) == Guarantee(3, 2 * DELTA, "formal", "add_or_remove", common)
