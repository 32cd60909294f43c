"""Two real processes on loopback, with two devices each."""

import json
import secrets
import socket

import numpy as np
import orbax.checkpoint as ocp
import pytest

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp.storage.rundir import read_secret

pytestmark = pytest.mark.slow


def launch_pair(config, workdir, second=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    config = config | {
        "engine.coordinator": coordinator,
        "engine.num_processes": 2,
        "engine.num_devices": 0,
    }
    return [
        helpers.launch(
            "train",
            "--json",
            *helpers.flags(config | {"engine.process_id": i} | changes),
            f"--workdir={folder}",
            XLA_FLAGS=f"--xla_force_host_platform_device_count=2 {helpers.XLA_FLAGS}",
        )
        for i, (folder, changes) in enumerate([(workdir, {}), (f"{workdir}-second", second or {})])
    ]


def test_two_processes_match_one_and_only_the_first_writes(tmp_path, cache):
    config = {
        "data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=23)),
        "data.val_clients": 2,
        "model.backbone": tiny_backbone.SPEC,
        "model.image_size": 8,
        "client.batch_size": 1,
        "seed": 0,
        "rounds": 6,
        "cohort_size": 10,
        "eval_every": 2,
    }
    outputs = [helpers.finish(process)[0] for process in launch_pair(config, tmp_path / "two")]
    summaries = [json.loads(out[out.index("{") :]) for out in outputs]
    # Each extracted its own users' images, and the first also those for validation and test.
    val, test, *own = sorted(len(np.load(path)) for path in cache.glob("features/*/*.npy"))
    assert (val, test, len(own), sum(own)) == (4, 6, 2, 42)
    alone = fedjax_dp.train(config, tmp_path / "one")
    assert summaries[0] == summaries[1]
    assert summaries[0]["privacy"] == alone["privacy"]
    assert len(summaries[0]["system"]["devices"]) == 4
    assert not (tmp_path / "two-second").exists()
    one, two = (helpers.flat(helpers.tensors(tmp_path / name)) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-5)


def test_without_a_seed_the_processes_share_one_secret_and_one_count(
    head_config, tmp_path, monkeypatch
):
    """A process with a secret of its own would sum other users, and plan for another count."""
    del head_config["seed"]
    config = head_config | {"server.optimizer": "sgd", "server.learning_rate": 1}
    outputs = [helpers.finish(process)[0] for process in launch_pair(config, tmp_path / "two")]
    first, second = (json.loads(out[out.index("{") :])["privacy"] for out in outputs)
    assert first["secret_id"] and first["count_id"] and first["fit_for_release"]

    secret = read_secret(tmp_path / "two/secret_seed")
    monkeypatch.setattr(secrets, "randbits", lambda bits: secret)
    assert fedjax_dp.train(config, tmp_path / "one")["privacy"] == first == second
    one, two = (helpers.flat(helpers.tensors(tmp_path / name)) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-5)


def test_users_state_and_the_secret_go_from_one_process_to_two(head_config, tmp_path, monkeypatch):
    """The table is over what goes through a device at once."""
    del head_config["seed"]
    monkeypatch.setattr(secrets, "randbits", lambda bits: 3**161)  # Not in the two processes.
    data = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=6000))
    config = head_config | {"algorithm": "scaffold", "data.path": data, "checkpoint_every": 2}
    config |= {"cohort_size": 40, "server.optimizer": "sgd", "client.learning_rate": 1e-4}
    fedjax_dp.train(config, tmp_path / "one")
    helpers.interrupted(config, tmp_path / "two", monkeypatch, 3)
    errors = [helpers.finish(process)[1] for process in launch_pair(config, tmp_path / "two")]
    assert "Resuming after round 2" in errors[0]
    one, two = (
        ocp.StandardCheckpointer().restore(tmp_path / f"{name}/checkpoints/6")
        for name in ("one", "two")
    )
    for name in ("state__params__head__kernel", "state__users__head__kernel"):
        np.testing.assert_allclose(two[name], one[name], atol=1e-4 * abs(one[name]).max())


@pytest.mark.thorough
def test_when_one_is_killed_the_other_fails_and_the_run_resumes(head_config, tmp_path):
    config = head_config | {"rounds": 150, "checkpoint_every": 5}
    for process in launch_pair(config, tmp_path / "whole"):
        helpers.finish(process)
    for victim, rows in ((1, 12), (0, 60)):
        pair = launch_pair(config, tmp_path / "run")
        helpers.wait_for_rows(tmp_path / "run", rows, pair[0])
        pair[victim].kill()
        errors = [process.communicate(timeout=120)[1] for process in pair]
        assert all(process.returncode for process in pair)
        if victim:  # When the coordinator goes, JAX may abort the other before it can speak.
            noticed = pair[0].returncode == 2  # If Gloo hangs, JAX misses the heartbeat and aborts.
            said = "Lost the connection to another process" if noticed else "another task died"
            assert said in errors[0] and "Traceback" not in errors[0]
    errors = [helpers.finish(process)[1] for process in launch_pair(config, tmp_path / "run")]
    assert "Resuming after round" in errors[0]
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


def test_processes_with_different_settings_refuse_to_train(head_config, tmp_path):
    first, second = launch_pair(head_config, tmp_path / "run", {"privacy.clip": 5})
    assert "differ in privacy.clip" in helpers.finish(second, 2)[1]
    last = helpers.finish(first, 2)[1].splitlines()[-1]
    assert "Process 1 cannot go on" in last and "differ in privacy.clip" in last
    assert not (tmp_path / "run/model.safetensors").exists()


def test_an_error_of_process_0_alone_ends_each_with_one_line(head_config, tmp_path):
    diverging = {"privacy.epsilon": "inf", "server.optimizer": "sgd", "server.learning_rate": 1e25}
    pair = launch_pair(head_config | diverging | {"client.learning_rate": 1e25}, tmp_path / "run")
    first, second = (helpers.finish(process, 2)[1] for process in pair)
    cause = first.splitlines()[-1].removeprefix("fedjax-dp: error: ")
    assert "diverged" in cause
    assert second.splitlines()[-1] == f"fedjax-dp: error: Process 0 cannot go on: {cause}"
    assert "Traceback" not in first + second
