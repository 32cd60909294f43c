"""Figures as SVG text, drawn with Matplotlib but without its global pyplot state."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_dp.aliases import Json
from fedjax_dp.guarantee import rounded_up
from fedjax_dp.reporting import study
from fedjax_dp.reporting.results import SeedGroup
from fedjax_dp.reporting.tables import display_text

_MAX_POINTS = 500  # A training curve with more points than this is thinned.


def curves(metrics: Sequence[Json]) -> str:
    """Plots the rows of one run's metrics.jsonl against the round, three panels abreast."""
    rows = [row | row["unprotected"] | row["unprotected"].get("val", {}) for row in metrics]
    titles = {
        "accuracy": "Validation accuracy *",
        "macro_ap": "Validation macro AP *",
        "train_loss": "Training loss *",
        "epsilon": f"Epsilon spent ({rows[0]['guarantee']}, {rows[0]['adjacency']})",
        "clip": "Clip bound",
        "clipped_share": "Share of users clipped *",
        "cohort_size": "Users in the round *",
    }
    series = {
        title.replace("_", " "): points
        for key, title in titles.items()
        if (points := [(r["round"], r[key]) for r in rows if isinstance(r.get(key), int | float)])
    }
    n_rows = math.ceil(len(series) / 3)
    with _style():
        figure = Figure((10.5, 2.7 * n_rows))
        margins = {"left": 0.06, "right": 0.99, "top": 1 - 0.11 / n_rows, "bottom": 0.18 / n_rows}
        grid = figure.add_gridspec(n_rows, 3, hspace=0.45, wspace=0.24, **margins)
        for place, (title, points) in enumerate(series.items()):
            axes = figure.add_subplot(grid[place], title=title, xlabel="Round")
            kept = np.unique(np.linspace(0, len(points) - 1, _MAX_POINTS).round().astype(int))
            axes.plot(*np.array(points)[kept].T, marker="." if len(points) <= 30 else "")
            axes.locator_params(axis="x", integer=True, nbins=5)
            axes.locator_params(axis="y", nbins=4)
        return _svg(figure)


def comparisons(groups: Sequence[SeedGroup]) -> dict[str, tuple[str, str]]:
    """Maps file names to a heading and an SVG, for the figures that the reported groups allow."""
    # Each function draws on the axes, and returns whether its figure is worth showing.
    drawings = {
        "by_model": ("Private against non-private", _by_model),
        "by_epsilon": ("Against epsilon", _by_epsilon),
        "by_cohort": ("Against cohort size", _by_cohort),
        "communication": ("Communication cost", _communication),
    }
    found = {}
    with _style():
        for name, (heading, draw) in drawings.items():
            figure = Figure((9, 3.8), layout="constrained")
            if groups and draw(axes := figure.add_subplot(), groups):
                if axes.get_legend_handles_labels()[0]:
                    figure.legend(loc="outside right upper")
                found[name] = heading, _svg(figure)
    return found


def _by_model(axes: Axes, groups: Sequence[SeedGroup]) -> bool:
    """Draws the paper's Figure 1: a cluster of bars for each model."""
    keys = study.varying_keys(groups, besides=study.MODEL_KEYS)
    models = list(dict.fromkeys(map(study.model_name, groups)))
    bars = study.by_values(groups, keys)
    if len(models) == 1 and len(bars) > 6:  # The figures against epsilon and cohort say it better.
        return False
    width = 0.8 / len(bars)
    for i, alike in enumerate(bars):
        places = [models.index(study.model_name(each)) - 0.4 + (i + 0.5) * width for each in alike]
        means, errors = _scores(alike)
        non_private = alike[0].summary["privacy"]["guarantee"] == "none"
        grey = f"{0.7 - 0.1 * (i % 4):.1f}" if non_private else None
        name = _legend_label(alike, keys)
        drawn = axes.bar(places, means, 0.92 * width, yerr=errors, color=grey, label=name)
        axes.bar_label(drawn, fmt="%.1f", padding=2)
    axes.set_xticks(range(len(models)), [model.replace(" ", "\n") for model in models])
    axes.set(ylabel=study.score_name(groups))
    axes.grid(axis="x", visible=False)
    axes.margins(y=0.1)
    return True


