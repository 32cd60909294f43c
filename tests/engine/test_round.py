"""The round's two halves, which every executor must offer and must equal when it fuses them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import helpers
import tiny_backbone
from fedjax_dp.engine.computation import Batching, Computation
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.round import (
    Job,
    draw_round,
    finish_round,
    initial_state,
    run_round,
    run_rounds,
    settings_for,
    sum_cohort,
)
from fedjax_dp.privacy import blt

CASES = {
    "ResidentFeatures": {"engine.num_devices": 2},
    "VmappedUsers": {"algorithm": "scaffold", "engine.num_devices": 2},
    "SharedBatches": {"model": {"backbone": tiny_backbone.SPEC, "image_size": 8, "tune": "film"}},
}


@pytest.mark.parametrize("executor", CASES)
def test_an_executors_run_is_the_round_again_and_again(executor, head_config):
    config = {key: value for key, value in head_config.items() if key != "model.backbone"}
    config |= {"model": {"backbone": "none"}, "rounds": 3} | CASES[executor]
    if executor == "SharedBatches":
        helpers.save_npz(config["data.path"], helpers.image_arrays(users=30))
    setup = helpers.set_up(config)
    job, params = helpers.job_of(setup), setup.params
    assert type(job.placements[0].executor).__name__ == executor
    state = initial_state(job, params)
    for t, fused in enumerate(run_rounds(job, initial_state(job, params), lambda done: True)):
        state, report = run_round(
            job.placements[0], state, settings_for(job, 0), draw_round(job, t)
        )
        ours, theirs = helpers.flat((state, report)), helpers.flat((fused.state(), fused.report))
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert state.round == [3]


@pytest.mark.parametrize("kind", [VmappedUsers, ResidentFeatures])
def test_a_client_gets_its_id_and_the_bound_and_the_sum_has_no_noise(kind):
    def client(frozen, params, hyper, user):
        assert user.id.dtype == jnp.int32
        return {"a": jax.nn.one_hot(user.id, 10) * user.clip / 2}, jnp.float32(0)

    ids = np.array([7, 2**63 + 2**31 + 2, 5], np.uint64)
    data = dataclasses.replace(helpers.client_data([1, 1, 1]), ids=ids)
    plan = helpers.plan_for(data, z=9.0, clip=3.0)
    stage = helpers.stage_for(Computation(client, None, batching=Batching()), data, plan, kind=kind)
    job = Job([stage], [helpers.member(plan)], 0)
    state, draws = initial_state(job, {"a": np.zeros(10)}), draw_round(job, 0)
    sums = sum_cohort(stage, state, settings_for(job, 0), draws._replace(cohort=np.array([0, 1])))
    np.testing.assert_allclose(sums.contribution.vector["a"][0], 1.5 * np.isin(range(10), [7, 2]))
    assert sums.tally.users == np.float32([2])


IN_TURNS = {"privacy.sampling": "min_separation", "privacy.clip_quantile": 0}
AGGREGATORS = {
    "adaptive": {},
    "blt": IN_TURNS | {"privacy.noise": "blt"},
    "local": IN_TURNS | {"privacy.trust": "local"},
    "distributed": IN_TURNS | {"privacy.trust": "distributed"},
}


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_devices_that_divide_the_noise_end_as_one_that_draws_it_all(
    aggregator, head_config, monkeypatch
):
    """Users send zeros, so the order of their sum leaves no rounding, and only noise remains."""
    monkeypatch.setattr(blt, "optimised", lambda *arguments: ((0.9,), (0.4,)))
    monkeypatch.setattr(blt, "_sensitivity", lambda *arguments: 1.0)
    config = head_config | {"rounds": 2, "privacy.noise_multiplier": 1.0} | AGGREGATORS[aggregator]
    config.pop("privacy.epsilon", None)
    setup = helpers.set_up(config)
    job = helpers.job_of(setup)
    silent = Computation(
        client=lambda frozen, params, hyper, user: (optax.tree.zeros_like(params), jnp.float32(0)),
        update=lambda params, state, hyper, mean: (optax.tree.add(params, mean), state),
        batching=Batching(1),
    )
    users, length = job.placements[0].users, job.placements[0].vector_length
    plan = job.members[0].plan
    stage = helpers.stage_for(silent, users, plan, devices=3, cap=1, vector_length=length)
    job, finish = job._replace(placements=[stage]), jax.jit(functools.partial(finish_round, silent))
    state, settings = initial_state(job, setup.params), settings_for(job, 0)
    for t, divided in enumerate(run_rounds(job, state, lambda done: True)):
        draws = draw_round(job, t)
        sums = jax.device_get(sum_cohort(stage, state, settings, draws))
        state, _ = finish(state, settings, sums, draws.noise_keys)
        np.testing.assert_allclose(helpers.flat(divided.state()), helpers.flat(state), atol=1e-6)
    assert state.round[0] == 2 and helpers.flat(state.params).std() > 1e-3
