"""Scores a split, batch by batch: in all, by class and by user. All scores are fractions.

The multi-label metrics are those of the paper's Tables 1 and 2. Memory follows the examples and
their positive labels, never examples x classes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fedjax_dp.aliases import Json, Params
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine.forward import Forward

_Numbers = float | np.ndarray
# Each call goes through the same (logits [n, K], labels [n] or [n, K]) again.
Batches = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]

# Keras's 200 thresholds, which the FLAIR benchmark uses. The outer two lie just outside [0, 1].
_THRESHOLDS = np.concatenate([[-1e-7], np.arange(1, 199) / 199, [1 + 1e-7]])
_MOST_KEPT = 2**26  # Logits. Exact AP reads them twice, and more than these are computed twice.


class Scores(NamedTuple):
    """Holds a split's `metrics`, and the scores by class and by example behind them.

    Attributes:
        of_classes, class_sizes: [K], each class's recall or AP (NaN if it has none), and examples.
        of_examples: [N], as `example_scores` gives them.
        confusion: [cells, 3], the (true class, predicted class, count) that occur. One label only.
    """

    metrics: dict[str, float]
    of_classes: np.ndarray
    class_sizes: np.ndarray
    of_examples: np.ndarray
    confusion: np.ndarray | None = None


def headline(metrics: dict[str, float]) -> tuple[str, float]:
    """Returns the name and the value of the metric by which models are compared."""
    name = "accuracy" if "accuracy" in metrics else "macro_ap"
    return name, metrics[name]


def evaluate(forward: Forward, params: Params, data: ClientData, by_example: bool = True) -> Scores:
    """Scores all examples of `data` together. `of_examples` is in the order of `data.rows`."""
    order = np.argsort(data.rows)
    rows = data.rows[order]

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        done = 0
        for logits in forward(params, data.x, rows):
            yield logits, data.y[rows[done : done + len(logits)]]
            done += len(logits)

    if len(data.y.shape) == 1:
        scores = single_label(batches)
    else:
        kept = list(batches()) if len(rows) * data.y.shape[1] <= _MOST_KEPT else None
        scores = multi_label(lambda: kept or batches(), by_example)
    return scores._replace(of_examples=scores.of_examples[np.argsort(order)])


def breakdown(scores: Scores, data: ClientData, class_names: Sequence[str]) -> Json:
    """Breaks the scores down by class, user and silo. The last two average their examples'."""
    classes = zip(class_names, scores.of_classes.tolist(), scores.class_sizes.tolist(), strict=True)
    parts: Json = {
        "examples": len(data.rows),
        "classes": {name: {"score": s if n else None, "examples": n} for name, s, n in classes},
    }
    if data.num_clients:
        of_users = np.add.reduceat(scores.of_examples, data.offsets[:-1]) / data.sizes
        levels = np.quantile(of_users, [0, 0.1, 0.5, 0.9]).tolist()
        names = "worst", "p10", "median", "p90"
        parts["users"] = {"count": data.num_clients} | dict(zip(names, levels, strict=True))
    if data.silos:
        silo = data.silos.of_rows[data.rows]
        sizes, sums = np.bincount(silo).tolist(), np.bincount(silo, scores.of_examples).tolist()
        parts["silos"] = {
            name: {"score": total / size, "examples": size}
            for name, total, size in zip(data.silos.names, sums, sizes, strict=False)
            if size
        }
    if scores.confusion is not None:
        parts["confusion"] = scores.confusion.tolist()
    return parts


