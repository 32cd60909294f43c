"""A forecast as a table, a figure and an answer in words."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.guarantee import Guarantee, rounded_up
from fedjax_dp.reporting import figures
from fedjax_dp.reporting.tables import Table

_TRUSTED_FACTOR = 5  # Up to so many times the users at hand, docs/results.md finds small errors.
_METRICS = {"accuracy": "accuracy", "macro_ap": "macro AP"}


def check_folder(folder: Path) -> None:
    """Refuses a folder in which `write` would replace a user's file."""
    _outputs(folder).check(f"forecast.{suffix}" for suffix in ("csv", "svg", "pdf", "json"))


def write(forecast: Json, folder: Path) -> None:
    keys = [key for key in max(forecast["rows"], key=len) if key != "scores"]
    lines = [[row.get(key) for key in keys] for row in forecast["rows"]]
    contents = {"forecast.csv": Table(keys, lines).csv().encode()}
    with figures.style():
        drawing = _figure(forecast)
        contents["forecast.svg"] = figures.svg(drawing).encode()
        contents["forecast.pdf"] = figures.pdf(drawing)
    contents["forecast.json"] = f"{files.to_json(forecast, indent=2)}\n".encode()
    _outputs(folder).write(contents, refuse=False)


def _outputs(folder: Path) -> files.Outputs:
    used_before = files.contains(folder / "forecast.json", b'"no_noise"')
    return files.Outputs(folder, "forecast", "--workdir", used_before)


def table(forecast: Json) -> Table:
    def line(row: Json) -> list[str]:
        deployment = [f"{row['population']:,}", f"{row['epsilon']:g}"]
        if row["score"] is None:
            return [*deployment, "diverged"]
        spread = f"{100 * min(row['scores']):.1f} to {100 * max(row['scores']):.1f}"
        details = [f"{row['cohort_size']:,}", f"{row['delta']:.3g}", Guarantee.from_row(row).tags]
        executed = f"{rounded_up(row['executed_epsilon']):g}"
        return [*deployment, f"{100 * row['score']:.1f}", spread, *details, executed]

    header = ["users", "epsilon", _score_name(forecast), "over seeds", "cohort", "delta"]
    caption = (
        f"Each row trains the {forecast['users']:,} users at hand with that deployment's noise. "
        "The models that were trained have only the executed epsilon."
    )
    rows = [line(row) for row in forecast["rows"]]
    return Table([*header, "guarantee", "executed epsilon"], rows, caption)


def answer(forecast: Json) -> list[str]:
    """Says in sentences what the score is without noise, and how many users reach the target."""
    limit, target = forecast["no_noise"], forecast["target"]
    largest = max(row["population"] for row in forecast["rows"])
    lines = [] if limit is None else [f"With no noise at all, the score is {limit:.1%}."]
    for epsilon, users in forecast["needed"].items() if target else ():
        if users and users != (tried := forecast["reached_at"][epsilon]):
            found = (
                f"about {users:,} users reach {target:.1%}. That is interpolated: the fewest that "
                f"were tried and reach it are {tried:,}"
            )
        elif users:
            found = f"{users:,} users reach {target:.1%}: the fewest of those tried"
        elif limit is not None and limit < target:
            found = f"no population reaches {target:.1%}, since even no noise does not"
        else:
            found = f"{largest:,} users do not reach {target:.1%}. Try more"
            if any(row.get("cohort_size", largest) < row["population"] for row in forecast["rows"]):
                found += ", and larger cohorts"
        lines.append(f"At epsilon {epsilon}, {found}.")
    if largest > _TRUSTED_FACTOR * forecast["users"]:
        lines.append(
            f"Past {_TRUSTED_FACTOR} times the users at hand, expect the forecast to be low: it "
            "leaves out what more data would teach."
        )
    return lines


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
        name = f"Epsilon {epsilon:g} ({Guarantee.from_row(line[-1]).tags})"
        sizes, errors = [row["population"] for row in line], np.abs([mean - low, high - mean])
        axes.errorbar(sizes, mean, errors, marker="o", capsize=3, label=name)
    for key, name, dashes in (("no_noise", "No noise", "--"), ("target", "Target", ":")):
        if forecast[key] is not None:
            axes.axhline(100 * forecast[key], color="0.3", linestyle=dashes, label=name)
    figures.plain_log_ticks(axes, sorted({row["population"] for row in forecast["rows"]}))
    drawing.legend(loc="outside right upper")
    return drawing


def _score_name(forecast: Json) -> str:
    return f"{forecast['split']} {_METRICS[forecast['metric']]} (%)"
