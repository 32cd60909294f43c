"""Reports on synthetic run folders, whose scores are set by the tests."""

import csv
import io
import json
import re
import shutil
import struct

import pytest
from tensorboardX.proto import event_pb2

import fedjax_dp
import helpers
from fedjax_dp import InputError, files
from fedjax_dp.cli import main
from fedjax_dp.reporting import pages
from fedjax_dp.reporting.tables import Table
from reports import Page, edit, fake_run
from reports import shared_runs as shared_runs
from reports import without_pdfs as without_pdfs

NASTY = '=<script>alert("$x^$")&amp;|_%\\'


def table(folder, name):
    return list(csv.reader(io.StringIO((folder / f"tables/{name}.csv").read_text())))


def unpadded(text):
    return re.sub(" +", " ", text)


def test_a_runs_page_and_its_tensorboard_log(head_config, tmp_path):
    with pytest.raises(InputError, match="backslash"):
        fedjax_dp.train(head_config, tmp_path / NASTY)
    folder = tmp_path / NASTY[:-1]
    changes = {"data.val_clients": 9, "eval_every": 2, "tensorboard": True}
    fedjax_dp.train(head_config | changes, folder)
    page = Page(folder)
    for text in (
        folder.name,
        "Validation accuracy",
        "Epsilon spent",
    ):
        assert text in page.text
    for text in ("Clip bound", "clipped", "users a second", "Adding or removing one user"):
        assert text in page.text
    assert page.text.count("adjacency: add or remove") == 1 and "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    before = (folder / "report.html").read_bytes()
    (folder / "report.html").unlink()
    assert main(["report", str(folder)]) == 0
    assert (folder / "report.html").read_bytes() == before

    (log,) = folder.glob("tensorboard/*")
    records, logged = io.BytesIO(log.read_bytes()), {}
    while header := records.read(12):
        event = event_pb2.Event.FromString(records.read(struct.unpack("<QI", header)[0] + 4)[:-4])
        logged |= {(event.step, each.tag): each.simple_value for each in event.summary.value}
    last = helpers.metrics(folder)[-1]
    assert logged[6, "epsilon_formal_add_or_remove"] == pytest.approx(last["epsilon"])
    assert logged[6, "unprotected/val/loss"] == pytest.approx(last["unprotected"]["val"]["loss"])


def test_selection_goes_by_validation_and_never_by_test(tmp_path):
    scores = {
        (0.1, 0): (0.9, 0.5),
        (0.1, 1): (0.9, 0.7),
        (0.2, 0): (0.1, 0.9),
        (0.2, 1): (0.3, 0.4),
    }
    folders = [
        fake_run(tmp_path / f"{rate}-{seed}", {"client.learning_rate": rate, "seed": seed}, *both)
        for (rate, seed), both in scores.items()
    ]
    _, chosen = rows = fedjax_dp.report(*folders, folders[0], out=tmp_path / "out")
    assert [row["selected"] for row in rows] == [False, True]
    assert (chosen["test_mean"], chosen["test_ci95"]) == pytest.approx((0.2, 1.2706), abs=1e-4)


