"""How many users does a score take? A sweep over `privacy.population` on the users at hand."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.config.loading import ConfigSource
from fedjax_dp.config.rules import EPSILON, POSITIVE, Rule, integer
from fedjax_dp.data.dataset import federate
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.guarantee import Guarantee, commonest_terms, rounded_up
from fedjax_dp.ingest.loading import InMemory
from fedjax_dp.methods.own import Algorithm
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.reporting import figures
from fedjax_dp.reporting.results import SCORE_NAMES, SeedGroup, shared_score
from fedjax_dp.reporting.tables import Table
from fedjax_dp.run import settings
from fedjax_dp.storage.migrate import FORMAT_VERSION
from fedjax_dp.sweeps import grid as grids
from fedjax_dp.sweeps.folder import SweepFolder, as_begun
from fedjax_dp.sweeps.grid import Point

_POPULATION, _EPSILON = "privacy.population", "privacy.epsilon"
_TRUSTED_FACTOR = 5  # Up to so many times the users at hand, docs/results.md finds small errors.


def forecast(
    config: ConfigSource,
    workdir: PathLike,
    populations: Iterable[int],
    epsilons: Iterable[float] = (),
    target: float | None = None,
    *,
    seeds: int = 3,
    data: InMemory | None = None,
    backbone: Backbone | None = None,
    algorithm: Algorithm | None = None,
) -> Json:
    """Forecasts larger deployments' scores by training the users at hand with their noise.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: a sweep folder, which also gets forecast.json, .csv, .svg and .pdf.
        populations: numbers of users, from those of the data upwards.
        epsilons: by default the config's.
        target: the score to reach, as a fraction. The setting `score` says which it is.
        seeds: how many runs each score is the mean of.
        data, backbone, algorithm: objects in place of settings, as for `train`.

    Returns:
        The content of forecast.json: the "rows" of scores and, for each epsilon, the users "needed"
        for the target, which are interpolated, and the fewest tried that it was "reached_at".
    """
    path = files.user_path(workdir)
    base = as_begun(settings.checked_config(config, backbone, algorithm), path)
    sizes = _values(integer(0, 10**10), populations, "populations")
    budgets = _values(EPSILON, epsilons, "epsilons") or [base.privacy.epsilon]
    if target is not None and (target := POSITIVE.check(target, "target")) > 1:
        raise InputError(f"target is a fraction: give {target / 100:g} for {target:g}%.")
    repeats = range(base.seed or 0, (base.seed or 0) + integer(1).check(seeds, "seeds"))
    if base.privacy.noise_multiplier is not None or math.inf in budgets:
        raise InputError(
            "A forecast needs finite epsilons, and no privacy.noise_multiplier. It adds the run "
            "without noise by itself."
        )
    if (runs := len(sizes) * len(budgets) * len(repeats)) > grids.MAX_MEMBERS:
        raise InputError(f"That is {runs:,} runs; the most is {grids.MAX_MEMBERS:,}.")
    settings.warn_of_idle(base.changed({_EPSILON: budgets[0]}), replaced=[_POPULATION])
    # With a secret, each of the `repeats` picks a secret of its own.
    base = base.changed({"privacy.secret_seed": base.secret, "sweep.trials": 0})
    folder = SweepFolder(base, path, [{}], backbone, data)
    splits = federate(folder.store(base), base.data).splits
    split = next((name for name in ("test", "val") if name in splits), None)
    if split is None:
        raise InputError("A forecast needs held-out data to score on. Set data.test_clients.")
    users = base.privacy.declared_population or splits["train"].num_clients
    sizes = _no_smaller(sizes, users)

    cells: list[Point] = [
        {_POPULATION: size, _EPSILON: epsilon} for epsilon in budgets for size in sizes
    ]
    # What ever more users tend to: the same clipping and rounds, and no noise.
    limit: Point = {_POPULATION: sizes[-1], "privacy.noise_multiplier": 0.0}
    members: list[Point] = [cell | {"seed": seed} for cell in [*cells, limit] for seed in repeats]
    if not folder.guarantees(members, chooses=False)[0].private:
        raise InputError(
            "model.start has no guarantee, so no deployment that starts from it has an epsilon. If "
            "its data is public, set model.start_is_public."
        )
    _outputs(path).check(f"forecast.{suffix}" for suffix in ("csv", "svg", "pdf", "json"))
    folder.begin()
    folder.train(members, wait=True)
    folder.finish(members)
    folder.report()

    metric = shared_score(folder.load(members))
    *rows, no_noise = (_row(folder, cell, repeats, metric) for cell in [*cells, limit])
    lines = {f"{e:.12g}": [row for row in rows if row["epsilon"] == e] for e in budgets}
    crossings = {epsilon: crossing(line, target) for epsilon, line in lines.items()}
    result = {
        "format_version": FORMAT_VERSION,
        "users": users,
        "split": split,
        "metric": metric,
        "rows": rows,
        "no_noise": no_noise["score"],
        "target": target,
        "needed": {epsilon: needed for epsilon, (needed, _) in crossings.items()},
        "reached_at": {epsilon: tried for epsilon, (_, tried) in crossings.items()},
    }
    with folder.lock():
        _write(result, path)
    return result


def _values(rule: Rule, given: Iterable[float] | str, name: str) -> list[float]:
    if isinstance(given, str):
        given = [text for text in given.split(",") if text.strip()]  # type: ignore[misc]
    if not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list, such as [{given!r}].")
    return sorted({rule.check(value, f"Each of {name}") for value in given})


def _no_smaller(sizes: list[float], users: int) -> list[float]:
    """Drops populations below the data's, since noise cannot stand for less data. 0 is its own."""
    sizes = sorted({size or users for size in sizes})
    if not sizes or sizes[-1] < users:
        raise InputError(f"Give populations of at least the data's {users:,} training users.")
    if smaller := [size for size in sizes if size < users]:
        log.warning("Skipping %s: below the data's %d training users.", some(smaller), users)
    return sizes[len(smaller) :]


