"""Damaged checkpoints and model files, a full disk, and a signal in the middle of a round."""

import contextlib
import errno
import json
import resource
import shutil
import signal
import sys
import types

import filelock
import numpy as np
import pytest
import safetensors.numpy

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.cli import main
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.run.signals import held_signals
from fedjax_dp.storage import export, rundir
from fedjax_dp.storage.checkpoints import Checkpoints, saved_rounds


@pytest.mark.parametrize("damage", ["cut", "missing", "changed"])
def test_no_damage_to_the_newest_checkpoint_gives_wrong_values(tmp_path, damage):
    trees = {t: {"w": np.random.default_rng(t).integers(2**31, size=2000)} for t in (1, 2, 3)}
    with contextlib.closing(Checkpoints(tmp_path / "whole")) as whole:
        for t, tree in trees.items():
            whole.save(t, tree)
        assert saved_rounds(tmp_path / "whole") == [3, 2]
    noticed = 0
    for file in [p for p in (tmp_path / "whole/3").rglob("*") if p.is_file()]:
        copy = shutil.copytree(tmp_path / "whole", tmp_path / "copy")
        victim, content = copy / file.relative_to(tmp_path / "whole"), file.read_bytes()
        middle = len(content) // 2
        rest = bytes([content[middle] ^ 1]) + content[middle + 1 :] if damage == "changed" else b""
        victim.unlink() if damage == "missing" else victim.write_bytes(content[:middle] + rest)
        with contextlib.closing(Checkpoints(copy)) as checkpoints:
            found = checkpoints.restore(3, trees[1])
            noticed += found is None
            assert found is None or np.array_equal(found["w"], trees[3]["w"])
            assert np.array_equal(checkpoints.restore(2, trees[1])["w"], trees[2]["w"])
        shutil.rmtree(copy)
    assert noticed


@contextlib.contextmanager
def no_file_over(size):
    """Writes then fail as they do on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_full_disk_loses_nothing(head_config, tmp_path, monkeypatch, capsys):
    """One array alone is over the checkpoint's limit, since Orbax may give each its own file."""
    data = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=800))
    config = head_config | {"data.path": data, "checkpoint_every": 2, "server.optimizer": "sgd"}
    command = ["train", *helpers.flags(config), f"--workdir={tmp_path}/run"]

    def fails(size, place):
        with no_file_over(size):
            status = main(command)
        assert status == 2
        assert place in capsys.readouterr().err.partition("error: ")[2]
        assert not list(tmp_path.rglob("*.partial"))

    fails(5000, "cache/data")
    fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 3)
    for size, place in ((100, "run.json"), (6000, "checkpoints/4")):
        fails(size, place)
        assert saved_rounds(tmp_path / "run/checkpoints") == [2]
    # A thread of Orbax can write after the failed save was cleared. The next start clears that.
    (tmp_path / "run/checkpoints/4.orbax-checkpoint-tmp/late").mkdir(parents=True, exist_ok=True)
    fails(15_000, "report.html")
    assert sorted(path.name for path in tmp_path.glob("run/checkpoints/*")) == ["4", "6"]
    assert main(command) == 0
    assert "Resuming after round 6." in capsys.readouterr().err
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("more", [{"checkpoint_every": 2}, {"tensorboard": True, "rounds": 60}])
def test_a_full_disk_is_one_message(head_config, tmp_path, capfd, caplog, more):
    """The checkpoint's threads meet it, or the log for TensorBoard does."""
    data = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=300))
    config = head_config | {"data.path": data, "privacy.noise_multiplier": 1} | more
    fedjax_dp.describe_data(config)
    with pytest.MonkeyPatch.context() as patch, no_file_over(3000):
        if "tensorboard" in more:  # Or the metrics would fill the disk first.
            patch.setattr(rundir.RunDir, "add_metrics", lambda self, row: None)
        status = main(["train", *helpers.flags(config), f"--workdir={tmp_path}/run"])
    printed = capfd.readouterr().err
    assert status == 2 and printed.count("File too large") == 1 and "Traceback" not in printed
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    # A write that ends late. It would fail the test if it were passed on to pytest.
    sys.unraisablehook(types.SimpleNamespace(exc_value=RuntimeError("Event loop is closed")))


