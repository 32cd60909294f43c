"""What each release stored opens in every later one. Never rewrite the `format_N` folders.

All of it is synthetic, and each folder's `write.py` has the settings.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.data.store import open_store
from fedjax_dp.federation import recipes, server
from fedjax_dp.federation.node import Node
from fedjax_dp.privacy.samplers import make_sampler
from fedjax_dp.run.model import features
from fedjax_dp.storage import export
from fedjax_dp.storage.rundir import RunDir, read_secret

FROZEN = Path(__file__).parent
PLACES = {"1": "format_1/trained", "2": "format_2", "3": "format_3", "first": "format_1"}
FAULTS, TURNS, STAGES = "may not hold", "another order", "stages of whitened"
RUNS = {  # The number of a run's faults, and why it cannot go on if it has stopped.
    "1/fedopt": (3, FAULTS),
    "1/blt": (2, TURNS),
    "1/secret_seed": (3, FAULTS),
    "1/whitened": (1, STAGES),
    "1/own_algorithm": (1, FAULTS),
    "1/film": (1, FAULTS),
    "2/fedopt": (1, FAULTS),
    "2/secret_seed": (2, FAULTS),
    "2/distributed": (2, TURNS),
    "2/whitened": (0, STAGES),
    "2/public_data": (0, STAGES),
    "2/continued": (0, STAGES),
    "2/overlap": (2, FAULTS),
    "2/film": (1, FAULTS),
    "2/bfloat16": (1, FAULTS),
    "3/fedopt": (0, ""),
    "3/secret_seed": (0, ""),
    "3/turns": (0, TURNS),
    "3/secret_turns": (0, ""),
    "3/whitened": (0, ""),
    "3/continued": (0, ""),
    "3/scaffold": (0, ""),
    "3/film": (0, ""),
}
SLOW = {"1/blt", "1/secret_seed", "1/own_algorithm", "2/secret_seed", "2/distributed"}
SLOW |= {"2/public_data", "2/overlap", "2/film", "2/bfloat16", "3/scaffold"}
STILL = {"algorithm": "fedopt", "rounds": 1, "cohort_size": 8, "server.learning_rate": 0}
STILL |= {"seed": 0, "privacy.noise_multiplier": 1, "engine.num_devices": 1}
SWEEP = {"sweep.grid": "server.learning_rate=0.01,0.1", "server.learning_rate": 0.1}


def cases(runs):
    return [pytest.param(run, marks=[pytest.mark.slow] if run in SLOW else []) for run in runs]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Takes "FORMAT/NAME", enters a copy of that format's folder, and returns the name."""

    def with_kernel(module, variables, *more, real=fedjax_dp.Backbone, **options):
        """The backbone of format 1 draws its kernel, and a newer JAX draws other last bits."""
        variables["params"]["mix"]["kernel"] = np.load(FROZEN / "format_1/kernel.npy")
        return real(module, variables, *more, **options)

    def entered(run):
        version, _, name = run.partition("/")
        monkeypatch.chdir(shutil.copytree(FROZEN / PLACES[version], tmp_path / "copy"))
        if version == "1":
            monkeypatch.setattr(fedjax_dp, "Backbone", with_kernel)
        return name

    return entered


def stored(folder, name="summary.json"):
    return json.loads(Path(folder, name).read_text())