def _row(folder: SweepFolder, cell: Point, seeds: range, metric: str) -> Json:
    """Averages one deployment's scores over the seeds. The score is None if any seed diverged."""
    group = SeedGroup(folder.load([cell | {"seed": seed} for seed in seeds]), metric)
    scores = [run.summary[group.split][metric] for run in group.finished]
    row: Json = {
        "population": cell[_POPULATION],
        "epsilon": cell.get(_EPSILON),
        "score": float(np.mean(scores)) if len(scores) == len(seeds) else None,
        "scores": scores,
    }
    if scores:
        claim = group.guarantee
        row |= claim.to_row() | {"epsilon": row["epsilon"]}  # The one that was asked for.
        row["cohort_size"] = round(claim.stages[-1]["sampling_rate"] * claim.population)
        row["executed_epsilon"] = (claim.composed or claim.as_executed).epsilon
    return row


def crossing(rows: list[Json], target: float | None) -> tuple[int | None, int | None]:
    """Finds where one epsilon's rows, in order of population, first reach the target.

    Returns:
        The population there, on a straight line in its logarithm and rounded up to two digits, and
        the first that was tried from there on. Both are None if no row reaches the target.
    """
    for below, row in zip([None, *rows], rows, strict=False):
        if target and (row["score"] or 0) >= target:
            if not below or below["score"] is None:
                return row["population"], row["population"]
            share = (target - below["score"]) / (row["score"] - below["score"])
            users = below["population"] * (row["population"] / below["population"]) ** share
            return min(math.ceil(rounded_up(users, 2)), row["population"]), row["population"]
    return None, None


# The forecast as a table, in words and as a figure.


def table(forecast: Json) -> Table:
    def line(row: Json) -> list[str]:
        deployment = [f"{row['population']:,}", f"{row['epsilon']:g}"]
        if row["score"] is None:
            return [*deployment, "diverged"]
        spread = f"{100 * min(row['scores']):.1f} to {100 * max(row['scores']):.1f}"
        details = [f"{row['cohort_size']:,}", Guarantee.from_row(row).mark(stated).strip(" ()")]
        executed = f"{rounded_up(row['executed_epsilon']):g}"
        return [*deployment, f"{100 * row['score']:.1f}", spread, *details, executed]

    header = ["users", "epsilon", _score_name(forecast), "over seeds", "cohort", "other terms"]
    stated = _stated(forecast)
    caption = (
        f"Each row trains the {forecast['users']:,} users at hand with that deployment's noise. "
        f"The models that were trained have only the executed epsilon. {stated.legend}"
    )
    rows = [line(row) for row in forecast["rows"]]
    return Table([*header, "executed epsilon"], rows, caption)