def _by_epsilon(axes: Axes, groups: Sequence[SeedGroup]) -> bool:
    def label(line: Sequence[SeedGroup], keys: Sequence[str]) -> str:
        claims = (group.summary["privacy"] for group in line)
        terms = "; ".join(dict.fromkeys(f"{c['guarantee']}, {c['adjacency']}" for c in claims))
        return f"{study.settings_label(line[0], keys)} ({terms.replace('_', ' ')})".strip()

    def epsilon(group: SeedGroup) -> float:
        return rounded_up(group.summary["privacy"]["epsilon"], 3)

    private = [group for group in groups if group.summary["privacy"]["epsilon"] < math.inf]
    return _plot_lines(axes, private, study.BUDGET_KEYS, "Epsilon", epsilon, label)


def _by_cohort(axes: Axes, groups: Sequence[SeedGroup]) -> bool:
    def cohort_size(group: SeedGroup) -> float:
        return group.summary["privacy"]["stages"][-1]["cohort_size"]

    if "cohort_size" not in study.varying_keys(groups):
        return False
    return _plot_lines(axes, groups, ["cohort_size"], "Cohort size", cohort_size, _legend_label)


def _communication(axes: Axes, groups: Sequence[SeedGroup]) -> bool:
    """Draws the paper's Figure 2: the parameters that each model sends."""
    names, counts, *_ = zip(*study.communication(groups).rows, strict=True)
    drawn = axes.barh(range(len(names)), counts, 0.6, log=True)
    axes.bar_label(drawn, [f"{count:,}" for count in counts], padding=3)
    axes.set_yticks(range(len(names)), list(map(display_text, names)))
    axes.set(xlabel="Parameters that a user sends in a round", xlim=(1, 10 * max(counts)))
    _plain_log_ticks(axes, [10**power for power in range(len(str(max(counts))) + 1)])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)
    axes.figure.set(figheight=0.9 + 0.35 * len(names))
    return True


def _plot_lines(
    axes: Axes,
    groups: Sequence[SeedGroup],
    x_keys: Sequence[str],
    xlabel: str,
    x: Callable[[SeedGroup], float],
    label: Callable[[Sequence[SeedGroup], Sequence[str]], str],
) -> bool:
    """Joins the groups that differ only in `x_keys`. Returns whether any line has two points."""
    keys = study.varying_keys(groups, besides=x_keys)
    groups = [group for group in groups if x(group) > 0]  # The axis is logarithmic.
    lines = [sorted(line, key=x) for line in study.by_values(groups, keys)]
    if not any(len(set(map(x, line))) > 1 for line in lines):
        return False
    for line in lines:
        means, errors = _scores(line)
        name = "\n".join(textwrap.fill(part, 44) for part in label(line, keys).splitlines())
        axes.errorbar(list(map(x, line)), means, errors, marker="o", capsize=3, label=name)
    axes.set(xscale="log", xlabel=xlabel, ylabel=study.score_name(groups))
    _plain_log_ticks(axes, sorted(set(map(x, groups))))
    return True


def _plain_log_ticks(axes: Axes, places: Sequence[float]) -> None:
    """Labels the x axis with plain numbers, since Matplotlib's log labels need TeX parsing."""
    axes.set_xticks(places, [f"{place:,.10g}" for place in places])
    axes.set_xticks([], minor=True)


def _legend_label(groups: Sequence[SeedGroup], keys: Sequence[str]) -> str:
    settings = study.settings_label(groups[0], [k for k in keys if k not in study.BUDGET_KEYS])
    return "\n".join(filter(None, [study.privacy_labels(groups, "\n"), settings]))


def _scores(groups: Sequence[SeedGroup]) -> np.ndarray:
    """Returns the means and the half-widths of their intervals in %, with shape [2, groups]."""
    scores = filter(None, map(study.reported_score, groups))
    return 100 * np.array([(mean, np.nan if ci is None else ci) for mean, ci in scores]).T


@contextlib.contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rc("axes", grid=True, axisbelow=True, titlelocation="left", titlesize=10)
        matplotlib.rc("axes.spines", right=False, top=False)
        matplotlib.rc("font", size=9)
        matplotlib.rc("grid", color="#e8e8e8")
        matplotlib.rc("legend", frameon=False)
        matplotlib.rc("svg", fonttype="none", hashsalt="fedjax_dp")
        matplotlib.rc("text", parse_math=False)  # Labels hold users' text.
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        yield


def _svg(figure: Figure) -> str:
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + out.getvalue().partition("<svg")[2]
