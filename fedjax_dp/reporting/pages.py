"""Writes report.html, for one run or for a comparison, and the files that go with it."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.guarantee import Guarantee, commonest_terms
from fedjax_dp.privacy.composition import best_guess
from fedjax_dp.reporting import results, run_page, tables, verdict
from fedjax_dp.reporting.labels import Labels
from fedjax_dp.storage import runs
from fedjax_dp.storage.migrate import began_earlier

OUTPUTS = ("report.html", "results.csv", "tables", "figures")

GENERATOR_MARK = b'<meta name="generator" content="fedjax_dp">'  # As in templates/page.html.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fedjax_dp.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.globals["guarantee"] = Guarantee.from_row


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
    stated = commonest_terms(group.guarantee for group in groups if group.finished)
    verdicts = verdict.verdicts(groups, stated)
    records = results.records(groups)
    for group, record in zip(groups, records, strict=True):
        record |= dict.fromkeys(("verdict", "details", "command"))
        for _, text, details, command in (v for v in verdicts if v.group is group):
            record |= {"verdict": text, "details": details, "command": command}
    if [run.path for run in saved] == [target]:
        write_run_page(target, refuse=refuse)
        return records
    contents, shown = _tables_and_figures(groups, stated)
    contents["results.csv"] = _results_table(records, target).csv()
    best = verdicts[0].group if len(verdicts) == 1 else None
    formal = best.guarantee if best and best.guarantee.label == "formal" else None
    contents["report.html"] = render(
        "comparison.html",
        title=f"Comparison of {len(saved)} runs" if len(saved) > 1 else f"Results of {target.name}",
        verdicts=verdicts,
        legend=stated.legend,
        breakdown=best and run_page.breakdown(best.summary),
        meaning=formal and formal.in_plain_words(best_guess(formal)),
        choice_warning=_warn_if_unchosen(groups),
        cost=_cost_of_all(records, stated),
        skipped=[line for folder in given for line in runs.read_index(folder)["skipped"] or ()],
        overview=tables.overview(records, stated),
        folders=[Path(record["runs"][0]).name for record in records],
        claims=[run.guarantee for run in saved if run.summary],
        **shown,
    )
    _write(target, contents, refuse)
    return records


def as_text(records: Sequence[Json]) -> str:
    """Formats the rows of results.csv for a terminal, with the verdict last, where it is seen."""
    stated = commonest_terms(Guarantee.from_row(row) for row in records if row["guarantee"])
    lines = [stated.legend, _cost_of_all(records, stated)]
    lines = [textwrap.fill(line, tables.WIDTH) for line in lines if line]
    for row in (row for row in records if row["verdict"]):
        lines += ["", textwrap.fill(row["verdict"], tables.WIDTH)]
        for heading, text in row["details"].items():
            line = f"  {heading}: {text}."
            lines.append(textwrap.fill(line, tables.WIDTH, subsequent_indent="    "))
        if row["command"]:  # On one line, to be copied.
            lines += ["To train it:", f"  {row['command']}"]
    return "\n".join([tables.overview(records, stated).text(), *lines])


def write_run_page(folder: Path, summary: Json | None = None, refuse: bool = False) -> None:
    """Writes a run's page. A run that has yet to save its summary passes it as `summary`."""
    run = runs.load_run(folder)
    run.summary = summary or run.summary
    verdicts = verdict.verdicts(results.summarise([run]), run.guarantee) if run.summary else []
    page = render("run.html", verdicts=verdicts, **run_page.content(run))
    _write(folder, {"report.html": page}, refuse)


def _tables_and_figures(
    groups: Sequence[results.SeedGroup], stated: Guarantee
) -> tuple[dict[str, str | bytes | None], Json]:
    """Returns their files' contents by path, and what the page shows of them.

    A file stands alone, and so states the terms. One that these groups do not fill is None, and is
    deleted: an earlier comparison's would pass for new.
    """
    from fedjax_dp.reporting import figures  # Here, so that a single run loads no Matplotlib.

    labels = Labels([group for group in groups if group.selected and group.score()], stated)
    claims = (group.guarantee.overall for group in labels.groups)
    doubts = dict.fromkeys(c.meaning for c in claims if c.label not in ("formal", "none"))
    terms = " ".join([stated.legend, *doubts])
    paper_tables, drawings = tables.paper_tables(labels), figures.comparisons(labels, terms)
    contents: dict[str, str | bytes | None] = {}
    for name, (_, table) in paper_tables.items():
        alone = table._replace(caption=f"{table.caption} {terms}".strip())
        formats = {"csv": alone.csv(), "md": alone.markdown(), "tex": alone.latex(name)}
        contents |= {f"tables/{name}.{s}": formats[s] if table.rows else None for s in formats}
    for name, drawing in drawings.items():
        contents[f"figures/{name}.svg"] = drawing and drawing.svg
        contents[f"figures/{name}.pdf"] = drawing and drawing.pdf
    return contents, {"tables": paper_tables, "drawings": drawings}


def _results_table(records: Sequence[Json], folder: Path) -> tables.Table:
    rows = []
    for record in records:
        paths = ";".join(os.path.relpath(run, folder) for run in record["runs"])
        details = " ".join(f"{key}: {text}." for key, text in (record["details"] or {}).items())
        rows.append(list((record | {"runs": paths, "details": details}).values()))
    return tables.Table(list(records[0]), rows)


def _cost_of_all(records: Sequence[Json], stated: Guarantee) -> str:
    """Says what releasing all the runs in these rows of results.csv costs, if there are several."""
    count = sum(record["seeds"] for record in records)
    if count < 2 or not records[0]["private_runs_guarantee"]:
        return ""
    cost = f"cost {Guarantee.from_row(records[0], 'private_runs_').brief(stated)}."
    if records[0]["all_runs_guarantee"] == "none":
        cost = f"give no privacy. The private ones together would {cost}"
    how = " as executed" if any(row["guarantee"] == "simulated" for row in records) else ""
    return f"Releasing all {count:,} finished runs{how} would {cost}"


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
