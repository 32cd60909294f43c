"""A run folder is private, and `train` replaces or trusts no file that it did not write."""

import os

import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError, files


@pytest.fixture
def secret_config(head_config):
    return head_config | {"seed": None, "privacy.declared_population": 60, "checkpoint_every": 2}


@pytest.fixture
def open_umask():
    usual = os.umask(0o022)
    yield
    os.umask(usual)


def is_private(path):
    return path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("made_before", [False, True])
def test_a_new_or_empty_folder_is_private(head_config, tmp_path, open_umask, made_before):
    if made_before:
        (tmp_path / "run").mkdir()
    fedjax_dp.train(head_config, tmp_path / "run")
    assert is_private(tmp_path / "run")


def test_a_users_folder_keeps_its_mode_and_files(secret_config, tmp_path, open_umask):
    run = tmp_path / "run"
    (run / "tensorboard").mkdir(parents=True)
    (theirs := run / "tensorboard/events.out.tfevents.1.host").write_text("mine")
    fedjax_dp.train(secret_config | {"tensorboard": True}, run)
    assert theirs.read_text() == "mine" and not is_private(run)
    (ours,) = set(theirs.parent.iterdir()) - {theirs}
    written = [path for path in run.glob("[!.]*") if path.name != "tensorboard"]
    assert [path.name for path in [ours, *written] if not is_private(path)] == []


@pytest.mark.parametrize(
    "name",
    [
        *("secret_seed", "config.json", "metrics.jsonl", "checkpoints", "diverged.json"),
        *("model.safetensors", "report.html", "summary.json", "run.json"),
    ],
)
def test_a_users_file_is_neither_replaced_nor_trusted(secret_config, tmp_path, name):
    (run := tmp_path / "run").mkdir()
    (run / name).write_text("1" * 64)
    with pytest.raises(InputError, match=f"{name}.* Choose another --workdir"):
        fedjax_dp.train(secret_config, run)
    assert [path.read_text() for path in run.glob("[!.]*")] == ["1" * 64]


@pytest.mark.parametrize("name", ["run.json", "secret_seed", "config.json"])
def test_a_kill_before_any_first_write_does_not_lock_the_folder(secret_config, tmp_path, name):
    def write_or_die(path, *more, write=files.write_atomically, **options):
        if path.name == name:
            raise KeyboardInterrupt
        write(path, *more, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_atomically", write_or_die)
        fedjax_dp.train(secret_config, tmp_path / "run")
    fedjax_dp.train(secret_config, tmp_path / "run")
    whole = helpers.results(tmp_path / "run")
    (tmp_path / "run/summary.json").unlink()
    (tmp_path / "run/checkpoints").rename(tmp_path / "away")
    fedjax_dp.train(secret_config, tmp_path / "run")  # The stored secret is the one that trained.
    assert helpers.results(tmp_path / "run") == whole


def test_a_run_does_not_go_on_under_another_secret(secret_config, tmp_path, monkeypatch):
    helpers.interrupted(secret_config, tmp_path / "run", monkeypatch, 3)
    (tmp_path / "run/secret_seed").write_text("1" * 64)
    with pytest.raises(InputError, match="not the secret that the run began with"):
        fedjax_dp.train(secret_config, tmp_path / "run")
    assert (tmp_path / "run/secret_seed").read_text() == "1" * 64
    (tmp_path / "run/secret_seed").unlink()
    with pytest.raises(InputError, match="cannot resume without"):
        fedjax_dp.train(secret_config, tmp_path / "run")
