import dataclasses
import json
import shutil

import dp_accounting
import numpy as np
import pytest
import safetensors.numpy

import fedjax_dp
import helpers
import hub_folders
import tiny_backbone
from fedjax_dp import InputError, guarantee
from fedjax_dp.cli import main
from fedjax_dp.methods.whitened.descent import start_noise
from fedjax_dp.models import tuning
from fedjax_dp.run.model.saved_model import saved_guarantee
from fedjax_dp.storage import export

STILL = {"server.learning_rate": 0, "rounds": 1}
IID = {"data.partition": "iid", "data.num_clients": 40}
RELEASED = helpers.ROOT / "tests/storage/format_1/trained"


def tensors(run):
    return safetensors.numpy.load_file(run / "model.safetensors")


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def by_pld(*claims):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for stage in (stage for claim in claims for stage in claim["stages"]):
        gaussian = dp_accounting.GaussianDpEvent(stage["noise_multiplier"])
        event = dp_accounting.PoissonSampledDpEvent(stage["sampling_rate"], gaussian)
        accountant.compose(event, stage["rounds"])
    return pytest.approx(accountant.get_epsilon(claims[0]["delta"]), rel=5e-3)


def test_a_chain_of_runs_composes_and_draws_new_cohorts(head_config, tmp_path, capsys):
    config, claims = head_config | {"privacy.epsilon": 2}, []
    for name, start in (("a", ""), ("b", tmp_path / "a"), ("c", tmp_path / "b/model.safetensors")):
        claims.append(fedjax_dp.train(config | {"model.start": start}, tmp_path / name)["privacy"])
    assert "composed" not in claims[0]
    assert claims[2]["epsilon"] == pytest.approx(2, rel=0.01)
    assert claims[1]["composed"]["epsilon"] == by_pld(*claims[:2])
    assert claims[2]["composed"]["epsilon"] == by_pld(*claims)
    assert claims[2]["composed"]["guarantee"] == "formal"
    sizes = {tuple(r["unprotected"]["cohort_size"] for r in rows(tmp_path / n)) for n in "abc"}
    assert len(sizes) == 3

    shown = f"epsilon {guarantee.rounded_up(claims[2]['composed']['epsilon']):g}"
    flags = helpers.flags(config | {"model.start": tmp_path / "b"})
    assert main(["train", *flags, f"--workdir={tmp_path / 'c'}"]) == 0
    assert f"with its start, {shown}" in capsys.readouterr().out
    assert shown in (tmp_path / "c/report.html").read_text()
    assert str(tmp_path).encode() not in (tmp_path / "c/model.safetensors").read_bytes()
    (row,) = fedjax_dp.report(tmp_path / "c", out=tmp_path / "report")
    assert row["composed_epsilon"] == claims[2]["composed"]["epsilon"] <= row["all_runs_epsilon"]
    with pytest.raises(InputError, match="the start changed"):
        fedjax_dp.train(config | {"model.start": tmp_path / "a"}, tmp_path / "c")
    with pytest.raises(InputError, match="does not account for model"):
        more = {"model.start": tmp_path / "a", "sweep.trials": 2, "data.val_clients": 5}
        fedjax_dp.sweep(config | more, tmp_path / "s", {"server.learning_rate": [0.1, 1]})


def test_a_start_without_a_guarantee_leaves_none_unless_it_is_public(head_config, tmp_path):
    fedjax_dp.train(head_config | {"privacy.epsilon": "inf"}, tmp_path / "a")
    for name, start in ("ba", "cb"):
        found = fedjax_dp.train(head_config | {"model.start": tmp_path / start}, tmp_path / name)
        saved = export.load_model(tmp_path / name / "model.safetensors")[1]
        for claim in (found["privacy"], saved["privacy"], *rows(tmp_path / name)):
            assert (claim["guarantee"], float(claim["epsilon"])) == ("none", np.inf)
        assert "model.start_is_public" in found["privacy"]["statement"]
    public = {"model.start": tmp_path / "a", "model.start_is_public": True}
    claim = fedjax_dp.train(head_config | public, tmp_path / "d")["privacy"]
    assert claim["guarantee"] == "formal" and claim["epsilon"] <= 8 and "composed" not in claim
    assert "declared public" in claim["statement"]


def test_a_simulated_start_counts_as_it_was_executed(head_config, tmp_path):
    first = fedjax_dp.train(head_config | {"privacy.population": 200}, tmp_path / "a")["privacy"]
    then = fedjax_dp.train(head_config | {"model.start": tmp_path / "a"}, tmp_path / "b")["privacy"]
    assert then["composed"]["epsilon"] > first["executed"]["epsilon"] > 8


