"""What reaches `jax.distributed.initialize`, which is replaced here, so nothing is contacted."""

import os
import types

import jax
import pytest

import fedjax_dp
from fedjax_dp.engine import hosts


@pytest.fixture
def connect(monkeypatch):
    def connect(coordinator="auto", **environment):
        given = {}
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(jax.distributed, "initialize", lambda **named: given.update(named))
        hosts.connect(coordinator, 2, 0)
        return given

    return connect


def step(gpus, tasks, local_id=0, node=0, **more):
    names = ["CUDA_VISIBLE_DEVICES", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID", "SLURM_NODEID"]
    return dict(zip(names, map(str, (gpus, tasks, local_id, node)), strict=True)) | more


@pytest.mark.parametrize(
    ("environment", "ids"),
    [
        (step("4,5,6,7", "1(x2)", node=1), [0, 1, 2, 3]),
        (step("0,1,2,3", "4(x2)", 2, SLURM_GPUS_ON_NODE="4"), [2]),
        (step("0,1,2,3", "4(x2),2", 1, node=2), [2, 3]),
        (step("0,1", "2", 1, SLURM_GPUS_PER_TASK="a100:2"), [0, 1]),
        (step("0,1", "2", 1, SLURM_TRES_PER_TASK="cpu=8,gres/gpu=2"), [0, 1]),
        (step("0,1,2,3", "2", 1, SLURM_GPUS_PER_TASK="2"), [2, 3]),  # --gpu-bind=none
        (step("3", "4", 3, SLURM_GPUS_ON_NODE="4"), [0]),  # --gpu-bind=single:1
        (step("0,1", "1", JAX_LOCAL_DEVICE_IDS="1"), None),
        (step("", "2"), None),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
    ],
)
def test_under_slurm_a_process_uses_all_of_its_gpus(environment, ids, connect):
    assert connect(**environment)["local_device_ids"] == ids


def test_tasks_that_cannot_share_the_gpus_are_refused(connect):
    with pytest.raises(fedjax_dp.InputError, match="--ntasks-per-node=1"):
        connect(**step("0,1", "4"))


def test_sharded_autotuning_is_off_unless_the_user_chose(connect):
    connect("", XLA_FLAGS="--a")
    assert os.environ["XLA_FLAGS"] == "--a"
    connect("127.0.0.1:1", XLA_FLAGS="--a")
    assert os.environ["XLA_FLAGS"] == "--a --xla_gpu_shard_autotuning=false"
    connect(XLA_FLAGS="--xla_gpu_shard_autotuning=true")
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_shard_autotuning=true"


def test_processes_with_unequal_devices_are_refused(monkeypatch):
    devices = [types.SimpleNamespace(process_index=index) for index in (0, 0, 1)]
    monkeypatch.setattr(hosts, "all_devices", lambda local: devices)
    with pytest.raises(fedjax_dp.InputError, match="have 2, 1 devices"):
        hosts.require_equal_devices(devices[:2])
