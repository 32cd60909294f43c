"""A sweep: search a grid, choose on validation data, train the choices again, and report."""

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike, Value
from fedjax_dp.config.loading import ConfigSource, resolve
from fedjax_dp.config.schema import Config, is_tuned
from fedjax_dp.errors import log, some
from fedjax_dp.ingest.loading import InMemory
from fedjax_dp.methods.own import Algorithm
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.reporting import results
from fedjax_dp.run import settings
from fedjax_dp.sweeps import grid as grids
from fedjax_dp.sweeps import search
from fedjax_dp.sweeps.folder import SweepFolder, as_begun
from fedjax_dp.sweeps.grid import Point

_RATE = "server.learning_rate"


def sweep(
    config: ConfigSource,
    workdir: PathLike,
    grid: grids.Grid = (),
    *,
    data: InMemory | None = None,
    backbone: Backbone | None = None,
    algorithm: Algorithm | None = None,
    wait: bool = True,
) -> list[Json]:
    """Trains a run for each point of a grid, or carries on, and compares the runs.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: the sweep folder. Finished members are not trained again.
        grid: values by dotted key, such as {"seed": [0, 1, 2]}, on top of `sweep.grid`.
        data, backbone, algorithm: objects in place of settings, as for `train`.
        wait: if false, return no rows when only other processes have members left to finish.

    Returns:
        The rows of results.csv. A random search gives only its best run's, or none if it has none.
    """
    objects = {"model.backbone": backbone and "custom", "algorithm": algorithm}
    base = resolve(config, {key: value for key, value in objects.items() if value is not None})
    axes, path = grids.axes_of(base, grid), files.user_path(workdir)
    if base.sweep.trials:
        search.check(base, axes)
    base = as_begun(base, path)
    seeds = axes.get("seed", [base.seed])
    if seeds != [None]:
        axes["seed"] = seeds[:1] if base.sweep.refit else seeds
    points = grids.points(base, axes)
    settings.warn_of_idle_in_sweep(base, axes, [base.changed(point) for point in points])
    folder = SweepFolder(base, path, [*points, *_repeats(points[0], seeds)], backbone, data)
    folder.apply_own_val(points)
    chooses = bool(base.sweep.refit or base.sweep.trials or _second_stage(base, points))
    members, skipped = folder.skip_impossible(points, chooses)
    if base.sweep.trials:
        done = search.search(folder, members, skipped, wait)
    else:
        done = _train_grid(folder, members, skipped, seeds, wait)
    return folder.report() if done else []


def _train_grid(
    folder: SweepFolder, members: list[Point], skipped: list[str], seeds: list[Value], wait: bool
) -> bool:
    """Trains a grid, its second stage and its refits, and returns whether all have ended."""
    base = folder.base
    factors, refit = grids.private_rates(base), base.sweep.refit
    later = _second_stage(base, members)
    plain = (grids.without_privacy(base, point) for point in members)
    searched = first = grids.distinct(base, plain) if later else members
    folder.guarantees(first + later, chooses=refit or bool(later))  # Refuses before any is trained.
    compared = grids.has_rivals(members) or (bool(later) and len(factors) > 1)
    configs = map(folder.config, first)
    if compared and not any(c.data.val_clients or "val" in folder.store(c).splits for c in configs):
        log.warning("Without validation data, no settings are chosen. See data.val_clients.")
        compared = False
    folder.begin()
    done = folder.train(first, wait or refit or bool(later), compared)
    if later:
        second = _private_grid(base, later, _best(folder, first), factors)
        searched = first + second
        done = folder.train(second, wait or refit, compared)
    refits = []
    if refit:
        for chosen in _best(folder, searched):
            refits += [grids.refit(base, point) for point in _repeats(chosen, seeds)]
        done = folder.train([point for point, _ in refits], wait, compared)
    if done:
        folder.finish(searched, refits, skipped)
    return done


def _repeats(point: Point, seeds: list[Value]) -> list[Point]:
    return [point] if seeds == [None] else [point | {"seed": seed} for seed in seeds]


def _best(folder: SweepFolder, members: list[Point]) -> list[Point]:
    """Picks the member with the best tuned settings for each combination of the others."""
    points = {folder.place(point): point for point in members}
    groups = results.summarise(folder.load(members))
    return [points[group.runs[0].path] for group in groups if group.selected]


def _second_stage(base: Config, members: list[Point]) -> list[Point]:
    """Lists the members that, under `sweep.private_rates`, wait for the best without privacy."""
    return [p for p in members if grids.is_private(base, p)] if grids.private_rates(base) else []


def _private_grid(
    base: Config, members: list[Point], best: list[Point], factors: list[float]
) -> list[Point]:
    """Makes the paper's second stage: the best rates without privacy, the server's scaled."""

    def untuned(point: Point) -> str:
        kept = {key: value for key, value in point.items() if not is_tuned(key) and key != "seed"}
        return grids.folder_name(grids.without_privacy(base, kept))

    parents, derived = {untuned(point): point for point in best}, []
    for point in members:
        if parent := parents.get(untuned(point)):
            tuned = {key: value for key, value in parent.items() if is_tuned(key)}
            rate = base.changed(parent).server.learning_rate
            derived += [point | tuned | {_RATE: float(f"{rate * f:.12g}")} for f in factors]
    if orphans := {untuned(point) for point in members} - set(parents):
        log.warning("No private member follows %s: every candidate diverged.", some(orphans, 3))
    return grids.distinct(base, derived)
