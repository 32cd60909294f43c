"""Finds the runs that have spent the same users' privacy, and totals their guarantees.

Unlike a report, this leaves no run out. One that stopped, diverged or is no longer in a sweep's
grid has seen the data too, and is charged for all the rounds that it planned.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedjax_dp import files
from fedjax_dp.errors import InputError, log
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy import composition
from fedjax_dp.privacy.accounting import Release
from fedjax_dp.storage import export, migrate
from fedjax_dp.storage.runs import (
    INDEX,
    RELEASE,
    TRIALS,
    SavedRun,
    about_a_stopped_search,
    read_index,
)

AUDIT = "audit.json"


class Total(NamedTuple):
    """Holds the guarantee of several runs, and what it is made of.

    Attributes:
        guarantee: has the epsilon of the `releases`, plus its `count_epsilon` and the searches'.
        runs: the guarantees of the runs and their starts, each once, without the `searches`.
        releases: what those runs' rounds are charged for, at the smallest of their deltas.
        searches: the random searches, whose epsilons and deltas are added to the runs'.
        regrouped: whether the runs may have formed different users from the same examples.
    """

    guarantee: Guarantee
    runs: list[Guarantee]
    releases: tuple[Release, ...]
    searches: list[Guarantee]
    regrouped: bool


def released(path: Path) -> SavedRun:
    """Opens a finished run, a model file, or the model of a random search."""
    if read_index(path)["search"]:
        if not (models := _search(path)):
            raise InputError(f"The random search in {path} drew no run, so it has no model.")
        return models[0]
    if (run := SavedRun(path)).record and not run.model:
        raise InputError(
            f"The run in {path} has no model: it diverged or has not finished. Run the command "
            "that trained it again."
        )
    return _unless_a_trial(run)


def runs_in(path: Path) -> list[SavedRun]:
    """Lists all that has spent privacy in a run, sweep, forecast, search or model file."""
    if (index := read_index(path))["search"]:
        if migrate.began_earlier(index) and not (path / RELEASE).exists():
            # It will never choose a model, so its trials are runs like any others.
            return [SavedRun(file.parent) for file in sorted(path.glob(f"{TRIALS}/*/run.json"))]
        return _search(path)
    if (path / INDEX).exists():
        if index["members"] is None:
            log.warning("The sweep in %s has not finished. Only its runs so far count.", path)
        begun = [*path.glob("*/run.json"), *path.glob(f"*/{export.NAME}")]
        names = {file.parent.name for file in begun} | set(index["members"] or ())
        return [_run(path / name) for name in sorted(names)]
    if (path / AUDIT).exists() and not [*path.rglob("run.json"), *path.rglob(export.NAME)]:
        return []
    return [_run(path)]


def total(spent: Sequence[SavedRun]) -> Total:
    """Totals runs and their starts. Each counts once, however often it is given or copied."""
    different = _different(spent)
    searches = [run.claim for run in different if run.claim.search]
    runs, seeds = composition.with_starts(
        [
            composition.Run(run.claim, run.model, run.record.get("settings", {}).get("seed"))
            for run in different
            if not run.claim.search
        ]
    )
    if not all(claim.as_executed.private for claim in [*runs, *searches]):
        nothing = dataclasses.replace(different[0].claim, epsilon=math.inf, label="none")
        return Total(nothing, runs, (), searches, False)
    guarantee = composition.added(
        [composition.composed(runs, seeds), *searches] if runs else searches
    )
    guarantee = dataclasses.replace(guarantee, count_epsilon=composition.of_counts(runs))
    # Real sites have natural users, and each finds them in its files by settings of its own.
    ways = {_how_users_were_formed(run) for run in different if not run.claim.at_sites}
    regrouped = len(ways) > 1 or len({run.claim.partition for run in different}) > 1
    # Searches of one public seed draw the same cohorts, and their models do not tell the seed.
    if regrouped or sum(not search.secret_seed for search in searches) > 1:
        guarantee = guarantee.as_approximate()
    return Total(guarantee, runs, composition.joint_releases(runs, seeds), searches, regrouped)


def _different(spent: Sequence[SavedRun]) -> list[SavedRun]:
    """Drops repeats and copies. A run's folder stands for its model file, and tells more."""
    in_folders = {run.model: run for run in reversed(spent) if run.record}
    kept: dict[object, SavedRun] = {}
    for given in spent:
        run = given if given.record else in_folders.get(given.model, given)
        settings = "" if run.claim.search else files.digest(run.record.get("settings"))
        kept.setdefault((run.model or run.file, settings), run)
    return list(kept.values())


def _how_users_were_formed(run: SavedRun) -> tuple[object, ...]:
    """Simulated users follow the rows' order, so only the very same data gives the same ones."""
    claim, rows = run.claim, run.record.get("contents", {}).get("the train data", run.file)
    return claim.partition, claim.partition_id, claim.partition != "natural" and rows


def _run(path: Path) -> SavedRun:
    if not ((run := SavedRun(path)).record or run.file.is_file()):
        raise InputError(
            f"{path} is no run, sweep, search or audit, so its cost is unknown. If it holds "
            "several, name each."
        )
    return _unless_a_trial(run)


def _search(folder: Path) -> list[SavedRun]:
    """Lists a search's one model. One that drew no run has none, and has cost nothing."""
    index = read_index(folder)
    if (folder / RELEASE).exists():
        # The best run has the same file, and its folder tells which faults of its format it has.
        best = (SavedRun(folder / name) for name in index["members"] or ())
        return _different([SavedRun(folder / RELEASE), *(run for run in best if run.model)])[:1]
    if index["outcome"] and not (folder / TRIALS).exists():
        return []
    raise InputError(about_a_stopped_search(folder))


def _unless_a_trial(run: SavedRun) -> SavedRun:
    """Returns the run, unless it is a search's trial that did not win."""
    search, trials = run.claim.search, run.path.parent
    if search and search.best_run:
        return run
    if search or (trials.name == TRIALS and read_index(trials.parent)["search"]):
        raise InputError(
            f"{run.path} is a trial of a random search, whose epsilon holds only while its trials "
            "stay secret. Give the search's own folder."
        )
    return run
