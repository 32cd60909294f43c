from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import fedjax_dp
import helpers
import layouts
import tiny_backbone
from fedjax_dp.engine import hardware, memory
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.engine.executors.shared import SharedBatches
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Limits
from fedjax_dp.models import resnet, tuning
from fedjax_dp.models.backbone import Options
from fedjax_dp.run.model import workloads


def test_blocks_shrink_with_the_memory_down_to_one_lane():
    frozen, params, useful = np.zeros(1000, np.uint8), np.zeros(10, np.uint8), Limits(50, 200)
    assert memory.limits(10**9, frozen, params, 100, useful) == useful
    assert memory.limits(5000, frozen, params, 100, useful) == Limits(25, 10)
    assert memory.limits(500, frozen, params, 100, useful) == Limits(1, 1)


def test_the_layout_follows_the_memory_unless_it_is_overridden(head_config, monkeypatch):
    def lanes(capacity, block_size=0):
        monkeypatch.setattr(Hardware, "capacity", capacity)
        changes = {"privacy.sampling": "full", "engine.block_size": block_size}
        (stage,) = helpers.job_of(helpers.set_up(head_config | changes)).placements
        return stage.layout[0].lanes

    assert lanes(10**9) > 5
    assert lanes(10**4) <= 5
    assert lanes(10**4, block_size=30) == 30


def test_rematerialisation_keeps_fewer_activations(resnet_file):
    def kept(remat):
        backbone, _ = resnet.load(resnet_file, Options(64, remat=remat))
        frozen, params, apply = tuning.feature_extractor(backbone, backbone.film, 64)
        return memory.activation_bytes(apply, frozen, params, (64, 64, 3))

    assert 32 * 32 * 64 * 4 < kept(True) < 0.8 * kept(False)


def test_a_cpu_takes_fewer_images_whose_activations_are_large():
    cpu, image = hardware.find("cpu"), (224, 224, 3)
    widths = [cpu.useful_limits(image, 1, mb * 2**20).examples for mb in (15, 60, 175, 1000)]
    assert widths == [4, 2, 1, 1]


def test_the_blocks_on_a_device_stay_within_an_eighth_of_it(monkeypatch):
    """Users have many times the examples of one step, as FLAIR's larger ones do."""
    capacity, held = 32 * 2**20, []
    monkeypatch.setattr(Hardware, "capacity", capacity)
    monkeypatch.setattr(Hardware, "row_cache_bytes", 0)
    data = helpers.client_data([64] * 60, width=1024)
    hyper, plan = helpers.head_hyper(), helpers.plan_for(data)
    stage = helpers.stage_for(helpers.head_computation(data, hyper), data, plan, lanes=60)
    ahead, add = [], stage.executor._add
    monkeypatch.setattr(Hardware, "send", lambda self, x: ahead.append(x.nbytes) or x)

    def counted(*arguments):
        held.append(sum(ahead[max(0, len(held) - 2) :]))  # Two in flight, and all that wait.
        return add(*arguments)

    stage.executor._add = counted
    params = helpers.head_workload(data).model.params
    helpers.run_steps([stage], [helpers.member(plan, hyper)], params)
    assert len(held) > 10
    assert capacity / 16 < max(held) <= capacity / 8


def exhausted():
    """What XLA really raises."""
    jax.jit(lambda: jax.numpy.ones(2**50, "uint8"))().block_until_ready()


@pytest.mark.parametrize("kind", [ResidentFeatures, VmappedUsers, SharedBatches])
@pytest.mark.slow
def test_a_block_that_does_not_fit_is_halved(kind, head_config, tmp_path, monkeypatch, capsys):
    config = head_config | {"rounds": 8, "checkpoint_every": 3, "privacy.epsilon": "inf"}
    if kind is SharedBatches:
        del config["privacy.epsilon"]
        config["data.path"] = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=30))
        config |= {
            "model.backbone": tiny_backbone.SPEC,
            "model.image_size": 8,
            "model.tune": "film",
        }
    if kind is VmappedUsers:
        helpers.only_vmapped(monkeypatch)
    fedjax_dp.train(config, tmp_path / "roomy")
    tried, run = [], kind._run

    def fails_once(self, stage, *arguments):
        tried.append(stage.layout)
        for done, result in enumerate(run(self, stage, *arguments)):
            if done == 3 and len(tried) == 1:
                exhausted()
            yield result

    monkeypatch.setattr(kind, "_run", fails_once)
    fedjax_dp.train(config, tmp_path / "tight")
    ((before,), (after,)) = tried
    assert after.lanes == before.lanes // 2
    assert after.slots == before.slots // (2 if kind is SharedBatches else 1)
    assert "ran out of memory" in capsys.readouterr().err
    assert [row["round"] for row in helpers.metrics(tmp_path / "tight")] == list(range(1, 9))
    roomy, tight = (helpers.flat(helpers.tensors(tmp_path / name)) for name in ("roomy", "tight"))
    np.testing.assert_allclose(tight, roomy, atol=1e-5)


