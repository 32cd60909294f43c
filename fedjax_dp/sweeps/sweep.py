"""A sweep: search, choose on validation data, and report.

    sweep.json    format_version, and each member's folder and changed settings
    NAME/         a run folder for each member
    results.csv, report.html, tables/, figures/

A process takes the members whose folders no other holds, so any number can work on one sweep.
"""

import contextlib
import functools
import itertools
import os
from pathlib import Path
from typing import Any

import jax

from fedjax_dp import config as configs
from fedjax_dp import files
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.experiment import own_algorithm, parts
from fedjax_dp.experiment.group import Group
from fedjax_dp.experiment.train import train_together
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.reporting import pages, results, runs
from fedjax_dp.settings import is_tuned
from fedjax_dp.storage.checkpoints import saved_rounds
from fedjax_dp.storage.rundir import BusyError, RunDir, open_run
from fedjax_dp.sweeps import grid as grids
from fedjax_dp.sweeps.grid import Point

_RATE, _HELD_OUT = "server.learning_rate", "data.val_clients"


def sweep(
    config: configs.ConfigSource,
    workdir: str | os.PathLike[str],
    grid: grids.Grid = (),
    *,
    backbone: Backbone | None = None,
    wait: bool = True,
) -> list[dict[str, Any]]:
    """Trains every member, or carries on, and returns the rows of results.csv.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: the sweep folder. Finished members are not trained again.
        grid: values by dotted key, such as {"seed": [0, 1, 2]}, on top of `sweep.grid`.
        backbone: a network of your own, in place of `model.backbone`.
        wait: if false, return no rows when only other processes have members left to finish.
    """
    base = configs.load_config(config, {"model.backbone": "custom"} if backbone else {})
    axes, factors, refit = (
        grids.checked_axes(base, grid),
        grids.private_rates(base),
        base.sweep.refit,
    )
    if base.engine.coordinator:
        raise InputError("A sweep needs no engine.coordinator: run the same command on each host.")
    seeds = axes.get("seed", [base.seed])
    members = grids.points(base, axes | {"seed": seeds[:1] if refit else seeds})
    derived = [bool(factors) and grids.private(base, point) for point in members]
    later = list(itertools.compress(members, derived))
    first = grids.distinct(
        grids.without_privacy(base, point) if waits else point
        for point, waits in zip(members, derived, strict=True)
    )

    job = _Sweep(base, files.user_path(workdir), backbone)
    job.check(first + later, chooses=refit or bool(later))
    with jax.default_device(job.devices[0]):
        searched = first
        done = job.train(first, wait or refit or bool(later))
        if later:
            second = _private_grid(base, later, job.best(first), factors)
            searched = first + second
            done = job.train(second, wait or refit)
        refits = []
        if refit:
            best = job.best(searched)
            refits = [_refit(base, point, seed) for point in best for seed in seeds]
            done = job.train([point for point, _ in refits], wait)
    if not done:
        log.info("Other processes have the remaining members. The last one writes the results.")
        return []
    return job.report([(point, None) for point in searched] + refits)


def _private_grid(
    base: Any, members: list[Point], best: list[Point], factors: list[float]
) -> list[Point]:
    """The paper's second stage: the best rates without privacy, the server's times each factor."""

    def untuned(point: Point) -> str:
        kept = {key: value for key, value in point.items() if not is_tuned(key) and key != "seed"}
        return grids.folder_name(grids.without_privacy(base, kept))

    parents, derived = {untuned(point): point for point in best}, []
    for point in members:
        if parent := parents.get(untuned(point)):
            tuned = {key: value for key, value in parent.items() if is_tuned(key)}
            rate = parent.get(_RATE, base.server.learning_rate)
            derived += [point | tuned | {_RATE: float(f"{rate * f:.12g}")} for f in factors]
    if orphans := {untuned(point) for point in members} - set(parents):
        log.warning("No private member follows %s: every candidate diverged.", some(orphans, 3))
    return grids.distinct(derived)


def _refit(base: Any, point: Point, seed: int) -> tuple[Point, int | None]:
    """The member on all users, and how many were held out when its settings were chosen."""
    held_out = point.get(_HELD_OUT, base.data.val_clients)
    return point | {"seed": seed} | ({_HELD_OUT: 0} if held_out else {}), held_out or None