def example_scores(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Scores each example [n]: 1 or 0 for one label, or else the AP of its labels' ranking."""
    if y.ndim == 1:
        return ((logits.argmax(axis=1) == y) & ~np.isnan(logits).any(axis=1)).astype(float)
    # Only the few positive labels need a rank: how many labels, or true ones, score as high.
    positive, precisions = y.astype(bool), np.zeros(len(y))
    examples, labels = np.nonzero(positive)
    for start in range(0, len(examples), len(y)):  # In parts no larger than the logits.
        rows, columns = examples[start : start + len(y)], labels[start : start + len(y)]
        as_high = logits[rows] >= logits[rows, columns][:, None]
        precision = _ratio((as_high & positive[rows]).sum(axis=1), as_high.sum(axis=1))
        precisions += np.bincount(rows, precision, len(y))
    precisions[np.isnan(logits).any(axis=1)] = 0
    return np.where(positive.any(axis=1), _ratio(precisions, positive.sum(axis=1)), 1)


def single_label(batches: Batches) -> Scores:
    parts = []
    for logits, y in batches():
        losses = special.logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
        parts.append((y, logits.argmax(axis=1), example_scores(logits, y), losses))
    y, predicted, correct, losses = map(np.concatenate, zip(*parts, strict=True))
    sizes, hits = (np.bincount(y, weights, logits.shape[1]) for weights in (None, correct))
    cells, counts = np.unique(y.astype(np.int64) * len(sizes) + predicted, return_counts=True)
    confusion = np.column_stack([*np.divmod(cells, len(sizes)), counts])
    metrics = {"accuracy": float(correct.mean()), "loss": float(losses.mean(dtype=np.float64))}
    recalls = np.where(sizes > 0, _ratio(hits, sizes), np.nan)
    return Scores(metrics, recalls, sizes, correct, confusion)


def multi_label(batches: Batches, by_example: bool = True) -> Scores:
    """Computes the multi-label metrics. Macro averages leave out labels with no positives.

    Such a label has no recall and no AP. In `macro_ap_200` it counts as 0, as in the paper.
    Without `by_example`, which ranks every row's labels, the examples' scores are NaN.
    """
    counts: _Numbers = 0
    histograms: _Numbers = 0
    positives, of_examples, loss = [], [], 0.0
    for logits, y in batches():
        true, guessed = y.astype(bool), logits > 0
        counts += np.stack([true & guessed, guessed, true]).sum(axis=1)
        histograms += _histograms(logits, true)
        loss += np.logaddexp(0, np.where(true, -logits, logits)).sum(dtype=np.float64)
        positives.append((np.nonzero(true)[1], logits[true]))
        of_examples.append(example_scores(logits, y) if by_example else np.full(len(y), np.nan))
    (hits, guesses, truths), histograms = np.asarray(counts), np.asarray(histograms)
    labels, values = map(np.concatenate, zip(*positives, strict=True))
    of_labels = np.split(values[np.lexsort((values, labels))], truths.cumsum()[:-1])
    *precisions, micro_ap = _average_precisions(batches, [*of_labels, np.sort(values)])

    scored, of_classes, examples = truths > 0, np.array(precisions), np.concatenate(of_examples)
    metrics: Json = {}
    for average, precision, recall in (
        ("macro", _mean(_ratio(hits, guesses)[scored]), _mean(_ratio(hits, truths)[scored])),
        ("micro", _ratio(hits.sum(), guesses.sum()), _ratio(hits.sum(), truths.sum())),
    ):
        metrics[f"{average}_precision"] = precision
        metrics[f"{average}_recall"] = recall
        metrics[f"{average}_f1"] = _ratio(2 * precision * recall, precision + recall)
    metrics |= {
        "macro_ap": _mean(of_classes[scored]),
        "micro_ap": micro_ap,
        "macro_ap_200": _mean([_binned_average_precision(label) for label in histograms]),
        "micro_ap_200": _binned_average_precision(histograms.sum(axis=0)),
        "loss": loss / (len(examples) * len(truths)),
    }
    metrics = {name: float(value) for name, value in metrics.items()}
    metrics["labels_without_positives"] = int((~scored).sum())
    return Scores(metrics, np.where(scored, of_classes, np.nan), truths, examples)


def _average_precisions(batches: Batches, positives: list[np.ndarray]) -> list[float]:
    """Computes each AP: the mean, over positives, of the precision among all that score as high.

    `positives` has the sorted logits of each label's positive examples, and last those of all.
    """
    guesses = [np.zeros(len(values), np.int64) for values in positives]
    for logits, _ in batches():
        columns = [*np.sort(logits.T, axis=1), np.sort(logits, axis=None)]
        for total, column, values in zip(guesses, columns, positives, strict=True):
            total += len(column) - np.searchsorted(column, values)
    hits = (len(values) - np.searchsorted(values, values) for values in positives)
    return [_mean(right / total) for right, total in zip(hits, guesses, strict=True)]


def _histograms(logits: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Counts [K, 2, 201] how many positives, and how many examples, exceed exactly i thresholds."""
    labels, length = logits.shape[1], len(_THRESHOLDS) + 1
    bins = np.searchsorted(_THRESHOLDS, special.expit(logits)) + length * np.arange(labels)
    counts = [np.bincount(b, minlength=labels * length) for b in (bins[positive], bins.ravel())]
    return np.reshape(counts, (2, labels, length)).swapaxes(0, 1)


def _binned_average_precision(histogram: np.ndarray) -> float:
    hits, guesses = histogram[:, ::-1].cumsum(axis=1)
    return float(_ratio((histogram[0, ::-1] * _ratio(hits, guesses)).sum(), hits[-1]))


def _ratio(numerator: _Numbers, denominator: _Numbers) -> np.ndarray:
    """Divides, with 0 / 0 taken as 0."""
    return numerator / np.where(denominator > 0, denominator, 1)


def _mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else 0.0
