"""The verdict, the stars, the figures and the breakdown, on runs whose scores the tests set."""

import math
import re
import shutil

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import fedjax_dp
import helpers
from fedjax_dp import guarantee
from fedjax_dp.reporting import pages, run_page
from reports import Page, edit, fake_run
from reports import without_pdfs as without_pdfs

RATE = "server.learning_rate"


def compared(tmp_path, runs):
    """The rows for runs given as (changes, test score, validation score)."""
    folders = [fake_run(tmp_path / str(i), *run) for i, run in enumerate(runs)]
    return fedjax_dp.report(*folders, out=tmp_path / "out")


def verdicts(rows):
    return [row["verdict"] for row in rows if row["verdict"]]


def test_the_verdict_goes_by_validation_across_methods(tmp_path):
    plain = {"privacy.epsilon": "inf"}
    runs = [({RATE: 0.1}, 0.9, 0.5), ({RATE: 0.2}, 0.4, 0.6), ({"model.tune": "film"}, 0.61, 0.7)]
    runs += [({"privacy.epsilon": 1}, 0.3, 0.3), (plain, 0.99, 0.8)]
    rows = compared(tmp_path, [*runs, (plain | {"model.tune": "all"}, 0.85, 0.9)])
    (text,) = verdicts(rows)
    assert text.startswith(
        "The best of 3 choices on validation data is FedAdam, with 61.0% test accuracy at epsilon 8"
    )
    (details,) = (row["details"] for row in rows if row["verdict"])
    assert details["Model"].startswith("FedAdam, FiLM, resnet18") and "500" in details["Users"]
    assert details["Without privacy"].startswith("85.0%, by FedAdam, All")
    page = page_of(tmp_path / "out")
    assert re.search(f'</h1>\\s*<div class="note verdict"><p>{text}</p>', page) and ". " not in text
    assert re.findall(r"<b>([\d.]+)</b>", page) == ["61.0", "85.0"]  # Not 99.0, the highest.
    for output in (page, pages.as_text(rows)):
        assert output.count("adjacency") == 1
    starred = [line.split()[2] for line in pages.as_text(rows).splitlines() if line[:1] == "*"]
    assert starred == ["61.0", "85.0"]  # The run at epsilon 1 had no rival.


def page_of(folder):
    return (folder / "report.html").read_text()


def test_without_validation_data_nothing_is_called_a_choice(tmp_path):
    rows = compared(tmp_path, [({"model.tune": "film"}, 0.5), ({}, 0.7), ({"data.path": "b"}, 0.1)])
    first, second = verdicts(rows)
    assert first.startswith("On digits: Without validation data nothing is chosen")
    assert "70.0%" in first and "10.0%" in second
    assert "*" not in pages.as_text(rows)


def test_each_curve_has_its_line_without_privacy_and_a_colour_of_its_own(tmp_path):
    runs = [
        ({"rounds": rounds, "privacy.epsilon": epsilon}, rounds / 20 + gain)
        for rounds in range(1, 12)
        for epsilon, gain in ((1, 0), (2, 0.01), ("inf", 0.02))
    ]
    compared(tmp_path, runs)
    figure = (tmp_path / "out/figures/by_epsilon.svg").read_text()
    dashed = re.findall(r"stroke-dasharray[^\"]*stroke: (#\w+)", figure)
    assert len(dashed) == len(set(dashed)) == 9 + 1  # The last is the legend's.
    assert (
        "The highest 9 of 11 lines" in figure
        and "rounds=2<" not in figure
        and "rounds=3<" in figure
    )


def test_a_simulated_run_that_stopped_early(head_config, tmp_path):
    changes = {"privacy.population": 5000, "data.val_clients": 12, "eval_every": 1, "rounds": 30}
    changes |= {"keep": "best", "patience": 2, "personalize.epochs": 1}
    summary = fedjax_dp.train(head_config | changes, tmp_path / "run")
    (row,) = fedjax_dp.report(tmp_path / "run")
    executed = guarantee.rounded_up(summary["privacy"]["executed"]["epsilon"])
    assert re.search("simulated epsilon 8, .* commonest class gives 33.3%", row["verdict"])
    assert re.search(f"5,000 .* on 48, has epsilon {executed:g} .*formal", row["details"]["Users"])
    page, rounds = Page(tmp_path / "run").text, len(helpers.metrics(tmp_path / "run"))
    assert f"round {summary['kept_round']} of 30" in page and f"after round {rounds}." in page
    assert "12 for validation" in page  # The test split has no user ids.
    assert f"{summary['personalized']['after']:.1%}" in page
    assert re.search(r"Who is served badly\s+These figures .* outside the guarantee", page)


def test_chance_for_several_labels(head_config, tmp_path):
    arrays, rng = helpers.feature_arrays(), np.random.default_rng(0)
    for split in ("train", "test"):
        arrays[f"{split}_y"] = rng.random((len(arrays[f"{split}_x"]), 3)) < [0.1, 0.3, 0.8]
    data = helpers.save_npz(tmp_path / "a.npz", arrays)
    fedjax_dp.train(head_config | {"data.path": data, "rounds": 1}, tmp_path / "run")
    expected = metrics.average_precision_score(arrays["test_y"], np.zeros((90, 3)))
    assert f"chance is {expected:.1%}" in Page(tmp_path / "run").text


def test_a_released_run_has_a_verdict_without_a_breakdown(tmp_path):
    trained = helpers.ROOT / "tests/storage/format_1/trained"
    (row,) = fedjax_dp.report(shutil.copytree(trained / "film_finished", tmp_path / "run"))
    classes = len(np.unique(np.load(trained / "images.npz")["train_y"]))
    assert f"chance is {1 / classes:.1%} or more" in row["verdict"]
    assert "served badly" not in page_of(tmp_path / "run")


