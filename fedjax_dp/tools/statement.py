"""The statement of a model's privacy, for a review board.

It must be safe to hand over. So every entry is named here, and nothing stored is copied as a whole.
Its facts are those of model files, which the guarantee covers, a few settings, the sites
that took part and an audit's verdict. It reads no scores, and does not tell which runs stopped.
"""

import contextlib
import datetime
import importlib.metadata
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedjax_dp import __version__, files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.guarantee import DAMAGE, Guarantee, rounded_up
from fedjax_dp.privacy import composition
from fedjax_dp.reporting import pages
from fedjax_dp.reporting.tables import Table
from fedjax_dp.storage import migrate
from fedjax_dp.storage.runs import INDEX, SavedRun, non_default
from fedjax_dp.tools import spending
from fedjax_dp.tools.spending import Total

FORMAT_VERSION = 1
_MOST_RELEASES = 4  # More would not fit on the page.
_MOST_SITES = 20
_COUNT_REACH = 20  # A noisy count is off by this over its epsilon with a chance of e^-20.
_FALSE_POSITIVES = np.array([0, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.02, 0.03, *np.arange(1, 21) / 20])
_SETTINGS = ("algorithm", "model.backbone", "model.tune", "privacy.clip", "privacy.clip_quantile")
_DETAILS = (
    *("min_separation", "max_participations", "dropout", "fewest_arrivals"),
    *("silos", "blt", "skellam"),
)


def statement(run: PathLike, out: PathLike, spent: Iterable[PathLike] | PathLike = ()) -> Json:
    """Writes a page on a model's privacy that is safe to hand over, and the same as JSON.

    Args:
        run: a finished run's folder, its model file, or the folder of a random search.
        out: the folder for statement.html and statement.json.
        spent: other runs, sweeps, forecasts and searches on the same users, and audits' folders.

    Returns:
        The content of statement.json. "run" is this run's guarantee as it was executed, and "total"
        that with its starts and all that was `spent`. "unfit" has any reasons not to release it.
    """
    given = [spent] if isinstance(spent, str | os.PathLike) else spent
    path, *others = (files.user_path(name).resolve() for name in (run, *given))
    target, model = files.user_path(out), spending.released(path)
    tuning = [run for other in others for run in spending.runs_in(other)]
    with explained("A run's guarantee is damaged", *DAMAGE, cause=repr):
        total = spending.total([model, *tuning])
        if total.guarantee.private:
            _refuse_true_counts(model, tuning)
        content = _content(model, tuning, total, _audit(model, [path, *others]))
    used_before = files.contains(target / "statement.html", pages.GENERATOR_MARK)
    files.Outputs(target, "statement", used_before=used_before).write(
        {"statement.json": files.json_bytes(content), "statement.html": _page(content).encode()}
    )
    return content


def _content(model: SavedRun, tuning: Sequence[SavedRun], total: Total, audit: Json) -> Json:
    claim = model.claim
    best_guess = composition.best_guess(claim)
    misses = composition.trade_off(claim, _FALSE_POSITIVES)
    counted = {model.model, *(start.model for start in claim.earlier)}
    tuning = [run for run in tuning if run.model not in counted]
    unfit = [*claim.unfit, *_further_reasons(claim, total, audit)]
    caveats = [line for line in claim.caveats if line not in unfit]
    sites, versions = _from_summary(model)
    accountant = importlib.metadata.version("dp-accounting")
    return {
        "format_version": FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "model_sha256": model.model,
        "fit_for_release": not unfit,
        "unfit": unfit,
        "unit": "One user, with all of their examples.",
        "run": claim.as_executed.to_row() | _mechanism(claim),
        "with_start": claim.composed and claim.composed.to_row(),
        "settings": _settings(model),
        "in_plain_words": claim.in_plain_words(best_guess, outside="its scores"),
        "best_guess": best_guess,
        "trade_off": [
            {"false_positive_rate": alarm, "false_negative_rate": miss}
            for alarm, miss in zip(_FALSE_POSITIVES.tolist(), misses.tolist(), strict=True)
        ],
        "total": _total(claim, total),
        "sites": sites,
        "public": list(_public(claim, sites)),
        "caveats": [*caveats, *_caveats(model, tuning, total)],
        "audit": audit,
        "versions": {
            "training": versions,
            "statement": {"fedjax_dp": __version__, "dp-accounting": accountant},
        },
    }


