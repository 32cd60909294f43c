import functools
import hashlib
import html
import json
import math
import re
import shutil

import dp_accounting
import numpy as np
import pytest
from scipy import stats

import fedjax_dp
import helpers
from fedjax_dp import InputError, files
from fedjax_dp.cli import main
from fedjax_dp.storage import export
from fedjax_dp.storage.runs import write_index
from reports import shared_runs as shared_runs
from reports import without_pdfs as without_pdfs

OLD = helpers.ROOT / "tests/storage/format_2"
DELTA = 1e-5
BASE = {"model.backbone": "none", "rounds": 4, "cohort_size": 15, "engine.num_devices": 1}
BASE |= {"privacy.noise_multiplier": 2.0, "privacy.delta": DELTA, "privacy.declared_population": 60}
PUBLIC = {"seed": 0}


@pytest.fixture
def runs(shared_runs):
    """Runs with `BASE`, whose population is declared."""
    return lambda name, changes=None: shared_runs(f"declared_{name}", BASE | (changes or {}))


@pytest.fixture
def with_true_count(runs, tmp_path):
    """A model that states its number of users, and so can be totalled with older ones."""
    return edited(runs("final"), tmp_path / "true_count", declared_population=False)


@pytest.fixture
def state(tmp_path):
    """Writes a statement, and returns its JSON with the page's words under "page"."""

    def write(run, *spent):
        returned = fedjax_dp.statement(run, tmp_path / "out", spent)
        found = json.loads((tmp_path / "out/statement.json").read_text())
        assert found == json.loads(files.to_json(returned))
        page = (tmp_path / "out/statement.html").read_text().partition("</style>")[2]
        return found | {"page": " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())}

    return write


@functools.cache
def by_pld(*parts, delta=DELTA):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
    for rate, z, rounds in parts:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
        accountant.compose(event, rounds)
    return pytest.approx(accountant.get_epsilon(delta), rel=3e-3)


def checked(guarantee, key="releases"):
    """Returns the epsilon, once dp-accounting has found it from the JSON's numbers alone."""
    parts = [(r["sampling_rate"], r["noise_multiplier"], r["rounds"]) for r in guarantee[key]]
    of_rounds = guarantee["epsilon"] - guarantee["count_epsilon"]
    assert of_rounds == by_pld(*parts, delta=guarantee["delta"])
    return guarantee["epsilon"]


def edited(run, folder, **claim):
    """Copies a run, with these facts in its model file's guarantee."""
    file = shutil.copytree(run, folder) / "model.safetensors"
    params, description = export.load_model(file)
    export.save_model(file, params, description | {"privacy": description["privacy"] | claim})
    return folder


def test_a_run_that_is_fit_for_release(runs, state):
    found = state(run := runs("final"))
    assert (found["fit_for_release"], found["unfit"]) == (True, [])
    assert "not fit" not in found["page"]
    digest = hashlib.sha256((run / "model.safetensors").read_bytes()).hexdigest()
    assert found["model_sha256"] == digest
    assert digest in found["page"]
    assert checked(found["run"], "stages") == checked(found["total"]) == by_pld((0.25, 2, 4))
    assert "No tuning or other use of the data is counted" in found["page"]
    assert "not for this page" not in found["page"]
    assert found["versions"]["training"]["fedjax_dp"] == fedjax_dp.__version__


def test_a_default_run_is_fit_and_its_noisy_count_can_be_checked(shared_runs, state, tmp_path):
    first, second = (
        shared_runs("default"),
        shared_runs("counted", {"seed": 987654321, "privacy.secret_seed": True}),
    )
    found = state(first)
    assert found["fit_for_release"] and found["caveats"] == [found["caveats"][0]]
    assert checked(found["run"], "stages") == checked(found["total"]) == pytest.approx(8, rel=0.01)
    assert found["run"]["count_epsilon"] == pytest.approx(0.16)
    for words in (
        "A noisy count",
        "basic composition",
        "ChaCha20",
        "public grid",
        "5 users or more",
    ):
        assert words in found["page"]
    total = state(first, second)["total"]
    assert checked(total) > 8 and total["count_epsilon"] == pytest.approx(0.32)
    experiment = shared_runs("experiment", PUBLIC)
    held_fixed = edited(experiment, tmp_path / "fixed", public_population=True)
    for exact in (experiment, held_fixed):
        with pytest.raises(InputError, match="true number of users"):
            state(first, exact)


def test_the_model_file_alone_is_enough(runs, state, tmp_path):
    whole, alone = state(runs("final")), tmp_path / "a.safetensors"
    found = state(shutil.copy(runs("final") / "model.safetensors", alone))
    assert [key for key in whole if whole[key] != found[key]] == ["settings", "versions", "page"]


@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_other_data_with_the_same_public_facts_changes_only_the_hash(
    with_true_count, state, tmp_path, in_full
):
    """The two differ in their number of users, their examples, their paths and their seeds."""
    texts = []
    for users, seed in ((53, 987654), (71, 123456)):
        folder = tmp_path / f"hospital_{users}"
        data = helpers.save_npz(f"{folder}.npz", helpers.feature_arrays(users, seed=seed))
        config = BASE | {"data.path": data, "seed": seed, "privacy.secret_seed": True}
        config |= {"privacy.delta": None}
        run = folder / "run"
        fedjax_dp.train(config, run)
        asked = [[run]]
        if in_full:
            fedjax_dp.audit(run / "config.json", folder / "audit")
            later = {"model.start": run, "privacy.noise_cohort_size": 30}
            fedjax_dp.train(config | {"privacy.secret_seed": False} | later, folder / "later")
            asked += [[folder / "later"], [run, folder / "later", folder / "audit"]]
        for folders in asked:
            found = state(*folders)
            written = "".join(path.read_text() for path in sorted(tmp_path.glob("out/statement.*")))
            texts.append(written.replace(found["model_sha256"], "").replace(found["date"], ""))
    assert texts[: len(asked)] == texts[len(asked) :]
    assert found["audit"]["violation"] is (False if in_full else None)
    assert found["run"]["population"] == 60
    with pytest.raises(InputError, match="true number of users"):
        state(run, with_true_count)


def test_the_curve_and_the_total_of_gaussian_runs(state):
    found = state(OLD / "continued_finished")
    summaries = (
        OLD / name / "summary.json" for name in ("whitened_finished", "continued_finished")
    )
    stages = [s for path in summaries for s in json.loads(path.read_text())["privacy"]["stages"]]
    mu = math.sqrt(sum(stage["rounds"] / stage["noise_multiplier"] ** 2 for stage in stages))
    assert "its seed is public" in found["unfit"][0]
    assert found["best_guess"] == pytest.approx(stats.norm.cdf(mu / 2))
    alarms, misses = np.array([list(point.values()) for point in found["trade_off"]]).T
    assert misses == pytest.approx(stats.norm.cdf(stats.norm.isf(alarms) - mu))
    epsilon = checked(found["total"])
    below, above = stats.norm.cdf([-epsilon / mu - mu / 2, -epsilon / mu + mu / 2])
    assert above - math.exp(epsilon) * below == pytest.approx(found["total"]["delta"])
    shown = float(re.search(r"finds at most ([\d.]+)%", found["page"])[1])
    assert 0 <= shown - 100 * stats.norm.cdf(stats.norm.ppf(0.01) + mu) < 0.1


def test_each_run_counts_once(runs, state, tmp_path):
    start, other = runs("final"), runs("other")
    run, sibling = (runs(name, {"model.start": start}) for name in ("continued", "sibling"))
    copy = shutil.copytree(other, tmp_path / "copy")
    file = shutil.copy(other / "model.safetensors", tmp_path / "a.safetensors")
    for count, spent in (
        (2, []),
        (2, [run, start, start / "model.safetensors"]),
        (3, [file, other, other, copy]),
        (4, [sibling, start, file]),
    ):
        found = state(run, *spent)
        assert checked(found["total"]) == by_pld((0.25, 2, 4 * count))
        assert (found["total"]["runs"], found["total"]["guarantee"]) == (count, "formal")
        assert found["with_start"]["epsilon"] == by_pld((0.25, 2, 8))
    assert state(other, sibling)["total"]["runs"] == 3  # The start of a spent run counts too.


def test_a_sweep_costs_all_of_its_runs_with_the_cohorts_that_they_share(
    runs, shared_runs, state, tmp_path
):
    config, sweep = shared_runs.config | BASE | PUBLIC, tmp_path / "sweep"
    fedjax_dp.sweep(config, sweep, {"client.learning_rate": [0.1, 1e30]})
    fedjax_dp.sweep(config, sweep, {"seed": [7]})  # The first two are no longer in its grid.
    assert len(list(sweep.glob("*/diverged.json"))) == 1
    found = state(runs("final"), sweep)
    assert checked(found["total"]) == by_pld((0.25, 2, 8), (0.25, 2**0.5, 4))
    assert found["fit_for_release"]
    assert "Another run has a public seed" in found["page"]
    assert "diverged" not in json.dumps(found)

    (member,) = sweep.glob("seed=7*")
    assert "member of a sweep" in state(member)["page"]
    assert "member of a sweep" not in state(member, sweep)["page"]
    # A model file does not tell its seed, so it may have drawn the others' cohorts.
    file = shutil.move(member / "model.safetensors", tmp_path / "a.safetensors")
    shutil.rmtree(member)
    with pytest.raises(InputError, match="cost is unknown"):
        state(runs("final"), sweep)
    first_two = (path.parent for path in sweep.glob("*/run.json"))
    assert checked(state(file, *first_two)["total"]) == by_pld((0.25, 2 / 3**0.5, 4))


def test_a_stopped_run_is_charged_in_full(runs, shared_runs, state, tmp_path, monkeypatch):
    helpers.interrupted(shared_runs.config | BASE, tmp_path / "stopped", monkeypatch, after=1)
    found = state(runs("final"), tmp_path / "stopped", tmp_path / "stopped")
    assert checked(found["total"]) == by_pld((0.25, 2, 8))


def test_a_simulated_run_counts_as_it_was_executed(runs, state):
    simulated = runs("simulated", {"privacy.noise_cohort_size": 30})
    found = state(simulated)
    assert found["page"].startswith("Privacy statement This model is not fit for release. Its guar")
    assert checked(found["run"], "stages") == by_pld((0.25, 1, 4))
    assert checked(state(runs("final"), simulated)["total"]) == by_pld((0.25, 1, 4), (0.25, 2, 4))


def test_one_run_without_privacy_voids_the_total(runs, state):
    found = state(runs("final"), OLD / "forecast")
    assert (found["total"]["epsilon"], found["total"]["guarantee"]) == ("inf", "none")
    assert found["run"]["guarantee"] == "formal"
    assert not found["fit_for_release"]
    found = state(runs("bare", {"privacy.noise_multiplier": 0.0}))
    assert (found["best_guess"], found["fit_for_release"]) == (1, False)
    assert "gives no privacy guarantee" in found["unfit"][0]


def test_a_random_search_is_added_whole_and_its_trials_stay_secret(
    with_true_count, state, tmp_path
):
    search = OLD / "search_finished"
    own, alone = state(with_true_count)["run"], state(search)
    stored = export.load_model(search / "release/model.safetensors")[1]["privacy"]
    assert alone["run"]["epsilon"] == alone["total"]["epsilon"] == stored["epsilon"]
    assert alone["run"]["random_search"]["best_run"]["epsilon"] < stored["epsilon"]
    factor = math.exp(stored["epsilon"])
    assert alone["best_guess"] == pytest.approx((factor + stored["delta"]) / (factor + 1))
    total = state(with_true_count, search, search / "release", OLD / "empty_search")["total"]
    assert total["epsilon"] == pytest.approx(own["epsilon"] + stored["epsilon"])
    assert total["delta"] == pytest.approx(own["delta"] + stored["delta"])

    copy = shutil.copytree(search, tmp_path / "search")
    (best,) = json.loads((copy / "sweep.json").read_text())["members"]
    (lost,) = set(copy.glob("trials/*/")) - {copy / best}
    for path in (lost, copy / "trials", shutil.copy(lost / "model.safetensors", tmp_path)):
        with pytest.raises(InputError, match="Give the search's own folder"):
            state(with_true_count, path)
    shutil.rmtree(lost)
    assert state(copy) == state(copy / best) == alone


def test_the_total_has_the_weakest_terms(runs, with_true_count, state, tmp_path):
    found = state(with_true_count, OLD / "distributed_finished")
    assert (found["total"]["adjacency"], found["total"]["trust"]) == ("zero_out", "central")
    assert {release["noise"] for release in found["total"]["releases"]} == {"gaussian", "skellam"}
    assert "adjacencies differ" in found["page"]
    assert "trust different parties" in found["page"]
    found = state(runs("final"), edited(runs("other"), tmp_path / "wards", partition_id="wards"))
    assert (found["total"]["guarantee"], found["fit_for_release"]) == ("approximate", False)
    assert "grouped examples into users differently" in found["page"]


@pytest.mark.slow
def test_silos_with_a_declared_population_and_classes(state, tmp_path):
    arrays = helpers.named(helpers.feature_arrays(), ["benign", "malignant", "rarity"])
    arrays["train_site"] = np.array(["north", "south", "east"])[arrays["train_client"] % 3]
    config = BASE | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    config |= {"data.silo_column": "site", "privacy.trust": "silo", "privacy.declared_silos": 3}
    config |= {"data.classes": "benign,malignant", "privacy.declared_population": 75}
    fedjax_dp.train(config, tmp_path / "run")
    found = state(tmp_path / "run")
    assert checked(found["run"], "stages") == checked(found["total"]) == by_pld((0.2, 2, 4))
    assert (found["total"]["trust"], found["run"]["stages"][0]["details"]) == ("silo", {"silos": 3})
    assert "The declared population" in found["public"][0]
    assert "as they were declared" in found["public"][1]
    assert "one process held all the data" in found["page"]
    assert not re.search("north|benign|rarity", json.dumps(found))


@pytest.mark.slow
def test_fixed_cohorts_can_be_checked_from_the_json(runs, state):
    run = state(runs("fixed", {"privacy.sampling": "fixed", "privacy.declared_population": 0}))[
        "run"
    ]
    (release,) = run["releases"]
    noise = dp_accounting.GaussianDpEvent(release["noise_multiplier"])
    sizes = release["population"], release["cohort_size"]
    relation = dp_accounting.NeighboringRelation.REPLACE_ONE
    accountant = dp_accounting.rdp.RdpAccountant(range(2, 33), relation)
    event = dp_accounting.SampledWithoutReplacementDpEvent(*sizes, noise)
    accountant.compose(event, release["rounds"])
    assert (run["adjacency"], release["noise_multiplier"]) == ("replace", 1)
    assert run["epsilon"] == pytest.approx(accountant.get_epsilon(run["delta"]))


@pytest.mark.parametrize("old", ["format_1/finished", "format_2/secret_seed_finished"])
def test_the_faults_of_older_formats_are_stated(with_true_count, state, old):
    for found in (state(OLD.parent / old), state(with_true_count, OLD.parent / old)):
        assert (found["total"]["guarantee"], found["fit_for_release"]) == ("approximate", False)
        assert "has an older format, in which" in found["page"]


def test_a_public_seed_is_the_first_thing_on_the_page(runs, state):
    start = runs("public", PUBLIC)
    assert "not fit for release. This run is an experiment" in state(start)["page"][:100]
    then = state(runs("after_public", {"model.start": start}))
    assert "not fit for release. The start's seed is public" in then["page"][:100]


def test_only_an_audit_of_this_config_counts(runs, state, tmp_path):
    run = shutil.copytree(runs("final"), tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    audit = {key: record[key] for key in ("format_version", "settings", "privacy")}
    audit |= {"violation": True, "neighbours": [], "sensitivity_ratio": 1.23456}
    other_noise = json.loads(
        (runs("simulated", {"privacy.noise_cohort_size": 30}) / "run.json").read_text()
    )
    for change, violation in (
        ({"settings": audit["settings"] | {"seed": 5}}, True),
        ({"settings": audit["settings"] | {"model.tune": "film"}}, None),
        ({"privacy": other_noise["privacy"]}, None),
        ({"violation": False}, False),
    ):
        files.write_json(run / "audit.json", audit | change)
        found = state(run)
        assert (found["audit"]["violation"], found["fit_for_release"]) == (violation, not violation)
        assert "1.23" not in json.dumps(found["audit"])
    assert "but not the bound on each user" in found["page"]

    shutil.copytree(run, tmp_path / "audit/tuning")
    shutil.copy(run / "audit.json", tmp_path / "audit")
    with pytest.raises(InputError, match="name each"):  # A run below an audit is not passed over.
        fedjax_dp.statement(run, tmp_path / "out", tmp_path / "audit")


def test_text_in_a_model_file_stays_text(runs, tmp_path):
    run = edited(runs("final"), tmp_path / "run", partition="<script>")
    fedjax_dp.statement(run, run)
    assert "&lt;script&gt;" in (run / "statement.html").read_text()


def test_the_command(runs, tmp_path, capsys):
    command = ["statement", str(runs("final")), f"--out={tmp_path}/out"]
    command += [f"--spent={runs('other')}", f"--spent={runs('public', PUBLIC)}"]
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "out/statement.json").read_text())
    assert main(command) == 0
    assert "this model, and 2 other runs" in capsys.readouterr().out
    for name in ("statement.html", "statement.json"):
        signed = (tmp_path / "out" / name).read_text() + "Approved."
        (tmp_path / "out" / name).write_text(signed)
        assert main(command) == 2 and name in capsys.readouterr().err
        assert (tmp_path / "out" / name).read_text() == signed