def test_a_start_of_format_1_is_no_proven_bound(head_config, tmp_path):
    shutil.copytree(RELEASED / "fedopt_finished", tmp_path / "a")
    config = head_config | {"data.path": RELEASED / "features.npz", "cohort_size": 5}
    claim = fedjax_dp.train(config | {"model.start": tmp_path / "a"}, tmp_path / "b")["privacy"]
    assert claim["composed"]["guarantee"] == "approximate"
    assert claim["composed"]["epsilon"] > claim["epsilon"]
    assert any("format 1" in line for line in claim["caveats"])


@pytest.mark.parametrize(
    ("first", "then", "label", "warning"),
    [
        (IID, IID, "formal", None),
        (IID, IID | {"data.partition_seed": 1}, "approximate", "in another way"),
        (IID, IID | {"data.num_clients": 41}, "approximate", "in another way"),
        (IID, {}, "approximate", "in another way"),
        ({"keep": "best", "data.val_clients": 5}, {}, "formal", "if they train now"),
    ],
)
def test_users_whom_the_composed_epsilon_misses(head_config, tmp_path, first, then, label, warning):
    config = head_config | {"rounds": 1}
    fedjax_dp.train(config | first, tmp_path / "a")
    then = config | then | {"model.start": tmp_path / "a"}
    claim = fedjax_dp.train(then, tmp_path / "b")["privacy"]
    assert claim["composed"]["guarantee"] == label
    about_users = [line for line in claim["caveats"] if "start" in line and "seed" not in line]
    assert len(about_users) == bool(warning)
    assert all(warning in line and line in claim["statement"] for line in about_users)


def test_simulated_users_are_the_starts_only_on_the_same_rows(head_config, tmp_path):
    def composed(name, start, **data):
        config = head_config | IID | {"rounds": 1, "model.start": start} | data
        return fedjax_dp.train(config, tmp_path / name)["privacy"].get("composed")

    arrays = {key: value[::-1] for key, value in helpers.feature_arrays().items()}
    reordered = {"data.path": helpers.save_npz(tmp_path / "reordered.npz", arrays)}
    composed("a", "")
    assert composed("b", tmp_path / "a", **reordered)["guarantee"] == "approximate"
    assert composed("c", tmp_path / "b", **reordered)["guarantee"] == "approximate"
    alone = shutil.copy(tmp_path / "a/model.safetensors", tmp_path)
    assert composed("d", alone)["guarantee"] == "approximate"
    rows = fedjax_dp.report(tmp_path / "a", tmp_path / "b", out=tmp_path / "report")
    assert rows[0]["all_runs_guarantee"] == "approximate"
    for name in "ab":
        digest = json.loads((tmp_path / name / "run.json").read_text())["contents"][
            "the train data"
        ]
        assert digest[:12].encode() not in (tmp_path / "b/model.safetensors").read_bytes()


def test_releasing_runs_with_their_starts(head_config, tmp_path):
    def train(name, changes):
        config = head_config | {"privacy.epsilon": 2} | changes
        return fedjax_dp.train(config, tmp_path / name)["privacy"]

    def together(*names):
        rows = fedjax_dp.report(*(tmp_path / name for name in names), out=tmp_path / "report")
        return rows[0]["all_runs_epsilon"]

    a, sibling = train("a", {}), train("sibling", {"server.learning_rate": 1})
    b = train("b", {"model.start": tmp_path / "a", "seed": 1})
    assert together("b") == together("a", "b") == by_pld(a, b)
    # The start drew its sibling's cohorts, whether or not it is in the report.
    assert together("sibling", "b") == pytest.approx(together("a", "sibling", "b"))
    assert together("sibling", "b") > 1.1 * by_pld(a, sibling, b).expected


def test_a_forecast_counts_its_start(head_config, tmp_path):
    config = head_config | {"model.start": tmp_path / "a"}
    first = fedjax_dp.train(head_config, tmp_path / "a")["privacy"]
    (row,) = fedjax_dp.forecast(config, tmp_path / "f", [0], seeds=1)["rows"]
    assert row["executed_epsilon"] == by_pld(first, first)
    fedjax_dp.train(head_config | {"privacy.epsilon": "inf"}, tmp_path / "b")
    with pytest.raises(InputError, match="start_is_public"):
        fedjax_dp.forecast(config | {"model.start": tmp_path / "b"}, tmp_path / "g", [0])


@pytest.mark.parametrize("then", ["fedopt", "mime_lite", "whitened"])
def test_a_whitened_start_keeps_its_whitening(head_config, tmp_path, then):
    first = fedjax_dp.train(head_config | {"algorithm": "closed_form"}, tmp_path / "a")
    config = head_config | {"algorithm": then, "model.start": tmp_path / "a"}
    second = fedjax_dp.train(config, tmp_path / "b")
    before, after = tensors(tmp_path / "a"), tensors(tmp_path / "b")
    assert before.keys() == after.keys() and len(second["privacy"]["stages"]) == 1
    for name in before:
        assert np.array_equal(before[name], after[name]) == name.startswith("whitening/")
    assert second["test"]["accuracy"] >= first["test"]["accuracy"] - 0.1 > 0.7
    scores = fedjax_dp.evaluate(tmp_path / "b", config["data.path"])
    assert scores["loss"] == pytest.approx(second["test"]["loss"], rel=1e-4)