def snapshot(folder):
    paths = (path for path in Path(folder).rglob("*") if not path.name.endswith(".lock"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def old_command(folder):
    """The run's config, without what its command left to the defaults of its time."""
    config = stored(folder, "config.json")
    del config["seed"]
    if not config["privacy"]["secret_seed"]:
        del config["privacy"]["secret_seed"]
    return config


def last_checkpoint(folder):
    path = max(Path(folder, "checkpoints").iterdir()).absolute()
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as reader:
        return reader.restore(path)


def set_stored(folder, key, value):
    section, _, name = key.partition(".")
    record, config = stored(folder, "run.json"), stored(folder, "config.json")
    record["settings"][key] = config[section][name] = value
    Path(folder, "run.json").write_text(json.dumps(record))
    Path(folder, "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("run", cases(RUNS))
def test_a_finished_run_opens_whole_and_unchanged(enter, run):
    folder, faults = f"{enter(run)}_finished", RUNS[run][0]
    before, then, config = snapshot(folder), stored(folder), old_command(folder)
    now = fedjax_dp.train(config, folder)
    claim = now.pop("privacy")
    assert {key: then[key] for key in then.keys() - {"privacy"}}.items() <= now.items()
    assert now["kept_round"] and "breakdown" in now and then["privacy"].keys() <= claim.keys()
    assert claim["epsilon"] == then["privacy"]["epsilon"] and not claim["fit_for_release"]
    assert len(claim.get("faults", ())) == faults
    assert claim["guarantee"] == ("approximate" if faults else "formal")
    assert export.load_model(Path(folder, "model.safetensors"))[1]["privacy"] == claim
    assert {row["guarantee"] for row in RunDir(Path(folder)).intact_metrics()} == {
        claim["guarantee"]
    }

    own = None if config["model"]["backbone"] == "none" else "backbone.py:make"
    scores = fedjax_dp.evaluate(folder, config["data"]["path"], backbone=own)
    assert {name: scores[name] for name in then["test"]} == pytest.approx(then["test"], rel=1e-4)
    if not own:
        data = np.load("features.npz")
        labels = [int(answer["label"]) for answer in fedjax_dp.predict(folder, data["test_x"])]
        assert np.mean(labels == data["test_y"]) == pytest.approx(then["test"]["accuracy"])
    assert snapshot(folder) == before
    (row,) = fedjax_dp.report(folder, out="report")
    assert (row["test_mean"], row["epsilon"]) == (scores["accuracy"], claim["epsilon"])
    assert row["guarantee"] == claim["guarantee"]


@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_is_charged_what_it_would_have_spent(enter, run):
    name = enter(run)
    planned = RunDir(Path(f"{name}_stopped")).guarantee()
    ended = RunDir(Path(f"{name}_finished")).summary()["privacy"]
    assert planned.epsilon == pytest.approx(ended["epsilon"])
    for key in ("delta", "guarantee", "adjacency", "trust", "population", "faults", "secret_seed"):
        assert planned.to_json().get(key) == ended.get(key)
    assert [start.model for start in planned.earlier] == [
        start["model"] for start in ended.get("earlier", ())
    ]


def test_a_pilot_is_charged_as_it_was_executed():
    for file in FROZEN.glob("format_2/forecast/*/run.json"):
        run = RunDir(file.parent)
        claim = run.summary()["privacy"]
        executed = claim.get("executed", claim)
        assert run.guarantee().epsilon == pytest.approx(float(executed["epsilon"]))
        assert run.guarantee().label == executed["guarantee"]


@pytest.mark.parametrize("version", "123")
def test_a_statement_counts_every_run_and_sweep(enter, version):
    enter(version)
    stopped = [path for path in Path().glob("*_stopped") if "search" not in path.name]
    finished = [str(path).replace("stopped", "finished") for path in stopped]
    totals = [
        fedjax_dp.statement("fedopt_finished", name, spent)["total"]["epsilon"]
        for name, spent in (("alone", []), ("finished", finished), ("both", stopped + finished))
    ]
    assert totals[0] < totals[1] < totals[2] < np.inf
    assert {row["seeds"] for row in fedjax_dp.report(*stopped, out="report")} == {0}


@pytest.mark.parametrize(("rows", "delta", "loose"), [(3, 20**-1.1, False), (0, None, True)])
def test_a_number_of_users_that_was_not_stored_is_never_overstated(enter, rows, delta, loose):
    folder = Path(enter("2/fedopt_stopped"))
    set_stored(folder, "privacy.delta", delta)
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:rows]))
    claim = RunDir(folder).guarantee()
    assert (claim.population, claim.epsilon > 8) == (1 if loose else 20, loose)


@pytest.mark.parametrize("run", cases(run for run in RUNS if not RUNS[run][1]))
def test_a_stopped_run_goes_on_with_its_guarantee(enter, run, capsys):
    name = enter(run)
    folder, then = f"{name}_stopped", stored(f"{name}_finished")
    command, rows = old_command(folder), helpers.metrics(folder)[:-1]
    now = fedjax_dp.train(command, folder)
    assert f"Resuming after round {len(rows)}." in capsys.readouterr().err
    assert helpers.metrics(folder)[: len(rows)] == rows
    assert now["privacy"]["epsilon"] == pytest.approx(then["privacy"]["epsilon"])
    for key in ("delta", "guarantee", "population", "stages", "secret_seed"):
        assert now["privacy"][key] == then["privacy"][key]
    assert not now["privacy"]["fit_for_release"] and then.keys() <= now.keys()
    assert helpers.tensors(folder).keys() == helpers.tensors(f"{name}_finished").keys()
    assert fedjax_dp.train(command, folder) == now
    with pytest.raises(InputError, match="seed was 0 and is now 5"):
        fedjax_dp.train(command | {"seed": 5}, folder)