def test_a_signal_does_not_wait_for_the_round(head_config, tmp_path, monkeypatch, capsys):
    finished, compute = [], ResidentFeatures.run

    def run(*arguments):
        for result in compute(*arguments):
            if len(finished) == 3:
                signal.raise_signal(signal.SIGINT)
            finished.append(result)
            yield result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ResidentFeatures, "run", run)
        fedjax_dp.train(head_config, tmp_path / "run")
    assert len(finished) == 3
    for name in ("run", "whole"):
        fedjax_dp.train(head_config, tmp_path / name)
    assert "Resuming after round 3." in capsys.readouterr().err
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


def test_a_damaged_model_file_is_refused_or_still_predicts(tmp_path):
    model = helpers.ROOT / "tests/storage/format_1/finished/model.safetensors"
    tensors, description = export.load_model(model)
    described = (
        safetensors.numpy.save(tensors, {"fedjax_dp": json.dumps(value)})
        for value in helpers.with_wrong_values(description)
    )
    refused = 0
    for content in (*helpers.damaged(model.read_bytes()), *described):
        (tmp_path / "model.safetensors").write_bytes(content)
        try:
            assert len(fedjax_dp.predict(tmp_path, np.ones((2, 4)))) == 2
        except InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["model.safetensors", "summary.json"])
def test_a_finished_runs_cut_file_is_restored(head_config, tmp_path, capsys, name):
    scores = fedjax_dp.train(head_config, tmp_path / "run")["test"]
    whole, victim = helpers.results(tmp_path / "run"), tmp_path / "run" / name
    victim.write_bytes(victim.read_bytes()[:-9])
    assert fedjax_dp.train(head_config, tmp_path / "run")["test"] == scores
    assert "Resuming after round 6." in capsys.readouterr().err
    assert helpers.results(tmp_path / "run") == whole


def test_cut_metrics_resume_from_the_older_checkpoint(head_config, tmp_path, monkeypatch, capsys):
    config, rows = head_config | {"checkpoint_every": 2}, tmp_path / "run/metrics.jsonl"
    fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 5)
    content = rows.read_bytes()
    rows.write_bytes(content[:30])
    with pytest.raises(InputError, match="lacks some of the 4 rounds"):
        fedjax_dp.train(config, tmp_path / "run")
    rows.write_bytes(content[: len(content) // 2])
    fedjax_dp.train(config, tmp_path / "run")
    assert "Resuming after round 2." in capsys.readouterr().err
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


def test_a_read_only_run_prints_its_result_if_it_is_finished(head_config, tmp_path, monkeypatch):
    """Permissions do not bind a superuser, so the lock fails as it would on a read-only disk."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    def stamps():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}

    summary, before = fedjax_dp.train(head_config, tmp_path / "run"), stamps()
    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert fedjax_dp.train(head_config, tmp_path / "run") == summary and stamps() == before
    (tmp_path / "run/summary.json").unlink()
    with pytest.raises(InputError, match="Read-only"):
        fedjax_dp.train(head_config, tmp_path / "run")


@pytest.mark.parametrize("where", ["finaliser", "library"])
def test_a_signal_leaves_no_traceback_wherever_it_lands(monkeypatch, where):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def steps():
        yield 0
        try:
            Garbage() if where == "finaliser" else signal.raise_signal(signal.SIGINT)
        except BaseException as error:
            raise RuntimeError("cut short") from error
        yield from (1, 2)

    printed, done = [], []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    with pytest.raises(KeyboardInterrupt) as stop, held_signals() as signals:
        done.extend(signals.until_caught(steps()))
    assert stop.type is KeyboardInterrupt and not printed
    assert done == ([0, 1] if where == "finaliser" else [0])