def _stated(forecast: Json) -> Guarantee:
    return commonest_terms(Guarantee.from_row(r) for r in forecast["rows"][::-1] if r["scores"])


def answer(forecast: Json) -> list[str]:
    """Says in sentences what the score is without noise, and how many users reach the target."""
    limit, largest = forecast["no_noise"], max(row["population"] for row in forecast["rows"])
    lines = [] if limit is None else [f"With no noise at all, the score is {limit:.1%}."]
    if forecast["target"]:
        lines += [f"At epsilon {e}, {_outcome(forecast, e, largest)}." for e in forecast["needed"]]
    if largest > _TRUSTED_FACTOR * forecast["users"]:
        lines.append(
            f"Past {_TRUSTED_FACTOR} times the users at hand, expect the forecast to be low: it "
            "leaves out what more data would teach."
        )
    return lines


def _outcome(forecast: Json, epsilon: str, largest: int) -> str:
    limit, target = forecast["no_noise"], forecast["target"]
    users, tried = forecast["needed"][epsilon], forecast["reached_at"][epsilon]
    if users and users != tried:
        return (
            f"about {users:,} users reach {target:.1%}. That is interpolated: the fewest that "
            f"were tried and reach it are {tried:,}"
        )
    if users:
        return f"{users:,} users reach {target:.1%}: the fewest of those tried"
    if limit is not None and limit < target:
        return f"no population reaches {target:.1%}, since even no noise does not"
    if any(row.get("cohort_size", largest) < row["population"] for row in forecast["rows"]):
        return f"{largest:,} users do not reach {target:.1%}. Try more, and larger cohorts"
    return f"{largest:,} users do not reach {target:.1%}. Try more"


def _write(forecast: Json, folder: Path) -> None:
    keys = [key for key in max(forecast["rows"], key=len) if key != "scores"]
    lines = [[row.get(key) for key in keys] for row in forecast["rows"]]
    contents = {"forecast.csv": Table(keys, lines).csv().encode()}
    with figures.style():
        drawing = _figure(forecast)
        contents["forecast.svg"] = figures.svg(drawing).encode()
        contents["forecast.pdf"] = figures.pdfs([drawing])[0]
    contents["forecast.json"] = files.json_bytes(forecast)
    _outputs(folder).write(contents, refuse=False)


def _outputs(folder: Path) -> files.Outputs:
    used_before = files.contains(folder / "forecast.json", b'"no_noise"')
    return files.Outputs(folder, "forecast", "--workdir", used_before)


def _figure(forecast: Json) -> Figure:
    """Draws score against population, with a line for each epsilon and the seeds' range as bars."""
    rows = [row for row in forecast["rows"] if row["score"] is not None]
    drawing = Figure((9, 3.8), layout="constrained")
    axes = drawing.add_subplot(xscale="log", ylabel=_score_name(forecast))
    axes.set_xlabel(f"Users in the deployment (simulated on {forecast['users']:,})")
    for epsilon in dict.fromkeys(row["epsilon"] for row in rows):
        line = [row for row in rows if row["epsilon"] == epsilon]
        spans = [(row["score"], min(row["scores"]), max(row["scores"])) for row in line]
        mean, low, high = 100 * np.array(spans).T
        sizes, errors = [row["population"] for row in line], np.abs([mean - low, high - mean])
        axes.errorbar(sizes, mean, errors, marker="o", capsize=3, label=f"Epsilon {epsilon:g}")
    stated = _stated(forecast)
    for row in rows:
        mark, place = Guarantee.from_row(row).mark(stated), (row["population"], 100 * row["score"])
        axes.annotate(mark, place, size=7, ha="center", va="bottom")
    for key, name, dashes in (("no_noise", "No noise", "--"), ("target", "Target", ":")):
        if forecast[key] is not None:
            axes.axhline(100 * forecast[key], color="0.3", linestyle=dashes, label=name)
    figures.plain_log_ticks(axes, sorted({row["population"] for row in forecast["rows"]}))
    drawing.legend(loc="outside right upper")
    drawing.suptitle(stated.legend, x=0.01, ha="left", size=8, color="0.3", wrap=True)
    return drawing


def _score_name(forecast: Json) -> str:
    return f"{forecast['split']} {SCORE_NAMES[forecast['metric']]} (%)"
