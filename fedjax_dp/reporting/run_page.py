"""What the page of one run shows: its guarantee, its scores, who is served badly, and curves."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedjax_dp.aliases import Json
from fedjax_dp.errors import some
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy.composition import best_guess
from fedjax_dp.reporting.labels import display_text, percent
from fedjax_dp.reporting.results import SPLIT_NAMES
from fedjax_dp.reporting.tables import Table
from fedjax_dp.storage.runs import DERIVED, SavedRun, non_default

_MAX_SILOS = 30
_WORST, _LISTED = 10, 1000  # Classes that are in view, and that are on the page at all.
_MATRIX = 20  # The most columns of classes. With more classes than that, half as many rows.
_USERS = {"worst": "worst", "p10": "10th percentile", "median": "median", "p90": "90th percentile"}
_MAX_POINTS = 500  # A curve with more points than this is thinned.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 300, 10, 150  # The plot's edges, in a view box of 320 x 190.


def content(run: SavedRun) -> Json:
    """Gathers what templates/run.html shows. Without a summary, that is the curves and settings."""
    summary, metrics = run.summary, run.metrics()
    claim = run.guarantee if summary else None
    kept = _kept_round_note(summary, claim.rounds, len(metrics)) if claim else ""
    changed = [pair for pair in non_default(run.settings).items() if pair[1] not in (None, DERIVED)]
    caption = "Those that differ from the defaults, without the seed."
    return {
        "title": f"Run {run.path.name}",
        "claim": claim,
        "meaning": claim and claim.in_plain_words(best_guess(claim)),
        "kept": kept,
        "breakdown": summary and breakdown(summary),
        "tables": claim and _summary_tables(summary, claim),
        "diverged": run.diverged,
        "panels": panels(metrics, summary["kept_round"] if kept else None),
        "settings": Table(["key", ""], changed, caption),
    }


def _kept_round_note(summary: Json, planned: int, trained: int) -> str:
    """Says which round the model is from, unless that is the last one that was planned."""
    if (kept := summary["kept_round"] or planned) == planned:
        return ""
    stopped = f" Training stopped after round {trained:,}." if trained < planned else ""
    return (
        f"The model is that of round {kept:,} of {planned:,}, chosen on validation data.{stopped} "
        "The guarantee is that of all the planned rounds."
    )


def _summary_tables(summary: Json, claim: Guarantee) -> dict[str, Table]:
    sent, speed = summary["communication"], summary["throughput"]
    keys = ["name", "sampling", "cohort_size", "rounds", "noise_multiplier"]
    if len(claim.stages) > 1:
        keys.append("share")
    stages = [[stage[key] for key in keys] for stage in claim.stages]
    splits = [split for split in ("val", "test") if split in summary]
    scores = []
    for name in dict.fromkeys(name for split in splits for name in summary[split]):
        values = [summary[split].get(name) for split in splits]
        is_share = name not in ("loss", "labels_without_positives")
        scores.append([name, *(map(percent, values) if is_share else values)])
    costs = [
        ["trained parameters", f"{summary['parameters']['trainable']:,}"],
        ["the most bytes that a user sends in a round", f"{sent['upload_bytes']:,}"],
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
    personal = []
    if scored := summary.get("personalized"):
        personal = [[f"{scored['users']:,}", percent(scored["before"]), percent(scored["after"])]]
    tuned = (
        "Held-out users' scores before and after each fine-tunes on a share of its own examples. "
        "These too are outside the guarantee."
    )
    timed = "Throughput is that of the last stage, without scoring and saving."
    return {
        "stages": Table(keys, stages, claim.one_line),
        "silos": _silos(summary["breakdown"]),
        "scores": Table(["", *splits], scores, "These are outside the guarantee."),
        "personalized": Table(["users", "before", "after"], personal, tuned),
        "cost": Table(["", ""], costs, timed),
    }


def _silos(breakdowns: Json) -> Table:
    """Tabulates each silo's score on the test data, or else the validation data, worst first."""
    split = next((s for s in SPLIT_NAMES if breakdowns.get(s, {}).get("silos")), None)
    if split is None:
        return Table([], [])
    silos = breakdowns[split]["silos"]
    names = sorted(silos, key=lambda name: (silos[name]["score"] is None, silos[name]["score"]))
    rows = [[n, percent(silos[n]["score"]), f"{silos[n]['examples']:,}"] for n in names]
    caption = f"Each silo's score on its own {SPLIT_NAMES[split]} data, worst first."
    if len(rows) > _MAX_SILOS:
        caption += f" These are {_MAX_SILOS} of {len(rows):,}; summary.json has all."
    caption += " These are outside the guarantee."
    return Table(["silo", "score", "examples"], rows[:_MAX_SILOS], caption)


