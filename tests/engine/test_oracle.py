"""The engine against a plain NumPy round."""

import functools

import jax
import numpy as np
import pytest

import helpers
from fedjax_dp.engine import feeding, packing
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.shuffling import shuffled
from fedjax_dp.privacy import randomness
from oracles import fedavg

SIZES = [1, 1, 3, 4, 3, 4, 1, 9, 11, 13, 4, 3, 1, 30, 10, 4]
EPOCHS, BATCH, CAP, WIDTH = 2, 4, 14, 16
START = {
    "head/kernel": np.random.default_rng(1).normal(size=(WIDTH, 3)),
    "head/bias": np.array([0.1, 0.0, -0.3]),
}


@functools.cache
def orders(t, user, size):
    """The one thing that the oracle takes from the package: which examples come in which order."""
    key = jax.random.fold_in(randomness.as_key(randomness.key_data(0, "users", t)), user)
    ranked = [np.asarray(shuffled(key, epoch, size, 40))[:size] for epoch in range(EPOCHS)]
    assert all(sorted(order) == list(range(size)) for order in ranked)
    return ranked


def oracle_deltas(data, params, cohort, t, **rates):
    deltas = []
    for user in cohort.tolist():
        rows = data.rows[data.offsets[user] : data.offsets[user + 1]]
        x, y = data.x[rows], data.y[rows]
        if len(rows) > CAP:
            sample = packing.gather(data, np.array([[user]]), CAP, CAP, 0, t)
            x, y = sample.x[0, 0], sample.y[0, 0]
        deltas.append(fedavg.client_delta(params, x, y, orders(t, user, len(x)), BATCH, **rates))
    return deltas


@pytest.mark.parametrize(("devices", "lanes"), [(1, 3), (4, 2)])
@pytest.mark.parametrize("kind", [VmappedUsers, ResidentFeatures])
def test_rounds_without_privacy_weight_users_by_examples(devices, lanes, kind):
    data = helpers.client_data(SIZES, WIDTH)
    plan = helpers.plan_for(data, rounds=3, cohort_size=10)
    rates = {"learning_rate": 0.3, "proximal": 0.2, "clip_norm": 0.5}
    hyper = helpers.head_hyper(epochs=EPOCHS, **rates)
    stage = helpers.stage_for(
        helpers.head_computation(data, hyper), data, plan, devices, lanes, CAP, kind=kind
    )
    member = helpers.member(plan, hyper)

    params = START
    for t, step in enumerate(helpers.run_steps([stage], [member], START)):
        cohort = plan.cohort(0, t)
        deltas = oracle_deltas(data, params, cohort, t, **rates)
        params = fedavg.weighted_round(params, deltas, np.minimum(data.sizes[cohort], CAP))
        np.testing.assert_allclose(helpers.flat(step.state.params), helpers.flat(params), atol=2e-6)
        assert step.report.tally.users[0] == len(cohort)


@pytest.mark.parametrize(("devices", "lanes"), [(1, 16), (4, 1)])
@pytest.mark.parametrize("kind", [VmappedUsers, ResidentFeatures])
def test_clipped_rounds_of_two_members(devices, lanes, kind):
    data = helpers.client_data(SIZES, WIDTH)
    settings = [(0.3, 1.5, 0.2), (0.05, 0.3, 0.8)]  # Learning rate, first bound, quantile.
    members = [
        helpers.member(
            helpers.plan_for(data, 3, 10, z=0.0, clip=clip, clip_quantile=quantile),
            helpers.head_hyper(rate, epochs=EPOCHS),
        )
        for rate, clip, quantile in settings
    ]
    plan = members[0].plan
    computation = helpers.head_computation(data, members[0].hypers[0])
    stage = helpers.stage_for(computation, data, plan, devices, lanes, CAP, kind=kind)
    steps = helpers.run_steps([stage], members, START)

    for m, (rate, clip, quantile) in enumerate(settings):
        params, clipped = START, []
        for t, step in enumerate(steps):
            deltas = oracle_deltas(data, params, plan.cohort(0, t), t, learning_rate=rate)
            over = [fedavg.norm(delta) > clip for delta in deltas]
            clipped += over
            assert step.report.tally.clipped[m] == sum(over)
            params, clip = fedavg.clipped_round(params, deltas, clip, 10, quantile)
            found = helpers.flat(step.state.params, m)
            np.testing.assert_allclose(found, helpers.flat(params), atol=3e-5)
            assert step.state.clip[m] == pytest.approx(clip, rel=1e-5)
        assert 0 < np.mean(clipped) < 1


def test_a_single_step_matches():
    data = helpers.client_data([3, 4, 4], WIDTH)
    plan = helpers.plan_for(data)
    stage = helpers.stage_for(helpers.head_computation(data, helpers.head_hyper()), data, plan)
    (step,) = helpers.run_steps([stage], [helpers.member(plan, helpers.head_hyper())], START)
    # One full-batch step each, weighted by size, is one step on all the data.
    delta = fedavg.client_delta(START, data.x, data.y, [np.arange(11)], 11, 0.3)
    expected = helpers.flat(START) + helpers.flat(delta)
    np.testing.assert_allclose(helpers.flat(step.state.params), expected, atol=1e-6)


def test_epochs_and_users_are_shuffled_differently():
    assert len({tuple(order) for t in (0, 1) for u in (0, 1) for order in orders(t, u, 13)}) == 8


@pytest.mark.parametrize(
    ("lazily", "fits", "slots"),
    [
        (False, True, [4, 16]),
        (False, False, [4, 16]),
        (True, False, [4, 16]),
        (True, True, [4, 12, 16]),
    ],
    ids=["gram", "streamed gram", "streamed lazily", "lazily in the shapes of a stored run"],
)
def test_each_form_of_resident_features_matches(lazily, fits, slots, monkeypatch):
    data, hyper = helpers.client_data(SIZES, WIDTH), helpers.head_hyper(epochs=EPOCHS)
    plan, computation = helpers.plan_for(data, rounds=2), helpers.head_computation(data, hyper)
    computation = computation._replace(batching=computation.batching._replace(reads_lazily=lazily))
    stage = helpers.stage_for(computation, data, plan, 2, cap=CAP, kind=ResidentFeatures)
    stage = stage._replace(layout=tuple(packing.Shape(3, count) for count in slots))
    if not fits:
        monkeypatch.setattr(feeding, "table_room", lambda hardware: 0)

    params = START
    for t, step in enumerate(helpers.run_steps([stage], [helpers.member(plan, hyper)], START)):
        deltas = oracle_deltas(data, params, plan.cohort(0, t), t, learning_rate=0.3)
        params = fedavg.weighted_round(params, deltas, np.minimum(data.sizes, CAP))
        np.testing.assert_allclose(helpers.flat(step.state.params), helpers.flat(params), atol=2e-6)
