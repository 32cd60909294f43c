"""The noise and the clipping as the engine really applies them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import helpers
from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.engine.computation import Batching, Computation
from fedjax_dp.models.tuning import linear_head
from fedjax_dp.privacy.calibration import make_plan

WIDE = {"a": np.zeros(20_000), "b": np.zeros(20_000)}


def probe(vector):
    """A computation whose parameters become the released mean of `vector(params, user)`."""
    return Computation(
        batching=Batching(batch_size=4),
        client=lambda frozen, params, hyper, user: (vector(params, user), jnp.float32(0)),
        update=lambda params, state, hyper, mean: (mean, state),
    )


SILENT = probe(lambda params, user: jax.tree.map(jnp.zeros_like, params))
FIRST_ROW = probe(lambda params, user: {"a": user.x[0]})


def released(computation, data, plan, params, devices=1, names=("",), lanes=4):
    stage = helpers.stage_for(computation, data, plan, devices, lanes)
    members = [helpers.member(plan, fingerprint=name) for name in names]
    return helpers.run_steps([stage], members, params)


def users_with(vectors):
    data = helpers.client_data([1] * len(vectors))
    return dataclasses.replace(data, x=np.float32(vectors), rows=np.arange(len(vectors)))


@pytest.mark.parametrize("devices", [1, 4])
def test_noise_has_the_accounted_scale_and_is_independent(devices):
    data = helpers.client_data([1] * 50)
    plan = helpers.plan_for(data, rounds=3, cohort_size=10, z=1.5, clip=0.4)
    steps = released(SILENT, data, plan, WIDE, devices, names=("one", "two"))
    assert {step.report.tally.users[0] for step in steps} != {10}
    draws = np.array([s.state.params[leaf][m] for s in steps for leaf in "ab" for m in (0, 1)])
    np.testing.assert_allclose(draws.std(axis=1), 1.5 * 0.4 / 10, rtol=0.02)
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.03


def test_noise_does_not_depend_on_devices_or_blocks():
    data = helpers.client_data([1] * 9)
    plan = helpers.plan_for(data, cohort_size=5, z=1.0)
    (one,), (four,) = (released(SILENT, data, plan, WIDE, d, lanes=d) for d in (1, 4))
    np.testing.assert_allclose(
        helpers.flat(one.state.params), helpers.flat(four.state.params), 1e-6
    )


def test_a_simulated_cohort_has_the_large_cohorts_noise():
    data = helpers.client_data([1] * 200)
    plan = helpers.plan_for(data, cohort_size=5, z=2.0, noise_cohort_size=100)
    (step,) = released(SILENT, data, plan, WIDE)
    assert helpers.flat(step.state.params).std() == pytest.approx(2.0 / 100, rel=0.02)


def test_an_empty_cohort_is_a_noise_only_step_that_is_accounted():
    data = helpers.client_data([1] * 50)
    plan = helpers.plan_for(data, rounds=4, cohort_size=1, z=1.0)
    seed = next(seed for seed in range(99) if not len(plan.cohort(seed, 1)))
    stage = helpers.stage_for(SILENT, data, plan)
    steps = helpers.run_steps([stage], [helpers.member(plan)], WIDE, seed)
    empty = [t for t, step in enumerate(steps) if step.report.tally.users[0] == 0]
    assert empty
    for t in empty:
        assert helpers.flat(steps[t].state.params).std() == pytest.approx(1.0, rel=0.02)
        assert steps[t].state.round[0] == t + 1
        assert plan.epsilon_after(t + 1) > (plan.epsilon_after(t) if t else 0)


@pytest.mark.parametrize("first_clip", [0.003, 30.0])
def test_the_bound_converges_to_its_quantile(first_clip):
    lengths = np.exp(np.random.default_rng(0).normal(size=400))
    data = users_with(lengths[:, None])
    plan = helpers.plan_for(data, 400, 200, z=1.0, clip=first_clip, clip_quantile=0.1)
    steps = released(FIRST_ROW, data, plan, {"a": np.zeros(1)}, lanes=400)
    late = np.mean([(lengths <= step.state.clip[0]).mean() for step in steps[-40:]])
    assert late == pytest.approx(0.1, abs=0.025)


def test_adaptive_noise_uses_the_bound_that_clipped_and_pays_for_the_votes():
    data = helpers.client_data([1] * 20)
    plan = helpers.plan_for(data, 3, z=3.0, clip_quantile=0.1, clip_learning_rate=2.0)
    steps = released(SILENT, data, plan, WIDE)
    assert steps[0].state.clip[0] < 0.5 * steps[0].report.clip[0]
    for step in steps:
        z_v = helpers.flat(step.state.params).std() * 20 / step.report.clip[0]
        assert z_v == pytest.approx((3.0**-2 - 6.0**-2) ** -0.5, rel=0.015)


def test_the_votes_get_their_noise():
    data = users_with(np.repeat([[1e-9], [1e9]], 100, axis=0))  # The true share within is 1/2.
    plan = helpers.plan_for(data, 600, z=1.0, clip_quantile=0.5)
    steps = released(FIRST_ROW, data, plan, {"a": np.zeros(1)}, lanes=200)
    vote_noise = np.diff(np.log([step.state.clip[0] for step in steps])) / -0.2 * 200
    assert vote_noise.std() == pytest.approx(200 / 20, rel=0.1)
    others = [step.state.params["a"][0, 0] / step.report.clip[0] for step in steps[1:]]
    assert abs(np.corrcoef(vote_noise, others)[0, 1]) < 0.15


@pytest.mark.parametrize("noise", [0.0, None])
def test_non_finite_users_count_as_zero_and_are_counted(noise):
    data = users_with([[0, 0], [np.nan, 1], [1, np.inf], [3e38, 3e38], [0.3, 0.4]])
    (step,) = released(FIRST_ROW, data, helpers.plan_for(data, z=noise), {"a": np.zeros(2)})
    divisor = 2 if noise is None else 5
    np.testing.assert_allclose(step.state.params["a"][0] * divisor, [0.3, 0.4], rtol=1e-6)
    assert (step.report.tally.users[0], step.report.tally.dropped[0]) == (5, 3)


def test_no_user_moves_the_sum_by_more_than_the_bound():
    """Near-duplicates with different labels, huge values, and many examples."""
    rng = np.random.default_rng(0)
    base = rng.normal(size=64)
    users = [
        scale * (base + 1e-6 * rng.normal(size=(8, 64))) for scale in 10.0 ** np.arange(-2, 30)
    ]
    data = helpers.client_data([8] * len(users), 64)
    x, y = np.float32(np.concatenate(users)), np.arange(len(data.y), dtype=np.int32) % 2
    data = dataclasses.replace(data, x=x, y=y, rows=np.arange(len(x)))
    plan = helpers.plan_for(data, 150, 1, z=0.0, clip=1e-3, sampling="fixed")
    hyper = helpers.head_hyper(epochs=3)
    training = helpers.head_computation(data, hyper)
    keep_mean = training._replace(
        init=lambda params, hyper: params, update=lambda params, state, hyper, mean: (params, mean)
    )
    stage = helpers.stage_for(keep_mean, data, plan)
    member = helpers.member(plan, hyper)
    steps = helpers.run_steps([stage], [member], linear_head(64, 3).params)
    norms = [np.linalg.norm(helpers.flat(step.state.server).astype(float)) for step in steps]
    assert 0.999e-3 < max(norms) <= 1e-3
    assert min(norms) == 0  # Those that overflowed.


def test_stages_run_in_order_under_one_budget():
    data = users_with(np.full((30, 2), 0.5))
    stages = [helpers.stage_plan(30, 1, 30, share=1), helpers.stage_plan(30, 2, 30, share=4)]
    plan = make_plan(stages, PrivacyConfig(50.0))
    echo = probe(lambda params, user: jax.tree.map(jnp.negative, params))
    parts = [helpers.stage_for(computation, data, plan) for computation in (FIRST_ROW, echo)]
    steps = helpers.run_steps(parts, [helpers.member(plan)], {"a": np.zeros(2)})
    found = [step.state.params["a"][0, 0] for step in steps]
    np.testing.assert_allclose(found, [0.5, -0.5, 0.5], atol=0.06)
    assert [step.state.round[0] for step in steps] == [1, 2, 3]


def test_compilations_stay_bounded_under_poisson_sampling():
    traces = []

    def vector(params, user):
        traces.append(user.x.shape)
        return params

    data = helpers.client_data([1, 2, 3, 4, 7] * 20)
    plan = helpers.plan_for(data, rounds=60, cohort_size=20, z=1.0)
    steps = released(probe(vector), data, plan, {"a": np.zeros(2)})
    assert len({step.report.tally.users[0] for step in steps}) > 8
    assert len(traces) <= 5  # Four block shapes, and one trace for the vector's shape.
