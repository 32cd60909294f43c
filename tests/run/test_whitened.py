"""`closed_form` and `whitened` from the config to `predict`, on synthetic data."""

import dp_accounting
import jax
import numpy as np
import pytest

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp import InputError
from fedjax_dp.privacy.aggregators import Gaussian
from helpers import unit


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("algorithm", ["closed_form", "whitened"])
def test_a_private_head_and_its_export(head_config, tmp_path, algorithm, multi_label):
    arrays = helpers.feature_arrays(users=400)
    if multi_label:
        arrays |= {
            f"{s}_y": np.eye(3)[arrays[f"{s}_y"]] @ [[1, 0, 1], [0, 1, 1], [0, 0, 0]]
            for s in ("train", "test")
        }
    data = helpers.save_npz(tmp_path / "a.npz", arrays)
    summary = fedjax_dp.train(
        head_config | {"algorithm": algorithm, "data.path": data}, tmp_path / "r"
    )
    assert summary["test"]["macro_f1" if multi_label else "accuracy"] > 0.9

    privacy = summary["privacy"]
    costs = np.array([s["rounds"] / s["noise_multiplier"] ** 2 for s in privacy["stages"]])
    assert [s["share"] for s in privacy["stages"]] == pytest.approx(costs / costs.sum(), rel=1e-4)
    spent = dp_accounting.get_epsilon_gaussian(costs.sum() ** -0.5, privacy["delta"])
    assert 7.99 < spent == pytest.approx(privacy["epsilon"]) and spent <= 8
    rows = helpers.metrics(tmp_path / "r")
    assert {row["unprotected"]["cohort_size"] for row in rows} == {400}
    assert summary["communication"]["parameters"] == 8 * 9 // 2  # The covariance.
    heads = 27 * 20 if algorithm == "whitened" else 27 + 9 * multi_label
    assert summary["communication"]["total_upload_bytes"] == 4 * (9 + 36 + heads)

    model = helpers.tensors(tmp_path / "r")
    x = unit(unit(unit(arrays["test_x"]) - model["whitening/mean"]) @ model["whitening/matrix"])
    odds = np.exp((x @ model["head/kernel"] + model["head/bias"]).astype(float))
    expected = odds / (1 + odds if multi_label else odds.sum(axis=1, keepdims=True))
    found = fedjax_dp.predict(tmp_path / "r", arrays["test_x"])
    np.testing.assert_allclose(
        [list(f["probabilities"].values()) for f in found], expected, 0, 1e-4
    )
    scores = fedjax_dp.evaluate(tmp_path / "r", data)  # On more devices, which round differently.
    assert {key: scores[key] for key in summary["test"]} == pytest.approx(summary["test"], rel=1e-5)


def test_the_summary_has_the_step_ridge_and_rounds_that_were_used(head_config, tmp_path):
    config = head_config | {"algorithm": "whitened", "privacy.epsilon": "inf", "head.rounds": 3}
    found = fedjax_dp.train(config | {"head.ridge": 2, "head.step": 0.5}, tmp_path / "r")["method"]
    ridge = 2 * fedjax_dp.train(config, tmp_path / "usual")["method"]["ridge"]
    assert found == pytest.approx({"step": 0.5 * 0.6 * 8, "ridge": ridge, "rounds": 3}, rel=1e-3)


def test_resuming_in_any_stage_is_exact(head_config, tmp_path, monkeypatch):
    config = head_config | {"algorithm": "whitened", "head.rounds": 4, "checkpoint_every": 1}
    fedjax_dp.train(config, tmp_path / "whole")
    for after in (2, 3, 5):
        helpers.interrupted(config, tmp_path / "run", monkeypatch, after)
    fedjax_dp.train(config, tmp_path / "run")
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


def test_film_rounds_follow_the_head_within_one_budget(tmp_path):
    data = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=200))
    config = {key: value for key, value in tiny_backbone.CONFIG.items() if key != "privacy"}
    config |= {"data.path": data, "algorithm": "whitened", "model.tune": "film", "rounds": 4}
    config |= {"cohort_size": 50, "head.rounds": 5, "server.learning_rate": 0.01}
    summary = fedjax_dp.train(config, tmp_path / "r")
    assert summary["test"]["accuracy"] == 1
    stages = summary["privacy"]["stages"]
    assert [stage["name"] for stage in stages] == ["mean", "covariance", "head", "fedopt"]
    assert stages[-1]["share"] == pytest.approx(0.2)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for stage in stages:
        noise = dp_accounting.GaussianDpEvent(stage["noise_multiplier"])
        event = dp_accounting.PoissonSampledDpEvent(stage["sampling_rate"], noise)
        accountant.compose(event, stage["rounds"])
    assert accountant.get_epsilon(summary["privacy"]["delta"]) == pytest.approx(8, rel=2e-3)

    model = helpers.tensors(tmp_path / "r")
    assert np.abs(model["backbone/LayerNorm_0/bias"]).max() > 0
    np.testing.assert_allclose(model["whitening/matrix"], model["whitening/matrix"].T, atol=1e-6)
    assert fedjax_dp.dry_run(config)["rounds_timed"] == 1 + 1 + 4 + 3
    scores = fedjax_dp.evaluate(tmp_path / "r", data, backbone=tiny_backbone.SPEC)
    assert {key: scores[key] for key in summary["test"]} == pytest.approx(summary["test"], rel=1e-5)


