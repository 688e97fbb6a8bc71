import math
import tracemalloc

import numpy as np
import pytest
import scipy.special
from sklearn import metrics as sk

from resnet_jax.training import metrics
from resnet_jax.training.metrics import score

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


@pytest.fixture(autouse=True)
def _many_blocks(monkeypatch):
    monkeypatch.setattr(metrics, "_BLOCK_CELLS", 100)


def tied_logits(rng, count, outputs):
    """Each row comes several times, and has equal entries."""
    return rng.integers(-2, 3, (count // 4, outputs)).astype("f4")[
        rng.integers(count // 4, size=count)
    ]


def check_shared(found, labels, predicted, present, probabilities):
    macro = sk.precision_recall_fscore_support(labels, predicted, average="macro")[:3]
    names = ("precision", "recall", "f1")
    assert [found.overall[f"macro_{name}"] for name in names] == pytest.approx(macro)
    assert found.overall["top1"] == pytest.approx(sk.accuracy_score(labels, predicted))
    each = sk.precision_recall_fscore_support(labels, predicted, labels=range(present.shape[1]))
    np.testing.assert_allclose([found.each[name] for name in (*names, "images")], each)
    pairs = [(y, p) for y, p in zip(present.T, probabilities.T, strict=True) if y.any()]
    precisions = [sk.average_precision_score(*pair) for pair in pairs]
    assert found.overall["average_precision"] == pytest.approx(np.mean(precisions))
    aucs = [sk.roc_auc_score(y, p) for y, p in pairs if not y.all()]
    assert found.overall["auc"] == pytest.approx(np.mean(aucs))


@pytest.mark.parametrize(("classes", "present"), [(2, 2), (3, 3), (9, 9), (40, 3)])
def test_classes_with_ties_and_absent_classes(classes, present):
    rng = np.random.default_rng(classes)
    labels, logits = rng.integers(present, size=120), tied_logits(rng, 120, classes)
    found, predicted = score("classes", labels, logits), logits.argmax(1)
    probabilities = scipy.special.softmax(logits.astype(float), axis=1)
    check_shared(found, labels, predicted, np.eye(classes)[labels], probabilities)
    balanced = sk.balanced_accuracy_score(labels, predicted)
    assert found.overall["balanced_accuracy"] == pytest.approx(balanced)
    first_five = np.argsort(-logits, kind="stable")[:, :5]
    assert found.overall["top5"] == (first_five == labels[:, None]).any(1).mean()


def test_one_class_alone_has_no_auc():
    found = score("classes", np.ones(3, int), np.float32([[0, 1], [0, 2], [1, 0]])).overall
    assert (math.isnan(found["auc"]), found["balanced_accuracy"]) == (True, 2 / 3)


def test_labels_that_are_never_or_always_present():
    rng = np.random.default_rng(0)
    labels, logits = np.float32(rng.random((80, 5)) < [0, 0.1, 0.5, 1, 0]), tied_logits(rng, 80, 5)
    logits[:, 4] = -1
    found, predicted = score("multilabel", labels, logits), logits > 0
    check_shared(found, labels, predicted, labels, scipy.special.expit(logits))
    balanced = list(map(sk.balanced_accuracy_score, labels.T, predicted.T))
    assert found.overall["balanced_accuracy"] == pytest.approx(np.mean(balanced))


def test_regression_with_constant_targets():
    rng = np.random.default_rng(0)
    labels = np.float32(rng.normal(size=(50, 4)) * [1, 100, 0, 0] + [0, 1e5, 3, 3])
    values = labels + rng.normal(size=(50, 4)) * [1, 30, 1, 0]
    expected = {
        "mae": sk.mean_absolute_error,
        "rmse": sk.root_mean_squared_error,
        "r2": sk.r2_score,
    }
    assert score("regression", labels, values).overall == pytest.approx(
        {name: metric(labels.astype(float), values) for name, metric in expected.items()}
    )


def test_memory_does_not_grow_with_the_outputs(monkeypatch):
    monkeypatch.setattr(metrics, "_BLOCK_CELLS", 2**16)
    rng = np.random.default_rng(0)
    labels, logits = rng.integers(200, size=20_000), rng.random((20_000, 200), np.float32)
    tracemalloc.start()
    score("classes", labels, logits)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 3