@pytest.mark.parametrize("run", ["1/film", "2/fedopt"])
def test_an_older_run_without_a_fault_goes_on(enter, run, capsys):
    folder = f"{enter(run)}_stopped"
    set_stored(folder, "client.batch_size", 6)  # Each user then takes one step.
    claim = fedjax_dp.train(old_command(folder), folder)["privacy"]
    assert "Resuming after round 2." in capsys.readouterr().err
    assert claim["guarantee"] == "formal" and claim["epsilon"] == pytest.approx(8, rel=1e-3)


def test_a_secret_seed_keeps_its_order_of_turns():
    seed = read_secret(FROZEN / "format_3/secret_turns_stopped/secret_seed")
    sampler = make_sampler("min_separation", 24, 8)
    turns = [sampler.draw(seed, t).tolist() for t in range(4)]
    assert turns == stored(FROZEN / "format_3", "turns.json")


@pytest.mark.parametrize("run", [*cases(run for run in RUNS if RUNS[run][1]), "3/continued"])
def test_a_run_that_cannot_go_on_is_refused_unchanged_and_can_be_a_start(enter, run):
    name, (faults, reason) = enter(run), RUNS[run]
    folder = f"{name}_stopped"
    before, config = snapshot(folder), old_command(folder)
    if reason:
        with pytest.raises(InputError, match=f"{reason}.* --config.model.start=.*{folder}$"):
            fedjax_dp.train(config, folder)
    model = config["model"] | {"start": folder}
    new = STILL | {"data.path": config["data"]["path"], "model": model}
    claim = fedjax_dp.train(new, "new")["privacy"]
    assert snapshot(folder) == before
    assert len(claim["earlier"][-1].get("faults", ())) == faults
    assert claim["composed"]["guarantee"] == ("approximate" if faults else "formal")
    assert claim["composed"]["epsilon"] > claim["earlier"][-1]["epsilon"] > 1.99
    tensors, checkpoint = helpers.tensors("new"), last_checkpoint(folder)
    assert tensors.keys() == helpers.tensors(f"{name}_finished").keys()
    for key, tensor in tensors.items():
        saved = checkpoint.get("state__params__" + key.replace("/", "__"))
        wanted = helpers.tensors("whitened_finished")[key] if saved is None else saved[0]
        np.testing.assert_array_equal(tensor, wanted)


def test_data_that_is_read_differently_is_refused_with_the_way_on(enter):
    folder = enter("3/secret_seed_stopped")
    before, arrays = snapshot(folder), dict(np.load("features.npz"))
    helpers.save_npz("features.npz", arrays | {"train_x": 2 * arrays["train_x"]})
    with pytest.raises(InputError, match=r"the train data changed, or .* --config\.model\.start"):
        fedjax_dp.train(old_command(folder), folder)
    assert snapshot(folder) == before
    helpers.save_npz("features.npz", helpers.named(arrays, ["a", "b", "c"]))
    new = STILL | {"data.path": "features.npz", "model.backbone": "none", "model.start": folder}
    with pytest.raises(InputError, match="only one of the same classes"):
        fedjax_dp.train(new, "new")


@pytest.mark.parametrize(
    "sweep",
    [
        "first/sweep",
        *(f"{v}/sweep_finished" for v in "123"),
        *(f"{v}/search_finished" for v in "23"),
    ],
)
def test_a_finished_sweep_gives_its_results(enter, sweep):
    folder = enter(sweep)
    expected = list(csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))
    rows = fedjax_dp.report(folder, out="report")
    for column in ("test_mean", "epsilon"):
        assert [row[column] for row in rows] == pytest.approx([float(r[column]) for r in expected])
    assert {row["guarantee"] for row in rows} == {"formal" if "3/" in sweep else "approximate"}


def test_a_report_tells_chance_without_a_breakdown(enter):
    assert "hance is 33.3%" in fedjax_dp.report(enter("first/finished"))[0]["verdict"]


