import concurrent.futures
import csv
import json
import math
import shutil
from unittest import mock

import dp_accounting
import numpy as np
import pytest
from scipy import special, stats

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp import InputError, guarantee
from fedjax_dp.cli import main
from fedjax_dp.config.loading import resolve
from fedjax_dp.privacy.calibration import make_plan
from fedjax_dp.run import build, settings
from fedjax_dp.run.journal import Journal
from fedjax_dp.storage import rundir
from fedjax_dp.sweeps import grid
from fedjax_dp.sweeps.folder import SweepFolder

pytestmark = pytest.mark.usefixtures("no_figures")
RATE = "server.learning_rate"


@pytest.fixture
def config(head_config):
    return head_config | {"data.val_clients": 12, "privacy.noise_multiplier": 1.0}


def members(folder):
    index = json.loads((folder / "sweep.json").read_text())["members"]
    return {folder / name: each["settings"] for name, each in index.items()}


def plan_of(config, population):
    stages = settings.method_of(config).stages(settings.method_config(config), population)
    return make_plan(stages, config.privacy)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_members_equal_their_solo_runs_and_share_a_compilation(config, tmp_path, monkeypatch):
    engines = mock.Mock(wraps=build.ResidentFeatures)
    monkeypatch.setattr(build, "ResidentFeatures", engines)
    axes = {RATE: [0.0, 0.1], "seed": [0, 1], "cohort_size": [20, 30]}
    rows = fedjax_dp.sweep(config, tmp_path / "sweep", axes)
    assert engines.call_count == 2  # One for each cohort size.
    assert [(row[RATE], row["selected"]) for row in rows] == [(0, False), (0.1, True)] * 2

    found = members(tmp_path / "sweep")
    assert len(found) == 8
    for folder in list(found)[-3:-1]:
        assert fedjax_dp.load_config(folder / "config.json") == fedjax_dp.load_config(
            config | found[folder]
        )
        solo = fedjax_dp.train(folder / "config.json", tmp_path / folder.name)
        assert solo["privacy"] == summary(folder)["privacy"]
        ours, alone = (helpers.flat(helpers.tensors(f)) for f in (folder, tmp_path / folder.name))
        np.testing.assert_allclose(ours, alone, atol=1e-5)

    with (tmp_path / "sweep/results.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    scores = [summary(tmp_path / "sweep" / n)["test"]["accuracy"] for n in last["runs"].split(";")]
    assert float(last["test_mean"]) == pytest.approx(np.mean(scores))
    assert float(last["test_ci95"]) == pytest.approx(stats.sem(scores) * stats.t.ppf(0.975, 1))


def test_members_noise_is_independent(config, tmp_path):
    data = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=2000))
    config |= {"data.path": data, "rounds": 1, "client.learning_rate": 0, "server.optimizer": "sgd"}
    fedjax_dp.sweep(config, tmp_path / "s", {"privacy.noise_multiplier": [1, 2], RATE: [1, 2]})
    noises = [helpers.flat(helpers.tensors(folder)) for folder in members(tmp_path / "s")]
    assert np.abs(np.corrcoef(noises) - np.eye(4)).max() < 0.05


