"""Writes report.html, for one run or for a comparison, and the files that go with it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike, Value
from fedjax_dp.config.schema import SETTINGS
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy.composition import best_guess
from fedjax_dp.reporting import breakdown, cost, curves, results, runs, study, verdict
from fedjax_dp.reporting.tables import Table, percent

OUTPUTS = ("report.html", "results.csv", "tables", "figures")

_FILE_NAMES = (  # Of the tables and the figures.
    *("by_epsilon", "by_round", "by_upload", "by_cohort", "by_model"),
    *("multi_label", "overlap", "communication"),
)
_MAX_SILOS = 30
GENERATOR_MARK = b'<meta name="generator" content="fedjax_dp">'  # As in templates/page.html.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fedjax_dp.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def report(*folders: PathLike, out: PathLike | None = None) -> list[Json]:
    """Compares runs and sweeps in one page, with tables and figures beside it.

    Args:
        folders: run folders and sweep folders.
        out: the folder to write to. By default, a single folder's own report is written again,
            and a comparison of several goes to ./report.

    Returns:
        The rows of results.csv: one for each group of runs that differ only in their seed.
    """
    return _report(folders, out, refuse=True)


def write_sweep_report(folder: Path) -> list[Json]:
    """Reports at the end of a sweep, which must not fail there: an edited file is left as it is."""
    return _report([folder], None, refuse=False)


def _report(folders: Sequence[PathLike], out: PathLike | None, refuse: bool) -> list[Json]:
    found = runs.find_runs(folders)
    target = files.user_path(out or (folders[0] if len(folders) == 1 else "report")).resolve()
    if [files.user_path(folder).resolve() for folder in folders] != [target]:
        _refuse_if_in_use(target)
    log.info("Writing %s", target / "report.html")
    if [run.path for run in found] == [target]:
        write_run_page(target, refuse=refuse)
        groups = results.summarise(found)
        return _records(groups, verdict.verdicts(groups))
    skipped = (runs.read_index(files.user_path(folder))["skipped"] or () for folder in folders)
    return _write_comparison(found, target, [line for lines in skipped for line in lines], refuse)


def as_text(records: Sequence[Json]) -> str:
    """Formats the rows of results.csv for a terminal, with the verdict last, where it is seen."""
    before = verdict.BEFORE_COMMAND
    texts = (record["verdict"] or "" for record in records)
    verdicts = (text.replace(f"{before} ", f"{before}\n  ", 1) for text in texts)
    parts = [study.overview(records).text(), cost.in_words(records), *verdicts]
    return "\n\n".join(filter(None, parts))


def write_run_page(folder: Path, summary: Json | None = None, refuse: bool = False) -> None:
    """Writes a run's page. A run that has yet to save its summary passes it as `summary`."""
    run = runs.load_run(folder)
    summary, metrics = summary or run.summary, run.metrics()
    claim = Guarantee.from_json(summary["privacy"]) if summary else None
    kept = _kept_round_note(summary, claim.rounds, len(metrics)) if claim else ""
    changed = [
        [key, value]
        for key, value in run.settings.items()
        if value not in (None, runs.DERIVED) and key != "seed"
        if key not in SETTINGS or value != SETTINGS[key].default
    ]
    caption = "Those that differ from the defaults, without the seed."
    page = render(
        "run.html",
        title=f"Run {folder.name}",
        verdicts=verdict.verdicts(results.summarise([run._replace(summary=summary)])),
        claim=claim,
        meaning=claim and claim.in_plain_words(best_guess(claim)),
        kept=kept,
        breakdown=summary and breakdown.of_summary(summary),
        tables=_summary_tables(summary, claim) if claim else {},
        diverged=run.diverged,
        panels=curves.panels(metrics, summary["kept_round"] if kept else None),
        settings=Table(["key", ""], changed, caption),
    )
    _write(folder, {"report.html": page}, refuse)


