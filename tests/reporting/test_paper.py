"""What goes into a paper: the table of method by epsilon, the figures, the lead and the command."""

import csv
import io
import re
import shlex
import shutil
import subprocess
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib.figure import Figure
from scipy import stats

import fedjax_dp
import helpers
from fedjax_dp import files
from fedjax_dp.cli import main
from fedjax_dp.guarantee import commonest_terms
from fedjax_dp.reporting import figures, results, tables, verdict
from fedjax_dp.reporting.figures import pdfs
from fedjax_dp.reporting.labels import Labels
from fedjax_dp.storage import runs
from reports import Page, edit, fake_run
from reports import shared_runs as shared_runs
from reports import without_pdfs as without_pdfs

EPSILON, RATE = "privacy.epsilon", "server.learning_rate"
HOSTILE = "a_b&c%#$^~{}\\<[|"
METHODS = {  # The scores at epsilon 2, at 8 and without privacy.
    "fedopt": (0.5, 0.7, 0.9),
    "mime_lite": (0.6, 0.65, 0.8),
    f"some/where/mine.py:{HOSTILE}": (0.4, 0.75, None),
}


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """A report on `METHODS`, with two seeds that are a point either side of each score."""
    root = tmp_path_factory.mktemp("paper")
    for algorithm, scores in METHODS.items():
        for epsilon, score in zip((2, 8, "inf"), scores, strict=True):
            for seed in (0, 1) if score else ():
                changes = {"algorithm": algorithm, EPSILON: epsilon, "seed": seed}
                own = score + 0.02 * seed - 0.01
                fake_run(root / f"{score}-{seed}", changes, own, own, curve=[own / 2, own])
    fedjax_dp.report(*sorted(root.iterdir(), key=lambda p: p.stat().st_mtime_ns), out=root / "out")
    return root / "out"


def groups_of(tmp_path, *runs_):
    """The groups of runs that are given as the arguments of `fake_run`."""
    folders = [fake_run(tmp_path / str(i), *run) for i, run in enumerate(runs_)]
    return results.summarise(runs.find_runs(folders))


def verdict_on(groups):
    (found,) = verdict.verdicts(groups, commonest_terms(group.guarantee for group in groups))
    return found


def by_epsilon(groups):
    stated = commonest_terms(group.guarantee for group in groups)
    verdict.verdicts(groups, stated)
    return tables.paper_tables(Labels([g for g in groups if g.selected], stated))["by_epsilon"][1]


def texts(svg):
    root = ElementTree.fromstring(svg.read_text())
    return [each.text for each in root.iter("{http://www.w3.org/2000/svg}text")]


