"""The figures of an evaluation, which stay legible however many classes or examples it has."""

import numpy as np

from resnet_jax.inference.evaluation import Evaluation
from resnet_jax.report.document import COLOURS, Figure, Matrix, Series
from resnet_jax.text import shortened
from resnet_jax.training.metrics import Ranking

_MOST_CLASSES = 24
_MOST_ABSENT = 8
"""Of the classes that were predicted, but that the data lacks."""
_MOST_CURVES = 6
_MOST_TARGETS = 8
_MOST_POINTS = 2000
_GREY, _BLACK = "#b6bec7", "#1c2128"
_GRID = np.linspace(0, 1, 501)

Curve = tuple[np.ndarray, np.ndarray]


def confusion_matrix(record: Evaluation) -> Matrix:
    """Of many classes, those of the commonest confusions, each beside its partner."""
    true, predicted, _ = record.pairs()
    sizes, note = record.metrics.each["images"], "Shaded by the share of the true class."
    if (present := len(shown := np.flatnonzero(sizes).tolist())) > _MOST_CLASSES:
        pairs = np.stack([true, predicted], axis=1)[np.argsort(true == predicted, kind="stable")]
        shown = [n for n in dict.fromkeys(pairs.ravel().tolist()) if sizes[n]][:_MOST_CLASSES]
        note += f" These are the {len(shown)} most confused of {present:,} classes."
    absent = predicted[np.isin(true, shown) & (sizes[predicted] == 0)]
    shown += list(dict.fromkeys(absent.tolist()))[:_MOST_ABSENT]
    counts, names = record.confusion(shown), [record.names[n] for n in shown]
    others, rows = counts[:, -1].any(), np.flatnonzero(sizes[shown])
    return Matrix(
        "confusion",
        "Confusion matrix",
        "predicted class",
        "true class",
        [*names, "any other"] if others else names,
        [names[row] for row in rows],
        counts[rows, : None if others else -1].tolist(),
        note,
    )


def curves(record: Evaluation) -> list[Figure]:
    """Each class against the rest. Of many, the weakest, and the mean of all."""
    rankings, each = record.metrics.rankings, record.metrics.each
    if not (defined := np.flatnonzero(~np.isnan(each["auc"])).tolist()):
        return []
    shown, note = defined, ""
    if len(defined) > _MOST_CURVES:
        shown = sorted(defined, key=lambda n: each["average_precision"][n])[:_MOST_CURVES]
        note = f"The {len(shown)} of {len(defined):,} with the lowest average precision (AP)."
    figures = []
    for key, title, axes, curve, metric in (
        ("roc", "ROC", ("false positive rate", "true positive rate"), roc, "auc"),
        (
            "precision-recall",
            "Precision and recall",
            ("recall", "precision"),
            precision_recall,
            "average_precision",
        ),
    ):
        short, series = "AUC" if key == "roc" else "AP", []
        for n, colour in zip(shown, COLOURS, strict=False):
            name = f"{shortened(record.names[n], 20)}, {short} {each[metric][n]:.3f}"
            series.append(Series(name, "line", colour, *_thinned(curve(rankings[n]))))
        if note:
            mean = sum(np.interp(_GRID, *curve(rankings[n])) for n in defined) / len(defined)
            name = f"mean of all, {short} {each[metric][defined].mean():.3f}"
            series.append(Series(name, "line", _BLACK, *_thinned((_GRID, np.asarray(mean)))))
        if key == "roc":
            series.append(Series("chance", "dashes", _GREY, [0, 1], [0, 1]))
        figures.append(Figure(key, title, *axes, series, note=note, square=True, fractions=True))
    return figures


def roc(ranking: Ranking) -> Curve:
    """Where positives and negatives tie, it rises at a slant."""
    found = np.repeat(np.append(0, ranking.true_positives), 2)[1:-1] / ranking.true_positives[-1]
    alarms = np.stack([ranking.negatives_above, ranking.false_positives], axis=1).ravel()
    return np.r_[0, alarms / ranking.negatives, 1], np.r_[0, found, 1]


def precision_recall(ranking: Ranking) -> Curve:
    """In steps, whose area is the average precision."""
    recall = np.repeat(np.append(0, ranking.true_positives), 2)[1:-1] / ranking.true_positives[-1]
    return recall, np.repeat(ranking.precision, 2)


def regression_plots(record: Evaluation) -> list[Figure]:
    """For each target, or the weakest of many."""
    targets, notes = list(range(len(record.names))), []
    if len(targets) > _MOST_TARGETS:
        notes.append(f"One of the {_MOST_TARGETS} targets of {len(targets):,} with the lowest R².")
        targets = np.argsort(record.metrics.each["r2"], kind="stable")[:_MOST_TARGETS].tolist()
    rows = np.random.default_rng(0).permutation(len(record.true))[:_MOST_POINTS]
    rows = np.union1d(rows, np.array([mistake.example for mistake in record.mistakes], int))
    if len(rows) < len(record.true):
        notes.append(f"The worst mistakes, and {_MOST_POINTS:,} {record.unit}s drawn at random.")
    figures = []
    for n in targets:
        name, true, values = (
            record.names[n],
            record.true[rows, n],
            record.metrics.predicted[rows, n],
        )
        ends = [float(extreme([true, values])) for extreme in (np.min, np.max)]
        span = [float(values.min()), float(values.max())]
        for key, title, axes, points, exact in (
            (
                "predicted",
                "predicted against true",
                ("true", "predicted"),
                (true, values),
                (ends, ends),
            ),
            (
                "errors",
                "errors",
                ("predicted", "predicted less true"),
                (values, values - true),
                (span, [0, 0]),
            ),
        ):
            series = [
                Series(f"{record.unit}s", "points", COLOURS[0], *(x.tolist() for x in points)),
                Series("no error", "dashes", _BLACK, *exact),
            ]
            key += f"-{n + 1}" if len(record.names) > 1 else ""
            figures.append(
                Figure(key, f"{name}: {title}", *axes, series, note=" ".join(notes), square=True)
            )
    return figures


def _thinned(curve: Curve) -> tuple[list[float], list[float]]:
    """Without the points that no screen could tell from the one before."""
    points = np.stack(curve)
    moves = np.diff(np.round(points * _MOST_POINTS), prepend=-1).any(axis=0)
    x, y = points[:, moves].round(5).tolist()
    return x, y
