"""What a run refuses to claim, and the caveats that follow its model wherever it goes."""

import dataclasses
import json

import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError, files
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.storage import export
from fedjax_dp.sweeps import search
from reports import Page

CLEAN = {"seed": None, "privacy.delta": 1e-4, "rounds": 1}
CHOOSERS = [{"keep": "best"}, {"patience": 2}, {"sweep.trials": 2}]


def with_validation(config, folder, ids):
    arrays = helpers.feature_arrays()
    arrays |= {"val_x": arrays["test_x"][:6], "val_y": arrays["test_y"][:6]}
    arrays |= {} if ids is None else {"val_client": np.array(ids)}
    return config | {"data.path": helpers.save_npz(folder / "val.npz", arrays), "rounds": 1}


def released(config, folder):
    """Trains or searches, and returns the folder of the model to release."""
    if "sweep.trials" not in config:
        fedjax_dp.train(config, folder)
        return folder
    seed = next(seed for seed in range(99) if len(search.draw(seed, [{}], 2)) == 1)
    fedjax_dp.sweep(config | {"seed": seed}, folder, {"server.learning_rate": [0.1, 1]})
    return folder / "release"


def saved_claim(folder):
    return export.load_model(folder / "model.safetensors")[1]["privacy"]


@pytest.mark.parametrize("chooser", CHOOSERS, ids=str)
def test_a_training_user_cannot_choose_the_model(head_config, tmp_path, chooser):
    config = with_validation(head_config, tmp_path, [59, 60, 61, 62, 63, 64]) | chooser
    with pytest.raises(InputError, match=r"^1 of the training users .* Set data\.val_clients"):
        released(config, tmp_path / "a")
    assert not list(tmp_path.glob("a/**/*.json"))
    claim = saved_claim(released(config | {"data.val_clients": 5}, tmp_path / "b"))
    assert claim["guarantee"] == "formal" and "no user ids" not in claim["statement"]


@pytest.mark.parametrize("change", [{}, {"keep": "best", "privacy.epsilon": "inf"}], ids=str)
def test_shared_users_may_validate_where_no_epsilon_rests_on_it(head_config, tmp_path, change):
    config = with_validation(head_config, tmp_path, range(6)) | change
    assert "val" in fedjax_dp.train(config, tmp_path / "run")


@pytest.mark.parametrize("chooser", CHOOSERS[::2], ids=str)
@pytest.mark.parametrize("ids", [None, range(60, 66)])
def test_validation_data_without_ids_is_unfit(head_config, tmp_path, chooser, ids):
    folder = released(with_validation(head_config, tmp_path, ids) | chooser, tmp_path / "run")
    for text in (" ".join(saved_claim(folder)["unfit"]), Page(tmp_path / "run").text):
        assert ("has no user ids" in text) == (ids is None)


@pytest.mark.parametrize(
    ("change", "words", "fit"),
    [
        ({}, None, True),
        ({"privacy.secret_seed": False}, "seed is public", False),
        ({"privacy.delta": 0.011}, "delta of 0.011 is large", False),
        ({"algorithm": "closed_form", "head.public_data": "public.npy"}, "head.public_data", True),
        ({"head.public_data": "public.npy"}, None, True),  # fedopt does not read it.
    ],
)
def test_a_caveat_reaches_every_output(
    head_config, tmp_path, monkeypatch, capsys, change, words, fit
):
    monkeypatch.chdir(tmp_path)
    np.save("public.npy", helpers.feature_arrays()["test_x"][:20])
    claim = fedjax_dp.train(head_config | CLEAN | change, "run")["privacy"]
    warned = capsys.readouterr().err
    assert claim == saved_claim(tmp_path / "run")
    assert claim["fit_for_release"] == fit == fedjax_dp.statement("run", "said")["fit_for_release"]
    if fit:
        assert fedjax_dp.export("run", format="torch", out="out")["privacy"] == claim
        exporting = capsys.readouterr().err
    else:
        with pytest.raises(InputError, match="--no_guarantee") as refusal:
            fedjax_dp.export("run", format="torch", out="out")
        exporting = str(refusal.value)
    assert len(claim["caveats"]) == bool(words)
    assert ("has this guarantee" in claim["statement"]) == (not words)
    for line in claim["caveats"]:
        texts = claim["statement"], warned, exporting, Page(tmp_path / "run").text
        assert words in line and all(line in text for text in texts)
    if words == "head.public_data":  # A later model holds the same whitening.
        later = fedjax_dp.train(head_config | CLEAN | {"model.start": "run"}, "later")["privacy"]
        assert later["caveats"] == claim["caveats"]


def test_a_start_that_validation_users_chose_is_unfit(head_config, tmp_path):
    chooses = {"keep": "best", "data.val_clients": 10}
    first = fedjax_dp.train(head_config | CLEAN | chooses, tmp_path / "a")["privacy"]
    later = fedjax_dp.train(head_config | CLEAN | {"model.start": tmp_path / "a"}, tmp_path / "b")
    assert first["fit_for_release"]
    assert ["if they train now" in reason for reason in later["privacy"]["unfit"]] == [True]


def test_merging_ids_after_a_start_regroups_the_users(head_config, tmp_path):
    fedjax_dp.train(head_config | CLEAN, tmp_path / "a")
    merged = {"model.start": tmp_path / "a", "data.user_ids": "merged"}
    later = fedjax_dp.train(head_config | CLEAN | merged, tmp_path / "b")["privacy"]
    assert later["composed"]["guarantee"] == "approximate" and not later["fit_for_release"]


def test_public_data_that_also_trains_is_unfit(head_config, tmp_path):
    np.save(tmp_path / "public.npy", helpers.feature_arrays()["train_x"][:20])
    config = head_config | CLEAN
    public = {"algorithm": "closed_form", "head.public_data": tmp_path / "public.npy"}
    claim = fedjax_dp.train(config | public, tmp_path / "run")["privacy"]
    assert claim == saved_claim(tmp_path / "run") and not claim["fit_for_release"]
    assert ["also in the training data" in reason for reason in claim["unfit"]] == [True]
    later = fedjax_dp.train(config | {"model.start": tmp_path / "run"}, tmp_path / "later")
    assert later["privacy"]["unfit"] == claim["unfit"]


@pytest.mark.parametrize(
    ("population", "delta", "warns"),
    [(5, None, False), (5, 0.17, True), (50, 0.01, False), (1000, 0.001, True)],
)
def test_a_large_delta_is_a_caveat(capsys, population, delta, warns):
    question = {"population": population, "cohort_size": 5, "rounds": 1, "delta": delta}
    claim = fedjax_dp.plan_privacy(**question, noise_multiplier=1)
    assert len(claim["caveats"]) == ("A delta of" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("more", [{"noise_cohort_size": 9}, {"sampling": "min_separation"}])
def test_the_record_survives_its_json(more):
    question = {"population": 99, "cohort_size": 5, "rounds": 3, "noise_multiplier": 2}
    written = fedjax_dp.plan_privacy(**question, **more)
    claim = Guarantee.from_json(json.loads(files.to_json(written)))
    assert claim.to_json() == written
    with pytest.raises(dataclasses.FrozenInstanceError):
        claim.label = "formal"
    with pytest.raises(ValueError, match="unknown terms"):
        Guarantee.from_json(written | {"guarantee": "proven"})
