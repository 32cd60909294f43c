"""What held-out users are used for: breakdowns, choosing a round, and personalisation."""

import dataclasses

import numpy as np
import pytest
from scipy import special

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.config.loading import resolve
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run.journal import Journal
from fedjax_dp.storage.rundir import RunDir


@pytest.fixture
def config(head_config):
    """So noisy that the validation score goes up and down."""
    noisy = {"privacy.noise_multiplier": 30, "rounds": 12, "eval_every": 1, "seed": 1}
    return head_config | noisy | {"data.val_clients": 15}


def val_scores(workdir):
    return [row["unprotected"]["val"]["accuracy"] for row in helpers.metrics(workdir)]


def test_the_best_round_is_kept_through_a_resume(config, tmp_path, monkeypatch):
    rows = []
    last = fedjax_dp.train(config, tmp_path / "last", callback=rows.append)
    assert rows == helpers.metrics(tmp_path / "last") and last["kept_round"] == 12
    scores = val_scores(tmp_path / "last")
    peak = int(np.argmax(scores)) + 1
    assert peak < 11 and scores[-1] < max(scores)
    config |= {"keep": "best", "checkpoint_every": 1}
    helpers.interrupted(config, tmp_path / "best", monkeypatch, after=12)
    best = fedjax_dp.train(config, tmp_path / "best")
    assert val_scores(tmp_path / "best") == scores
    assert (best["kept_round"], best["val"]["accuracy"]) == (peak, max(scores))
    again = fedjax_dp.evaluate(tmp_path / "best", config["data.path"], split="val")
    assert again["accuracy"] == max(scores) and again["breakdown"] == best["breakdown"]["val"]
    assert best["privacy"]["epsilon"] == last["privacy"]["epsilon"]
    assert "not protected" in best["privacy"]["statement"]
    with pytest.raises(InputError, match="eval_every was 1"):
        fedjax_dp.train(config | {"eval_every": 2}, tmp_path / "best")


def test_patience_stops_each_member_and_it_stays_stopped(config, tmp_path):
    fedjax_dp.sweep(config, tmp_path / "s", {"patience": [0, 2]})
    patient, hasty = sorted((tmp_path / "s").glob("patience*"))
    scores = val_scores(patient)
    stop = next(n for n in range(1, 12) if n - 1 - np.argmax(scores[:n]) == 2)
    assert len(scores) == 12 and val_scores(hasty) == scores[:stop]
    before = helpers.results(hasty)
    (hasty / "summary.json").unlink()  # As if it was killed after its last checkpoint.
    assert fedjax_dp.train(config | {"patience": 2}, hasty)["kept_round"] == stop
    assert helpers.results(hasty) == before


def test_patience_waits_for_the_steps_of_an_averaging_head(head_config, tmp_path):
    """Ten rounds make a step, so the first three scores are those of a head of zeros."""
    config = head_config | {"algorithm": "whitened", "head.cohort_size": 5, "eval_every": 3}
    config |= {"data.val_clients": 10, "patience": 2, "privacy.epsilon": np.inf}
    summary = fedjax_dp.train(config, tmp_path / "run")
    assert summary["kept_round"] >= 2 * 10 + 3 * 10 and summary["test"]["accuracy"] > 0.8


def test_only_a_score_that_follows_a_step_counts(tmp_path):
    mean, head = (helpers.stage_plan(9, n, 3, name=name) for name, n in (("mean", 3), ("head", 12)))
    plan = Plan((dataclasses.replace(mean, trains=False), dataclasses.replace(head, steps=4)), 0.1)
    folder = RunDir(tmp_path)
    config = resolve({"keep": "best", "patience": 2})
    journal, stops = Journal(folder, plan, config, None), []
    for done, score in enumerate([0.9] * 5 + [0.6] * 3 + [0.5] * 7, 1):
        journal.rows.append({"round": done, "unprotected": {}})
        journal.add_scores({"accuracy": score}, {"round": done})
        stops.append(journal.out_of_patience)
    assert stops.index(True) + 1 == 12  # The steps end with rounds 6, 9 and 12.
    assert (journal.kept_round, journal.kept_params({})) == (6, {"round": 6})


