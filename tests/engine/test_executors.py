"""Shared batches and resident features against vmapped users, which they must equal to rounding."""

import dataclasses

import jax
import numpy as np
import pytest

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp.engine.executors import resident
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.engine.packing import Limits
from fedjax_dp.engine.round import Job, initial_state, run_rounds
from fedjax_dp.run import build

SIZES = [1, 1, 2, 3, 4, 4, 5, 8, 9, 13, 20] * 3
LOCAL = {"client.batch_size": 4, "client.epochs": 2, "client.max_examples": 11, "rounds": 3}
FILM = {"model.tune": "film", "augment.crop": True, "augment.flip": "both"}
CASES = {  # The executor, and settings.
    "film": ("SharedBatches", FILM | {"client.clip_norm": 0.05, "client.proximal": 0.3}),
    "film on three devices": ("SharedBatches", FILM | {"engine.num_devices": 3}),
    "few lanes": ("SharedBatches", {"augment.flip": "both", "engine.block_size": 2}),
    "no privacy": ("SharedBatches", {"model.tune": "film", "privacy.epsilon": "inf"}),
    "whitened and film": ("SharedBatches", FILM | {"algorithm": "whitened", "head.rounds": 2}),
    "head": ("ResidentFeatures", {"engine.num_devices": 2}),
}


@pytest.fixture
def config(tmp_path):
    arrays = helpers.image_arrays(users=sum(SIZES) // 2)
    arrays["train_client"] = np.repeat(np.arange(len(SIZES)), SIZES)
    data = {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "cohort_size": 15}
    model = {"model.backbone": tiny_backbone.SPEC, "model.image_size": 8, "engine.num_devices": 1}
    return (
        data | {"seed": 0} | model | LOCAL | {"server.optimizer": "sgd", "server.learning_rate": 3}
    )


@pytest.mark.parametrize(
    "case", [c if c in ("film", "head") else pytest.param(c, marks=pytest.mark.slow) for c in CASES]
)
def test_an_executor_equals_vmapped_users(config, tmp_path, monkeypatch, case):
    name, changes = CASES[case]
    fedjax_dp.train(config | changes, tmp_path / "fast")
    assert f'"{name}"' in (tmp_path / "fast/run.json").read_text()
    helpers.only_vmapped(monkeypatch)
    fedjax_dp.train(config | changes, tmp_path / "plain")
    fast, plain = (helpers.flat(helpers.tensors(tmp_path / name)) for name in ("fast", "plain"))
    np.testing.assert_allclose(fast, plain, rtol=2e-4, atol=2e-5)
    for ours, theirs in zip(
        *(helpers.metrics(tmp_path / n) for n in ("fast", "plain")), strict=True
    ):
        np.testing.assert_allclose(
            *(np.float64([*r["unprotected"].values()]) for r in (ours, theirs)), 1e-3
        )


def test_one_users_nan_reaches_no_other_in_a_shared_batch(config):
    changes = {"model.tune": "film", "privacy": {"sampling": "full", "noise_multiplier": 0}}
    setup = helpers.set_up(config | changes | {"privacy.clip_quantile": 0})
    job = helpers.job_of(setup)
    (stage,), sick = job.placements, job.placements[0].users.sizes == 9
    x = np.float32(stage.users.x)
    x[stage.users.select(sick).rows] = np.nan

    def result(users, plan):
        placed, member = stage._replace(users=users), job.members[0]._replace(plan=plan)
        return helpers.run_steps([placed], [member], setup.params)[-1]

    plan = job.members[0].plan
    with_them = result(dataclasses.replace(stage.users, x=x), plan)
    fewer = dataclasses.replace(plan.stages[0].sampler, population=len(SIZES) - 3)
    plan = dataclasses.replace(plan, stages=(dataclasses.replace(plan.stages[0], sampler=fewer),))
    without = result(dataclasses.replace(stage.users.select(~sick), x=x), plan)
    assert (with_them.report.tally.dropped[0], without.report.tally.dropped[0]) == (3, 0)
    found, expected = (helpers.flat(each.state.params) for each in (with_them, without))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_how_rounds_are_fused_changes_no_bit(monkeypatch):
    """Rounds one by one, against long calls whose middle states are computed again."""
    monkeypatch.setattr(resident, "_CALL_SECONDS", 1e6)
    data, hyper = helpers.client_data(SIZES, 10), helpers.head_hyper(epochs=2)
    plan = helpers.plan_for(data, rounds=40, cohort_size=2, z=1.0, clip_quantile=0.5)
    computation, member = helpers.head_computation(data, hyper), helpers.member(plan, hyper)
    stage = helpers.stage_for(computation, data, plan, cap=11, kind=ResidentFeatures)
    params = helpers.head_workload(data).model.params
    one_by_one = helpers.run_steps([stage], [member], params)
    assert 0 in [step.report.tally.users[0] for step in one_by_one]

    calls, program = [], stage.executor._program
    stage.executor._program = lambda *given: calls.append(given[-1]) or program(*given)
    job = Job([stage], [member], 0)
    fused = list(run_rounds(job, initial_state(job, params)))
    assert calls == [1, 2, 4, 8, 16, 9]
    for ours, theirs in zip(fused, one_by_one, strict=True):
        assert ours.work == theirs.work
        pair = (ours.state(), ours.report), (theirs.state, theirs.report)
        jax.tree.map(np.testing.assert_array_equal, *pair)


def test_a_round_with_more_indices_than_the_room_is_not_cut():
    data, hyper = helpers.client_data([3] * 50), helpers.head_hyper()
    plan, computation = helpers.plan_for(data, rounds=2), helpers.head_computation(data, hyper)
    stage = helpers.stage_for(computation, data, plan, kind=ResidentFeatures)
    stage.executor._index_capacity = 4
    params = helpers.head_workload(data).model.params
    steps = helpers.run_steps([stage], [helpers.member(plan, hyper)], params)
    assert [step.report.tally.users[0] for step in steps] == [50, 50]


@pytest.mark.slow
def test_the_schedule_is_counted_from_the_rounds_and_survives_a_resume(
    config, tmp_path, monkeypatch
):
    config |= {"model.tune": "film", "privacy.sampling": "full", "checkpoint_every": 1}
    slots, calls = [], build.SharedBatches.calls

    def counting(*arguments):
        for call in calls(*arguments):
            slots.append(len(call.inputs.x[0]))
            yield call

    with monkeypatch.context() as patch:
        patch.setattr(build.SharedBatches, "calls", counting)
        schedule = fedjax_dp.train(config, tmp_path / "whole")["schedule"]
    assert schedule == {
        "programs": len(set(slots)),
        "real_share": pytest.approx(3 * 2 * np.minimum(SIZES, 11).sum() / sum(slots)),
        "steps_per_round": len(slots) / 3,
        "critical_path": 2 * 3,
    }
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 2)
    assert fedjax_dp.train(config, tmp_path / "run")["schedule"] == schedule
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")
    assert fedjax_dp.dry_run(config)["schedule"] == schedule


@pytest.mark.parametrize(("overhead", "slots"), [(7, [1, 4, 16, 512]), (8192, [16, 512])])
def test_a_device_on_which_a_block_costs_much_gets_fewer_rungs(overhead, slots):
    data = helpers.client_data([1, 2, 3, 5, 9, 17, 33, 65, 129, 257])
    computation = helpers.head_computation(data, helpers.head_hyper(batch_size=16, epochs=2))
    executor = ResidentFeatures(
        computation, {}, helpers.hardware(), Limits(999, 2**15, overhead), 512
    )
    assert [shape.slots for shape in executor.lay_out(data, 200)] == slots
