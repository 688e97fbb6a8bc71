"""Intervals, figures and pages, from outputs that no network had to compute."""

import dataclasses
import json

import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn import metrics as sk

from input_pipeline.index import Files, Split
from resnet_jax import cli
from resnet_jax.inference import intervals, plots
from resnet_jax.inference.evaluate import evaluate
from resnet_jax.inference.page import evaluation_document
from resnet_jax.storage.own_reports import table_like
from resnet_jax.training.metrics import score


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 300)


@pytest.fixture
def scored(narrow, tmp_path):
    def scored(task, true, outputs, groups=None):
        names = tuple(f"c{n}" for n in range(outputs.shape[1]))
        trained = dataclasses.replace(narrow, classes=names, class_names=names, task=task)
        files = Files(tmp_path, [f"{n}.png" for n in range(len(true))])
        return evaluate(trained, Split(files, true, groups=groups), np.float32(outputs), "these")

    return scored


def noisy(count, classes, present=None):
    rng = np.random.default_rng(0)
    true = rng.integers(present or classes, size=count)
    return true, (rng.normal(size=(count, classes)) + 2 * np.eye(classes)[true]).round(1)


def test_an_interval_is_as_wide_as_theory_says_and_copies_in_a_group_do_not_narrow_it(scored):
    true, logits = noisy(200, 3)
    hits = int((logits.argmax(1) == true).sum())
    wilson = scipy.stats.binomtest(hits, 200).proportion_ci(method="wilson")
    copies = np.repeat(np.arange(200), 9)
    for found in (
        scored("classes", true, logits),
        scored("classes", true[copies], logits[copies], copies),
    ):
        assert found.intervals.bounds["top1"] == pytest.approx(wilson, abs=0.012)
    low, high = scored("classes", true[copies], logits[copies]).intervals.bounds["top1"]
    assert high - low == pytest.approx((wilson.high - wilson.low) / 3, rel=0.15)
    assert scored("classes", true, logits, np.zeros(200, int)).intervals.bounds == {}

    errors = np.abs(logits[:, :1])
    bounds = scored("regression", np.zeros((200, 1), "f4"), logits[:, :1]).intervals.bounds["mae"]
    assert bounds == pytest.approx(
        errors.mean() + np.array([-1.96, 1.96]) * errors.std() / 200**0.5, abs=0.03
    )


def test_few_groups_get_students_interval(scored):
    errors = np.array([10, 11, 13], "f4")
    found = scored("regression", np.zeros((3, 1), "f4"), errors[:, None], np.arange(3))
    student = scipy.stats.t.interval(0.95, 2, errors.mean(), scipy.stats.sem(errors))
    assert found.intervals.bounds["mae"] == pytest.approx(student, abs=0.4)


def test_three_of_three_in_a_rare_class_leave_doubt(scored):
    true = np.repeat([0, 1], [300, 3])
    bounds = scored("classes", true, np.eye(2)[true]).intervals.bounds
    rare = scipy.stats.binomtest(3, 3).proportion_ci(method="wilson").low
    assert bounds["balanced_accuracy"] == pytest.approx(((1 + rare) / 2, 1), abs=1e-3)
    missed = scored("classes", true, np.eye(2)[0 * true]).intervals.bounds
    assert missed["balanced_accuracy"][1] == pytest.approx(1 - rare / 2, abs=1e-3)


