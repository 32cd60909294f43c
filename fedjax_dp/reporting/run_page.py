"""What the page of one run shows: its guarantee, its scores, who is served badly, and curves."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedjax_dp.aliases import Json
from fedjax_dp.errors import some
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy.composition import best_guess
from fedjax_dp.reporting.labels import display_text, percent, traffic
from fedjax_dp.reporting.results import SCORE_NAMES, SPLIT_NAMES, choosing_score
from fedjax_dp.reporting.tables import Table
from fedjax_dp.storage.runs import DERIVED, SavedRun, non_default

_WORST, _LISTED = 10, 1000  # Rows that are in view, and that are on the page at all.
_MATRIX = 20  # The most classes of a confusion matrix.
_NAMES = SCORE_NAMES | {"commonest_share": "accuracy of always naming the commonest class"}
_USERS = {"worst": "worst", "p10": "10th percentile", "median": "median", "p90": "90th percentile"}
_MAX_POINTS = 500  # A curve with more points than this is thinned.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 300, 10, 150  # The plot's edges, in a view box of 320 x 190.


def content(run: SavedRun) -> Json:
    """Gathers what templates/run.html shows. Without a summary, that is the curves and settings."""
    summary, metrics = run.summary, run.metrics()
    claim = run.guarantee if summary else None
    stated = claim or (metrics and Guarantee.from_row(metrics[0]))
    scored = (row["unprotected"]["val"] for row in metrics if "val" in row["unprotected"])
    score = choosing_score(run.config["score"], next(scored, {}))
    kept = summary["kept_round"] if claim and summary["kept_round"] != claim.rounds else None
    changed = [pair for pair in non_default(run.settings).items() if pair[1] not in (None, DERIVED)]
    return {
        "title": f"Run {run.path.name}",
        "claim": claim,
        "legend": stated and stated.legend,
        "meaning": claim and claim.in_plain_words(best_guess(claim)),
        "kept": kept,
        "trained": len(metrics),
        "score": SCORE_NAMES[score],
        "layer": summary.get("method", {}).get("layer"),
        "breakdown": summary and breakdown(summary),
        "tables": claim and _summary_tables(summary, claim),
        "diverged": run.diverged,
        "panels": panels(metrics, score, kept),
        "settings": Table(["", ""], changed, "Those that differ from the defaults, but the seed."),
    }


def _summary_tables(summary: Json, claim: Guarantee) -> dict[str, Table]:
    sent, speed = traffic(summary), summary["throughput"]
    keys = ["name", "sampling", "cohort_size", "rounds", "noise_multiplier", "share"]
    stages = [[stage[key] for key in keys] for stage in claim.stages]
    splits = [split for split in ("val", "test") if split in summary]
    scores = []
    for name in dict.fromkeys(name for split in splits for name in summary[split]):
        values = [summary[split].get(name) for split in splits]
        is_share = name not in ("loss", "labels_without_positives")
        scores.append([_NAMES.get(name, name), *(map(percent, values) if is_share else values)])
    if tuned := summary.get("personalized"):
        parts = {part["split"]: part for part in (tuned, tuned.get("val", tuned))}
        for when in ("before", "after"):
            values = [percent(parts.get(split, {}).get(when)) for split in splits]
            scores.append([f"users' mean {when} personalisation", *values])
    costs = [
        ["trained parameters", f"{summary['parameters']['trainable']:,}"],
        ["bytes that a user sends in a round of training", f"{sent['a_round']:,}"],
        ["the most bytes that a user sends at once", f"{sent['upload_bytes']:,}"],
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
    timed = "Throughput is that of the last stage, without scoring and saving."
    return {
        "stages": Table(["stage", *(key.replace("_", " ") for key in keys[1:])], stages),
        "scores": Table(["", *map(SPLIT_NAMES.__getitem__, splits)], scores),
        "cost": Table(["", ""], costs, timed),
    }


def breakdown(summary: Json) -> Json:
    """Breaks down the test data, or else the validation data, for `served_badly` in parts.html."""
    parts = {s: summary["breakdown"][s] for s in SPLIT_NAMES if s in summary["breakdown"]}
    if not parts:
        return {}
    split, part = next(iter(parts.items()))
    metric = "AP" if "macro_ap" in summary[split] else "recall"
    spreads = {SPLIT_NAMES[s]: of["users"] for s, of in parts.items() if "users" in of}
    users = [
        [f"{spread['count']:,} for {name}", *(percent(spread[key]) for key in _USERS)]
        for name, spread in spreads.items()
    ]
    silos = [(s, of["silos"]) for s, of in parts.items() if of.get("silos")]
    rankings = [_worst_first("class", metric, split, part["classes"])]
    rankings += [_worst_first("silo", "score", *pair) for pair in silos[:1]]
    names, cells = list(map(display_text, part["classes"])), part.get("confusion", ())
    sizes = [about["examples"] for about in part["classes"].values()]
    wrong = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    mistakes = [[names[i], names[j], f"{n:,}", percent(n / sizes[i])] for i, j, n in wrong[:_WORST]]
    header = ["true class", "taken for", "examples", "of the true class"]
    return {
        "users": Table(["users", *_USERS.values()], users, "Each user's score on its examples."),
        "rankings": rankings,
        "classes": list(zip(names, sizes, strict=True)),
        "counts": {(i, j): n for i, j, n in cells} if len(names) <= _MATRIX else {},
        "mistakes": Table(header, mistakes, "The commonest mistakes."),
        "roc": _roc(part, split) if "roc" in part else None,
    }


def _worst_first(kind: str, metric: str, split: str, scores: Json) -> tuple[Table, Table]:
    """Tabulates the worst classes or silos, and the rest."""
    scored = [(name, of["score"], of["examples"]) for name, of in scores.items() if of["examples"]]
    scored.sort(key=lambda row: (row[1], -row[2]))
    rows = [[name, percent(score), f"{size:,}"] for name, score, size in scored[:_LISTED]]
    caption = f"Each {kind}'s {metric} on the {SPLIT_NAMES[split]} data, worst first."
    if unscored := len(scores) - len(scored):
        caption += f" Of the {len(scores):,}, {unscored:,} have no example here."
    cut = f"These end at the worst {_LISTED:,}; summary.json has all." if scored[_LISTED:] else ""
    header = [kind, metric, "examples"]
    return Table(header, rows[:_WORST], caption), Table(header, rows[_WORST:], cut)


def _roc(part: Json, split: str) -> tuple["Panel", Table]:
    """Draws the rarer class's ROC curve, and tabulates the sensitivities of both."""
    sizes, roc = {name: about["examples"] for name, about in part["classes"].items()}, part["roc"]
    names = sorted(sizes, key=sizes.__getitem__, reverse=True)[::-1]
    title = f"Sensitivity to {display_text(names[0])} (%), on the {SPLIT_NAMES[split]} data"
    points = [(0, 0), *enumerate(100 * share for share in roc[names[0]]["curve"])]
    panel = _panel(title, "100 \N{MINUS SIGN} specificity (%)", points, 100, None)
    rows = [
        [name, f"{sizes[name]:,}", *(percent(roc[name][f"sensitivity_at_{s}"]) for s in (90, 95))]
        for name in names
    ]
    header = ["positive class", "examples", "at 90% specificity", "at 95% specificity"]
    return panel, Table(header, rows, "Sensitivity, with the threshold set on the same examples.")


