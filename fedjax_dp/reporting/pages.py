"""Writes report.html, for one run or for a comparison, and the files that go with it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.privacy.composition import best_guess
from fedjax_dp.reporting import results, run_page, tables, verdict
from fedjax_dp.storage import runs
from fedjax_dp.storage.migrate import began_earlier

OUTPUTS = ("report.html", "results.csv", "tables", "figures")

_FILE_NAMES = (  # Of the tables and the figures.
    *("by_epsilon", "by_round", "by_upload", "by_cohort", "by_model"),
    *("multi_label", "overlap", "communication"),
)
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
    return write_report(folders, out, refuse=True)


def write_report(folders: Sequence[PathLike], out: PathLike | None, refuse: bool) -> list[Json]:
    """Is `report`. Without `refuse`, as at the end of a sweep, an edited file is left as it is."""
    given = [files.user_path(folder).resolve() for folder in folders]
    saved = runs.find_runs(given)
    target = files.user_path(out or (given[0] if len(given) == 1 else "report")).resolve()
    taken = _marks_of_a_run(target)
    if taken and given != [target]:  # That run's or sweep's own report would be lost.
        raise InputError(f"{target} is in use: it has {some(taken)}. Choose another --out.")
    log.info("Writing %s", target / "report.html")
    groups = results.summarise(saved)
    verdicts = verdict.verdicts(groups)
    # Each verdict is in the row that it is about.
    texts = {v.group.runs[0].path: v.with_command for v in verdicts}
    winners = verdict.winners(verdicts)
    records = [
        row | {"best": group in winners, "verdict": texts.get(group.runs[0].path)}
        for group, row in zip(groups, results.records(groups), strict=True)
    ]
    if [run.path for run in saved] == [target]:
        write_run_page(target, refuse=refuse)
    else:
        skipped = [line for folder in given for line in runs.read_index(folder)["skipped"] or ()]
        _write(target, _comparison(target, saved, groups, verdicts, records, skipped), refuse)
    return records


def as_text(records: Sequence[Json]) -> str:
    """Formats the rows of results.csv for a terminal, with the verdict last, where it is seen."""
    before = verdict.BEFORE_COMMAND
    texts = (record["verdict"] or "" for record in records)
    verdicts = (text.replace(f"{before} ", f"{before}\n  ", 1) for text in texts)
    parts = [tables.overview(records).text(), verdict.cost_of_all(records), *verdicts]
    return "\n\n".join(filter(None, parts))


def write_run_page(folder: Path, summary: Json | None = None, refuse: bool = False) -> None:
    """Writes a run's page. A run that has yet to save its summary passes it as `summary`."""
    run = runs.load_run(folder)
    run.summary = summary or run.summary
    verdicts = verdict.verdicts(results.summarise([run]))
    page = render("run.html", verdicts=verdicts, **run_page.content(run))
    _write(folder, {"report.html": page}, refuse)


def _comparison(
    folder: Path,
    saved: list[runs.SavedRun],
    groups: list[results.SeedGroup],
    verdicts: list[verdict.Verdict],
    records: list[Json],
    skipped: list[str],
) -> dict[str, str | bytes | None]:
    """Makes the content of all `OUTPUTS`, by their paths in `folder`."""
    from fedjax_dp.reporting import figures  # Here, so that a single run loads no Matplotlib.

    reported = [group for group in groups if group.selected and group.score()]
    best = verdicts[0].group if len(verdicts) == 1 else None
    formal = best.guarantee if best and best.guarantee.label == "formal" else None
    paper_tables = tables.paper_tables(reported)
    drawings = figures.comparisons(reported, results.validated(groups))
    claims = [run.guarantee for run in saved if run.summary]
    contents: dict[str, str | bytes | None] = {}
    for name in _FILE_NAMES:  # An earlier comparison's files go, or they would pass for new.
        contents |= {f"tables/{name}.{suffix}": None for suffix in ("csv", "md", "tex")}
        contents |= {f"figures/{name}.{suffix}": None for suffix in ("svg", "pdf")}
    for name, (_, table) in paper_tables.items():
        formats = {"csv": table.csv(), "md": table.markdown(), "tex": table.latex(name)}
        contents |= {f"tables/{name}.{suffix}": text for suffix, text in formats.items()}
    for name, drawing in drawings.items():
        contents |= {f"figures/{name}.svg": drawing.svg, f"figures/{name}.pdf": drawing.pdf}
    rows = []
    for record in records:
        paths = ";".join(os.path.relpath(run, folder) for run in record["runs"])
        rows.append(list((record | {"runs": paths}).values()))
    contents["results.csv"] = tables.Table(list(records[0]), rows).csv()
    contents["report.html"] = render(
        "comparison.html",
        title=f"Comparison of {len(saved)} runs" if len(saved) > 1 else f"Results of {folder.name}",
        verdicts=verdicts,
        by_budget=verdict.by_budget(verdicts),
        breakdown=best and run_page.breakdown(best.summary),
        meaning=formal and formal.in_plain_words(best_guess(formal)),
        choice_warning=_warn_if_unchosen(groups),
        cost=verdict.cost_of_all(records),
        skipped=skipped,
        drawings=drawings.values(),
        tables=list(paper_tables.values()),
        overview=tables.overview(records),
        labels=dict.fromkeys((claim.label, claim.meaning) for claim in claims),
        fit=[claim.fit_for_release for claim in claims if claim.private],
        warnings=[line for claim in claims for line in claim.caveats],
    )
    return contents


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


def render(template: str, /, **content: object) -> str:
    return _TEMPLATES.get_template(template).render(content) + "\n"


def _write(folder: Path, contents: Mapping[str, str | bytes | None], refuse: bool) -> None:
    encoded = {
        name: content.encode(errors="backslashreplace") if isinstance(content, str) else content
        for name, content in contents.items()
    }
    # A report has scores without noise, and a run's folder may be one that its user left open.
    mode = 0o600 if _marks_of_a_run(files.private_dir(folder)) else 0o666
    stored = runs.SavedRun(folder).record or runs.read_index(folder)
    used_before = began_earlier(stored) or files.contains(folder / "report.html", GENERATOR_MARK)
    files.Outputs(folder, "report", used_before=used_before).write(encoded, refuse, mode)


def _marks_of_a_run(folder: Path) -> list[str]:
    return [name for name in ("run.json", runs.INDEX) if (folder / name).exists()]
