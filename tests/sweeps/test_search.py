"""`sweep.trials`, against the theorem worked out by hand and against dp-accounting's event."""

import dataclasses
import json
import math
import shutil

import dp_accounting
import numpy as np
import pytest
from scipy import stats

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.cli import main
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.run.journal import Journal
from fedjax_dp.storage import export
from fedjax_dp.sweeps import search

RATE = "server.learning_rate"
GRID = {RATE: [0.0, 0.01, 0.1]}
ORDERS = search._ORDERS


@pytest.fixture
def config(head_config):
    changes = {"data.val_clients": 12, "privacy.noise_multiplier": 2.0, "rounds": 2}
    return head_config | changes | {"sweep.trials": 4}


def claim(z, cohort_size=1000, rounds=10):
    sampling = "full" if cohort_size == 1000 else "poisson"
    run = {"cohort_size": cohort_size, "rounds": rounds, "sampling": sampling}
    found = fedjax_dp.plan_privacy(population=1000, noise_multiplier=z, delta=1e-5, **run)
    return Guarantee.from_json(found)


def seed_that_draws(holds, mean):
    return next(seed for seed in range(1, 99) if holds(len(search.draw(seed, [{}], mean))))


@pytest.mark.parametrize("mean", [1, 10])
def test_the_epsilon_of_gaussians_by_hand(mean):
    a, curve = ORDERS, 10 * ORDERS / (2 * 6.0**2)  # Of the candidate with less noise.

    def delta_at(epsilon):  # Canonne, Kamath and Steinke's conversion, and a bound by KL.
        in_logs = (a - 1) * (curve - epsilon + np.log(1 - 1 / a)) - np.log(a)
        return min(np.exp(in_logs.min()), np.sqrt(1 - np.exp(-curve)).min())

    deltas = np.array([delta_at(math.log(order / (order - 1))) for order in a])
    best = curve + mean * deltas + math.log(mean / stats.poisson.sf(0, mean)) / (a - 1)
    expected = (best + np.log(1 - 1 / a) - np.log(1e-5 * a) / (a - 1)).min()
    found = search.search_guarantee([claim(9.0), claim(6.0)], mean)
    assert found.epsilon == pytest.approx(expected, rel=1e-6)


def by_dp_accounting(rate, z, rounds, mean):
    run = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
    event = dp_accounting.dp_event.RepeatAndSelectDpEvent(
        dp_accounting.SelfComposedDpEvent(run, rounds), mean, math.inf
    )
    return dp_accounting.rdp.RdpAccountant(ORDERS).compose(event).get_epsilon(1e-5)


def test_the_epsilon_of_sampled_runs_is_dp_accountings():
    expected = by_dp_accounting(0.1, 1.5, rounds=10, mean=10)
    found = search.search_guarantee([claim(1.5, 100)], 10).epsilon
    assert expected <= found <= expected + 1e-4


def test_candidates_that_are_worst_at_different_orders_cost_more_than_either():
    claims = [claim(8.0), claim(0.9, 10)]
    alone = [search.search_guarantee([each], 10).epsilon for each in claims]
    assert search.search_guarantee(claims, 10).epsilon > 1.01 * max(alone)


def test_a_search_needs_a_trusted_server():
    with pytest.raises(InputError, match="keeps the losing runs secret"):
        search.search_guarantee([dataclasses.replace(claim(6.0), trust="local")], 10)


def test_the_draw_is_poisson_and_uniform_with_replacement():
    draws = [search.draw(seed, [{"a": 0}, {"a": 1}], 3) for seed in range(1000)]
    counts = np.bincount(np.minimum([len(drawn) for drawn in draws], 7))
    expected = np.append(stats.poisson.pmf(range(7), 3), stats.poisson.sf(6, 3))
    assert stats.chisquare(counts, 1000 * expected).pvalue > 0.001
    points = [point for drawn in draws for point in drawn]
    assert stats.binomtest(sum(point["a"] for point in points), len(points)).pvalue > 0.001
    assert len({point["seed"] for point in points}) == len(points)