def test_going_on_with_much_noise_keeps_the_start(head_config, tmp_path):
    arrays = helpers.feature_arrays(width=32, classes=10)
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    config |= {"algorithm": "whitened"}
    first = fedjax_dp.train(config | {"privacy.epsilon": 2}, tmp_path / "a")
    config |= {"model.start": tmp_path / "a", "privacy.epsilon": 0.05}
    then = fedjax_dp.train(config, tmp_path / "b")
    old, new = (each["privacy"]["noise_on_mean"] for each in (first, then))
    as_a_new_head = 1.5 / (new * 20**0.5)
    assert then["method"]["step"] == pytest.approx(as_a_new_head * old / np.hypot(old, new), 1e-4)
    before, after = (tensors(tmp_path / name)["head/kernel"] for name in "ab")
    assert 0 < np.linalg.norm(after - before) < 0.15 * np.linalg.norm(before)
    assert fedjax_dp.train(config, tmp_path / "b")["method"] == then["method"]


@pytest.mark.parametrize("folder", [RELEASED, RELEASED.parent.parent / "format_2"])
def test_the_noise_of_a_released_start_is_known(folder):
    file = folder / "whitened_finished/model.safetensors"
    claim = saved_guarantee(file, export.load_model(file)[1])
    head = claim.stages[-1]
    expected = head["noise_multiplier"] / claim.population / head["rounds"] ** 0.5
    assert start_noise([claim]) == pytest.approx(expected)
    assert start_noise([claim] * 4) == pytest.approx(expected / 2)
    assert start_noise([dataclasses.replace(claim, public_start=True), claim]) == 0


def test_users_with_other_labels_move_even_a_start_without_noise(head_config, tmp_path):
    arrays = helpers.feature_arrays(users=400, width=32)
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    config |= {"algorithm": "whitened"}
    fedjax_dp.train(config | {"privacy.epsilon": "inf"}, tmp_path / "a")
    shifted = arrays | {y: (arrays[y] + 1) % 3 for y in ("train_y", "test_y")}
    config |= {"data.path": helpers.save_npz(tmp_path / "b.npz", shifted), "privacy.epsilon": 2}
    config |= {"model.start": tmp_path / "a", "model.start_is_public": True}
    assert fedjax_dp.train(config, tmp_path / "b")["test"]["accuracy"] > 0.9


def test_local_steps_see_the_whitened_features(head_config, tmp_path):
    fedjax_dp.train(head_config | {"algorithm": "whitened", "head.rounds": 1}, tmp_path / "a")
    plain = {"privacy.epsilon": "inf", "privacy.sampling": "full", "rounds": 1}
    plain |= {"server.optimizer": "sgd", "server.learning_rate": 1, "model.start": tmp_path / "a"}
    fedjax_dp.train(head_config | plain, tmp_path / "b")
    start, arrays = tensors(tmp_path / "a"), helpers.feature_arrays()
    x = helpers.unit(helpers.unit(arrays["train_x"]) - start["whitening/mean"])
    x = helpers.unit(x @ start["whitening/matrix"])
    error = helpers.softmax_error(x @ start["head/kernel"] + start["head/bias"], arrays["train_y"])
    wanted = start["head/kernel"] - 0.1 * x.T @ error / len(x)
    np.testing.assert_allclose(tensors(tmp_path / "b")["head/kernel"], wanted, atol=1e-5)


def test_classes_are_matched_by_name(head_config, tmp_path, capsys):
    def named(name, *names):
        arrays = helpers.named(helpers.feature_arrays(), names)
        return head_config | {"data.path": helpers.save_npz(tmp_path / f"{name}.npz", arrays)}

    fedjax_dp.train(named("a", "ant", "bee", "cat"), tmp_path / "a")
    config = named("b", "bee", "cat", "dog") | STILL | {"model.start": tmp_path / "a"}
    fedjax_dp.train(config, tmp_path / "b")
    old, new = (tensors(tmp_path / name)["head/kernel"] for name in "ab")
    np.testing.assert_allclose(new, np.c_[old[:, 1:], old.mean(axis=1)], atol=1e-7)
    assert "has not learned the class 'dog'" in capsys.readouterr().err


