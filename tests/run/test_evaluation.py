import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from fedjax_dp.data.store import ClientData, Silos
from fedjax_dp.run import evaluation


def in_batches(logits, y):
    return lambda: zip(np.array_split(logits, 7), np.array_split(y, 7), strict=True)


def test_single_label_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(200, 5)), rng.integers(5, size=200)
    found = evaluation.single_label(in_batches(logits, y))
    predicted = logits.argmax(axis=1)
    assert found.of_classes == pytest.approx(metrics.recall_score(y, predicted, average=None))
    confusion = np.zeros((5, 5))
    confusion[found.confusion[:, 0], found.confusion[:, 1]] = found.confusion[:, 2]
    np.testing.assert_array_equal(confusion, metrics.confusion_matrix(y, predicted))
    assert found.metrics == pytest.approx(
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
    found = evaluation.multi_label(in_batches(logits, y.astype(np.uint8)))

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
    assert found.metrics == pytest.approx(expected)
    by_label = metrics.average_precision_score(y[:, :5], logits[:, :5], average=None)
    assert found.of_classes == pytest.approx([*by_label, np.nan], nan_ok=True)
    by_example = metrics.label_ranking_average_precision_score(y, logits)
    assert found.of_examples.mean() == pytest.approx(by_example)


def test_logits_that_are_too_many_to_keep_are_computed_again(monkeypatch):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(50, 4)), (rng.random((50, 4)) < 0.3).astype(np.uint8)
    data, passes = ClientData(logits, y, rng.permutation(50), np.array([0, 20, 50]), None), []

    def forward(params, x, rows):
        passes.append(len(rows))
        return (x[part] for part in np.array_split(rows, 3))

    kept = evaluation.evaluate(forward, {}, data)
    monkeypatch.setattr(evaluation, "_MOST_KEPT", 100)
    assert evaluation.evaluate(forward, {}, data).metrics == kept.metrics and passes == [50] * 3
    users = np.split(data.rows, [20])
    own = [metrics.label_ranking_average_precision_score(y[rows], logits[rows]) for rows in users]
    found = evaluation.breakdown(kept, data, "abcd")["users"]
    assert (found["worst"], found["median"]) == pytest.approx((min(own), np.mean(own)))


def test_each_silo_has_the_accuracy_of_its_own_rows():
    rng = np.random.default_rng(0)
    logits, y, site = rng.normal(size=(90, 3)), rng.integers(3, size=90), rng.choice([0, 2], 90)
    silos, rows = Silos(["a", "empty", "c", "last"], site), rng.permutation(90)[:70]
    data = ClientData(logits, y, rows, np.array([0, 70]), None, silos=silos)
    scores = evaluation.evaluate(lambda params, x, rows: [x[rows]], {}, data)
    expected = {}
    for name, kept in (("a", rows[site[rows] == 0]), ("c", rows[site[rows] == 2])):
        score = metrics.accuracy_score(y[kept], logits[kept].argmax(axis=1))
        expected[name] = {"score": pytest.approx(score), "examples": len(kept)}
    assert evaluation.breakdown(scores, data, "xyz")["silos"] == expected