def test_the_table_of_method_by_epsilon(paper):
    with (paper / "tables/by_epsilon.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["Method", "ε = 2", "ε = 8", "no privacy"]
    assert sorted(rows) == [
        ["FedAdam", "50.0 ± 12.7", "70.0 ± 12.7", "90.0 ± 12.7"],
        ["MimeLite", "60.0 ± 12.7", "65.0 ± 12.7", "80.0 ± 12.7"],
        [HOSTILE, "40.0 ± 12.7", "75.0 ± 12.7", ""],
    ]
    latex = (paper / "tables/by_epsilon.tex").read_text()
    assert sorted(re.findall(r"\\textbf{([\d.]+)", latex)) == ["60.0", "75.0", "90.0"]
    assert re.findall(r"^\\(\w+)rule$", latex, re.MULTILINE) == ["top", "mid", "bottom"]
    assert r"delta $1 \times 10^{-5}$ (guarantee: formal; adjacency: replace" in latex
    assert latex.count("formal") == 1 and "over 2 seeds" in latex
    for name in ("by_model", "communication"):
        text = (paper / f"tables/{name}.md").read_text()
        assert "MimeLite" in text and "mime_lite" not in text and ".py" not in text
    assert "delta 1e-05" in (paper / "tables/by_model.md").read_text()
    assert "**75.0 ± 12.7**" in (paper / "tables/by_epsilon.md").read_text()
    assert "<b>75.0 ± 12.7</b>" in (paper / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="There is no pdflatex on PATH.")
@pytest.mark.parametrize("packages", ["booktabs,graphicx", "graphicx"])
def test_the_tables_and_figures_compile(paper, tmp_path, packages):
    shutil.copytree(paper, tmp_path, dirs_exist_ok=True)
    body = [rf"\input{{tables/{path.name}}}" for path in paper.glob("tables/*.tex")]
    body += [rf"\includegraphics{{figures/{path.name}}}\par" for path in paper.glob("*/*.pdf")]
    start = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (tmp_path / "main.tex").write_text("\n".join([start, *body, r"\end{document}"]))
    command = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "main.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout


def test_figures_name_methods_and_state_the_guarantee_once(paper):
    for name in ("by_epsilon", "by_round", "by_upload", "by_model"):
        shown = texts(paper / f"figures/{name}.svg")
        assert {"FedAdam", "MimeLite", HOSTILE} <= set(shown), name
        words = " ".join(shown)
        assert "delta 1e-05 (guarantee: formal; adjacency: replace one user" in words
        assert words.count("formal") == 1 and "algorithm=" not in words
    for svg in paper.glob("figures/*.svg"):
        pdf = svg.with_suffix(".pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"/CreationDate" not in pdf


def test_a_pdf_embeds_every_letter_although_its_fonts_are_cut_down():
    with figures.style():
        figure = Figure()
        figure.text(0, 0, "ε = 8")
        figure.text(0, 0.3, "Жuk")
        figure.text(0, 0.6, "Wy", weight="bold")
        figures.svg(figure)
        (pdf,) = pdfs([figure])
    streams = map(zlib.decompress, re.findall(rb"(?s)>>\nstream\n(.*?)\nendstream", pdf))
    fonts = [TTFont(io.BytesIO(stream)) for stream in streams if stream.startswith(b"\0\1\0\0")]
    glyphs = {(font["OS/2"].usWeightClass, g) for font in fonts for g in font.getGlyphOrder()}
    assert {(400, g) for g in ("epsilon", "equal", "eight", "uni0416", "u", "k")} <= glyphs
    assert {(700, "W"), (700, "y")} <= glyphs


def test_different_guarantees_are_marked(tmp_path):
    other = {"privacy": {"adjacency": "add_or_remove"}}
    for name, algorithm, score in (("a", "fedopt", 0.5), ("b", "mime_lite", 0.6)):
        fake_run(tmp_path / name, {"algorithm": algorithm}, score, score)
    edit(fake_run(tmp_path / "c", {"algorithm": "whitened"}, 0.9, 0.9), "summary", other)
    rows = fedjax_dp.report(*(tmp_path / name for name in "abc"), out=tmp_path / "out")
    table = by_epsilon(results.summarise(runs.find_runs(tmp_path / name for name in "abc")))
    mark = "(adjacency: add or remove one user)"
    assert [row[0] for row in table.rows] == ["FedAdam", "MimeLite", f"Whitened {mark}"]
    assert table.bold == {(2, 1)} and f"epsilon 8 {mark}" in rows[2]["verdict"]
    caption = (tmp_path / "out/tables/by_epsilon.md").read_text()
    for words in (caption, " ".join(texts(tmp_path / "out/figures/by_model.svg"))):
        assert mark in words and re.search("Unless marked, .* adjacency: replace", words)
    assert re.match("MimeLite.*adjacency: replace", rows[2]["details"]["Runner-up"])


def test_a_column_never_understates_epsilon_and_no_score_is_lost(tmp_path):
    cases = [({}, 7.95), ({EPSILON: 4}, 2.601), ({EPSILON: 2}, 2.0001)]
    cases += [({"privacy.noise_multiplier": 1}, 7.999)]
    for i, (changes, epsilon) in enumerate(cases):
        folder = fake_run(tmp_path / str(i), changes, (1 + i) / 10)
        edit(folder, "summary", {"privacy": {"epsilon": epsilon}})
    table = by_epsilon(results.summarise(runs.find_runs(sorted(tmp_path.iterdir()))))
    columns = {cell: table.header[j] for row in table.rows for j, cell in enumerate(row) if j}
    del columns[None]
    assert columns == {"10.0": "ε = 8", "20.0": "ε = 2.61", "30.0": "ε = 2.01", "40.0": "ε = 8"}


def test_names_are_short_unless_that_would_confuse_two(tmp_path):
    changes = [{"algorithm": "a.py:IT"}, {"algorithm": "b.py:IT"}, {"server.optimizer": "sgd"}]
    table = by_epsilon(groups_of(tmp_path, *((each, 0.5) for each in changes)))
    assert [row[0] for row in table.rows] == ["a.py:IT", "b.py:IT", "FedAvg"]


def test_an_own_algorithms_settings_are_tuned(tmp_path):
    for rho, score in ((0.1, 0.5), (0.2, 0.7)):
        folder = fake_run(tmp_path / str(rho), {"algorithm": "sam.py:SAM"}, score, score)
        edit(folder, "run", {"settings": {"own.rho": rho}})
        edit(folder, "config", {"own": {"rho": rho}})
    folder = fake_run(tmp_path / "other", {}, 0.6, 0.6)
    edit(folder, "run", {"settings": {"model.tune": "ffa_lora"}})
    edit(folder, "config", {"algorithm": "scaffold"})
    rows = fedjax_dp.report(*sorted(tmp_path.iterdir()), out=tmp_path / "out")
    assert [(r["own.rho"], r["selected"]) for r in rows] == [(0.1, 0), (0.2, 1), (None, 1)]
    assert "--config.own.rho=0.2 " in rows[1]["command"]
    assert rows[1]["details"]["Runner-up"].startswith("SCAFFOLD, FFA-LoRA")
    assert "SCAFFOLD, FFA-LoRA" in (tmp_path / "out/tables/by_epsilon.tex").read_text()


@pytest.mark.parametrize("gain", [0.03, 0.0])
def test_the_lead_is_paired_by_seed(tmp_path, gain):
    rng = np.random.default_rng(0)
    theirs = rng.uniform(0.3, 0.7, 5)
    ours = theirs + gain + rng.normal(0, 0.005, 5)
    made = [({"seed": s, "algorithm": "mime_lite"}, ours[s], 0.9) for s in (0, 1, 2, 3)]
    made += [({"seed": s}, theirs[s], 0.8) for s in (4, 3, 1, 2)]
    made += [({"algorithm": "whitened"}, 0.99, 0.7)]  # Test scores do not pick the runner-up.
    details = verdict_on(groups_of(tmp_path, *made)).details
    assert details["Runner-up"].startswith("FedAdam")
    pattern = r"(\S+) points .* \(95% interval (\S+) to (\S+), paired over 3"
    test = stats.ttest_rel(100 * ours[1:4], 100 * theirs[1:4])
    expected = [100 * np.mean(ours[1:4] - theirs[1:4]), *test.confidence_interval(0.95)]
    shown = list(map(float, re.search(pattern, details["Lead"]).groups()))
    assert shown == pytest.approx(expected, abs=0.005)
    assert ("may be chance" in details["Lead"]) == (test.pvalue > 0.05) == (not gain)


@pytest.mark.parametrize(
    ("seed", "words"),
    [(0, "-10.00 points of test accuracy, but one seed cannot tell"), (1, "no seed in common")],
)
def test_a_lead_needs_two_seeds(tmp_path, seed, words):
    groups = groups_of(tmp_path, ({RATE: 1}, 0.5, 0.9), ({RATE: 2, "seed": seed}, 0.6, 0.8))
    assert words in verdict_on(groups).details["Lead"]


def test_a_real_sweeps_command_and_curves(head_config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = shutil.copy(head_config["data.path"], 'it\'s $(touch x) `a`; "b".npz')
    config = head_config | {"data.path": data, "data.val_clients": 12, "eval_every": 2}
    config |= {"privacy.sampling": "full", "head.rounds": 4, "privacy.delta": 1 / 3000}
    grid = ["--grid", "algorithm=fedopt,whitened", f"{RATE}=0,0.1"]
    assert main(["sweep", *helpers.flags(config), "--workdir=s", *grid]) == 0
    (command,) = re.findall(r"To train it:\n  (.*)", capsys.readouterr().out)
    assert command in Page(tmp_path / "s").text
    groups = results.summarise(runs.find_runs(["s"]))
    winner = verdict_on(groups).group

    script = f"printf '%s\\n' {command}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    assert words.splitlines() == shlex.split(command) and not (tmp_path / "x").exists()
    assert main([*words.splitlines()[1:], "--config.seed=0"]) == 0
    folders = tmp_path / "runs/best", winner.runs[0].path
    again, then = (files.read_json(folder / "config.json") for folder in folders)
    assert again == then
    np.testing.assert_allclose(*(helpers.flat(helpers.tensors(f)) for f in folders), atol=1e-5)

    for group in groups:  # Everyone takes part, so the expected bytes are the real ones.
        done, sent, score = group.progress()[-1]
        assert (done, score) == (group.guarantee.rounds, group.summary["val"]["accuracy"])
        assert sent == 48 * group.summary["communication"]["total_upload_bytes"]
    assert [each[:2] for each in groups[0].progress()] == [(r, r * 48 * 4 * 27) for r in (2, 4, 6)]


def test_the_command_keeps_the_seed_to_itself_and_needs_data_on_disk(tmp_path):
    made = [({RATE: rate, "seed": 987654321}, 0.5, rate) for rate in (0.1, 0.2)]
    found = verdict_on(groups_of(tmp_path, *made))
    assert f"--config.{RATE}=0.2" in found.command and "987654321" not in str(found[1:])
    for folder in tmp_path.iterdir():
        edit(folder, "config", {"data": {"name": ""}})
    assert not verdict_on(results.summarise(runs.find_runs(tmp_path.iterdir()))).command


def test_a_refit_is_drawn_by_the_runs_that_chose_it(tmp_path):
    tried = [
        runs.load_run(fake_run(tmp_path / str(v), {RATE: v, "data.val_clients": 9}, 0.5, v, [v]))
        for v in (0.2, 0.4, 0.3)
    ]
    refit = runs.load_run(fake_run(tmp_path / "refit", {RATE: 0.4}, 0.6), {"tuned_without": 9})
    (drawn,) = (group.tried for group in results.summarise([*tried, refit]) if group.selected)
    assert [score for *_, score in drawn.progress()] == [0.4]


def test_a_runs_page_shows_its_silos(shared_runs, tmp_path):
    shutil.copytree(shared_runs("default"), tmp_path / "run")
    assert "silo's score" not in Page(tmp_path / "run").text
    silos = {"empty": (None, 0), "<i>north": (0.75, 1200), "void": (None, 0), "south": (0.5, 8)}
    silos = {name: {"score": score, "examples": n} for name, (score, n) in silos.items()}
    edit(tmp_path / "run", "summary", {"breakdown": {"test": {"silos": silos}}})
    edit(tmp_path / "run", "run", {"settings": {"own.rho": 0.25}})
    fedjax_dp.report(tmp_path / "run")
    words = " ".join(Page(tmp_path / "run").text.split())
    assert "south 50.0% 8 <i>north 75.0% 1,200" in words and "own.rho 0.25" in words
    assert "Of the 4, 2 have no example here" in words