def test_film_goes_on_from_a_head_and_not_back(tmp_path):
    config = {"data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays())}
    config |= {"model.image_size": 8, "rounds": 1, "cohort_size": 4, "engine.num_devices": 1}

    def train(name, backbone=tiny_backbone.make, **changes):
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        return fedjax_dp.train(config | changes, tmp_path / name, backbone=backbone())

    train("a", algorithm="whitened", head__rounds=2)
    film = {"algorithm": "whitened", "model__tune": "film"}
    found = train("b", model__start=tmp_path / "a", **film)
    assert [stage["name"] for stage in found["privacy"]["stages"]] == ["fedopt"]
    train("c", model__start=tmp_path / "b", server__learning_rate=0, **film)
    assert tensors(tmp_path / "a").keys() < tensors(tmp_path / "b").keys()
    np.testing.assert_equal(tensors(tmp_path / "c"), tensors(tmp_path / "b"))
    with pytest.raises(InputError, match="which this run would not train"):
        train("d", model__start=tmp_path / "b")


def test_refusals(head_config, tmp_path):
    fedjax_dp.train(head_config, tmp_path / "a")
    params, description = export.load_model(tmp_path / "a/model.safetensors")

    def refused(message, changes=(), params=params, **edits):
        export.save_model(tmp_path / "m.safetensors", params, description | edits)
        config = head_config | {"model.start": tmp_path / "m.safetensors"} | dict(changes)
        with pytest.raises(InputError, match=message):
            fedjax_dp.train(config, tmp_path / "b")
        assert not (tmp_path / "b/run.json").exists()

    refused("does not exist", {"model.start": tmp_path / "nowhere"})
    refused("which is empty", {"model.start": "", "model.start_is_public": True})
    refused("no whitening", {"algorithm": "whitened"})
    refused("would discard", {"algorithm": "closed_form"})
    refused("did not start from the class names", {"head.prompt": "a {}"})
    refused("other pretrained weights", weights_digest="0")
    refused("several to an example", multi_label=True)
    refused("of the shape", params=params | {"head/kernel": params["head/kernel"][1:]})
    refused("tensors are damaged", params=params | {"head/bias": params["head/bias"] * np.nan})
    refused("guarantee in .* is damaged", privacy=description["privacy"] | {"stages": [{}]})
    refused("random search", privacy=description["privacy"] | {"search": {}})


@pytest.mark.slow
def test_a_whitened_head_goes_on_without_any_noise(head_config, tmp_path):
    config = head_config | {"algorithm": "whitened", "head.rounds": 2, "privacy.epsilon": "inf"}
    before = fedjax_dp.train(config, tmp_path / "start")["test"]
    after = fedjax_dp.train(config | {"model.start": tmp_path / "start"}, tmp_path / "run")["test"]
    assert after["loss"] < before["loss"]


def test_a_stopped_run_is_a_start_with_its_newest_intact_checkpoint(head_config, tmp_path):
    config = head_config | {"checkpoint_every": 2}
    with pytest.MonkeyPatch.context() as patch:
        helpers.interrupted(config, tmp_path / "early", patch, 1)
        helpers.interrupted(config, tmp_path / "stopped", patch, 5)
    with pytest.raises(InputError, match="neither a model nor a checkpoint"):
        fedjax_dp.train(config | {"model.start": tmp_path / "early"}, tmp_path / "none")
    start = config | STILL | {"model.start": tmp_path / "stopped"}
    (earlier,) = fedjax_dp.train(start, tmp_path / "a")["privacy"]["earlier"]
    assert earlier["stages"][0]["rounds"] == 6  # All that were planned.
    shutil.rmtree(tmp_path / "stopped/checkpoints/4/d")
    fedjax_dp.train(start, tmp_path / "b")
    newest, older = (np.abs(tensors(tmp_path / name)["head/kernel"]).sum() for name in "ab")
    assert newest > older > 0
    with pytest.raises(InputError, match="the start changed"):
        fedjax_dp.train(start, tmp_path / "a")


def test_a_stopped_run_hands_on_the_head_of_its_class_names(tmp_path, monkeypatch):
    arrays = helpers.named(helpers.image_arrays(), ["red", "green", "blue"])
    config = {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "seed": 0}
    config |= {"model.backbone": str(hub_folders.siglip(tmp_path / "siglip")), "rounds": 2}
    config |= {"model.image_size": 8, "cohort_size": 4, "checkpoint_every": 1}
    config |= {"head.prompt": "a {}", "privacy.noise_multiplier": 1, "engine.num_devices": 1}
    helpers.interrupted(config, tmp_path / "a", monkeypatch, 2)
    start = config | STILL | {"model.start": tmp_path / "a"}
    with pytest.raises(InputError, match="began from the class names"):
        fedjax_dp.train(start | {"head.prompt": ""}, tmp_path / "b")
    fedjax_dp.train(start, tmp_path / "b")
    fedjax_dp.train(config, tmp_path / "a")
    for name in tuning.PROMPT:
        np.testing.assert_array_equal(tensors(tmp_path / "b")[name], tensors(tmp_path / "a")[name])
