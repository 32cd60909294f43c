import tracemalloc

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from fedjax_dp.data.store import ClientData, Silos
from fedjax_dp.run import evaluation


def in_batches(logits, y):
    return lambda: zip(np.array_split(logits, 7), np.array_split(y, 7), strict=True)


@pytest.mark.parametrize("block", [2**20, 100])
@pytest.mark.parametrize("distinct", [200, 12])  # Without and with tied rows.
def test_single_label_metrics_match_scikit_learn(distinct, block, monkeypatch):
    monkeypatch.setattr(evaluation, "_BLOCK", block)
    rng = np.random.default_rng(0)
    logits = np.resize(rng.normal(size=(distinct, 5)), (200, 5))
    y = (logits + rng.gumbel(size=(200, 5))).argmax(axis=1)
    found = evaluation.single_label(in_batches(logits, y))
    predicted, probabilities = logits.argmax(axis=1), special.softmax(logits, axis=1)
    assert found.of_classes == pytest.approx(metrics.recall_score(y, predicted, average=None))
    confusion = np.zeros((5, 5))
    confusion[found.confusion[:, 0], found.confusion[:, 1]] = found.confusion[:, 2]
    np.testing.assert_array_equal(confusion, metrics.confusion_matrix(y, predicted))
    assert found.metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
            "auroc": metrics.roc_auc_score(y, probabilities, multi_class="ovr"),
            "commonest_share": np.bincount(y).max() / 200,
            "loss": metrics.log_loss(y, probabilities),
        }
    )


@pytest.mark.parametrize(("decimals", "offset"), [(0, 0), (4, 0), (2, 40)])  # Tied, and very sure.
def test_two_classes_get_scikit_learns_roc_curve(decimals, offset):
    rng = np.random.default_rng(0)
    y = (rng.random(1003) < 0.05).astype(int)
    margin = (rng.normal(size=1003) + 1.5 * y - offset).round(decimals)
    logits = np.c_[np.zeros(1003), margin].astype(np.float32)
    data = ClientData(logits, y, np.arange(1003), np.array([0, 1003]), None)
    scores = evaluation.evaluate(lambda params, x, rows: np.array_split(x[rows], 3), {}, data)
    assert scores.metrics["auroc"] == pytest.approx(metrics.roc_auc_score(y, margin))
    for name, truth, ranked in (("a", 1 - y, -margin), ("b", y, margin)):
        false, true, _ = metrics.roc_curve(truth, ranked, drop_intermediate=False)
        curve = [true[false <= level / 100].max() for level in range(101)]
        found = evaluation.breakdown(scores, data, "ab")["roc"][name]
        assert found["curve"] == pytest.approx(curve)
        assert (found["sensitivity_at_90"], found["sensitivity_at_95"]) == (curve[10], curve[5])


def test_absent_classes_are_left_out_and_nan_is_wrong():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(70, 4)), rng.choice([0, 3], 70)
    found, chances = evaluation.single_label(in_batches(logits, y)), special.softmax(logits, axis=1)
    areas = [metrics.roc_auc_score(y == k, chances[:, k]) for k in (0, 3)]
    recall = metrics.recall_score(y, logits.argmax(axis=1), labels=[0, 3], average="macro")
    assert found.metrics["auroc"] == pytest.approx(np.mean(areas))
    assert found.metrics["balanced_accuracy"] == pytest.approx(recall)
    assert evaluation.single_label(in_batches(logits, 0 * y)).metrics["auroc"] is None
    broken = evaluation.single_label(in_batches(np.full((70, 2), np.nan), y // 3))
    assert broken.metrics["accuracy"] == broken.metrics["auroc"] == broken.roc.max() == 0


def test_memory_does_not_grow_with_classes_times_rows(monkeypatch):
    monkeypatch.setattr(evaluation, "_BLOCK", 2**16)
    rng = np.random.default_rng(0)
    x, head = rng.normal(size=(20_000, 2)), rng.normal(size=(2, 400))  # 64 MB of logits.
    data = ClientData(x, rng.integers(5, size=20_000), np.arange(20_000), np.array([0]), None)
    tracemalloc.start()
    evaluation.evaluate(lambda _, x, rows: (x[r] @ head for r in np.split(rows, 200)), {}, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6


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