def test_only_the_best_is_released_and_with_the_searchs_epsilon(config, tmp_path, capsys):
    config |= {"seed": seed_that_draws(lambda count: count == 5, 4)}
    folder = tmp_path / "s"
    (row,) = fedjax_dp.sweep(config, folder, GRID)
    summaries = {p.parent: json.loads(p.read_text()) for p in folder.glob("trials/*/summary.json")}
    assert len(summaries) == 5
    assert row["val_mean"] == max(each["val"]["accuracy"] for each in summaries.values())
    cohorts = {helpers.metrics(path)[0]["unprotected"]["cohort_size"] for path in summaries}
    assert len(cohorts) > 1

    (best,) = (path for path in summaries if str(path) == row["runs"][0])
    params, description = export.load_model(folder / "release/model.safetensors")
    np.testing.assert_array_equal(helpers.flat(params), helpers.flat(helpers.tensors(best)))
    expected = search.search_guarantee([Guarantee.from_json(summaries[best]["privacy"])], 4).epsilon
    assert description["privacy"]["epsilon"] == row["epsilon"] == expected
    assert expected > summaries[best]["privacy"]["epsilon"]
    scores = fedjax_dp.evaluate(folder / "release", config["data.path"])
    assert scores["accuracy"] == pytest.approx(row["test_mean"])
    for path in summaries:  # No copy of a model keeps the epsilon that it had before the choice.
        saved = export.load_model(path / "model.safetensors")[1]["privacy"]
        assert saved == description["privacy"] if path == best else saved["guarantee"] != "formal"
        with pytest.raises(InputError, match="comes from a random search"):
            fedjax_dp.train(config | {"model.start": path}, tmp_path / "more")

    assert [path.name for path in (folder / "release").iterdir()] == ["model.safetensors"]
    assert best.name.split("_")[0].removeprefix("seed=") not in json.dumps(description)
    outside = [p for p in folder.rglob("*") if p.is_file() and folder / "trials" not in p.parents]
    for loser in summaries.keys() - {best}:
        assert not [path for path in outside if loser.name.encode() in path.read_bytes()]
    rate = json.loads((best / "config.json").read_text())["server"]["learning_rate"]
    assert description["privacy"]["search"]["settings"] == {RATE: rate}
    assert row["details"]["Model"].endswith(f"{RATE}={rate:g}")
    assert fedjax_dp.report(folder) == [row]
    capsys.readouterr()
    assert main(["report", str(folder)]) == 0
    assert "release/model.safetensors" in capsys.readouterr().out


def test_the_release_keeps_its_runs_caveats_and_no_path(config, tmp_path):
    config |= {"seed": seed_that_draws(lambda count: count == 1, 4), "model.start_is_public": True}
    config |= {"data.partition": "iid", "data.num_clients": 50}
    fedjax_dp.train(config | {"model.start_is_public": False}, tmp_path / "a")
    grid = {"model.start": [str(tmp_path / "a"), str(tmp_path / "a/model.safetensors")]}
    fedjax_dp.sweep(config, tmp_path / "s", grid)
    claim = export.load_model(tmp_path / "s/release/model.safetensors")[1]["privacy"]
    assert "simulated ones" in claim["statement"] and "declared public" in claim["statement"]
    assert str(tmp_path) not in json.dumps(claim)


def with_a_secret(config, monkeypatch, runs):
    """Leaves the seed out, and has the next secret draw so many runs."""
    secret = seed_that_draws(lambda count: count == runs, 4)
    monkeypatch.setattr("secrets.randbits", lambda _: secret)
    return config | {"seed": None}


def test_a_choice_on_data_without_user_ids_is_not_fit_for_release(config, tmp_path, monkeypatch):
    arrays = helpers.feature_arrays()
    arrays |= {"val_x": arrays["test_x"][:30] + 0.1, "val_y": arrays["test_y"][:30]}
    config |= {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "data.val_clients": 0}
    fedjax_dp.sweep(with_a_secret(config, monkeypatch, runs=1), tmp_path / "s", GRID)
    (reason,) = export.load_model(tmp_path / "s/release/model.safetensors")[1]["privacy"]["unfit"]
    assert "has no user ids" in reason


