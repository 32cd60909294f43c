"""An `Algorithm` that is passed as an object, what its users know, and its declared upload."""

import dataclasses
import json
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError

EXACT = {"sampling": "full", "noise_multiplier": 0, "clip": 2.0, "clip_quantile": 0}


def adding(vector, **options):
    """Makes an algorithm that adds the mean of `vector(user, settings)` to the head's bias."""

    def client(logits, params, user, settings):
        return jnp.ones(3) * vector(user, settings), 0

    def update(params, state, mean, settings):
        return params | {"head/bias": params["head/bias"] + mean}, state

    return fedjax_dp.Algorithm(client, update, **options)


GAIN = adding(lambda user, settings: settings["own.gain"], settings={"gain": 0.25})


@pytest.fixture
def config(head_config):
    return head_config | {"privacy": EXACT, "rounds": 2}


def bias(run):
    return helpers.tensors(run)["head/bias"]


def test_train_takes_the_object_and_tells_two_apart(config, tmp_path, monkeypatch):
    helpers.interrupted(config | {"algorithm": GAIN}, tmp_path / "a", monkeypatch, 1)
    other = adding(lambda user, settings: -settings["own.loss"], settings={"loss": 0.5})
    with pytest.raises(InputError, match="a different run"):
        fedjax_dp.train(config, tmp_path / "a", algorithm=other)
    fedjax_dp.train(config, tmp_path / "a", algorithm=GAIN)
    edited = fedjax_dp.load_config(config)
    edited.algorithm = other
    fedjax_dp.train(edited, tmp_path / "b")
    np.testing.assert_allclose([bias(tmp_path / "a"), -bias(tmp_path / "b") / 2], 0.5, rtol=1e-5)

    saved = tmp_path / "a/config.json"
    assert json.loads(saved.read_text())["own"] == {"gain": 0.25}
    assert "fedjax-dp train" not in (tmp_path / "a/report.html").read_text()
    with pytest.raises(InputError, match="an object in Python"):
        fedjax_dp.train(saved, tmp_path / "c")


def test_the_object_is_not_copied_with_its_config():
    holds_a_lock = dataclasses.replace(GAIN, init_user=threading.Lock())
    config = fedjax_dp.load_config({"algorithm": holds_a_lock})
    assert config.algorithm.target is holds_a_lock


def test_what_is_no_algorithm_is_refused(config, tmp_path):
    with pytest.raises(InputError, match="algorithm must be one of"):
        fedjax_dp.train(config, tmp_path / "run", algorithm=GAIN.client)


def test_a_dry_run_and_an_audit_take_the_object(head_config, tmp_path):
    config = head_config | {"own.gain": 0.01, "privacy": {"clip": 1, "clip_quantile": 0}}
    assert fedjax_dp.dry_run(config, algorithm=GAIN)["rounds_timed"]
    audited = fedjax_dp.audit(config, tmp_path / "audit", algorithm=GAIN)
    assert audited["sensitivity_ratio"] == pytest.approx(0.01 * 3**0.5, rel=0.01)


def test_each_member_of_a_sweep_reports_its_own_upload(config, tmp_path):
    def upload_bytes(params, settings):
        return settings["own.gain"] * sum(value.size for value in params.values())

    algorithm = dataclasses.replace(GAIN, upload_bytes=upload_bytes)
    rows = fedjax_dp.sweep(config, tmp_path / "s", {"own.gain": [0.125, 1]}, algorithm=algorithm)
    for row, size in zip(rows, (4, 27), strict=True):
        run = fedjax_dp.files.user_path(row["runs"][0])
        np.testing.assert_allclose(bias(run), 2 * row["own.gain"], rtol=1e-5)
        sent = json.loads((run / "summary.json").read_text())["communication"]
        assert (sent["upload_bytes"], sent["total_upload_bytes"]) == (size, 2 * size)


def test_a_vector_that_its_user_noises_is_dense(head_config, tmp_path):
    algorithm = dataclasses.replace(GAIN, upload_bytes=lambda params, settings: 1)
    config = head_config | {"privacy": {"trust": "local", "sampling": "full", "clip_quantile": 0}}
    summary = fedjax_dp.train(config, tmp_path / "run", algorithm=algorithm)
    assert summary["communication"]["upload_bytes"] == 3 * 4


@pytest.mark.parametrize("declared", [5, lambda p, s: -1, lambda p, s: np.ones(2), lambda p: 1])
def test_a_wrong_upload_is_refused_before_training(config, tmp_path, declared):
    algorithm = dataclasses.replace(GAIN, upload_bytes=declared)
    with pytest.raises(InputError, match=r"upload_bytes must|positional argument"):
        fedjax_dp.train(config, tmp_path / "run", algorithm=algorithm)
    assert not (tmp_path / "run/run.json").exists()


def test_a_user_knows_the_bound_and_keeps_its_id_whoever_else_there_is(config, tmp_path):
    """Each user adds 1 to the slot of its id, so the server ends with the ids' histogram."""

    def client(logits, params, user, settings):
        return jnp.zeros(1000).at[user.id % 1000].set(user.clip / 2), 0

    def update(params, state, mean, settings):
        return params | {"head/kernel": params["head/kernel"].at[:, 0].add(mean)}, state

    def histogram(arrays, users):
        data = {"data.path": helpers.save_npz(tmp_path / f"{users}.npz", arrays)}
        run = tmp_path / str(users)
        fedjax_dp.train(config | data, run, algorithm=fedjax_dp.Algorithm(client, update))
        return users * helpers.tensors(run)["head/kernel"][:, 0]

    arrays = helpers.feature_arrays(users=6, width=1000)
    others = arrays["train_client"] != arrays["train_client"][0]
    fewer = {name: array[others] if "train" in name else array for name, array in arrays.items()}
    everyone = histogram(arrays, 6)
    np.testing.assert_allclose(np.sort(everyone)[-7:], [0] + [2] * 6, atol=1e-4)  # In two rounds.
    difference = np.sort(everyone - histogram(fewer, 5))
    np.testing.assert_allclose(difference, [0] * 999 + [2], atol=1e-4)


def test_without_privacy_the_bound_is_infinite(head_config, tmp_path):
    algorithm = adding(lambda user, settings: jnp.isinf(user.clip))
    config = head_config | {"privacy": {"epsilon": "inf", "sampling": "full"}, "rounds": 1}
    fedjax_dp.train(config, tmp_path / "run", algorithm=algorithm)
    np.testing.assert_allclose(bias(tmp_path / "run"), 1, rtol=1e-5)