class Matrix(NamedTuple):
    """Holds a confusion matrix. A row is a true class, with each count and its share of the row."""

    columns: list[str]
    rows: list[tuple[str, list[tuple[int, float]]]]
    caption: str


class Breakdown(NamedTuple):
    """Holds the parts of the page's breakdown. A part that the run does not have is None."""

    gist: str
    users: Table | None
    worst: Table
    others: Table | None
    matrix: Matrix | None
    mistakes: Table | None


class _Class(NamedTuple):
    index_: int
    name: str
    score: float
    examples: int


def breakdown(summary: Json) -> Breakdown | None:
    """Breaks down the test data's classes, or else the validation data's, and the users of both."""
    parts = {s: summary["breakdown"][s] for s in SPLIT_NAMES if s in summary["breakdown"]}
    if not parts:
        return None
    split, part = next(iter(parts.items()))
    metric = "AP" if "macro_ap" in summary[split] else "recall"
    users = {SPLIT_NAMES[name]: s["users"] for name, s in parts.items() if "users" in s}
    names = [display_text(name) for name in part["classes"]]
    classes = [
        _Class(index, names[index], about["score"], about["examples"])
        for index, about in enumerate(part["classes"].values())
        if about["score"] is not None
    ]
    classes.sort(key=lambda c: (c.score, -c.examples))
    rows = [[c.name, percent(c.score), f"{c.examples:,}"] for c in classes[:_LISTED]]
    header, cells = ["class", metric, "examples"], part.get("confusion")
    caption = f"The classes in the {SPLIT_NAMES[split]} data, worst first."
    if unscored := len(names) - len(classes):
        caption += f" Of the {len(names):,}, {unscored:,} have no example here."
    cut = f"These end at the worst {_LISTED:,}; summary.json has all."
    return Breakdown(
        _gist(classes, next(iter(users.values()), None), metric),
        _users(users) if users else None,
        Table(header, rows[:_WORST], caption),
        Table(header, rows[_WORST:], cut if classes[_LISTED:] else "") if rows[_WORST:] else None,
        _matrix(cells, classes, names) if cells else None,
        _mistakes(cells, classes, names) if cells and len(names) > _MATRIX else None,
    )