def _write_comparison(
    found: list[runs.SavedRun], folder: Path, skipped: list[str], refuse: bool
) -> list[Json]:
    """Writes all of `OUTPUTS` into `folder`, and returns the rows of results.csv."""
    from fedjax_dp.reporting import figures  # Here, so that a single run loads no Matplotlib.

    groups = results.summarise(found)
    verdicts, reported = verdict.verdicts(groups), [g for g in groups if g.selected and g.score()]
    records, best = _records(groups, verdicts), verdicts[0].group if len(verdicts) == 1 else None
    formal = best.guarantee if best and best.guarantee.label == "formal" else None
    tables = study.paper_tables(reported)
    drawings = figures.comparisons(reported, results.validated(groups))
    claims = [run.guarantee for run in found if run.summary]
    page = render(
        "comparison.html",
        title=f"Comparison of {len(found)} runs" if len(found) > 1 else f"Results of {folder.name}",
        verdicts=verdicts,
        by_budget=verdict.by_budget(verdicts),
        breakdown=best and breakdown.of_summary(best.summary),
        meaning=formal and formal.in_plain_words(best_guess(formal)),
        choice_warning=_warn_if_unchosen(groups),
        cost=cost.in_words(records),
        skipped=skipped,
        drawings=drawings.values(),
        tables=list(tables.values()),
        overview=study.overview(records),
        labels=dict.fromkeys((claim.label, claim.meaning) for claim in claims),
        warnings=[line for claim in claims for line in claim.caveats],
    )
    contents: dict[str, str | bytes | None] = {}
    for name in _FILE_NAMES:  # An earlier comparison's files go, or they would pass for new.
        contents |= {f"tables/{name}.{suffix}": None for suffix in ("csv", "md", "tex")}
        contents |= {f"figures/{name}.{suffix}": None for suffix in ("svg", "pdf")}
    for name, (_, table) in tables.items():
        formats = {"csv": table.csv(), "md": table.markdown(), "tex": table.latex(name)}
        contents |= {f"tables/{name}.{suffix}": text for suffix, text in formats.items()}
    for name, drawing in drawings.items():
        contents |= {f"figures/{name}.svg": drawing.svg, f"figures/{name}.pdf": drawing.pdf}
    paths = (";".join(os.path.relpath(run, folder) for run in each["runs"]) for each in records)
    rows = [[*(each | {"runs": p}).values()] for each, p in zip(records, paths, strict=True)]
    contents |= {"results.csv": Table(list(records[0]), rows).csv(), "report.html": page}
    _write(folder, contents, refuse)
    return records


def _records(groups: list[results.SeedGroup], verdicts: list[verdict.Verdict]) -> list[Json]:
    """Returns the rows of results.csv, with each verdict in the row that it is about."""
    texts = {each.group.runs[0].path: each.with_command for each in verdicts}
    winners = {group.runs[0].path for group in verdict.winners(verdicts)}
    firsts = (group.runs[0].path for group in groups)
    return [
        row | {"best": path in winners, "verdict": texts.get(path)}
        for path, row in zip(firsts, results.records(groups), strict=True)
    ]


def _kept_round_note(summary: Json, planned: int, trained: int) -> str:
    """Says which round the model is from, unless that is the last one that was planned."""
    if (kept := summary["kept_round"] or planned) == planned:
        return ""
    stopped = f" Training stopped after round {trained:,}." * (trained < planned)
    return (
        f"The model is that of round {kept:,} of {planned:,}, chosen on validation data.{stopped} "
        "The guarantee is that of all the planned rounds."
    )


