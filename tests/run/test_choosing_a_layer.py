"""`model.layer` in whole runs. The data is synthetic, and the network has two random stages."""

import math

import numpy as np
import pytest
from scipy import stats

import fedjax_dp
import helpers
import hub_folders
from fedjax_dp import InputError
from fedjax_dp.methods.whitened import choice
from fedjax_dp.run.model import features

CHOOSING = ["pilot_mean", "pilot_covariance", "pilot_head", "vote"]


def squares(users=300):
    """The label is where a square lies, which the last stage's average loses."""
    rng, arrays = np.random.default_rng(0), {"train_client": np.arange(4 * users) // 4}
    for split, rows in (("train", 4 * users), ("test", 100)):
        y, x = rng.integers(3, size=rows), rng.integers(0, 60, (rows, 48, 48, 3), np.uint8)
        for image, label in zip(x, y, strict=True):
            image[20:28, 12 + 8 * label : 20 + 8 * label] = 255
        arrays |= {f"{split}_x": x, f"{split}_y": y}
    return arrays


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    return {
        "data.path": helpers.save_npz(folder / "squares.npz", squares()),
        "model.backbone": str(hub_folders.resnet(folder / "resnet")),
        "model.image_size": 48,
        "model.resize": "whole",
        "algorithm": "whitened",
        "seed": 0,
        "engine.num_devices": 1,
    }


@pytest.fixture(scope="module")
def chosen(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chosen")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJAX_DP_CACHE", str(folder / "cache"))
        return folder / "run", fedjax_dp.train(config, folder / "run")


def won_by(place, vote):
    return vote._replace(
        update=lambda params, state, *_: (params | {choice.WINNER: np.float32(place)}, state)
    )


def stage_names(summary):
    return [stage["name"] for stage in summary["privacy"]["stages"]]


def test_the_better_layer_is_chosen_and_is_what_the_model_reads(config, chosen, tmp_path):
    folder, summary = chosen
    last = fedjax_dp.train(config | {"model.layer": "last"}, tmp_path)
    assert (summary["method"]["layer"], last["method"]["layer"]) == (1, "last")
    assert summary["test"]["accuracy"] > 0.95 > 0.8 > last["test"]["accuracy"]
    scored = fedjax_dp.evaluate(folder / "model.safetensors", config["data.path"])
    assert scored["accuracy"] == summary["test"]["accuracy"]


def test_the_epsilon_covers_the_choice(chosen):
    """Releases of everyone compose into one Gaussian, whose delta has a formula."""
    folder, summary = chosen
    privacy = summary["privacy"]
    assert stage_names(summary) == [*CHOOSING, "mean", "covariance", "head"]
    mu = math.sqrt(sum(s["rounds"] / s["noise_multiplier"] ** 2 for s in privacy["stages"]))
    delta = stats.norm.cdf(mu / 2 - 8 / mu) - math.exp(8) * stats.norm.cdf(-mu / 2 - 8 / mu)
    assert 0.9 * privacy["delta"] < delta <= privacy["delta"]
    planned = [stage["name"] for stage in privacy["stages"] for _ in range(stage["rounds"])]
    assert [row["stage"] for row in helpers.metrics(folder)] == planned


@pytest.mark.slow
@pytest.mark.parametrize("after", [5, 23, 30])
def test_it_resumes_exactly(config, chosen, tmp_path, monkeypatch, after):
    config = config | {"checkpoint_every": 4}
    helpers.interrupted(config, tmp_path, monkeypatch, after)
    # Another machine could round the vote otherwise. The layer has been written, and stays.
    vote = choice._vote
    monkeypatch.setattr(choice, "_vote", lambda workload: won_by(1, vote(workload)))
    fedjax_dp.train(config, tmp_path)
    np.testing.assert_equal(helpers.tensors(tmp_path), helpers.tensors(chosen[0]))
    np.testing.assert_equal(helpers.metrics(tmp_path), helpers.metrics(chosen[0]))


@pytest.mark.parametrize(
    ("changes", "chooses"),
    [
        ({}, True),
        ({"privacy.epsilon": "inf"}, True),
        ({"privacy.epsilon": 1}, False),
        ({"privacy.epsilon": 1, "privacy.population": 10_000}, True),
        ({"privacy.declared_population": 50}, False),
        ({"privacy.trust": "local"}, False),
        ({"model.tune": "custom", "model.trainable": "layer2_0/.*"}, False),
        ({"head.public_data": "features.npy"}, False),
        ({"algorithm": "closed_form"}, False),
        ({"algorithm": "closed_form", "model.layer": "auto"}, True),
    ],
)
def test_public_figures_decide_whether_there_is_a_choice(
    config, changes, chooses, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.save("features.npy", np.eye(16, dtype=np.float32))
    plan = helpers.plan_of(config | changes)
    assert bool(plan.choosing_rounds) == chooses
    if not chooses:
        assert plan == helpers.plan_of(config | changes | {"model.layer": "last"})


@pytest.mark.slow
def test_without_a_choice_the_run_is_that_of_the_last_layer(config, tmp_path):
    for layer in ("auto", "last"):
        fedjax_dp.train(config | {"privacy.epsilon": 1, "model.layer": layer}, tmp_path / layer)
    np.testing.assert_equal(helpers.tensors(tmp_path / "auto"), helpers.tensors(tmp_path / "last"))


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [8, "inf"])
def test_labels_that_can_only_be_learnt_by_heart_keep_the_last_layer(config, tmp_path, epsilon):
    """The first layer has eight times the features, and would win on the pilots' examples."""
    arrays = squares(150)
    arrays["train_x"] = np.random.default_rng(1).integers(0, 256, (600, 8, 8, 3), np.uint8)
    arrays = {name: array for name, array in arrays.items() if name.startswith("train")}
    changes = {"privacy.epsilon": epsilon, "data.path": ""}
    summary = fedjax_dp.train(config | changes, tmp_path, data=arrays)
    assert "vote" in stage_names(summary)
    assert summary["method"]["layer"] == "last"


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model.tune": "film", "rounds": 2, "cohort_size": 10},
        {"head.cohort_size": 150},
        {"privacy.trust": "distributed", "privacy.bits": 24},
    ],
)
def test_other_kinds_of_run_go_on_at_the_chosen_layer(config, tmp_path, changes):
    summary = fedjax_dp.train(config | changes, tmp_path)
    assert summary["method"]["layer"] == 1
    assert summary["test"]["accuracy"] > 0.9
    assert 7.9 < summary["privacy"]["epsilon"] <= 8
    trained = {name.split("/")[1] for name in helpers.tensors(tmp_path) if "backbone" in name}
    assert trained == ({"bn1", "layer1_0"} if "model.tune" in changes else set())