def test_an_older_run_that_stopped_is_charged(state):
    alone, both = (
        state(OLD / "fedopt_finished", *s)["total"] for s in ([], [OLD / "sweep_stopped"])
    )
    assert float(both["epsilon"]) > alone["epsilon"] and both["runs"] > 1


@pytest.mark.parametrize(
    ("run", "spent", "message"),
    [
        ("fedopt_stopped", [], "has not finished"),
        ("sweep_finished", [], "a run folder inside for each member"),
        ("empty_search", [], "drew no run"),
        ("fedopt_finished", ["missing"], "cost is unknown"),
        ("fedopt_finished", ["."], "name each"),
        ("search_stopped", [], "Search again in a new --workdir"),
        ("fedopt_finished", ["search_stopped/trials"], "search's own folder"),
    ],
)
def test_what_cannot_be_counted_is_refused(state, tmp_path, run, spent, message):
    with pytest.raises(InputError, match=message):
        state(OLD / run, *(OLD / name for name in spent))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("version", [2, 3])
def test_a_search_that_cannot_go_on_is_charged_for_its_trials(state, tmp_path, capsys, version):
    stored = OLD.with_name(f"format_{version}")
    search = shutil.copytree(stored / "search_stopped", tmp_path / "search")
    (trial,) = search.glob("trials/*/")
    alone = shutil.copytree(trial, tmp_path / "alone")
    total = state(stored / "fedopt_finished", search)["total"]
    assert total == state(stored / "fedopt_finished", alone)["total"] and total["runs"] == 2
    with pytest.raises(InputError, match="no run to report on"):
        fedjax_dp.report(search)
    assert f"report on {search / 'trials'}" in capsys.readouterr().err
    assert len(fedjax_dp.report(search / "trials")) == 1


def test_a_search_that_can_go_on_must_finish_first(state, runs, tmp_path):
    (search := tmp_path / "search").mkdir()
    write_index(search, None, search="digest")
    with pytest.raises(InputError, match="Run its command again"):
        state(runs("final"), search)