def test_the_papers_tables_and_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scores = {("head", "inf", 10): 0.846, ("all", "inf", 10): 0.908, ("head", 8, 10): 0.5}
    scores |= {("head", 2, 10): 0.3, ("head", 2, 20): 0.4}
    keys = ("model.tune", "privacy.epsilon", "cohort_size")
    folders = [
        str(fake_run(tmp_path / str(i), dict(zip(keys, values, strict=True)), score))
        for i, (values, score) in enumerate(scores.items())
    ]
    assert main(["report", *folders, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 5
    out = tmp_path / "report"
    assert table(out, "by_model")[:3] == [
        ["cohort_size", "privacy.epsilon", "privacy", "resnet18 head", "resnet18 all"],
        ["10", "inf", "no privacy", "84.6", "90.8"],
        ["10", "8.0", "ε = 8", "50.0", ""],
    ]
    assert table(out, "overlap")[1] == [
        "resnet18",
        "6.8",
        "medium",
    ]  # The paper's 7, for CIFAR-100.
    assert Page(out).tags.count("svg") == len(list(out.glob("figures/*.svg"))) == 4
    assert {path.suffix for path in out.glob("tables/overlap.*")} == {".csv", ".md", ".tex"}

    fedjax_dp.report(*folders[2:4])
    assert not list(out.glob("tables/overlap.*"))
    (out / "report.html").write_text("mine")
    for target, message in ((out, r"would overwrite report\.html"), (folders[0], "is in use")):
        with pytest.raises(InputError, match=message):
            fedjax_dp.report(*folders, out=target)
    with pytest.raises(InputError, match="neither a run folder"):
        fedjax_dp.report(tmp_path / "nowhere")


@pytest.mark.parametrize("name", ["results.csv", "tables/by_model.md", "figures/communication.svg"])
def test_a_report_keeps_a_users_file_and_edit(tmp_path, name):
    folders = [fake_run(tmp_path / str(i), {"rounds": i}, i / 4) for i in (1, 2, 3)]
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(InputError, match=name):
        fedjax_dp.report(*folders, out=tmp_path / "out")
    assert [file for file in tmp_path.glob("out/**/*") if file.is_file()] == [path]
    path.unlink()
    fedjax_dp.report(*folders[:2], out=tmp_path / "out")
    path.write_text(edited := path.read_text() + "My note.")
    with pytest.raises(InputError, match=name):
        fedjax_dp.report(*folders, out=tmp_path / "out")
    assert path.read_text() == edited


def test_an_edited_page_never_fails_a_run(shared_runs, tmp_path):
    run = shutil.copytree(shared_runs("default"), tmp_path / "run")
    (run / "report.html").write_text("mine")
    (run / "summary.json").unlink()
    assert fedjax_dp.train(shared_runs.config, run)["test"]
    with pytest.raises(InputError, match=r"report\.html"):
        fedjax_dp.report(run)
    assert (run / "report.html").read_text() == "mine"


@pytest.mark.parametrize(("out", "page"), [("sweep", b"A note"), ("out", pages.GENERATOR_MARK)])
def test_an_older_report_is_written_again_and_its_edits_are_kept(tmp_path, out, page):
    sweep = shutil.copytree(
        helpers.ROOT / "tests/storage/format_3/sweep_finished", tmp_path / "sweep"
    )
    (out := tmp_path / out).mkdir(exist_ok=True)
    (out / "report.html").write_bytes(page)
    (out / "results.csv").write_text("edited")
    assert fedjax_dp.report(sweep, out=out) == fedjax_dp.report(sweep, out=out)
    assert "epsilon" in (out / "results.csv").read_text()
    assert (out / "earlier_report_1/results.csv").read_text() == "edited"
    assert (out / "earlier_report_1/report.html").read_bytes() == page


def test_default_runs_are_fit_and_stand_beside_experiments_and_older_runs(shared_runs, tmp_path):
    default, old = shared_runs("default"), helpers.ROOT / "tests/storage/format_2/fedopt_finished"
    again = shared_runs("counted", {"seed": 987654321, "privacy.secret_seed": True})
    experiment, copy = (
        shared_runs("experiment", {"seed": 0}),
        shutil.copytree(default, tmp_path / "c"),
    )
    assert (default / "report.html").stat().st_mode & 0o077 == 0
    assert "This model is fit for release" in Page(default).text
    assert "This model is not fit for release" in Page(experiment).text
    rows = fedjax_dp.report(default, again, copy, experiment, old, out=tmp_path / "out")
    found = [(row["seeds"], row["selected"], row["fit_for_release"]) for row in rows]
    assert found == [(2, True, True), (1, True, False), (1, True, False)]
    assert "seed" not in rows[0] and (tmp_path / "out").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("secrets", ["abba", "abcd"])
def test_runs_with_secrets_are_paired_by_them_or_else_in_order(tmp_path, secrets):
    scores = [0.5, 0.7, 0.6, 0.4] if secrets == "abba" else [0.5, 0.7, 0.4, 0.6]
    for i, (secret, score) in enumerate(zip(secrets, scores, strict=True)):
        changes = {"seed": None, "client.learning_rate": 1 + i // 2}
        edit(fake_run(tmp_path / str(i), changes, score, score), "run", {"secret": secret})
    first, _ = fedjax_dp.report(*sorted(tmp_path.iterdir()), out=tmp_path / "out")
    assert re.match(r"\+10.00 .* \+10.00 to \+10.00, paired over 2", first["details"]["Lead"])


def test_multi_label_tables_and_users_text(tmp_path):
    names = ("precision", "recall", "f1", "ap_200", "ap")
    scores = {
        f"{average}_{name}": (2 * i + j) / 10
        for i, name in enumerate(names)
        for j, average in enumerate(("macro", "micro"))
    }
    folders = [fake_run(tmp_path / p[0], {"data.path": p}, scores) for p in (NASTY, "plain")]
    fedjax_dp.report(*folders, out=tmp_path / "out")
    header, first, _ = table(tmp_path / "out", "multi_label")
    assert header[3:] == ["C-P", "O-P", "C-R", "O-R", "C-F1", "O-F1", "C-AP", "O-AP"]
    assert first[1:2] + first[3:] == [f"'{NASTY}", *(f"{10 * i}.0" for i in range(8))]
    page = Page(tmp_path / "out")
    assert "script" not in page.tags
    assert page.text.count(NASTY) >= 4  # In tables and in figures.


def test_text_stays_text_in_latex_and_markdown():
    found = Table(["a", "b"], [["[x]_\\&%", "1 ± 2"], ["|<b>\n", -1.5]])
    assert r"{[}x]\_\textbackslash{}\&\% & 1 $\pm$ 2 \\" in unpadded(found.latex())
    assert r"| '\|\<b\>\\n' | -1.5 |" in unpadded(found.markdown())


def test_text_that_looks_like_a_number_is_not_reformatted():
    found = Table(["id"], [["007"], ["1e3"], ["1.50"], ["1,000"]])
    for text in (found.text(), found.markdown(), found.latex()):
        assert {"007", "1e3", "1.50", "1,000"} <= set(text.split())


def test_each_warning_stands_once_on_one_line(tmp_path):
    trained = helpers.ROOT / "tests/storage/format_1/trained"
    folders = [shutil.copytree(trained / "blt_finished", tmp_path / name) for name in "ab"]
    for folder in folders:
        summary = files.read_json(folder / "summary.json")
        summary["privacy"]["secret_seed"] = False
        files.write_json(folder / "summary.json", summary)
    fedjax_dp.report(folders[0])
    fedjax_dp.report(*folders, out=tmp_path / "out")
    for folder in (folders[0], tmp_path / "out"):
        page = (folder / "report.html").read_text()
        for words in ("its seed is public", "Train it again"):
            assert page.count(words) == len(re.findall(f'warning">.*{words}.*</p>', page)) == 1


def test_only_different_seeds_of_one_experiment_are_averaged(tmp_path):
    changes = [
        {},
        {},
        {"data.label_column": "fine"},
        {"model.backbone": "a.py:f"},
        {"model.backbone": "b.py:f"},
        {"privacy.noise_multiplier": 0.5},
    ]
    folders = [fake_run(tmp_path / str(i), each, i / 10) for i, each in enumerate(changes)]
    rows = fedjax_dp.report(*folders, out=tmp_path / "out")
    assert [(row["seeds"], row["selected"]) for row in rows] == [(1, True)] * 5
    scores = {cell for line in table(tmp_path / "out", "by_model") for cell in line}
    assert scores >= {"0.0", "20.0", "30.0", "40.0", "50.0"}


def test_a_line_across_cohorts_names_each_epsilon_on_it(tmp_path):
    folders = []
    for cohort, epsilon in ((10, 1.5), (100, 7.5)):
        changes = {"cohort_size": cohort, "privacy.noise_multiplier": 1}
        folders.append(fake_run(tmp_path / str(cohort), changes, 0.5))
        summary = files.read_json(folders[-1] / "summary.json")
        summary["privacy"]["epsilon"] = epsilon
        files.write_json(folders[-1] / "summary.json", summary)
    fedjax_dp.report(*folders, out=tmp_path / "out")
    figure = (tmp_path / "out/figures/by_cohort.svg").read_text()
    assert "FedAdam, ε = 1.5, ε = 7.5" in figure and "formal; adjacency" in figure
