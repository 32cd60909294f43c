"""Sweeps without a seed: one secret, one noisy count, and what the members say of themselves."""

import json
import shutil
from unittest import mock

import dp_accounting
import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.config.loading import resolve
from fedjax_dp.run.journal import Journal
from fedjax_dp.storage import export
from fedjax_dp.sweeps import folder as folders
from fedjax_dp.sweeps.grid import folder_name
from fedjax_dp.tools import spending

EPSILON, RATE = "privacy.epsilon", "server.learning_rate"
ROUNDS, COHORT = 4, 20


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "users.npz"
    data = helpers.save_npz(path, helpers.feature_arrays(users=1000))
    sizes = {"rounds": ROUNDS, "cohort_size": COHORT, "checkpoint_every": 1}
    return {"data.path": data, "model.backbone": "none", "engine.num_devices": 1} | sizes


@pytest.fixture(scope="module")
def budgets(config, tmp_path_factory):
    """A finished sweep that chooses nothing, and how many members each of its jobs had."""
    folder = tmp_path_factory.mktemp("sweeps") / "budgets"
    with mock.patch.object(folders, "train_together", wraps=folders.train_together) as jobs:
        rows = fedjax_dp.sweep(config, folder, {EPSILON: [4, 8, np.inf]})
    return folder, rows, [len(call.args[1]) for call in jobs.call_args_list]


def member(folder, **point):
    keys = {"epsilon": EPSILON, "rate": RATE}
    return folder / folder_name({keys.get(key, key): value for key, value in point.items()})


def privacy(run):
    return export.load_model(run / "model.safetensors")[1]["privacy"]


def cohorts(run):
    return [row["unprotected"]["cohort_size"] for row in helpers.metrics(run)]


def total(*paths):
    return spending.total([run for path in paths for run in spending.runs_in(path)]).guarantee


def by_pld(*groups):
    """The epsilon of groups of runs, where those of a group share their cohorts."""
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=5e-3)
    for group in groups:
        claims = list(map(privacy, group))
        (population,) = {claim["population"] for claim in claims}
        z = sum(claim["noise_multiplier"] ** -2 for claim in claims) ** -0.5
        noise = dp_accounting.GaussianDpEvent(z)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(COHORT / population, noise), ROUNDS)
    return accountant.get_epsilon(1e-5)


def test_members_are_paired_side_by_side_and_fit_for_release(budgets):
    folder, _, widths = budgets
    small, large, bare = (member(folder, epsilon=e) for e in (4.0, 8.0, np.inf))
    assert widths == [2, 1]
    assert cohorts(small) == cohorts(large) == cohorts(bare)
    assert len({privacy(run)["population"] for run in (small, large, bare)}) == 1
    for run, budget in ((small, 4), (large, 8)):
        claim = privacy(run)
        assert (claim["unfit"], claim["count_epsilon"]) == ([], 0.08)
        assert budget - 0.02 < claim["epsilon"] <= budget
        assert claim["epsilon"] == pytest.approx(0.08 + by_pld([run]), abs=0.02)


def test_the_secret_is_in_its_files_alone(budgets):
    folder, *_ = budgets
    assert folder.stat().st_mode & 0o777 == 0o700
    secrets = {path.read_bytes() for path in folder.rglob("secret_seed")}
    assert len(secrets) == 2  # The sweep's, and the one that its members share.
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if path.name == "secret_seed":
            assert path.stat().st_mode & 0o077 == 0
        else:
            assert not any(secret in path.read_bytes() for secret in secrets)


def test_totals_charge_for_shared_cohorts_and_for_the_count_once(budgets, tmp_path):
    folder, rows, _ = budgets
    runs = [member(folder, epsilon=e) for e in (4.0, 8.0)]
    expected = pytest.approx(0.08 + by_pld(runs), abs=0.03)
    assert by_pld(runs) > by_pld(runs[:1], runs[1:]) + 1
    alone = [shutil.copy(run / "model.safetensors", tmp_path / run.name) for run in runs]
    copy = shutil.copytree(runs[1], tmp_path / "copy")
    for given in (runs, alone, [alone[0], copy], [*runs, *alone, copy]):
        together = total(*given)
        assert (together.epsilon, together.count_epsilon) == (expected, 0.08)
    assert rows[0]["private_runs_epsilon"] == expected