def test_divergence_is_recorded_and_an_interrupted_sweep_resumes(
    config, tmp_path, monkeypatch, capsys
):
    config |= {"checkpoint_every": 2, "rounds": 8}
    axes = {"client.learning_rate": [1e30, 0.1, 0.2]}
    rows = fedjax_dp.sweep(config, tmp_path / "whole", axes)
    assert [(row["diverged"], row["seeds"]) for row in rows] == [(1, 0), (0, 1), (0, 1)]
    dead, *alive = (folder.name for folder in members(tmp_path / "whole"))
    assert "diverged in round 3" in (tmp_path / "whole" / dead / "report.html").read_text()

    save = Journal.save

    def stop_between_two_saves(self, state):
        if (self.folder.path.name, len(self.rows)) == (alive[1], 6):
            raise KeyboardInterrupt
        save(self, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "save", stop_between_two_saves)
        fedjax_dp.sweep(config, tmp_path / "cut", axes)
    assert sum(row["seeds"] for row in fedjax_dp.report(tmp_path / "cut")) == 0
    shutil.copytree(tmp_path / "cut" / alive[0], tmp_path / "solo")
    shutil.copytree(tmp_path / "cut", tmp_path / "wider")
    for name, more in (("cut", []), ("wider", [0.3])):
        fedjax_dp.sweep(config, tmp_path / name, {key: axes[key] + more for key in axes})
        assert "Resuming after round 4." in capsys.readouterr().err
    for name in alive:
        assert helpers.results(tmp_path / "cut" / name) == helpers.results(
            tmp_path / "whole" / name
        )

    fedjax_dp.train(tmp_path / "solo/config.json", tmp_path / "solo")
    assert "Resuming after round 6." in capsys.readouterr().err
    with pytest.raises(InputError, match="rounds was 8"):
        fedjax_dp.sweep(config | {"rounds": 9}, tmp_path / "cut", axes)


def test_a_member_far_behind_costs_the_others_nothing(config, tmp_path, monkeypatch, capsys):
    config |= {"checkpoint_every": 1, "rounds": 8}
    for rate, after in ((0.1, 7), (0.2, 2)):
        point = {"server.learning_rate": rate, "seed": 0}
        helpers.interrupted(
            config | point, tmp_path / "s" / grid.folder_name(point), monkeypatch, after
        )
    fedjax_dp.sweep(config, tmp_path / "s", {"server.learning_rate": [0.1, 0.2]})
    log = capsys.readouterr().err
    assert "Resuming after round 6." in log and "Resuming after round 1." in log


def test_the_two_stage_search_and_the_refit(head_config, tmp_path, capsys):
    config = head_config | {"data.val_clients": 12, "privacy.sampling": "full", "rounds": 3}
    config |= {"sweep.private_rates": "0.5,0", "sweep.refit": True, "sweep.grid": "seed=4,5"}
    axes = ["privacy.epsilon=inf,4", f"{RATE}=0,0.2", "--grid", "privacy.clip_quantile=0"]
    assert main(["sweep", *helpers.flags(config), f"--workdir={tmp_path}/s", "--grid", *axes]) == 0
    found = [
        (float(s["privacy.epsilon"]), s[RATE], s["seed"], summary(f)["privacy"]["population"])
        for f, s in members(tmp_path / "s").items()
    ]
    searched = [(math.inf, 0, 4, 48), (math.inf, 0.2, 4, 48), (4, 0.1, 4, 48), (4, 0, 4, 48)]
    refits = [(e, rate, seed, 60) for e, rate in ((math.inf, 0.2), (4, 0.1)) for seed in (4, 5)]
    assert found == searched + refits
    chosen = [line for line in capsys.readouterr().out.splitlines() if line.startswith("*")]
    assert len(chosen) == 2
    assert all("±" in line for line in chosen)
    assert chosen[1].split()[4:6] == ["2", "4"]  # Its seeds and its epsilon.


def test_a_process_leaves_held_members_until_last(config, tmp_path):
    axes = {"seed": [0, 1]}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with rundir.open_run(tmp_path / "s" / grid.folder_name({"seed": 0})):
            assert fedjax_dp.sweep(config, tmp_path / "s", axes, wait=False) == []
            assert len(list(tmp_path.glob("s/*/summary.json"))) == 1
            waiting = pool.submit(fedjax_dp.sweep, config, tmp_path / "s", axes)
            assert not concurrent.futures.wait([waiting], timeout=1).done
        assert waiting.result()[0]["seeds"] == 2