@pytest.mark.parametrize("setting", [{"keep": "best"}, {"patience": 1}, {"personalize.epochs": 1}])
def test_missing_held_out_users_are_noticed_before_training(head_config, tmp_path, setting):
    with pytest.raises(InputError, match=r"data\.val_clients"):
        fedjax_dp.train(head_config | setting, tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_breakdown_is_that_of_the_predictions(head_config, tmp_path):
    arrays = helpers.feature_arrays() | {"test_client": np.arange(90) % 7}
    path = helpers.save_npz(tmp_path / "users.npz", arrays)
    config = head_config | {"data.path": path, "privacy.noise_multiplier": 30}
    summary = fedjax_dp.train(config, tmp_path / "run")
    labels = [int(each["label"]) for each in fedjax_dp.predict(tmp_path / "run", arrays["test_x"])]
    right, found = labels == arrays["test_y"], summary["breakdown"]["test"]
    for name, about in found["classes"].items():
        assert about == {"score": right[arrays["test_y"] == int(name)].mean(), "examples": 30}
    of_users = [right[arrays["test_client"] == user].mean() for user in range(7)]
    levels = np.percentile(of_users, [0, 10, 50, 90])
    assert list(found["users"].values()) == pytest.approx([7, *levels]) and np.ptp(levels) > 0
    assert "breakdown" in summary["unprotected"]


def test_evaluate_uses_the_runs_own_users_or_says_what_it_scored(head_config, tmp_path):
    arrays = {k: v for k, v in helpers.feature_arrays().items() if k.startswith("train")}
    path = helpers.save_npz(tmp_path / "one.npz", arrays)
    config = head_config | {"data.path": path, "data.test_clients": 10}
    summary = fedjax_dp.train(config, tmp_path / "run")
    found = fedjax_dp.evaluate(tmp_path / "run", path)
    assert (found["split"], found["examples"]) == ("test", 40) and "held out" in found["scored"]
    assert found["loss"] == pytest.approx(summary["test"]["loss"])
    assert fedjax_dp.evaluate(tmp_path / "run", path, split="train")["examples"] == 200
    alone = fedjax_dp.evaluate((tmp_path / "run/model.safetensors").rename(tmp_path / "m"), path)
    assert alone["examples"] == 240 and "trained on" in alone["scored"]


def test_personalisation_is_local_sgd_on_a_share_and_is_scored_on_the_rest(head_config, tmp_path):
    """A user's examples are all alike here, so that any share of them gives one gradient."""
    rng, sizes = np.random.default_rng(1), [1, 2, 2, 3, 4, 4, 4, 7, 8, 8, 8, 8]
    x, y = rng.normal(size=(12, 8)).astype(np.float32), rng.integers(3, size=12)
    users = np.repeat(np.arange(12), sizes)
    arrays = helpers.feature_arrays() | {
        "test_x": x[users],
        "test_y": y[users],
        "test_client": users,
    }
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "users.npz", arrays)}
    config |= {"personalize.epochs": 2, "personalize.learning_rate": 0.03}
    found = fedjax_dp.train(config, tmp_path / "run")["personalized"]
    head = helpers.tensors(tmp_path / "run")
    before = after = x @ head["head/kernel"] + head["head/bias"]
    for _ in range(2):
        errors = np.eye(3)[y] - special.softmax(after, axis=1)
        after = after + 0.03 * (1 + (x**2).sum(axis=1, keepdims=True)) * errors
    expected = [(logits.argmax(axis=1) == y)[1:].mean() for logits in (before, after)]
    assert [found["before"], found["after"], found["users"]] == pytest.approx([*expected, 11])
    assert expected[0] < expected[1] < 1

    # With labels that are noise, only a leak of the scored examples could raise the score much.
    arrays |= {"test_x": rng.normal(size=(240, 8)), "test_y": rng.integers(3, size=240)}
    helpers.save_npz(tmp_path / "noise.npz", arrays | {"test_client": np.arange(240) // 4})
    config |= {"data.path": str(tmp_path / "noise.npz"), "personalize.learning_rate": 10}
    assert fedjax_dp.train(config, tmp_path / "noise")["personalized"]["after"] < 0.5


def test_the_default_method_points_to_the_better_head(head_config, tmp_path, caplog):
    caplog.set_level("INFO")
    fedjax_dp.train(head_config | {"privacy.epsilon": np.inf}, tmp_path / "plain")
    assert "whitened" not in caplog.text
    fedjax_dp.train(head_config, tmp_path / "private")
    assert "algorithm=whitened" in caplog.text