def test_a_begun_member_keeps_its_secret_and_its_count(config, tmp_path, monkeypatch):
    folder, save = tmp_path / "s", Journal.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "save", lambda *arguments: (save(*arguments), helpers.crash()))
        fedjax_dp.sweep(config, folder, {EPSILON: [8]})
    begun, later = member(folder, epsilon=8.0), member(folder, epsilon=4.0)
    alone = shutil.copytree(begun, tmp_path / "alone")
    fedjax_dp.train(alone / "config.json", alone)
    fedjax_dp.sweep(config, folder, {EPSILON: [4, 8]})
    assert helpers.results(begun) == helpers.results(alone)
    assert [privacy(run)["count_epsilon"] for run in (begun, later)] == [0.16, 0.08]
    assert total(folder).count_epsilon == pytest.approx(0.24)


def test_each_seed_picks_another_secret(config, tmp_path):
    (row,) = fedjax_dp.sweep(config | {"privacy.secret_seed": True}, tmp_path, {"seed": [0, 1]})
    runs = [member(tmp_path, seed=seed) for seed in (0, 1)]
    assert row["seeds"] == len({(run / "secret_seed").read_text() for run in runs}) == 2
    assert all(privacy(run)["fit_for_release"] for run in runs)
    assert total(tmp_path).epsilon == pytest.approx(0.16 + by_pld(runs[:1], runs[1:]), abs=0.03)


def test_compared_and_refitted_members_are_not_fit_for_release(config, tmp_path):
    config = config | {"data.val_clients": 50, "sweep.refit": True}
    fedjax_dp.sweep(config, tmp_path / "s", {RATE: [0, 0.1]})
    loser, winner = (member(tmp_path / "s", rate=rate) for rate in (0.0, 0.1))
    refit = member(tmp_path / "s", rate=0.1, **{"data.val_clients": 0})
    for run in (loser, winner, refit):
        assert privacy(run) == json.loads((run / "summary.json").read_text())["privacy"]
        (reason,) = privacy(run)["unfit"]
        assert "leaves out that choice" in reason
        assert "leaves out that choice" in (run / "report.html").read_text()
    for key in ("secret_id", "count_id"):  # The refit has other users.
        assert privacy(loser)[key] == privacy(winner)[key] != privacy(refit)[key]
    expected = 0.32 + by_pld([loser, winner], [refit])
    assert total(tmp_path / "s").epsilon == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("begun", [False, True])
def test_a_users_own_secret_file_is_neither_replaced_nor_used(config, tmp_path, begun):
    folder = tmp_path / "s"
    folder.mkdir()
    if begun:
        folders.SweepFolder(resolve(config), folder, [{"seed": 0}]).begin()
    (folder / "secret_seed").write_text("ab" * 32)
    with pytest.raises(InputError, match="has secret_seed, which a sweep needs and did not write"):
        fedjax_dp.sweep(config, folder, {EPSILON: [8]})
    assert (folder / "secret_seed").read_text() == "ab" * 32


def test_processes_that_begin_together_agree_on_one_secret(config, tmp_path):
    first, second = (folders.SweepFolder(resolve(config), tmp_path / "s", [{}]) for _ in range(2))
    assert first.data({}).count.id != second.data({}).count.id
    first.begin()
    second.begin()
    assert first.secret == second.secret == int((tmp_path / "s/secret_seed").read_text(), 16)
    assert first.data({}).count == second.data({}).count
    (tmp_path / "s/secret_seed").write_text("ab" * 32)
    with pytest.raises(InputError, match="not the secret that this sweep drew"):
        fedjax_dp.sweep(config, tmp_path / "s", {EPSILON: [8]})


def test_a_chosen_member_that_train_restores_stays_unfit(config, tmp_path):
    fedjax_dp.sweep(config | {"data.val_clients": 50}, tmp_path, {RATE: [0, 0.1]})
    run = member(tmp_path, rate=0.1)
    marked = privacy(run)
    (run / "model.safetensors").write_bytes(b"cut short")
    summary = fedjax_dp.train(run / "config.json", run)
    assert privacy(run) == summary["privacy"] == marked and not marked["fit_for_release"]
    assert (run / "run.json").stat().st_mode & 0o077 == 0