def _gist(classes: Sequence[_Class], users: Json | None, metric: str) -> str:
    sentences = []
    if classes:
        worst, median = classes[0], classes[(len(classes) - 1) // 2]
        sentences.append(
            f"The worst class is {worst.name}, with {percent(worst.score)} {metric} on "
            f"{worst.examples:,} example{'' if worst.examples == 1 else 's'}; the median class has "
            f"{percent(median.score)}."
        )
    if users and users["worst"] is not None:
        sentences.append(
            f"The worst of {users['count']:,} users scores {percent(users['worst'])}, and the "
            f"median user {percent(users['median'])}."
        )
    return " ".join(sentences)


def _users(by_split: dict[str, Json]) -> Table:
    rows = [
        [f"{users['count']:,} for {split}", *(percent(users[key]) for key in _USERS)]
        for split, users in by_split.items()
    ]
    return Table(["users", *_USERS.values()], rows, "Each user's score on its own examples.")


def _matrix(cells: Sequence[Sequence[int]], classes: Sequence[_Class], names: list[str]) -> Matrix:
    """Shows a small matrix whole, and of a large one the worst classes and their confusions."""
    counts = {(true, predicted): count for true, predicted, count in cells}
    caption = "Examples by true class (rows) and predicted class (columns), shaded by row."
    shown, columns = sorted(classes), list(range(len(names)))
    if len(names) > _MATRIX:
        shown = list(classes[: _MATRIX // 2])
        columns, taken_for = [c.index_ for c in shown], collections.Counter[int]()
        for (true, predicted), count in counts.items():
            if true in columns and predicted not in columns:
                taken_for[predicted] += count
        columns += [index for index, _ in taken_for.most_common(_MATRIX - len(columns))]
        caption += f" These are the worst {len(shown)} classes, and what they are most taken for."
    header, rows = [names[index] for index in columns], []
    if len(columns) < len(names):
        header.append("(any other)")
    for actual in shown:
        row = [counts.get((actual.index_, column), 0) for column in columns]
        row = [*row, actual.examples - sum(row)][: len(header)]
        rows.append((actual.name, [(count, count / actual.examples) for count in row]))
    return Matrix(header, rows, caption)


def _mistakes(cells: Sequence[Sequence[int]], classes: Sequence[_Class], names: list[str]) -> Table:
    sizes = {c.index_: c.examples for c in classes}
    wrong = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    rows = [
        [names[true], names[predicted], f"{count:,}", percent(count / sizes[true])]
        for true, predicted, count in wrong[:_WORST]
    ]
    header = ["true class", "taken for", "examples", "of the true class"]
    return Table(header, rows, "The commonest mistakes among all classes.")


class Panel(NamedTuple):
    """Holds one curve, in the view box's coordinates. A tick is a place and its label."""

    title: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    kept: float | None


def panels(metrics: Sequence[Json], kept_round: int | None = None) -> list[Panel]:
    """Lays out a curve for each metric in the rows of metrics.jsonl, with `kept_round` marked.

    Every member of a sweep gets these, and Matplotlib would take longer over them than it trains.
    """
    if not metrics:
        return []
    rows = [row | row["unprotected"] | row["unprotected"].get("val", {}) for row in metrics]
    terms = Guarantee.from_row(rows[0]).tags
    titles = {
        "accuracy": "Validation accuracy *",
        "macro_ap": "Validation macro AP *",
        "train_loss": "Training loss *",
        "epsilon": f"Epsilon spent ({terms})",
        "clip": "Clip bound",
        "clipped_share": "Share of users clipped *",
        "cohort_size": "Users in the round *",
    }
    x, x_ticks = _axis(0, rows[-1]["round"], _LEFT, _RIGHT, least_step=1)
    curves = []
    for key, title in titles.items():
        if points := [(r["round"], r[key]) for r in rows if isinstance(r.get(key), int | float)]:
            values = [value for _, value in points]
            y, y_ticks = _axis(min(values), max(values), _BOTTOM, _TOP, key == "cohort_size")
            thinned = [*points[: -1 : math.ceil(len(points) / _MAX_POINTS)], points[-1]]
            placed = [(x(done), y(value)) for done, value in thinned]
            curves.append(Panel(title, placed, x_ticks, y_ticks, kept_round and x(kept_round)))
    return curves


def _axis(
    low: float, high: float, start: int, end: int, least_step: float = 0
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Returns a function that places a value between `start` and `end`, and up to six ticks."""
    if high - low <= 1e-3 * abs(high):  # A constant stands in the middle.
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if high else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = max(least_step, next(f * power for f in (1, 2, 5, 10) if high - low <= 4.01 * f * power))
    first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)

    def place(value: float) -> float:
        return round(start + (end - start) * (value / step - first) / (last - first), 1)

    ticks = (n * step for n in range(first, last + 1))
    return place, [(place(t), f"{t:,.0f}" if 1e3 <= t < 1e7 else f"{t:.5g}") for t in ticks]