def _summary_tables(summary: Json, claim: Guarantee) -> dict[str, Table]:
    sent, speed = summary["communication"], summary["throughput"]
    keys = ["name", "sampling", "cohort_size", "rounds", "noise_multiplier"]
    keys += ["share"] if len(claim.stages) > 1 else []
    stages = [[getattr(stage, key) for key in keys] for stage in claim.stages]
    splits = [split for split in ("val", "test") if split in summary]
    scores = [
        [name, *(_metric_cell(name, summary[split][name]) for split in splits)]
        for name in (summary[splits[0]] if splits else ())
    ]
    costs = [
        ["trained parameters", f"{summary['parameters']['trainable']:,}"],
        ["the most bytes that a user sends in a round", f"{sent['upload_bytes']:,}"],
        *([key.replace("_", " "), f"{sent[key]:,}"] for key in sent if key.startswith("total_")),
        ["users a second", f"{speed['clients_per_second']:,.1f}"],
        ["seconds a round", f"{speed['seconds_per_round']:.3g}"],
        ["devices", some(summary["system"]["devices"])],
    ]
    if secure := summary.get("secure_aggregation"):
        costs += [
            ["bits for each coordinate", secure["bits"]],
            ["the most of a sum that wrapped around", f"{secure['wrapped_share']:.3%}"],
            ["rounds that released nothing", secure["withheld_rounds"]],
        ]
    personal = []
    if found := summary.get("personalized"):
        personal = [[f"{found['users']:,}", percent(found["before"]), percent(found["after"])]]
    tuned = (
        "Held-out users' scores before and after each fine-tunes on a share of its own examples. "
        "These too are outside the guarantee."
    )
    timed = "Throughput is that of the last stage, without scoring and saving."
    return {
        "stages": Table(keys, stages, claim.one_line),
        "silos": _silos(summary["breakdown"]),
        "scores": Table(["", *splits], scores, "These are outside the guarantee."),
        "personalized": Table(["users", "before", "after"], personal, tuned),
        "cost": Table(["", ""], costs, timed),
    }


def _silos(breakdowns: Json) -> Table:
    """Tabulates each silo's score on the test data, or else the validation data, worst first."""
    split = next((s for s in results.SPLIT_NAMES if breakdowns.get(s, {}).get("silos")), None)
    if split is None:
        return Table([], [])
    silos = breakdowns[split]["silos"]
    names = sorted(silos, key=lambda name: (silos[name]["score"] is None, silos[name]["score"]))
    rows = [[n, percent(silos[n]["score"]), f"{silos[n]['examples']:,}"] for n in names]
    caption = f"Each silo's score on its own {results.SPLIT_NAMES[split]} data, worst first."
    if len(rows) > _MAX_SILOS:
        caption += f" These are {_MAX_SILOS} of {len(rows):,}; summary.json has all."
    caption += " These are outside the guarantee."
    return Table(["silo", "score", "examples"], rows[:_MAX_SILOS], caption)


def _metric_cell(metric: str, value: float) -> Value:
    return value if metric in ("loss", "labels_without_positives") else percent(value)


def _warn_if_unchosen(groups: Sequence[results.SeedGroup]) -> str:
    """Logs and returns a warning if there is a case in which no group was selected."""
    cases = results.by_case(groups)
    if not (unchosen := sum(not any(group.selected for group in case) for case in cases)):
        return ""
    warning = (
        f"No settings were chosen in {unchosen} of {len(cases)} cases. Choosing needs "
        "finished runs and validation data (data.val_clients)."
    )
    log.warning("%s", warning)
    return warning


def _refuse_if_in_use(folder: Path) -> None:
    """Refuses the folder of another run or sweep, whose own report would be lost."""
    if taken := [name for name in ("run.json", runs.INDEX) if (folder / name).exists()]:
        raise InputError(f"{folder} is in use: it has {some(taken)}. Choose another --out.")


def render(template: str, /, **content: object) -> str:
    return _TEMPLATES.get_template(template).render(content) + "\n"


def _write(folder: Path, contents: Mapping[str, str | bytes | None], refuse: bool) -> None:
    encoded = {
        name: content.encode(errors="backslashreplace") if isinstance(content, str) else content
        for name, content in contents.items()
    }
    files.private_dir(folder)  # A report has scores without noise.
    used_before = files.contains(folder / "report.html", GENERATOR_MARK)
    files.Outputs(folder, "report", used_before=used_before).write(encoded, refuse)