def _mechanism(claim: Guarantee) -> Json:
    """Describes the run as it was executed, or else the best run of a search."""
    if not claim.as_executed.private:
        return {"stages": [], "releases": []}
    if claim.search and (best := claim.search.best_run):
        search = {"mean_trials": claim.search.trials, "best_run": best.to_row() | _mechanism(best)}
        return {"stages": [], "releases": [], "random_search": search}
    population = claim.as_executed.population
    return {
        "population": population,
        "count_epsilon": claim.count_epsilon,
        "stages": [_stage(stage, population) for stage in claim.stages],
        "releases": [release.to_json() for release in composition.releases_of(claim)],
    }


def _stage(stage: Json, population: int) -> Json:
    return {
        "name": stage["name"],
        "sampling": stage["sampling"],
        "cohort_size": stage["cohort_size"],
        "sampling_rate": stage["cohort_size"] / population,
        "rounds": stage["rounds"],
        "aggregator": stage["aggregator"],
        "noise_multiplier": stage["applied_noise_multiplier"],
        "details": {key: stage[key] for key in _DETAILS if key in stage},
    }


def _settings(model: SavedRun) -> Json:
    """Picks a few settings. run.json has the kind of a user's own code in place of its path."""
    layer = model.description["model"].get("layer")  # The one used, also if the run chose it.
    used = {"model.layer": layer} if layer else {}
    if not model.record:
        return used
    keys = [key for key in _SETTINGS if model.claim.private or not key.startswith("privacy.")]
    read = [key for key in keys if key not in model.record["unread"]]
    return {key: model.record["settings"][key] for key in read} | used


def _total(claim: Guarantee, total: Total) -> Json:
    starts, searches = len(claim.earlier), len(total.searches) - bool(claim.search)
    others = len(total.runs) - starts - (not claim.search)
    counts = (
        (starts, "run behind its start", "runs behind its start"),
        (others, "other run", "other runs"),
        (searches, "random search", "random searches"),
    )
    parts = [f"{count:,} {one if count == 1 else many}" for count, one, many in counts if count]
    covers = ", and ".join(["this model with its search" if claim.search else "this model", *parts])
    tuned = others or searches or claim.search
    rest = "other use of the data" if tuned else "tuning or other use of the data"
    private = total.guarantee.private
    return total.guarantee.to_row() | {
        "covers": f"It covers {covers}. No {rest} is counted.",
        "runs": len(total.runs),
        "releases": [release.to_json() for release in total.releases],
        "count_epsilon": total.guarantee.count_epsilon if private else 0.0,
        "random_searches": [search.to_row() for search in total.searches if private],
    }


def _further_reasons(claim: Guarantee, total: Total, audit: Json) -> Iterator[str]:
    """Yields the reasons against release that the model's own guarantee cannot know of."""
    if claim.label == claim.overall.label == "formal" and total.guarantee.label != "formal":
        yield f"Together with the other runs, its guarantee is {total.guarantee.label}, not formal."
    if audit["violation"]:
        yield "An audit found that its guarantee is violated."