@pytest.mark.parametrize(("epsilon", "tries"), [(8, [4]), ("inf", [4, 2, 1])])
def test_blocks_that_do_not_fit_are_an_input_error(
    head_config, tmp_path, monkeypatch, epsilon, tries
):
    """A private run halves none: one large user may be the cause, and would change the others."""
    lanes = []
    monkeypatch.setattr(
        ResidentFeatures,
        "_run",
        lambda *given: lanes.append(given[1].layout[0].lanes) or exhausted(),
    )
    with pytest.raises(fedjax_dp.InputError, match=r"out of memory.*engine.block_size"):
        fedjax_dp.train(
            head_config | {"privacy.epsilon": epsilon, "engine.block_size": 4}, tmp_path
        )
    assert lanes == tries


def test_a_batch_to_score_is_halved_until_it_fits():
    def apply(frozen, params, x):
        return 2 * x + (jax.numpy.ones((2**49, 2)).cumsum(0)[-1] if len(x) > 3 else 0)

    x = np.arange(46, dtype=np.float32).reshape(23, 2)
    batches = list(Forward(apply, {}, helpers.hardware(2), 12)({}, x, np.arange(23)))
    assert list(map(len, batches)) == [6, 6, 6, 5]
    np.testing.assert_array_equal(np.concatenate(batches), 2 * x)


def test_an_accelerator_pads_what_it_scores_in_proportion(monkeypatch):
    monkeypatch.setattr(Hardware, "is_cpu", False)
    head = helpers.head_workload(helpers.client_data([4]))
    steps = [
        workloads.forward(head.model, head.row, helpers.hardware(4), n).rows_per_step
        for n in (90, 10**6)
    ]
    assert steps == [92, 4 * 32_768]


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("5:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_a_slurm_job_or_a_container_limits_the_hosts_memory(line, file, tmp_path, monkeypatch):
    layouts.put(tmp_path / file, b"12345678\n")
    layouts.put(tmp_path / "slurm/job_8/memory.max", b"1\n")
    layouts.put(tmp_path / "slurm/memory.max", b"max\n")
    layouts.put(tmp_path / "own", f"3:cpu:/slurm/job_8\n{line}\n".encode())
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    assert hardware._host_memory.__wrapped__() == 12345678


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="The limit is Linux's.")
def test_many_runs_in_one_process_do_not_use_up_its_memory_maps(head_config, tmp_path, monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    fedjax_dp.train(head_config, tmp_path / "run")
    before = maps()
    monkeypatch.setattr(memory, "_MOST_MAPS", before // 2)
    helpers.set_up(head_config)
    assert maps() < before - 50


@pytest.mark.slow
def test_a_finished_runs_weights_leave_the_device_before_the_next(
    head_config, tmp_path, monkeypatch
):
    def kernels_on_device():
        return sum(array.shape == (3, 37) for array in jax.live_arrays())

    module = nn.Sequential([lambda x: x.mean(axis=(1, 2)), nn.Dense(37), nn.LayerNorm()])
    variables = jax.device_get(module.init(jax.random.key(0), np.zeros((1, 8, 8, 3))))
    backbone = fedjax_dp.Backbone(module, variables, ".*/scale")
    config = {"model": {"tune": "film", "image_size": 8}, "rounds": 1, "cohort_size": 2}
    fedjax_dp.train(config, tmp_path / "run", data=helpers.image_arrays(), backbone=backbone)
    assert kernels_on_device()
    monkeypatch.setattr(memory, "_MOST_KEPT_BYTES", 4 * 37)
    helpers.set_up(head_config)
    assert not kernels_on_device()