def test_tuning_modes_of_a_backbone_from_python(tmp_path):
    data = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays())
    config = tiny_backbone.CONFIG | {"data.path": data, "rounds": 2}
    axes = {"model.tune": ["head", "all"], "privacy.clip": [0.1, 1]}
    rows = fedjax_dp.sweep(config, tmp_path / "s", axes, backbone=tiny_backbone.make())
    assert [row["seeds"] for row in rows] == [1] * 4
    assert not any(row["selected"] for row in rows)  # There is no validation data.
    assert "No settings were chosen" in (tmp_path / "s/report.html").read_text()


@pytest.mark.parametrize(
    ("change", "axes", "message"),
    [
        ({}, [], "nothing to sweep"),
        ({}, ["sead=1"], "Did you mean 'seed'"),
        ({}, ["seed"], "KEY=V1,V2"),
        ({}, ["seed=1,x"], "seed must be"),
        ({}, ["seed=1", "seed=2"], "seed twice"),
        ({}, {"seed": 3}, "a list of values"),
        ({}, {"seed": []}, "no value"),
        ({}, ["eval_every=1,2"], "cannot be swept"),
        ({}, {"seed": range(101), "rounds": range(1, 101)}, "10,100 members"),
        ({}, ["cohort_size=99,98"], "With cohort_size=99 .* population is 48"),
        ({}, ["model.tune=film,all"], "needs a backbone"),
        ({}, ["algorithm=fedopt,nowhere.py:IT"], "With algorithm=nowhere.py:IT"),
        ({}, ["privacy.epsilon=1,2"], "overrides the grid's epsilons"),
        ({"sweep.grid": "seed='1"}, [], "cannot be read"),
        ({"sweep.private_rates": "a/2"}, ["seed=1"], "private_rates must be"),
        ({"sweep.refit": True, "data.val_clients": 0}, ["seed=1"], "Set data.val_clients"),
        ({"sweep.refit": True, "personalize.epochs": 1}, ["seed=1"], "back in training"),
        ({"sweep.refit": True, "privacy.population": 50}, ["seed=1"], "back in training"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(config, tmp_path, change, axes, message):
    with pytest.raises(InputError, match=message):
        fedjax_dp.sweep(config | change, tmp_path / "s", axes)
    assert not (tmp_path / "s").exists()


def test_an_invalid_pair_is_skipped_with_its_reason(config, tmp_path, capsys):
    axes = {"server.optimizer": ["adam", "sgd"], "server.momentum": [0.9], "cohort_size": [20, 99]}
    (row,) = fedjax_dp.sweep(config, tmp_path / "s", axes)
    assert [each["server.optimizer"] for each in members(tmp_path / "s").values()] == ["sgd"]
    log = capsys.readouterr().err
    assert fedjax_dp.report(tmp_path / "s") == [row]
    for text in (log, (tmp_path / "s/report.html").read_text()):
        assert text.count("Skipped 2 members with server.optimizer=adam") == 1
        assert "momentum is for sgd" in text and "the population is 48" in text

    with pytest.raises(InputError, match=r"With data.path=nowhere.npz"):
        fedjax_dp.sweep(config, tmp_path / "t", {"data.path": [config["data.path"], "nowhere.npz"]})


@pytest.mark.parametrize(
    ("change", "axes", "left", "reason"),
    [
        ({}, {"keep": ["last", "best"], "data.val_clients": [0, 12]}, 3, "need validation data"),
        ({}, {"personalize.epochs": [0, 1], "data.val_clients": [0, 12]}, 3, "held-out users"),
        ({}, {"head.prompt": ["", "a {}"]}, 1, "text tower"),
        ({"sweep.refit": True}, {"data.val_clients": [0, 12]}, 1, "choose on validation data"),
        ({"sweep.refit": True}, {"personalize.epochs": [0, 1]}, 1, "back in training"),
        ({"sweep.refit": True}, {"privacy.population": [50, 60]}, 1, "back in training"),
        ({"sweep.refit": True}, {"patience": [0, 1]}, 1, "back in training"),
    ],
)
def test_only_the_impossible_member_is_skipped(config, tmp_path, change, axes, left, reason):
    base = resolve(config | change | {"eval_every": 1})
    folder = SweepFolder(base, tmp_path, [{}])
    kept, (skipped,) = folder.skip_impossible(grid.points(base, axes), chooses=bool(change))
    assert len(kept) == left and reason in skipped


@pytest.mark.parametrize("key", ["privacy.population", "privacy.noise_cohort_size"])
def test_an_invalid_first_member_does_not_spoil_the_next(config, tmp_path, key):
    fedjax_dp.sweep(config, tmp_path / "s", {key: [10, 48]})
    assert [each[key] for each in members(tmp_path / "s").values()] == [48]


def test_an_invalid_duplicate_does_not_hide_a_valid_one():
    axes = {"algorithm": ["closed_form"], "server.momentum": [0.9, 0.0]}
    assert grid.points(resolve(None), axes) == [{"algorithm": "closed_form", "server.momentum": 0}]


def test_the_cost_of_releasing_every_run(config, tmp_path, capsys):
    """Runs of one seed share their cohorts, so two of them are one round with less noise."""
    axes = ["--grid", f"{RATE}=0.01,0.1", "seed=0,1", "privacy.noise_multiplier=2"]
    command = ["sweep", *helpers.flags(config), f"--workdir={tmp_path}/s", *axes]
    assert main([*command, "--json"]) == 0
    row = json.loads(capsys.readouterr().out)[0]
    event = dp_accounting.PoissonSampledDpEvent(20 / 48, dp_accounting.GaussianDpEvent(2**0.5))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    expected = accountant.compose(event, 2 * 6).get_epsilon(row["delta"])
    assert row["all_runs_epsilon"] == pytest.approx(expected, rel=2e-3)
    assert (row["all_runs_guarantee"], row["all_runs_adjacency"]) == ("formal", "add_or_remove")
    cost = f"cost epsilon {guarantee.rounded_up(row['all_runs_epsilon']):g}."
    assert main(command) == 0
    for text in (capsys.readouterr().out, (tmp_path / "s/report.html").read_text()):
        assert f"all 4 finished runs would {cost}" in text

    mixed = fedjax_dp.sweep(config, tmp_path / "s", [*axes[1:-1], f"{axes[-1]},0"])[0]
    assert (mixed["all_runs_epsilon"], mixed["all_runs_guarantee"]) == (math.inf, "none")
    assert mixed["private_runs_epsilon"] == row["all_runs_epsilon"]
    assert f"The private ones together would {cost}" in (tmp_path / "s/report.html").read_text()


def test_compare_takes_features_or_images(head_config, tmp_path):
    data = {key: head_config[key] for key in ("data.path", "engine.num_devices")}
    config = fedjax_dp.load_config("compare", data | {"rounds": 2, "head.rounds": 2})
    rows = fedjax_dp.sweep(config, tmp_path / "s")
    chosen = {(row["algorithm"], row["guarantee"]) for row in rows if row["selected"]}
    methods = ("fedopt", "whitened")
    assert chosen == {(method, label) for method in methods for label in ("formal", "none")}

    images = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=30))
    base = resolve("compare", {"data.path": images})
    kept, _ = SweepFolder(base, tmp_path, [{}]).skip_impossible(
        grid.points(base, grid.axes_of(base))
    )
    found = {(each["model.backbone"], each["model.tune"], each["algorithm"]) for each in kept}
    assert found == {("resnet18", tune, method) for tune in ("head", "film") for method in methods}


def test_compare_chooses_on_the_datas_own_validation_split(tmp_path):
    arrays = helpers.feature_arrays()
    without = helpers.save_npz(tmp_path / "a.npz", arrays)
    arrays |= {"val_x": arrays["test_x"][:30] + 0.1, "val_y": arrays["test_y"][:30]}
    with_val = helpers.save_npz(tmp_path / "b.npz", arrays)

    def training_users(data, folder, own_val=None):
        one = {"sweep.grid": "rounds=1", "model.backbone": "none", "privacy.noise_multiplier": 1}
        one |= {"data.path": data, "engine.num_devices": 1, "seed": 0}
        one |= {} if own_val is None else {"sweep.own_val": own_val}
        fedjax_dp.sweep(fedjax_dp.load_config("compare", one), tmp_path / folder)
        (member,) = members(tmp_path / folder)
        return summary(member)["privacy"]["population"]

    assert training_users(with_val, "own") == training_users(with_val, "own") == 60
    assert training_users(without, "none") == 40
    assert training_users(with_val, "begun", False) == training_users(with_val, "begun") == 40


def test_central_is_plain_gradient_descent(head_config, tmp_path):
    changes = {key: head_config[key] for key in ("data.path", "model.backbone")}
    changes |= {"rounds": 1, "client.batch_size": 240, "client.epochs": 2}
    config = fedjax_dp.load_config("central", changes | {"engine.num_devices": 1})
    assert fedjax_dp.train(config, tmp_path / "run")["privacy"]["guarantee"] == "none"
    arrays, weights = helpers.feature_arrays(), np.zeros((9, 3))
    x, y = np.c_[arrays["train_x"], np.ones(240)], np.eye(3)[arrays["train_y"]]
    for _ in range(2):
        weights -= config.client.learning_rate * x.T @ (special.softmax(x @ weights, 1) - y) / 240
    kernel = helpers.tensors(tmp_path / "run")["head/kernel"]
    np.testing.assert_allclose(kernel, weights[:8], atol=1e-5)


def test_a_foreign_folder_is_refused(config, tmp_path):
    (tmp_path / "results.csv").write_text("precious")
    with pytest.raises(InputError, match=r"has results\.csv, which a sweep needs"):
        fedjax_dp.sweep(config, tmp_path, ["seed=0"])


def test_an_override_pins_its_key_and_names_stay_inside_the_folder():
    config = resolve("paper_flair", {"model.tune": "film"})
    assert "model.tune" not in grid.axes_of(config)
    assert grid.axes_of(config, ["privacy.epsilon=1, 2"])["privacy.epsilon"] == [1, 2]
    names = {grid.folder_name({"data.path": p}) for p in ("../a", "../a ", "$(x)/" * 99)}
    assert len(names) == 3
    assert not any(set(name) & set("/$ ") or len(name) > 130 for name in names)


@pytest.mark.parametrize(
    ("name", "population", "published", "its_epsilon", "correct"),
    [
        ("paper_cifar100", 500, 5.266, 2.6, 2.254),
        ("paper_emnist", 3400, 2.329, 0.95, 0.699),
        ("paper_flair", 41_131, 53.49, 0.59, 17.36),
    ],
)
def test_the_papers_configs(name, population, published, its_epsilon, correct):
    config = resolve(name)
    plan = plan_of(config, population)
    assert plan.noise_multipliers == pytest.approx([published], rel=1e-3)
    assert (plan.epsilon, plan.guarantee) == (pytest.approx(its_epsilon, rel=0.02), "simulated")
    config = config.changed({"privacy.calibration": "correct"})
    plan = plan_of(config, population)
    assert plan.noise_multipliers == pytest.approx([correct], rel=3e-3)
    points = grid.points(config, grid.axes_of(config, ["seed=0"]))
    quantiles = 1 if name == "paper_flair" else 3
    assert len(points) == 9 * 9 * (1 + 2 * quantiles)  # Models, rates, and kinds of privacy.
    for point in points[::9]:
        settings.check(grid.member_config(config, point))


def test_members_that_choose_a_layer_are_set_up_apart_from_those_that_cannot(tmp_path):
    images = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=100))
    base = resolve({"data.path": images, "algorithm": "whitened", "seed": 0})
    points = [{"privacy.epsilon": epsilon} for epsilon in (0.1, 1000.0, 0.2)]
    found = SweepFolder(base, tmp_path, points)._by_stages(points)
    assert list(found) == [[points[0], points[2]], [points[1]]]
