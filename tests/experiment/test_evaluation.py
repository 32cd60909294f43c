import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from fedjax_dp.experiment import evaluation


def test_single_label_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(200, 5)), rng.integers(5, size=200)
    assert evaluation.single_label_metrics(logits, y) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, logits.argmax(axis=1)),
            "loss": metrics.log_loss(y, special.softmax(logits, axis=1)),
        }
    )


@pytest.mark.parametrize("decimals", [0, 6])  # With and without tied scores.
def test_multi_label_metrics_match_scikit_learn(decimals):
    rng = np.random.default_rng(0)
    y = rng.random((300, 6)) < [0.5, 0.2, 0.1, 0.02, 0.3, 0]
    logits = (rng.normal(size=y.shape) + 2 * y - 1 - 9 * (np.arange(6) == 4)).round(decimals)
    found = evaluation.multi_label_metrics(logits, y.astype(np.uint8))

    binned = np.ceil(special.expit(logits) * 199)
    expected = {"labels_without_positives": 1}
    for average, labels in (("macro", slice(5)), ("micro", slice(6))):
        truth = y[:, labels]
        p, r, _, _ = metrics.precision_recall_fscore_support(
            truth, logits[:, labels] > 0, average=average, zero_division=0
        )
        ap, ap_200 = (
            metrics.average_precision_score(truth, scores[:, labels], average=average)
            for scores in (logits, binned)
        )
        values = {"precision": p, "recall": r, "f1": 2 * p * r / (p + r), "ap": ap}
        values["ap_200"] = ap_200 * truth.shape[1] / 6
        expected |= {f"{average}_{name}": value for name, value in values.items()}
    expected["loss"] = metrics.log_loss(y.ravel(), special.expit(logits).ravel())
    assert found == pytest.approx(expected)