@pytest.mark.parametrize("count", [3, 100, 10_000])
def test_the_confusion_matrix_is_small_and_true(count):
    rng = np.random.default_rng(0)
    true = rng.integers(count - 1, size=3000)  # The last class has no example.
    guess = np.where(rng.random(3000) < 0.6, true, rng.integers(count, size=3000))
    cells, counts = np.unique(np.c_[true, guess], axis=0, return_counts=True)
    sizes, hits = (np.bincount(each, minlength=count) for each in (true, true[true == guess]))
    classes = {
        str(i): {"score": hits[i] / n if n else None, "examples": n}
        for i, n in enumerate(sizes.tolist())
    }
    part = {"classes": classes, "confusion": np.c_[cells, counts].tolist()}
    found = run_page.breakdown({"test": {"accuracy": 0}, "breakdown": {"test": part}})

    if count <= 20:
        matrix = [[found["counts"].get((i, j), 0) for j in range(count)] for i in range(count)]
        np.testing.assert_array_equal(matrix, metrics.confusion_matrix(true, guess))
    else:
        assert not found["counts"] and len(found["mistakes"].rows) == 10
    for actual, taken_for, examples, _ in found["mistakes"].rows:
        assert int(examples) == np.sum((true == int(actual)) & (guess == int(taken_for)))
    worst = found["rankings"][0][0].rows[0][0]
    assert classes[worst]["score"] == (hits[sizes > 0] / sizes[sizes > 0]).min()


@pytest.mark.parametrize(
    "values", [[0, 0], [5, 5], [0.1, 0.100001], [-3, 1e30], [1e-12, 3e-12], [7], range(2000)]
)
def test_a_curve_stays_within_its_axes_and_reads_true(values):
    rows = [{"round": i + 1, "unprotected": {"train_loss": v}} for i, v in enumerate(values)]
    (panel,) = run_page.panels(rows, "accuracy")
    places, labels = zip(*panel.y_ticks, strict=True)
    numbers = [float(label.replace(",", "")) for label in labels]
    assert len(panel.points) <= 501 and len(set(labels)) == len(labels) <= 7
    assert all(places[-1] <= y <= places[0] for _, y in panel.points)
    assert panel.points[-1][1] == pytest.approx(np.interp(values[-1], numbers, places), abs=0.11)


@pytest.mark.parametrize("z", [0.6, 4.0])
def test_the_plain_words_give_the_best_guess_and_what_it_assumes(head_config, tmp_path, z):
    config = head_config | {"rounds": 1, "privacy.sampling": "full", "privacy.noise_multiplier": z}
    claim = fedjax_dp.train(config, tmp_path / "run")["privacy"]
    words = Page(tmp_path / "run").text
    factor, right = re.search(r"than ([\d,.]+) times.* at most ([\d.]+)%", words).groups()
    assert 1 <= float(factor.replace(",", "")) / math.exp(claim["epsilon"]) < 1.01
    assert 0 <= float(right) / 100 - stats.norm.cdf(0.5 / z) < 0.001
    assert "states the number of users" in words and "count as public" in claim["statement"]


def test_a_continued_run_is_compared_by_its_composed_epsilon(head_config, tmp_path):
    config = head_config | {"data.val_clients": 10, "privacy.epsilon": 2}
    fedjax_dp.train(config | {"privacy.epsilon": 8}, tmp_path / "start")
    changes = {"on": {"model.start": tmp_path / "start"}, "a": {}, "b": {"client.learning_rate": 0}}
    changes["c"] = {"privacy.epsilon": 4}
    for name, more in changes.items():
        fedjax_dp.train(config | more, tmp_path / name)
    edit(tmp_path / "on", "summary", {"val": {"accuracy": 1.0}})  # No rival scores higher.
    on, a, b, _ = fedjax_dp.report(*(tmp_path / name for name in changes), out=tmp_path / "out")
    assert on["val_mean"] >= a["val_mean"] and on["composed_epsilon"] > 8
    assert [row["best"] for row in (on, a, b)] == [False, True, False]
    ticks = re.findall(r">([\d.]+)</text>", (tmp_path / "out/figures/by_epsilon.svg").read_text())
    assert f"{guarantee.rounded_up(on['composed_epsilon'], 3):g}" in ticks


@pytest.mark.parametrize("held_out", ["data.val_clients", "data.test_clients", "both"])
def test_a_sweep_over_personalisation_is_ranked_by_it(head_config, tmp_path, capsys, held_out):
    arrays = {k: v for k, v in helpers.feature_arrays().items() if k.startswith("train")}
    arrays["train_y"] = arrays["train_client"] % 3  # Only a user's own examples tell its label.
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "own.npz", arrays)}
    keys = ["data.val_clients", "data.test_clients"] if held_out == "both" else [held_out]
    config |= dict.fromkeys(keys, 15) | {"personalize.epochs": 5, "rounds": 1}
    still, tuned = fedjax_dp.sweep(config, tmp_path / "s", {"personalize.learning_rate": [0, 0.3]})
    for split in (key.removeprefix("data.").removesuffix("_clients") for key in keys):
        assert tuned[f"{split}_mean"] == still[f"{split}_mean"]
        assert tuned[f"personalized_{split}_mean"] > still[f"personalized_{split}_mean"] + 0.15
    shown = f"{100 * tuned[f'personalized_{split}_mean']:.1f}"
    assert still["verdict"] is None and tuned["details"]["After personalisation"] == f"{shown}%"
    assert tuned["best"] == ("data.val_clients" in keys)  # Test users choose nothing.
    assert f"personalized {split}" in Page(tmp_path / "s").text