@pytest.mark.slow
def test_silos_of_multi_label_data_choose_too(config, tmp_path):
    arrays = squares()
    arrays |= {name: np.eye(3, dtype=bool)[arrays[name]] for name in ("train_y", "test_y")}
    arrays["train_y"][::50] = True
    arrays["train_site"] = arrays["train_client"] % 2
    changes = {"data.path": "", "privacy.trust": "silo", "data.silo_column": "site"}
    summary = fedjax_dp.train(config | changes, tmp_path, data=arrays)
    assert summary["method"]["layer"] == 1
    assert summary["test"]["macro_ap"] > 0.9


@pytest.mark.slow
def test_lora_trains_only_the_blocks_up_to_the_chosen_one(config, tmp_path, monkeypatch):
    vote = choice._vote
    monkeypatch.setattr(choice, "_vote", lambda workload: won_by(0, vote(workload)))
    changes = {"model.backbone": str(hub_folders.vit_of_two_blocks(tmp_path / "vit"))}
    changes |= {"model.image_size": 8, "model.tune": "lora", "rounds": 2, "cohort_size": 10}
    summary = fedjax_dp.train(config | changes, tmp_path / "run")
    trained = helpers.tensors(tmp_path / "run")
    assert {name.split("/")[1] for name in trained if "lora" in name} == {"block0"}
    scored = fedjax_dp.evaluate(tmp_path / "run", config["data.path"])
    assert scored["loss"] == pytest.approx(summary["test"]["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_start_keeps_its_layer(config, chosen, tmp_path):
    config = config | {"model.start": str(chosen[0]), "algorithm": "fedopt", "rounds": 1}
    assert fedjax_dp.train(config, tmp_path / "a")["method"]["layer"] == 1
    with pytest.raises(InputError, match=r"model\.start reads model\.layer=1"):
        fedjax_dp.train(config | {"model.layer": "last"}, tmp_path / "b")


@pytest.mark.slow
def test_one_pass_extracts_all_layers_of_a_sweep(config, tmp_path, monkeypatch):
    passes, extract = [], features._extract

    def counted(x, extractor, entries):
        passes.append((x.shape[0], extractor.widths))
        extract(x, extractor, entries)

    monkeypatch.setattr(features, "_extract", counted)
    config = config | {"algorithm": "fedopt", "rounds": 1}
    assert len(fedjax_dp.sweep(config, tmp_path / "sweep", ["model.layer=last,1"])) == 2
    assert sorted(passes) == [(100, [128, 16]), (1200, [128, 16])]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layer": 3}, "last layer is number 2"),
        ({"model.layer": 0}, "number of a stage or block from 1"),
        ({"model.layer": "first"}, "must be last, auto"),
        ({"model.layer": "auto", "algorithm": "fedopt"}, "auto is for algorithm=whitened"),
        ({"model.layer": 1, "model.backbone": "none"}, "Leave it unset"),
        ({"model.layer": 1, "head.prompt": "a {}"}, "head.prompt compares"),
    ],
)
def test_refusals(config, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        fedjax_dp.train(config | changes, tmp_path)