def test_a_rare_class_in_one_group_leaves_as_much_doubt_as_its_images(scored):
    true = np.repeat([0, 1], [70, 5])
    logits = np.eye(2)[np.repeat([0, 1], [71, 4])]
    bounds = scored("classes", true, logits, np.arange(75) // 5).intervals.bounds
    assert max(bounds["macro_f1"][0], bounds["auc"][0]) < 0.85


def test_a_resample_is_scored_as_its_images_would_be():
    true, logits = noisy(60, 2)
    weights = np.random.default_rng(1).integers(3, size=60)
    drawn = np.repeat(np.arange(60), weights)
    for task, labels in (
        ("classes", true),
        ("multilabel", np.eye(2)[true]),
        ("regression", logits[::-1]),
    ):
        predicted = score(task, labels, logits).predicted
        found = intervals._statistic(task, labels, logits, predicted)(weights.astype(float))
        expected = score(task, labels[drawn], logits[drawn]).overall
        assert found == pytest.approx({name: expected[name] for name in found})


def test_the_curves_are_scikit_learns():
    true, logits = noisy(300, 2)
    ranking = score("multilabel", np.eye(2)[true], logits).rankings[1]
    across = np.random.default_rng(0).random(200)
    expected = sk.roc_curve(true, logits[:, 1])[:2]
    np.testing.assert_allclose(np.interp(across, *plots.roc(ranking)), np.interp(across, *expected))
    recall, precision = plots.precision_recall(ranking)
    assert np.trapezoid(precision, recall) == pytest.approx(
        sk.average_precision_score(true, logits[:, 1])
    )


@pytest.mark.parametrize(("classes", "present"), [(2, 2), (5, 5), (6, 2), (300, 300)])
def test_the_record_and_the_page_of_few_classes_and_of_many(scored, classes, present):
    true, logits = noisy(600, classes, present)
    record, predicted = scored("classes", true, logits), logits.argmax(1)
    fields, document = record.as_dict(), evaluation_document(record, "w")
    expected = sk.confusion_matrix(true, predicted, labels=range(classes))
    assert fields["confusion"] == expected.tolist()
    losses = -scipy.special.log_softmax(logits, axis=1)[range(600), true]
    assert fields["loss"] == pytest.approx(losses.mean())
    assert fields["mistakes"][0]["file"] == f"{losses.argmax()}.png"
    assert all(m["true"] != m["predicted"] for m in fields["mistakes"])
    assert ("top-5" in repr(document)) == (classes > 5)

    (matrix,) = document.matrices
    assert len(matrix.rows) == min(present, 24)
    assert max(len(figure.series) for figure in document.figures) <= 8
    for name, counts in zip(matrix.rows, matrix.counts, strict=True):
        row = expected[int(name[1:])]
        shown = dict(zip(matrix.columns, counts, strict=True))
        assert sum(counts) == row.sum()
        assert all(row[int(c[1:])] == n for c, n in shown.items() if c != "any other")


def test_several_labels_and_several_targets(scored):
    record = scored(
        "multilabel", np.float32([[1, 0], [1, 1], [0, 0]]), np.array([[3, -3], [-1, 2], [5, 5]])
    )
    assert [(m.name, m.true, m.predicted) for m in record.mistakes] == [
        ("2.png", "", "c0; c1"),
        ("1.png", "c0; c1", "c1"),
    ]
    true = np.float32([[0.1, 1000], [0.2, 2000], [0.3, 3000]])
    record = scored("regression", true, true + np.array([[0, 100], [0.5, 100], [0, 0]]))
    worst = {"file": "1.png", "target": "c0", "true": 0.2, "predicted": 0.7, "error": 0.5}
    assert json.loads(cli.to_json(record.as_dict()))["mistakes"][0] == pytest.approx(worst)
    assert len(evaluation_document(record, "w").figures) == 4


@pytest.mark.parametrize("task", ["classes", "multilabel", "regression"])
@pytest.mark.parametrize("count", [1, 9])
def test_every_table_is_known_as_ours_and_one_image_is_enough(scored, tmp_path, task, count):
    true, logits = noisy(count, 2)
    record = scored(task, true if task == "classes" else np.eye(2, dtype="f4")[true], -logits)
    document = evaluation_document(record, "w")
    assert "nan" not in " ".join(document.verdicts)
    for table in (*document.tables, *document.matrices):
        (tmp_path / "table.csv").write_bytes(table.as_csv().encode())
        assert table_like()(tmp_path / "table.csv"), table.key