def _public(claim: Guarantee, sites: Json) -> Iterator[str]:
    chain = [claim, *claim.earlier]
    if claim.count_epsilon:
        yield "A noisy count of the users, which the epsilon pays for. The true one is not public."
    elif claim.declared_population:
        yield "The declared population. The true number of users is not public."
    elif claim.public_population:
        yield "The number of training users, which the settings or the adjacency hold fixed."
    else:
        yield "The true number of training users."
    if any(start.states_the_count for start in claim.earlier):
        yield "The true number of users of its start."
    if all(run.declared_classes for run in chain):
        yield "The class names, as they were declared."
    elif all(run.declared_classes or run.screened for run in chain):
        yield "The class names, as they were found in the data. Each is held by 5 users or more."
    else:
        yield "The class names, as they were found in the data."
    silos = ", the number of silos" if claim.trust == "silo" else ""
    yield f"The settings{silos} and any pretrained weights."
    if claim.at_sites:
        turns = (f"{name} in {rounds:,}" for name, rounds in sites.items())
        yield (
            f"The sites that took part, and in how many of the {claim.rounds:,} rounds: "
            f"{some(turns, _MOST_SITES) or 'none on record'}. Nodes of one user are never listed."
        )
    yield "How the data was read: its columns' roles, its kind of labels and its images' format."
    if any(run.public_data for run in chain):
        yield "The unlabelled inputs that were given as public data."
    if any(run.public_start for run in chain):
        yield "The data behind a start that was declared public."
    if claim.partition not in (None, "natural"):
        yield "The partition of the examples into simulated users."


def _caveats(model: SavedRun, tuning: Sequence[SavedRun], total: Total) -> Iterator[str]:
    """Yields the caveats that the run's own guarantee does not know of."""
    claim = model.claim
    sweep = model.path.parent
    if not claim.search and (sweep / INDEX).exists():
        counted = {run.path for run in (model, *tuning)}
        if any(file.parent not in counted for file in sweep.glob("*/run.json")):
            yield "This run is a member of a sweep whose other runs are not all in the total."
    if tuning:
        yield from _caveats_of_tuning([run.claim for run in tuning], claim, total)
    if claim.private and claim.trust in ("silo", "local") and not claim.at_sites:
        who = "silo" if claim.trust == "silo" else "user"
        yield (
            "This is a simulation, in which one process held all the data. It would protect "
            f"against the server only if each {who} added its noise on a machine of its own."
        )
    if claim.private:
        yield f"The accounting assumes ideal noise. {_real_noise([claim, *claim.earlier])}"


def _real_noise(chain: Sequence[Guarantee]) -> str:
    if all(run.screened for run in chain):
        return (
            "The real noise is drawn from ChaCha20 in floating point, and each noised sum is "
            "rounded to a public grid, which hides the gaps between the noise's values."
        )
    if all(run.secret_seed for run in chain):
        return (
            "This model or its start was begun before release 0.4, whose sums were not rounded, so "
            "that the gaps between the noise's values could show what is under it."
        )
    return "The real noise follows from a public seed."


def _caveats_of_tuning(tuning: list[Guarantee], claim: Guarantee, total: Total) -> Iterator[str]:
    others = [run for last in tuning for run in (last, *last.earlier)]
    if not all(run.as_executed.private for run in others):
        yield "Another run had no privacy, so nothing bounds what the choice of settings reveals."
        return
    yield (
        "Scores have no noise. The total does not protect held-out users whose scores guided the "
        "choice of settings, even if they also train."
    )
    if not all(run.secret_seed for run in others):
        yield "Another run has a public seed. The total does not hold against those who know it."
    if faults := dict.fromkeys(fault for run in others for fault in run.faults):
        yield f"Another run has an older format, in which {', and '.join(faults)}."
    elif any(run.as_executed.label != "formal" for run in others):
        yield "Another run's epsilon is approximate, so the total is not a proven bound."
    if total.regrouped or any(run.regrouped for run in others):
        yield "The runs may have grouped examples into users differently, which voids the total."
    if sum(not search.secret_seed for search in total.searches) > 1:
        yield "Random searches with public seeds may share their draws, which voids the total."
    if any(run.public_data or run.public_start for run in others):
        yield "Another run used data that was declared public, and the total does not protect that."
    if len({run.adjacency for run in (claim, *others)}) > 1:
        yield "The runs' adjacencies differ, so the total is only for a user who sends nothing."
    if len({run.trust for run in (claim, *others)}) > 1:
        yield "The runs trust different parties, and the total relies on all of them."
    if total.guarantee.delta > claim.delta:
        yield from Guarantee.from_row(total.guarantee.to_row()).caveats


