"""report.html, for one run or for a comparison, and the files that go with it."""

import os
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from fedjax_dp import files, guarantee
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.reporting import figures, results, runs, study
from fedjax_dp.reporting.tables import Table
from fedjax_dp.settings import SETTINGS

OUTPUTS = ("report.html", "results.csv", "tables", "figures")

_MARK = '<meta name="generator" content="fedjax_dp">'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 66rem;
       margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; overflow-wrap: anywhere; } h2 { font-size: 1.15rem; margin-top: 2rem; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.7rem; text-align: left; white-space: nowrap;
         border-bottom: 1px solid #e4e4e4; }
th { border-bottom-color: #888; } .scroll { overflow-x: auto; }
svg { max-width: 100%; height: auto; }
.note { background: #f3f6fa; border-left: 4px solid #1f77b4; padding: 0.6rem 1rem; }
.warning { background: #fdf3e7; border-left-color: #d9730d; }
"""


def report(
    *folders: str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> list[dict[str, Any]]:
    """Compares runs and sweeps, and returns the rows of results.csv.

    Args:
        folders: run folders and sweep folders.
        out: the folder to write to. By default, a single folder's own report is written again,
            and a comparison of several goes to ./report.
    """
    found = runs.find_runs(folders)
    target = files.user_path(out or (folders[0] if len(folders) == 1 else "report")).resolve()
    sources = [files.user_path(folder).resolve() for folder in folders]
    if sources != [target]:
        _check_free(target)
    target.mkdir(parents=True, exist_ok=True)
    log.info("Writing %s", target / "report.html")
    if [run.path for run in found] == [target]:
        write_run_page(target)
        return results.records(results.summarise(found))
    return write_comparison(found, target)


def write_run_page(folder: Path, summary: dict[str, Any] | None = None) -> None:
    """`summary` is for a run that is about to write it."""
    run = runs.load_run(folder)
    summary, metrics = summary or run.summary, run.metrics()
    parts = []
    if summary:
        parts += _outcome(summary)
    else:
        parts.append(_note(run.diverged or "This run has not finished.", warning=True))
    if metrics:
        note = "<p>* is computed without noise, and is outside the guarantee.</p>"
        parts += ["<h2>Training</h2>", note, figures.curves(metrics)]
    changed = [
        [key, value]
        for key, value in run.settings.items()
        if value not in (None, runs.DERIVED) and key != "seed"
        if key == "data" or value != SETTINGS[key].default
    ]
    table = Table(
        "", "Those that differ from the defaults, without the seed.", ["key", ""], changed
    )
    _write_page(folder, f"Run {folder.name}", [*parts, "<h2>Settings</h2>", table.html()])


def write_comparison(found: Sequence[runs.Run], folder: Path) -> list[dict[str, Any]]:
    rows = results.summarise(found)
    records, best = results.records(rows), study.reported(rows)
    parts = []
    cells = results.grouped(rows, lambda row: tuple(row.cell.items()))
    if undecided := sum(not any(row.selected for row in cell) for cell in cells):
        text = (
            f"No settings were chosen in {undecided} of {len(cells)} cases. Choosing needs "
            "finished runs and validation data (data.val_clients)."
        )
        log.warning("%s", text)
        parts.append(_note(text, warning=True))
    tables = study.paper_tables(best)
    drawings = figures.comparisons(best) if best else {}
    for heading, svg in drawings.values():
        parts += [f"<h2>{heading}</h2>", svg]
    for heading, table in (tables | {"All settings": study.overview(records)}).items():
        parts += [f"<h2>{heading}</h2>", table.html()]
    kinds = dict.fromkeys(record["guarantee"] for record in records if record["guarantee"])
    parts.append("<h2>Guarantees</h2>")
    parts += [f"<p><b>{kind}</b>: {guarantee.STATEMENTS[kind]}</p>" for kind in kinds]
    claims = [run.summary["privacy"] for run in found if run.summary]
    warnings = [each["statement"] for each in claims if "faults" in each]
    warnings += map(guarantee.seed_warning, claims)
    parts += [_note(line, warning=True) for line in dict.fromkeys(warnings) if line]
    _write_page(folder, f"Comparison of {len(found)} runs", parts)

    formats = {"csv": Table.csv, "md": Table.markdown, "tex": Table.latex}
    texts = {f"{t.name}.{suffix}": f(t) for t in tables.values() for suffix, f in formats.items()}
    _write_all(folder / "tables", texts)
    _write_all(folder / "figures", {f"{name}.svg": svg for name, (_, svg) in drawings.items()})
    lines = [
        [*list(each.values())[:-1], ";".join(os.path.relpath(run, folder) for run in each["runs"])]
        for each in records
    ]
    _write(folder / "results.csv", Table("", "", list(records[0]), lines).csv())
    return records


def _outcome(summary: dict[str, Any]) -> list[str]:
    privacy = summary["privacy"]
    splits = [split for split in ("val", "test") if split in summary]
    scores = [[m, *(summary[s][m] for s in splits)] for m in (summary[splits[0]] if splits else ())]
    stage_keys: tuple[str, ...] = ("name", "sampling", "cohort_size", "rounds", "noise_multiplier")
    stage_keys += ("share",) * (len(privacy["stages"]) > 1)
    stages = [[stage[key] for key in stage_keys] for stage in privacy["stages"]]
    sent = summary["communication"]
    costs = [
        ["trained parameters", f"{summary['parameters']['trainable']:,}"],
        [
            "the most bytes that a user sends in a round",
            f"{sent['upload_bytes']:,}",
        ],
        *([key.replace("_", " "), f"{sent[key]:,}"] for key in sent if key.startswith("total_")),
        ["users a second", f"{summary['throughput']['clients_per_second']:,.1f}"],
        ["seconds a round", f"{summary['throughput']['seconds_per_round']:.3g}"],
        ["devices", some(summary["system"]["devices"])],
    ]
    return [
        "<h2>Privacy</h2>",
        _note(guarantee.in_plain_words(privacy), warning=privacy["guarantee"] != "formal"),
        *(_note(line, warning=True) for line in filter(None, [guarantee.seed_warning(privacy)])),
        Table("", guarantee.one_line(privacy), list(stage_keys), stages).html(),
        "<h2>Scores</h2>",
        Table("", "These are outside the guarantee.", ["", *splits], scores).html(),
        "<h2>Cost</h2>",
        Table(
            "",
            "Throughput is that of the last stage, without scoring and saving.",
            ["", ""],
            costs,
        ).html(),
    ]


def _note(text: str, warning: bool) -> str:
    return f'<p class="note{" warning" * warning}">{escape(text)}</p>'


def _check_free(folder: Path) -> None:
    """An earlier comparison may be replaced, but nothing else."""
    page = folder / "report.html"
    ours = page.is_file() and _MARK.encode() in page.read_bytes()
    guarded = ("run.json", runs.INDEX, *(() if ours else OUTPUTS))
    if taken := [name for name in guarded if (folder / name).exists()]:
        raise InputError(f"{folder} is in use: it has {some(taken)}. Choose another --out.")


def _write_page(folder: Path, title: str, parts: Sequence[str]) -> None:
    head = (
        f'<!doctype html><html lang="en"><meta charset="utf-8">{_MARK}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>"
    )
    _write(folder / "report.html", "\n".join([head, *parts, "</html>\n"]))


def _write_all(folder: Path, texts: dict[str, str]) -> None:
    """Also removes the files of an earlier comparison, which would pass for this one's."""
    folder.mkdir(exist_ok=True)
    for name in ("by_model", "by_epsilon", "by_cohort", "multi_label", "overlap", "communication"):
        for suffix in ("csv", "md", "tex", "svg"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    for name, text in texts.items():
        _write(folder / name, text)


def _write(path: Path, text: str) -> None:
    files.write_atomically(path, text.encode(errors="backslashreplace"))
