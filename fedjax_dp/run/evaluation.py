"""Scores a split, batch by batch: in all, by class and by user. All scores are fractions.

The multi-label metrics are those of the paper's Tables 1 and 2. Memory follows the examples and
their positive labels, never examples x classes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fedjax_dp.aliases import Json, Params
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine.forward import Forward
from fedjax_dp.errors import InputError

_Numbers = float | np.ndarray
# Each call goes through the same (logits [n, K], labels [n] or [n, K]) again.
Batches = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]

# Keras's 200 thresholds, which the FLAIR benchmark uses. The outer two lie just outside [0, 1].
_THRESHOLDS = np.concatenate([[-1e-7], np.arange(1, 199) / 199, [1 + 1e-7]])
_MOST_KEPT = 2**26  # Logits. Exact AP and AUROC read them twice, and more are computed twice.
_BLOCK = 2**20  # So many logits are ranked at once.


class Scores(NamedTuple):
    """Holds a split's `metrics`, and the scores by class and by example behind them.

    Attributes:
        of_classes, class_sizes: [K], each class's recall or AP (NaN if it has none), and examples.
        of_examples: [N], as `example_scores` gives them.
        confusion: [cells, 3], the (true class, predicted class, count) that occur. One label only.
        roc: [2, 101], each of two classes' sensitivity at 0%, 1%, ... of false positives.
    """

    metrics: dict[str, float]
    of_classes: np.ndarray
    class_sizes: np.ndarray
    of_examples: np.ndarray
    confusion: np.ndarray | None = None
    roc: np.ndarray | None = None


def check_score(score: str, dataset: Dataset) -> None:
    """Refuses a value of the setting `score` that this data cannot give."""
    if score != "auto" and dataset.multi_label:
        raise InputError(f"score={score} is for one label each. Unset it: macro AP then chooses.")
    val = dataset.splits.get("val")
    if score == "auroc" and val and len(np.unique(val.y[val.rows])) < 2:
        raise InputError(
            "score=auroc needs two classes in the validation data, which has one. Hold out more "
            "users with data.val_clients."
        )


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
        is_cheap = len(data.x.shape) == 2  # A head's logits are as quickly computed again.
        scores = single_label(kept(batches, 4 * _BLOCK if is_cheap else _MOST_KEPT))
    else:
        scores = multi_label(kept(batches, _MOST_KEPT), by_example)
    return scores._replace(of_examples=scores.of_examples[np.argsort(order)])


def kept(batches: Batches, most: int = _MOST_KEPT) -> Batches:
    """Keeps the batches for a second pass, unless they turn out to have over `most` logits."""
    stored: list[tuple[np.ndarray, np.ndarray]] = []

    def storing() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        so_far, size = [], 0
        for logits, y in batches():
            so_far.append((logits, y))
            size += logits.size
            if size > most:
                so_far.clear()
            yield logits, y
        stored.extend(so_far)

    return lambda: stored or storing()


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
    if scores.roc is not None:
        parts["roc"] = {
            name: {"sensitivity_at_90": curve[10], "sensitivity_at_95": curve[5], "curve": curve}
            for name, curve in zip(class_names, scores.roc.tolist(), strict=True)
        }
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
    """Computes the single-label metrics. Averages over classes leave out those with no example.

    `commonest_share` is the accuracy of always naming the commonest class.
    """
    parts, margins = [], []
    for logits, y in batches():
        own = _log_softmax(logits)[np.arange(len(y)), y]
        parts.append((y, logits.argmax(axis=1), own))
        if logits.shape[1] == 2:
            margins.append(logits[:, 1] - logits[:, 0])
    y, predicted, own = map(np.concatenate, zip(*parts, strict=True))
    correct = ((predicted == y) & ~np.isnan(own)).astype(float)
    sizes, hits = (np.bincount(y, weights, logits.shape[1]) for weights in (None, correct))
    cells, counts = np.unique(y.astype(np.int64) * len(sizes) + predicted, return_counts=True)
    confusion = np.column_stack([*np.divmod(cells, len(sizes)), counts])
    recalls = np.where(sizes > 0, _ratio(hits, sizes), np.nan)
    metrics: Json = {
        "accuracy": float(correct.mean()),
        "balanced_accuracy": _mean(recalls[sizes > 0]),
        "auroc": _auroc(batches, y, own, sizes) if sizes.max() < len(y) else None,
        "commonest_share": float(sizes.max() / len(y)),
        "loss": float(-own.mean(dtype=np.float64)),
    }
    roc = None
    if margins and sizes.all():
        margin = np.concatenate(margins)
        first, second = margin[y == 0], margin[y == 1]
        roc = np.stack([_sensitivities(-first, -second), _sensitivities(second, first)])
    return Scores(metrics, recalls, sizes, correct, confusion, roc)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """Gives log-probabilities [n, K]. Summing the others apart keeps sure answers from tying."""
    top = np.arange(len(logits)), logits.argmax(axis=1)
    with np.errstate(invalid="ignore"):  # An infinite logit gives NaN, which counts as wrong.
        shifted = logits - logits[top][:, None]
    others = np.exp(shifted)
    others[top] = 0
    shifted -= np.log1p(others.sum(axis=1, keepdims=True))
    return shifted


def _auroc(batches: Batches, y: np.ndarray, own: np.ndarray, sizes: np.ndarray) -> float:
    """Averages each class's chance of ranking an example of its own above another's. A tie is half.

    Args:
        batches: the same again.
        y, own: [N], each example's class, and the log-probability that it got for that class.
        sizes: [K], each class's examples.
    """
    own = np.where(np.isnan(own), -np.inf, own)
    positives = np.split(own[np.lexsort((own, y))], sizes.cumsum()[:-1])
    present, half_wins = np.flatnonzero(sizes), np.zeros(len(sizes))
    for logits, labels in _blocks(batches):
        columns = _log_softmax(logits).T.copy()
        columns[labels, np.arange(len(labels))] = np.inf  # No rival of its own class.
        columns.sort(axis=1)
        for k in present:
            below = columns[k].searchsorted(positives[k], "left")
            not_above = columns[k].searchsorted(positives[k], "right")
            half_wins[k] += (below + not_above).sum()
    return _mean(half_wins[present] / (2 * sizes * (len(y) - sizes))[present])


def _blocks(batches: Batches) -> Iterator[tuple[np.ndarray, ...]]:
    """Joins batches up to `_BLOCK` logits, since each costs a search for every example."""
    waiting: list[tuple[np.ndarray, np.ndarray]] = []
    size = 0
    for logits, y in batches():
        if size >= _BLOCK:
            yield tuple(map(np.concatenate, zip(*waiting, strict=True)))
            waiting, size = [], 0
        waiting.append((logits, y))
        size += logits.size
    yield tuple(map(np.concatenate, zip(*waiting, strict=True)))


def _sensitivities(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Gives the most positives [101] that a threshold finds with 0%, 1%, ... of false positives."""
    from_the_top = np.append(np.sort(negatives)[::-1], -np.inf)
    thresholds = from_the_top[np.arange(101) * len(negatives) // 100]
    ranked = np.sort(positives[~np.isnan(positives)])
    return (len(ranked) - ranked.searchsorted(thresholds, "right")) / len(positives)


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
