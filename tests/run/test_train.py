import json
import math
import shutil
import signal
import stat

import numpy as np
import pytest
import safetensors

import fedjax_dp
import helpers
from fedjax_dp import DivergedError, InputError
from fedjax_dp.storage import rundir


def test_a_private_run_and_its_folder(head_config, tmp_path):
    config = head_config | {"rounds": 20, "seed": 918273645, "data.val_clients": 10}
    summary = fedjax_dp.train(config, tmp_path / "run")
    assert summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["format_version"] == 4
    assert summary["test"]["accuracy"] > 0.9
    assert summary["parameters"] == {"backbone": 0, "adapter": 0, "head": 27, "trainable": 27}
    assert summary["communication"] == {
        "parameters": 27,
        "upload_bytes": 108,
        "download_bytes": 108,
        "total_upload_bytes": 8 * 108,  # A user expects to be in 8 of the 20 rounds.
        "total_download_bytes": 8 * 108,
        "stages": [{"name": "fedopt", "upload_bytes": 108, "download_bytes": 108}],
    }
    assert summary["throughput"]["clients_per_second"] > 0
    planned = fedjax_dp.plan_privacy(population=50, cohort_size=20, rounds=20, epsilon=8)
    of_the_seed = ("statement", "caveats", "fit_for_release", "unfit")
    planned |= {key: summary["privacy"][key] for key in of_the_seed}
    assert summary["privacy"] == planned | {"partition": "natural", "secret_seed": False}

    rows = helpers.metrics(tmp_path / "run")
    assert [row["round"] for row in rows] == list(range(1, 21))
    assert 0 < rows[0]["epsilon"] < rows[-1]["epsilon"] == planned["epsilon"] <= 8
    assert {(row["guarantee"], row["adjacency"]) for row in rows} == {("formal", "add_or_remove")}
    assert [row["round"] for row in rows if "val" in row["unprotected"]] == [10, 20]

    model, arrays = helpers.tensors(tmp_path / "run"), helpers.feature_arrays()
    logits = arrays["test_x"] @ model["head/kernel"] + model["head/bias"]
    assert (logits.argmax(axis=1) == arrays["test_y"]).mean() == summary["test"]["accuracy"]
    with safetensors.safe_open(tmp_path / "run/model.safetensors", "np") as file:
        metadata = file.metadata()["fedjax_dp"]
    assert json.loads(metadata)["privacy"] == summary["privacy"]
    assert "918273645" not in metadata


def test_a_multi_label_run_without_privacy(head_config, tmp_path):
    arrays = helpers.feature_arrays()
    arrays |= {f"{s}_y": arrays[f"{s}_x"][:, :4] > 0 for s in ("train", "test")}
    config = {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "privacy.epsilon": "inf"}
    summary = fedjax_dp.train(head_config | config | {"rounds": 30}, tmp_path / "run")
    assert summary["test"]["macro_ap"] > 0.95
    assert (summary["privacy"]["epsilon"], summary["privacy"]["guarantee"]) == (math.inf, "none")
    assert fedjax_dp.load_config(tmp_path / "run/config.json").privacy.epsilon == math.inf


def test_speed_settings_and_epochs_change_neither_privacy_nor_cohorts(head_config, tmp_path):
    changes = [{}, {"engine.block_size": 3, "engine.num_devices": 4}, {"client.epochs": 3}]
    seen = []
    for i, change in enumerate(changes):
        summary = fedjax_dp.train(head_config | change, tmp_path / str(i))
        sizes = [row["unprotected"]["cohort_size"] for row in helpers.metrics(tmp_path / str(i))]
        seen.append((summary["privacy"], sizes))
    assert seen[0] == seen[1] == seen[2]
    first, second = (helpers.flat(helpers.tensors(tmp_path / name)) for name in "01")
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_runs_that_differ_share_no_noise(head_config, tmp_path):
    arrays = helpers.feature_arrays(width=2000)
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "wide.npz", arrays)}
    config |= {"rounds": 1, "client.learning_rate": 0, "server.optimizer": "sgd"}
    config |= {"data.partition": "iid", "data.num_clients": 80}
    for z in (1, 2):
        summary = fedjax_dp.train(config | {"privacy.noise_multiplier": z}, tmp_path / str(z))
        assert "users are the simulated ones" in summary["privacy"]["statement"]
    noises = [helpers.flat(helpers.tensors(tmp_path / name)) for name in "12"]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.05


def test_resuming_is_exact(head_config, tmp_path, monkeypatch, capsys):
    config = head_config | {"checkpoint_every": 2, "client.batch_size": 3, "rounds": 8}
    config |= {"server.schedule": "cosine", "server.eps_placement": "uncorrected"}
    fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 5)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"round": 6, "eps')
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    for path in (tmp_path / "damaged/checkpoints/4").rglob("*"):
        if path.is_file() and "d" in path.parent.parts[-1:]:
            path.write_bytes(b"")

    for name, done in (("run", 4), ("damaged", 2)):
        fedjax_dp.train(config, tmp_path / name)
        assert f"Resuming after round {done}." in capsys.readouterr().err
        assert helpers.results(tmp_path / name) == helpers.results(tmp_path / "whole")


