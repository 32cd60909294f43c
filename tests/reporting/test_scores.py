"""The score that chooses, on data where accuracy misleads, and output that a person can read."""

import re

import numpy as np
import pytest
from sklearn import metrics

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.cli import main
from fedjax_dp.config.loading import resolve
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.reporting import pages
from fedjax_dp.run import evaluation
from fedjax_dp.run.journal import Journal
from fedjax_dp.storage.rundir import RunDir
from reports import Page, edit, fake_run
from reports import without_pdfs as without_pdfs

RATE = "server.learning_rate"


def three_models(share):
    """Gives the scores of three models, each of which is the best by another."""
    names = ("accuracy", "balanced_accuracy", "auroc")
    others = dict.fromkeys(names, 0.5) | {"commonest_share": share}
    return [others | {name: 0.9} for name in names]


@pytest.mark.parametrize(
    ("score", "share", "best"),
    [("auto", 0.8, 0), ("auto", 0.81, 2), ("accuracy", 0.98, 0), ("balanced_accuracy", 0.5, 1)],
)
def test_the_score_chooses_rounds_and_members(tmp_path, score, share, best):
    plan = Plan((helpers.stage_plan(9, 3, 3),), 0.1)
    journal = Journal(RunDir(tmp_path), plan, resolve({"keep": "best", "score": score}))
    folders = []
    for done, scores in enumerate(three_models(share), 1):
        journal.rows.append({"round": done, "unprotected": {}})
        journal.add_scores(scores, {})
        on_test = scores | {"commonest_share": 1 - share}  # The test data has no say.
        folders.append(
            fake_run(tmp_path / str(done), {RATE: done, "score": score}, on_test, scores)
        )
    rows = fedjax_dp.report(*folders, out=tmp_path / "out")
    assert journal.kept_round - 1 == [row["best"] for row in rows].index(True) == best
    assert rows[best]["test_mean"] == 0.9


def test_runs_that_began_without_the_new_scores_go_on_by_accuracy(tmp_path):
    old, new = {"accuracy": 0.6}, three_models(0.98)[2]
    journal = Journal(RunDir(tmp_path), Plan((helpers.stage_plan(9, 2, 3),), 0.1), resolve(None))
    for done, scores in enumerate((old, new), 1):
        journal.rows.append({"round": done, "unprotected": {}})
        journal.add_scores(scores, {})
    assert journal.latest_score == "val accuracy 0.500"
    folders = [fake_run(tmp_path / str(i), {RATE: i}, s, s) for i, s in enumerate((old, new))]
    rows = fedjax_dp.report(*folders, out=tmp_path / "out")
    assert [(row["metric"], row["best"]) for row in rows] == [("accuracy", 1), ("accuracy", 0)]


def test_a_score_that_the_data_cannot_give_is_refused():
    data = helpers.client_data([2, 2], classes=1)
    dataset = helpers.dataset_of(data)._replace(splits={"val": data})
    with pytest.raises(InputError, match="two classes"):
        evaluation.check_score("auroc", dataset)
    with pytest.raises(InputError, match="one label each"):
        evaluation.check_score("accuracy", dataset._replace(multi_label=True))


def test_a_sweep_with_rare_positives(head_config, tmp_path, capsys):
    rng, arrays = np.random.default_rng(0), {}
    for first, (split, rows) in enumerate((("train", 2000), ("val", 500), ("test", 500))):
        y = (np.arange(rows) % 50 == 0).astype(int)
        x = 1 + rng.normal(size=(rows, 8)) + 2 * y[:, None] * np.eye(8)[0]
        users = 1000 * first + np.arange(rows) // 5
        arrays |= {f"{split}_x": x, f"{split}_y": y, f"{split}_client": users}
    arrays = helpers.named(arrays, ["well", "ill"])
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    config |= {"personalize.epochs": 1, "personalize.learning_rate": 0}
    grid = ["--grid", f"{RATE}=0.001,0.1", "seed=0,1"]
    assert main(["sweep", *helpers.flags(config), f"--workdir={tmp_path / 's'}", *grid]) == 0
    out, err = capsys.readouterr()
    assert out.count("adjacency") == err.count("seed is public") == err.count("Read ") == 1

    rows = fedjax_dp.report(tmp_path / "s")
    (best,) = (row for row in rows if row["best"])
    areas = []
    for run in best["runs"]:
        chances = [
            each["probabilities"]["ill"] for each in fedjax_dp.predict(run, arrays["test_x"])
        ]
        areas.append(metrics.roc_auc_score(arrays["test_y"] == "ill", chances))
    assert best["metric"] == "auroc" and best["test_mean"] == pytest.approx(
        np.mean(areas), abs=1e-3
    )
    assert best["personalized_test_mean"] != pytest.approx(0.98, abs=0.01)  # It is no accuracy.
    assert re.search("test AUROC at epsilon 8, .* commonest class gives 50.0%", best["verdict"])
    assert best["details"]["Accuracy"].endswith("commonest class gives 98.0%")
    false, true, _ = metrics.roc_curve(arrays["test_y"] == "ill", chances, drop_intermediate=False)
    found = f"ill 10 {true[false <= 0.1].max():.1%} {true[false <= 0.05].max():.1%}"
    assert found in " ".join(Page(tmp_path / run).text.split())
    assert "Sensitivity to ill" in Page(tmp_path / "s").text


def test_a_wide_table_fits_a_terminal_and_loses_nothing(tmp_path):
    keys = [RATE, "client.learning_rate", "privacy.clip", "privacy.clip_quantile", "server.beta1"]
    folders = [
        fake_run(tmp_path / str(v), dict.fromkeys(keys, v) | {"data.path": f"{v}" * 30}, v, v)
        for v in (0.125, 0.25)
    ]
    edit(folders[1], "summary", {"privacy": {"delta": 1e-7, "trust": "local"}})
    text = pages.as_text(fedjax_dp.report(*folders, out=tmp_path / "out"))
    assert max(map(len, text.splitlines())) <= 120
    assert {f"{key}=0.125" for key in keys} <= set(text.split())
    assert "8 (delta: 1e-07; against: everyone)" in text


def test_what_is_sent_once_is_not_what_is_sent_in_a_round(tmp_path):
    stages = [
        {"name": "covariance", "upload_bytes": 900_000},
        {"name": "head", "upload_bytes": 2000},
    ]
    sent = {"upload_bytes": 900_000, "total_upload_bytes": 940_000, "stages": stages}
    edit(fake_run(tmp_path / "run", {}, 0.5), "summary", {"communication": sent})
    fedjax_dp.report(tmp_path / "run", out=tmp_path / "out")
    figure = (tmp_path / "out/figures/communication.svg").read_text()
    assert re.findall(r">([\d.]+\.\d kB)<", figure) == ["2.0 kB", "940.0 kB"]


def test_layers_are_compared_as_backbones_are(tmp_path):
    for layer, score in ((2, 0.7), (3, 0.6)):
        folder = fake_run(tmp_path / str(layer), {"model.layer": layer}, score, score)
        edit(folder, "summary", {"method": {"layer": layer}})
    rows = fedjax_dp.report(*tmp_path.iterdir(), out=tmp_path / "out")
    assert all(row["selected"] for row in rows)
    assert "resnet18 layer 3 head" in (tmp_path / "out/tables/by_model.csv").read_text()
    assert [row["details"]["Model"] for row in rows if row["best"]] == [
        "FedAdam, Head, resnet18, layer=2"
    ]