def _refuse_true_counts(model: SavedRun, tuning: Sequence[SavedRun]) -> None:
    """Refuses a total that would give away a number of users that the model file keeps secret."""

    def hides_it(claim: Guarantee) -> bool:
        return all(run.declared_population or run.count_epsilon for run in (claim, *claim.earlier))

    for run in tuning:
        if hides_it(model.claim) and not hides_it(run.claim):
            raise InputError(
                f"The run in {run.path}, or its start, has no noisy or declared count. "
                "Its sampling rate and noise follow the true number of users, which the total "
                "would give away. In tuning runs, leave seed unset or declare the population. Or "
                "leave this one out of --spent, and report its cost to those who may know that."
            )


def _audit(model: SavedRun, folders: Sequence[Path]) -> Json:
    """Gives the verdict alone, since an audit's figures come from real data without noise."""
    folders = [model.path, *folders]
    patterns = (spending.AUDIT, f"*/{spending.AUDIT}")
    paths = {path for folder in folders for pattern in patterns for path in folder.glob(pattern)}
    audits = list(filter(None, (_audit_of(model, path) for path in sorted(paths))))
    if not audits:
        return {"violation": None, "verdict": "No audit of this config was given."}
    if any(audit["violation"] for audit in audits):
        return {"violation": True, "verdict": "An audit of this config found a violation."}
    tested = "its noise, but not the bound on each user"
    if any(audit["neighbours"] for audit in audits):
        tested = "its noise and the bound on each user"
    verdict = f"An audit of this config tested {tested}, and found no violation. That is no proof."
    return {"violation": False, "verdict": verdict}


def _audit_of(model: SavedRun, path: Path) -> Json:
    """Reads an audit if it has the run's settings, but for the seed, and the run's mechanism."""
    audit = migrate.read_record(path, ("violation", "privacy"))
    settings = audit.get("settings")
    if settings and model.record and non_default(settings) == non_default(model.record["settings"]):
        search = model.claim.search
        run = search.best_run if search and search.best_run else model.claim
        if _same_mechanism(Guarantee.from_json(audit["privacy"]), run):
            return audit
    log.warning("%s is left out, since it does not show this run's settings and noise.", path)
    return {}


def _same_mechanism(audited: Guarantee, run: Guarantee) -> bool:
    """The noise follows any noisy count, of which each draws its own, so those need only agree."""
    if epsilons := [claim.count_epsilon for claim in (audited, run) if claim.count_epsilon]:
        gap = abs(audited.as_executed.population - run.as_executed.population)
        return gap <= sum(_COUNT_REACH / epsilon for epsilon in epsilons)
    return composition.releases_of(audited) == composition.releases_of(run)


def _from_summary(model: SavedRun) -> tuple[Json, Json]:
    """Gives each site's number of rounds and the versions that trained, if a summary tells."""
    with contextlib.suppress(InputError, *DAMAGE):
        if model.record:
            summary = files.read_json(model.file.with_name("summary.json"))
            sites = {name: int(rounds) for name, rounds in summary.get("sites", {}).items()}
            versions = summary["system"]["versions"]
            return sites, {name: str(versions[name]) for name in ("fedjax_dp", "jax")}
    return {}, {}


def _page(content: Json) -> str:
    """Lays out the content of statement.json as one printable page."""
    run, total = content["run"], content["total"]
    search = run.get("random_search")
    mechanism = search["best_run"] if search else run
    caught = {p["false_positive_rate"]: 1 - p["false_negative_rate"] for p in content["trade_off"]}
    shown = total["releases"] != run["releases"] and len(total["releases"]) <= _MOST_RELEASES
    return pages.render(
        "statement.html",
        **content,
        search=search,
        mechanism=mechanism,
        stages=_table(mechanism["stages"]),
        releases=_table(total["releases"] if shown else []),
        caught=caught,
        percent=lambda share: f"{rounded_up(100 * share, 3):g}%",
    )


def _table(records: list[Json]) -> Table:
    """Makes a column of each key. The long details of correlated or integer noise stay in JSON."""
    rows = [record | record.get("details", {}) for record in records]
    keys = dict.fromkeys(key for row in rows for key in row if not isinstance(row[key], dict))
    header = [key.replace("_", " ") for key in keys]
    return Table(header, [[row.get(key) for key in keys] for row in rows])