def test_ctrl_c_saves_on_four_devices_and_one_carries_on(
    head_config, tmp_path, monkeypatch, capsys
):
    four = head_config | {"engine.num_devices": 4}
    helpers.interrupted(
        four, tmp_path / "run", monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT)
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    for name in ("run", "whole"):
        fedjax_dp.train(head_config, tmp_path / name)
    assert "Resuming after round 2." in capsys.readouterr().err
    resumed, whole = (helpers.flat(helpers.tensors(tmp_path / name)) for name in ("run", "whole"))
    np.testing.assert_allclose(resumed, whole, atol=1e-5)


def test_a_secret_seed_is_fresh_kept_private_and_resumed(head_config, tmp_path, monkeypatch):
    config = head_config | {"privacy.secret_seed": True, "checkpoint_every": 2}
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 3)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for name in ("run", "copy", "other"):
        fedjax_dp.train(config, tmp_path / name)
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "copy")
    assert helpers.results(tmp_path / "run")[0] != helpers.results(tmp_path / "other")[0]
    secret = tmp_path / "run/secret_seed"
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    for path in (tmp_path / "run").glob("*.*"):
        assert secret.read_bytes() not in path.read_bytes()
        assert str(int(secret.read_text(), 16)).encode() not in path.read_bytes()


def test_a_different_run_is_refused_and_nothing_is_overwritten(head_config, tmp_path):
    def snapshot():
        return {p: p.read_bytes() for p in (tmp_path / "run").rglob("*") if p.is_file()}

    summary = fedjax_dp.train(head_config, tmp_path / "run")
    before = snapshot()
    with pytest.raises(InputError, match=r"epsilon was 8\.0 and is now 4\.0; rounds was 6"):
        fedjax_dp.train(head_config | {"privacy.epsilon": 4, "rounds": 9}, tmp_path / "run")
    moved = shutil.copy(head_config["data.path"], tmp_path / "moved.npz")
    assert fedjax_dp.train(head_config | {"data.path": moved}, tmp_path / "run") == summary
    helpers.save_npz(moved, helpers.feature_arrays(seed=1))
    with pytest.raises(InputError, match="the train data"):
        fedjax_dp.train(head_config | {"data.path": moved}, tmp_path / "run")
    helpers.save_npz(
        moved, (a := helpers.feature_arrays()) | {"val_x": a["test_x"], "val_y": a["test_y"]}
    )
    with pytest.raises(InputError, match="the val data changed"):
        fedjax_dp.train(head_config | {"data.path": moved}, tmp_path / "run")
    assert snapshot() == before


def test_folders_that_are_busy_foreign_or_newer_are_refused(head_config, tmp_path):
    with rundir.open_run(tmp_path / "busy"), pytest.raises(InputError, match="Another process"):
        fedjax_dp.train(head_config, tmp_path / "busy")
    (tmp_path / "model.safetensors").write_text("precious")
    with pytest.raises(InputError, match=r"would overwrite its model\.safetensors"):
        fedjax_dp.train(head_config, tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        fedjax_dp.train(head_config, tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"client.learning_rate": 1e30}, "every user's update"),
        ({"server.learning_rate": 1e37, "server.weight_decay": 1e30}, "the model has NaN"),
    ],
)
def test_divergence_stops_the_run(head_config, tmp_path, change, cause):
    with pytest.raises(DivergedError, match=cause):
        fedjax_dp.train(head_config | change, tmp_path / "run")
    assert not (tmp_path / "run/model.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "trainable"),
    [
        ({"model.tune": "head"}, 1539),
        ({"model.tune": "film", "augment.crop": True, "augment.flip": "both"}, 1539 + 7808),
        pytest.param({"model.tune": "head", "augment.crop": True}, 1539, marks=pytest.mark.slow),
        pytest.param({"model.tune": "all"}, 1539 + 11_176_512, marks=pytest.mark.slow),
    ],
)
def test_images_train_and_frozen_tensors_stay_frozen(tmp_path, resnet_file, change, trainable):
    config = {
        "data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays()),
        "model": {"weights": resnet_file, "image_size": 16},
        "rounds": 8,
        "privacy": {"sampling": "full", "noise_multiplier": 0.01, "clip": 1.0},
        "server": {"optimizer": "sgd", "learning_rate": 0.2, "weight_decay": 0.01},
        "engine.num_devices": 1,
    }
    summary = fedjax_dp.train(config | change, tmp_path / "run")
    assert summary["test"]["loss"] < 0.9 * math.log(3)
    assert helpers.flat(helpers.tensors(tmp_path / "run")).size == trainable
    # The pretrained file and those tensors alone must be the model that was trained.
    scores = fedjax_dp.evaluate(tmp_path / "run", config["data.path"])
    assert scores["loss"] == pytest.approx(summary["test"]["loss"], rel=1e-4)