@pytest.mark.parametrize("sweep", ["2/sweep", "2/search", "3/sweep", "3/search"])
def test_a_sweep_goes_on_or_is_refused_unchanged(enter, sweep):
    name = enter(sweep)
    command = old_command(next(Path("sweep_stopped").glob("*/config.json")).parent)
    search = {"sweep.trials": 2, "seed": 1} if name == "search" else {}
    config = fedjax_dp.load_config(command, SWEEP | search)
    models = {path: path.read_bytes() for path in Path().glob("s*_finished/**/*.safetensors")}
    epsilons = [row["epsilon"] for row in fedjax_dp.sweep(config, f"{name}_finished")]
    assert epsilons and models == {path: path.read_bytes() for path in models}
    if sweep == "3/sweep":
        rows = fedjax_dp.sweep(config, "sweep_stopped")
        assert [row["epsilon"] for row in rows] == pytest.approx(epsilons)
        return
    before = snapshot(f"{name}_stopped")
    with pytest.raises(InputError, match="earlier release"):
        fedjax_dp.sweep(config, f"{name}_stopped")
    assert snapshot(f"{name}_stopped") == before


def test_a_search_that_drew_no_run(enter, capsys):
    with pytest.raises(InputError, match="no run to report on"):
        fedjax_dp.report(enter("2/empty_search"))
    assert "drew no run" in capsys.readouterr().err


def test_a_forecast_is_not_trained_again(enter):
    folder = enter("2/forecast")
    then, config = stored(folder, "forecast.json"), old_command("whitened_finished")
    models = {path: path.read_bytes() for path in Path(folder).rglob("model.safetensors")}
    now = fedjax_dp.forecast(config, folder, [1000], target=0.5, seeds=1)
    assert then["rows"][0].items() <= now["rows"][0].items()
    assert (now["needed"], now["no_noise"]) == (then["needed"], then["no_noise"])
    assert {path: path.read_bytes() for path in Path(folder).rglob("*.safetensors")} == models


def test_a_node_repeats_its_answers_and_goes_on(enter):
    enter("3")
    options = {"recipe": "recipe.json", "workdir": "node1", "data.path": "site1.npz"}
    node, given = Node.of(options | {"engine.num_devices": 1}), snapshot("node1/answers")
    for number in (1, 2):
        answer = node.answer(Path(f"node1/request_{number}.bin").read_bytes())
        assert answer == given[Path(f"node1/answers/{number}.bin")]
    request = Path("node1/request_3.bin").read_bytes()
    assert node.answer(request) == node.answer(request) != answer


def test_silos_that_sent_float32_noise_have_a_fault(enter):
    enter("3")
    recipe, before = recipes.read(Path("recipe.json")), snapshot("server_stopped")
    claim = server.train(recipe, "server_finished", None, {"engine.num_devices": 1})["privacy"]
    assert claim["guarantee"] == "approximate" and "float32" in claim["faults"][0]
    alone = Path(shutil.copy("server_finished/model.safetensors", "alone.safetensors"))
    assert export.load_model(alone)[1]["privacy"] == claim
    with pytest.raises(InputError, match="float32 noise"):
        server.train(recipe, "server_stopped", None, {"engine.num_devices": 1})
    assert snapshot("server_stopped") == before


@pytest.mark.parametrize(
    ("store", "path"),
    [
        ("first/store_of_features", "data.npz"),
        ("2/store_of_features", "features.npz"),
        ("2/store_of_images", "photos"),
        ("3/store_of_features", "features.npz"),
        ("3/store_of_images", "rows.csv"),
    ],
)
def test_a_store_holds_what_its_files_give_today(enter, store, path):
    then, now = open_store(Path(enter(store))), helpers.store_at(path)
    assert (then.splits.keys(), then.labels.names) == (now.splits.keys(), now.labels.names)
    assert store.startswith("first") or helpers.content(then) == helpers.content(now)
    np.testing.assert_array_equal(then.splits["train"].client, now.splits["train"].client)
    for name, split in then.splits.items():
        rows = np.arange(split.x.shape[0])
        np.testing.assert_array_equal(split.x[rows], now.splits[name].x[rows])
        np.testing.assert_array_equal(split.y[rows], now.splits[name].y[rows])


def test_a_store_of_image_files_with_several_labels(enter):
    store, rows = open_store(Path(enter("first/store_of_images"))), np.arange(3)
    train = store.splits["train"]
    assert (store.labels.names, train.client.tolist()) == (["cat", "dog"], [0, 1, 0])
    assert train.y[rows].tolist() == [[1, 0], [1, 1], [0, 0]]
    assert train.x[rows].mean(axis=(1, 2, 3)).tolist() == [0, 100, 200]


def test_cached_features(enter, monkeypatch):
    monkeypatch.setenv("FEDJAX_DP_CACHE", enter("first/cache"))
    x = np.arange(6).reshape(3, 2)
    for _ in range(2):  # The first read adds a checksum.
        np.testing.assert_array_equal(features.cached_features(x, {1: "doubled"}, None)[1], 2 * x)