class Panel(NamedTuple):
    """Holds one curve, in the view box's coordinates. A tick is a place and its label."""

    title: str
    x_label: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    kept: float | None


def panels(metrics: Sequence[Json], score: str, kept_round: int | None = None) -> list[Panel]:
    """Lays out a curve for each metric in the rows of metrics.jsonl, with `kept_round` marked.

    Every member of a sweep gets these, and Matplotlib would take longer over them than it trains.
    """
    rows = [row | row["unprotected"] | row["unprotected"].get("val", {}) for row in metrics]
    titles = {
        score: f"Validation {SCORE_NAMES[score]} *",
        "train_loss": "Training loss *",
        "epsilon": "Epsilon spent",
        "clip": "Clip bound",
        "clipped_share": "Share of users clipped *",
        "cohort_size": "Users in the round *",
    }
    curves = []
    for key, title in titles.items():
        if points := [(r["round"], r[key]) for r in rows if isinstance(r.get(key), int | float)]:
            curves.append(_panel(title, "Round", points, len(rows), kept_round))
    return curves


def _panel(
    title: str, x_label: str, points: Sequence[tuple[float, float]], end: int, kept: int | None
) -> Panel:
    values = [value for _, value in points]
    x, x_ticks = _axis(0, end, _LEFT, _RIGHT, least_step=1)
    whole = all(isinstance(value, int) for value in values)
    y, y_ticks = _axis(min(values), max(values), _BOTTOM, _TOP, least_step=whole)
    thinned = [*points[: -1 : math.ceil(len(points) / _MAX_POINTS)], points[-1]]
    placed = [(x(along), y(value)) for along, value in thinned]
    return Panel(title, x_label, placed, x_ticks, y_ticks, kept and x(kept))


def _axis(
    low: float, high: float, start: int, end: int, least_step: float = 0
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Returns a function that places a value between `start` and `end`, and up to seven ticks."""
    if high - low <= 1e-3 * abs(high):  # A constant stands in the middle.
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if high else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = max(least_step, next(f * power for f in (1, 2, 5, 10) if high - low <= 5.01 * f * power))
    first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)

    def place(value: float) -> float:
        return round(start + (end - start) * (value / step - first) / (last - first), 1)

    ticks = (n * step for n in range(first, last + 1))
    return place, [(place(t), f"{t:,.0f}" if 1e3 <= t < 1e7 else f"{t:.5g}") for t in ticks]