class _Sweep:
    def __init__(self, base: Any, folder: Path, backbone: Backbone | None) -> None:
        self._folder, self._backbone = folder, backbone
        self._config = functools.partial(grids.member_config, base)
        self._latest: tuple[str, Group] | None = None
        self.devices = parts.devices_for(base)
        # All members need the same held-out users, so a folder of format 1 stays one.
        self._version = runs.index_version(folder)

    def check(self, members: list[Point], chooses: bool) -> None:
        """Refuses a grid with an impossible member before any is trained."""
        for points in results.grouped(members, lambda point: grids.program(self._config(point))):
            for point in points:
                config = self._config(point)
                with grids.naming(point):
                    group = self._group(config)
                    group.plan(config)
                    if configs.has_own_algorithm(config):
                        own_algorithm.load(config)
            if chooses and "val" not in group.dataset.splits:
                raise InputError(
                    "sweep.refit and sweep.private_rates choose on validation data, and there is "
                    "none. Set data.val_clients."
                )
        if "val" not in group.dataset.splits and any(map(is_tuned, members[0])):
            log.warning("Without validation data, no settings are chosen. See data.val_clients.")
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.locked(self._folder / ".sweep"):
            taken = [n for n in ("run.json", *pages.OUTPUTS) if (self._folder / n).exists()]
            if taken and not (self._folder / runs.INDEX).exists():
                raise InputError(
                    f"{self._folder} is not a sweep folder: it has {some(taken)}. "
                    "Choose another --workdir."
                )
            if (self._folder / runs.INDEX).exists():
                runs.read_index(self._folder)  # It may be of a newer format.
            else:
                runs.write_index(self._folder, None, self._version)

    def train(self, members: list[Point], wait: bool) -> bool:
        """Returns whether all have ended. Those held by others are left until last."""
        log.info("Sweeping %d members.", len(members))
        with files.locked(self._folder / ".sweep"):
            if not set(map(grids.folder_name, members)) <= set(runs.read_index(self._folder) or ()):
                runs.write_index(self._folder, None, self._version)  # The results are out of date.
        busy = []
        for points in results.grouped(members, lambda point: grids.program(self._config(point))):
            width = self._group(self._config(points[0])).members_at_once
            for alike in results.grouped(points, self._cohorts):
                for batch in (alike[i : i + width] for i in range(0, len(alike), width)):
                    try:
                        self._train_batch(batch, wait=False)
                    except BusyError:
                        busy.append(batch)
        for batch in busy if wait else ():
            log.info("Waiting for another process that has %s.", grids.folder_name(batch[0]))
            self._train_batch(batch, wait=True)
        folders = (RunDir(self._folder / grids.folder_name(p)) for batch in busy for p in batch)
        return wait or all(_has_ended(folder) for folder in folders)

    def best(self, members: list[Point]) -> list[Point]:
        """For each combination of the keys that are not tuned, a member with the best settings."""
        named = {grids.folder_name(point): point for point in members}
        rows = results.summarise([runs.load_run(self._folder / name) for name in named])
        return [named[row.runs[0].path.name] for row in rows if row.selected]

    def report(self, members: list[tuple[Point, int | None]]) -> list[dict[str, Any]]:
        index = {
            grids.folder_name(point): {"settings": point, "tuned_without": held_out}
            for point, held_out in members
        }
        with files.locked(self._folder / ".sweep"):
            runs.write_index(self._folder, index, self._version)
            return pages.write_comparison(runs.find_runs([self._folder]), self._folder)

    def _train_batch(self, batch: list[Point], wait: bool) -> None:
        members, names = list(map(self._config, batch)), list(map(grids.folder_name, batch))
        with contextlib.ExitStack() as stack:
            held = {n: stack.enter_context(open_run(self._folder / n, wait)) for n in sorted(names)}
            for name, config in zip(names, members, strict=True):
                held[name].require_same("settings", configs.defining_settings(config))
            log.info("Members: %s", some(names, 3))
            folders = [None if held[name].diverged else held[name] for name in names]
            for part in _by_history(folders):
                train_together(self._group(members[0]), members, part)
            for name in filter(lambda name: held[name].diverged, names):
                log.warning("%s: %s", name, held[name].diverged.partition(". ")[0])

    def _cohorts(self, point: Point) -> tuple[int, bool]:
        """Members run side by side only if they draw the same users and all clip, or none."""
        config = self._config(point)
        return config.seed, grids.private(config, {})

    def _group(self, config: Any) -> Group:
        """Only the latest is kept, since each may hold a backbone."""
        if not self._latest or self._latest[0] != grids.program(config):
            group = Group(config, self._backbone, self.devices, format_version=self._version)
            self._latest = grids.program(config), group
        return self._latest[1]


def _by_history(folders: list[RunDir | None]) -> list[list[RunDir | None]]:
    """Members that have got equally far. Together, all would go back to the one furthest behind."""

    def reached(folder: RunDir | None) -> int | None:
        return max(saved_rounds(folder.path / "checkpoints"), default=0) if folder else None

    return [
        [folder if reached(folder) == rounds else None for folder in folders]
        for rounds in {reached(folder) for folder in folders if folder}
    ]


def _has_ended(folder: RunDir) -> bool:
    return folder.finished or bool(folder.diverged)
