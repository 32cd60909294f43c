"""Accuracy, and the multi-label metrics of the paper's Tables 1 and 2. All are fractions."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from fedjax_dp.aliases import Params
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine.forward import Forward

_Numbers = float | np.ndarray

# Keras's 200 thresholds, which the FLAIR benchmark uses. The outer two lie just outside [0, 1].
_THRESHOLDS = np.concatenate([[-1e-7], np.arange(1, 199) / 199, [1 + 1e-7]])


def evaluate(forward: Forward, params: Params, data: ClientData) -> dict[str, float]:
    """Scores all examples of `data` together, whoever owns them."""
    rows = np.sort(data.rows)
    logits = np.concatenate(list(forward(params, data.x, rows)))
    y = data.y[rows]
    return multi_label_metrics(logits, y) if y.ndim == 2 else single_label_metrics(logits, y)


def single_label_metrics(logits: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Logits [N, K] and class indices [N]."""
    losses = special.logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
    correct = (logits.argmax(axis=1) == y) & ~np.isnan(logits).any(axis=1)
    return {"accuracy": float(correct.mean()), "loss": float(losses.mean(dtype=np.float64))}


def multi_label_metrics(logits: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Logits and 0/1 labels, both [N, K].

    A label with no positive example has no recall and no AP, so macro averages leave it out. The
    exception is `macro_ap_200`, where it counts as 0, as it does in the paper's figures.
    """
    positive, predicted = y.astype(bool), logits > 0
    hits = (positive & predicted).sum(axis=0)
    guesses, truths = predicted.sum(axis=0), positive.sum(axis=0)
    scored = np.flatnonzero(truths)
    columns = list(zip(logits.T, positive.T, strict=True))
    histograms = np.array([_histogram(*column) for column in columns])
    metrics = {}
    for average, precision, recall in (
        ("macro", _mean(_ratio(hits, guesses)[scored]), _mean(_ratio(hits, truths)[scored])),
        ("micro", _ratio(hits.sum(), guesses.sum()), _ratio(hits.sum(), truths.sum())),
    ):
        metrics[f"{average}_precision"] = precision
        metrics[f"{average}_recall"] = recall
        metrics[f"{average}_f1"] = _ratio(2 * precision * recall, precision + recall)
    metrics |= {
        "macro_ap": _mean([average_precision(*columns[label]) for label in scored]),
        "micro_ap": average_precision(logits.ravel(), positive.ravel()),
        "macro_ap_200": _mean([_binned_average_precision(each) for each in histograms]),
        "micro_ap_200": _binned_average_precision(histograms.sum(axis=0)),
        "loss": _mean([np.logaddexp(0, np.where(p, -z, z)).mean() for z, p in columns]),
    }
    unscored = {"labels_without_positives": len(truths) - len(scored)}
    return {name: float(value) for name, value in metrics.items()} | unscored


def average_precision(scores: np.ndarray, positive: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all that score at least as high."""
    of_positives = np.sort(scores[positive])
    hits = len(of_positives) - np.searchsorted(of_positives, of_positives)
    guesses = len(scores) - np.searchsorted(np.sort(scores), of_positives)
    return _mean(hits / guesses)


def _histogram(logits: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """[2, 201]: how many positives, and how many examples, exceed exactly i thresholds."""
    bins = np.searchsorted(_THRESHOLDS, special.expit(logits))
    length = len(_THRESHOLDS) + 1
    return np.array([np.bincount(each, minlength=length) for each in (bins[positive], bins)])


def _binned_average_precision(histogram: np.ndarray) -> float:
    hits, guesses = histogram[:, ::-1].cumsum(axis=1)
    return float(_ratio((histogram[0, ::-1] * _ratio(hits, guesses)).sum(), hits[-1]))


def _ratio(numerator: _Numbers, denominator: _Numbers) -> np.ndarray:
    """0 where both are 0."""
    return numerator / np.where(denominator > 0, denominator, 1)


def _mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else 0.0