def test_a_secret_search_is_fit_resumes_and_cannot_be_changed(config, tmp_path, monkeypatch):
    config = with_a_secret(config, monkeypatch, runs=2) | {"checkpoint_every": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "save", lambda *_: helpers.crash())
        fedjax_dp.sweep(config, tmp_path / "s", GRID)
    assert not (tmp_path / "s/release").exists()
    assert (tmp_path / "s/secret_seed").stat().st_mode & 0o077 == 0
    rows = fedjax_dp.sweep(config, tmp_path / "s", GRID)
    assert fedjax_dp.sweep(config, tmp_path / "s", GRID) == rows

    trials = [
        json.loads(p.read_text())["privacy"] for p in tmp_path.glob("s/trials/*/summary.json")
    ]
    assert len({trial["secret_id"] for trial in trials}) == len(trials) == 2
    assert len({trial["count_id"] for trial in trials}) == 1
    assert not any(trial["fit_for_release"] for trial in trials)
    released = export.load_model(tmp_path / "s/release/model.safetensors")[1]["privacy"]
    assert (released["unfit"], released["count_epsilon"]) == ([], 0.16)
    expected = 0.16 + by_dp_accounting(20 / released["population"], 2.0, rounds=2, mean=4)
    assert expected <= released["epsilon"] <= expected + 0.02  # The rest allows for a second try.
    assert "leaves out that choice" not in (tmp_path / "s/report.html").read_text()
    assert fedjax_dp.statement(tmp_path / "s", tmp_path / "out")["fit_for_release"]

    for change, grid in (({"sweep.trials": 5}, GRID), ({}, {RATE: [0.1]}), ({"rounds": 3}, GRID)):
        with pytest.raises(InputError, match="drawn and accounted once"):
            fedjax_dp.sweep(config | change, tmp_path / "s", grid)
    with pytest.raises(InputError, match="holds a random search"):
        fedjax_dp.sweep(config | {"sweep.trials": 0}, tmp_path / "s", GRID)
    shutil.move(tmp_path / "s/secret_seed", tmp_path)
    with pytest.raises(InputError, match="cannot resume without"):
        fedjax_dp.sweep(config, tmp_path / "s", GRID)


def test_a_draw_of_no_run_releases_nothing(config, tmp_path, capsys):
    config |= {"sweep.trials": 1, "seed": seed_that_draws(lambda count: count == 0, 1)}
    assert fedjax_dp.sweep(config, tmp_path / "s", GRID) == []
    assert "drew no run" in capsys.readouterr().err
    assert not list(tmp_path.glob("s/**/*.safetensors"))
    assert main(["report", str(tmp_path / "s")]) == 2
    said = capsys.readouterr().err
    assert "drew no run" in said and "not finished" not in said
    assert fedjax_dp.sweep(config, tmp_path / "s", GRID) == []


@pytest.mark.parametrize(
    ("change", "grid", "message"),
    [
        ({}, {"seed": [0, 1]}, "Take seed out"),
        ({}, {"data.val_clients": [5, 9]}, "same users"),
        ({}, {"score": ["accuracy", "auroc"]}, "same score"),
        ({}, {"privacy.noise_multiplier": [0, 1]}, "a candidate has no privacy"),
        ({"privacy.noise_cohort_size": 40}, GRID, "a simulated one"),
        ({}, {"privacy.sampling": ["poisson", "fixed"]}, "no adjacency in common"),
        ({"sweep.refit": True}, GRID, "does not account for sweep.refit"),
        ({"data.val_clients": 0}, GRID, "Set data.val_clients"),
    ],
)
def test_a_search_that_cannot_be_accounted_is_refused(config, tmp_path, change, grid, message):
    with pytest.raises(InputError, match=message):
        fedjax_dp.sweep(config | change, tmp_path / "s", grid)
    assert not (tmp_path / "s").exists()