def test_without_privacy_the_users_are_still_normalised(head_config, tmp_path):
    """A user who holds each of its examples four times counts as much as before."""
    arrays = helpers.feature_arrays()
    repeats = np.where(arrays["train_client"] < 20, 4, 1)
    repeated = {k: v.repeat(repeats, 0) if "train" in k else v for k, v in arrays.items()}
    config = head_config | {"algorithm": "whitened", "privacy.epsilon": "inf", "head.rounds": 1}
    for name, each in {"a": arrays, "b": repeated}.items():
        data = {"data.path": helpers.save_npz(tmp_path / f"{name}.npz", each)}
        assert fedjax_dp.train(config | data, tmp_path / name)["privacy"]["guarantee"] == "none"
        assert helpers.metrics(tmp_path / name)[-1]["unprotected"]["clipped_share"] == 1
    before, after = (helpers.tensors(tmp_path / name) for name in "ab")
    for name in ("whitening/mean", "whitening/matrix"):
        np.testing.assert_allclose(after[name], before[name], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"privacy.noise": "blt"}, "noise=independent"),
        ({"privacy.sampling": "fixed"}, "every user takes part"),
        ({"privacy.noise_cohort_size": 30}, "every user takes part"),
        ({"privacy.calibration": "published"}, "is for algorithm=fedopt"),
        ({"model.backbone": "resnet18", "augment.crop": True}, "Turn off augment"),
    ],
)
def test_what_does_not_apply_is_refused(head_config, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        fedjax_dp.train(head_config | {"algorithm": "whitened"} | change, tmp_path / "r")


def test_each_stage_gets_the_noise_that_it_is_charged_for(head_config, tmp_path, monkeypatch):
    """Features of zero leave only the noise in each release, and the mean's last coordinate."""
    found, release = [], Gaussian.noisy_mean

    def spy(*arguments):
        released = release(*arguments)
        mean = released.vector
        jax.debug.callback(lambda x: found.append(np.std(x)), jax.tree.leaves(mean)[-1][:-1])
        return released._replace(vector=jax.tree.map(jax.numpy.zeros_like, mean))

    monkeypatch.setattr(Gaussian, "noisy_mean", spy)
    arrays = helpers.feature_arrays(width=600)
    data = helpers.save_npz(tmp_path / "a.npz", arrays | {"train_x": 0 * arrays["train_x"]})
    config = head_config | {"algorithm": "whitened", "head.rounds": 2, "data.path": data}
    stages = fedjax_dp.train(config, tmp_path / "r")["privacy"]["stages"]
    charged = [s["noise_multiplier"] / 60 for s in stages for _ in range(s["rounds"])]
    np.testing.assert_allclose(found, charged, rtol=0.1)


def test_the_covariance_gives_up_budget_where_the_noise_drowns_a_class(head_config, tmp_path):
    data = helpers.save_npz(tmp_path / "a.npz", helpers.feature_arrays(classes=10))
    config = head_config | {"algorithm": "whitened", "data.path": data}

    def shares(changes):
        plan = helpers.plan_of(config | changes)
        return [stage.share for stage in plan.stages]

    usual, scarce = pytest.approx([0.02, 0.1, 0.88]), {"privacy.epsilon": 0.1}
    assert shares({}) == usual
    assert shares(scarce | {"privacy.population": 10**5}) == usual
    assert shares(scarce)[1] < 0.01 and sum(shares(scarce)) == pytest.approx(1)


def test_too_many_features_are_refused_at_once(head_config, tmp_path):
    data = helpers.save_npz(tmp_path / "a.npz", helpers.feature_arrays(width=4097))
    with pytest.raises(InputError, match="at most 4,096 features"):
        fedjax_dp.train(head_config | {"algorithm": "whitened", "data.path": data}, tmp_path / "r")
    assert not (tmp_path / "r/run.json").exists()


def test_many_rare_labels_do_not_favour_the_closed_form(head_config, tmp_path):
    arrays = helpers.feature_arrays(users=900, width=48, classes=90)
    arrays |= {f"{s}_y": np.eye(90)[arrays[f"{s}_y"]] for s in ("train", "test")}
    arrays["train_y"][0, 1] = 1  # Or it would be read as one-hot.
    arrays["test_x"] += 3 * np.random.default_rng(1).normal(size=(90, 48)).astype(np.float32)
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    closed, stepped = (
        fedjax_dp.train(config | {"algorithm": name, "privacy.epsilon": 2}, tmp_path / name)["test"]
        for name in ("closed_form", "whitened")
    )
    assert stepped["macro_ap"] >= closed["macro_ap"] > 0.2
