"""Metrics of the three tasks, in NumPy, equal to scikit-learn's with its defaults.

Outputs are read a block of rows at a time, so they may be a memory map that no memory would hold.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_BLOCK_CELLS = 2**21

Link = Callable[[np.ndarray], np.ndarray]
"""From logits to probabilities."""


@dataclass(frozen=True)
class Ranking:
    """One output's images at each score that a positive has, the highest first.

    The ROC and precision-recall curves turn nowhere else.
    """

    true_positives: np.ndarray
    """With at least that score, like `false_positives`."""
    false_positives: np.ndarray
    negatives_above: np.ndarray
    """With a higher score."""
    negatives: int

    @property
    def auc(self) -> float:
        """A tie counts half. NaN without both kinds of image."""
        if not (len(self.true_positives) and self.negatives):
            return math.nan
        outranked_by = (self.false_positives + self.negatives_above) / 2
        return 1 - self._mean_over_positives(outranked_by) / self.negatives

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / (self.true_positives + self.false_positives)

    @property
    def average_precision(self) -> float:
        return self._mean_over_positives(self.precision) if len(self.true_positives) else math.nan

    def _mean_over_positives(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=np.diff(self.true_positives, prepend=0)))


@dataclass(frozen=True)
class Metrics:
    overall: dict[str, float]
    """Fractions, or in a target's units; NaN where undefined.

    Classes and multilabel: `top1`, `balanced_accuracy`, `macro_precision`, `macro_recall`,
    `macro_f1`, `auc` and `average_precision`; classes also `top5`. With several labels, `top1` is
    the share of images whose labels are all right. Regression: `mae`, `rmse` and `r2`.
    """
    each: dict[str, np.ndarray]
    """By output: `images`, `precision`, `recall`, `f1`, `auc` and `average_precision`, or else
    `mae`, `rmse` and `r2`."""
    predicted: np.ndarray
    """Shaped like the labels."""
    rankings: Sequence[Ranking] = ()


def score(task: str, labels: np.ndarray, outputs: np.ndarray) -> Metrics:
    """`outputs` are `[n, outputs]`: logits, or for regression values in the labels' units.

    `labels` are `[n]` for classes, and otherwise `[n, outputs]`.
    """
    if task == "regression":
        return score_regression(labels, outputs)
    return (score_multilabel if task == "multilabel" else score_classes)(labels, outputs)


def softmax(logits: np.ndarray) -> np.ndarray:
    """In float64, like `sigmoid`: float32 would tie every confident answer at 1."""
    powers = np.exp(np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def row_blocks(outputs: np.ndarray) -> Iterator[slice]:
    rows = max(_BLOCK_CELLS // outputs.shape[1], 1)
    return (slice(start, start + rows) for start in range(0, len(outputs), rows))


def score_classes(labels: np.ndarray, logits: np.ndarray, link: Link = softmax) -> Metrics:
    """A tie goes to the lower class. The AUC is of each class against the rest, averaged."""
    count, classes = logits.shape
    predicted, rank, own = np.empty(count, np.int32), np.empty(count, np.int32), np.empty(count)
    for rows in row_blocks(logits):
        block, label = np.asarray(logits[rows]), labels[rows, None]
        mine = np.take_along_axis(block, label, axis=1)
        predicted[rows] = block.argmax(axis=1)
        rank[rows] = np.where(np.arange(classes) < label, ~(block < mine), ~(block <= mine)).sum(1)
        own[rows] = np.take_along_axis(link(block), label, axis=1)[:, 0]
    hits, true, chosen = (
        np.bincount(x, minlength=classes) for x in (labels[labels == predicted], labels, predicted)
    )
    overall, each = from_counts("classes", hits, true, chosen, count)
    overall = {"top1": float(np.mean(rank < 1)), "top5": float(np.mean(rank < 5))} | overall
    positives = np.split(own[np.argsort(labels)], np.cumsum(true)[:-1])
    metrics = _ranked(overall, each, predicted, _rankings(positives, logits, link))
    if classes == 2:
        metrics.overall["auc"] = metrics.rankings[1].auc
    return metrics


def score_multilabel(labels: np.ndarray, logits: np.ndarray) -> Metrics:
    """A label is predicted where its probability is above a half."""
    present, predicted = labels > 0.5, np.asarray(logits > 0)
    hits, true, chosen = (x.sum(axis=0) for x in (present & predicted, present, predicted))
    overall, each = from_counts("multilabel", hits, true, chosen, len(labels))
    overall = {"top1": float(np.mean((present == predicted).all(axis=1)))} | overall
    positives = [sigmoid(logits[column, n]) for n, column in enumerate(present.T)]
    return _ranked(overall, each, predicted, _rankings(positives, logits, sigmoid))


def score_regression(
    labels: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None
) -> Metrics:
    """Each target counts alike in the averages."""
    true = labels.astype(np.float64)
    errors = values - true

    def mean(x: np.ndarray) -> np.ndarray:
        return np.average(x, axis=0, weights=weights)

    squared, variance = mean(errors**2), mean((true - mean(true)) ** 2)
    r2 = np.where(variance > 0, 1 - _share(squared, variance), squared == 0)
    each = {"mae": mean(np.abs(errors)), "rmse": np.sqrt(squared), "r2": r2}
    if len(true) < 2:
        r2.fill(math.nan)
    return Metrics({name: float(x.mean()) for name, x in each.items()}, each, np.asarray(values))


def from_counts(
    task: str, hits: np.ndarray, true: np.ndarray, chosen: np.ndarray, images: float | np.ndarray
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """From each output's true positives, positives and predicted positives. 0/0 counts as 0.

    A class that is neither present nor predicted is in no average. A label always is.
    """
    each = {"precision": _share(hits, chosen), "recall": _share(hits, true)}
    each["f1"] = _share(2 * hits, true + chosen)
    if task == "multilabel":
        averaged, negatives = np.ones(len(true), bool), images - true
        specificity = _share(negatives - (chosen - hits), negatives)
        balanced = (each["recall"] + specificity) / np.sum([true > 0, negatives > 0], axis=0)
    else:
        averaged, balanced = true + chosen > 0, each["recall"][true > 0]
    overall = {f"macro_{name}": float(x[averaged].mean()) for name, x in each.items()}
    return {"balanced_accuracy": float(balanced.mean())} | overall, {"images": true} | each


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)


def _rankings(positives: list[np.ndarray], logits: np.ndarray, link: Link) -> list[Ranking]:
    """`positives` are the probabilities that each output gives its own images."""
    levels = [np.unique(scores, return_counts=True) for scores in positives]
    below = [np.zeros((2, len(scores)), np.int64) for scores, _ in levels]
    for rows in row_blocks(logits):
        columns = np.ascontiguousarray(link(np.asarray(logits[rows])).T)
        columns.sort(axis=1)
        for column, (scores, _), counts in zip(columns, levels, below, strict=True):
            counts[0] += column.searchsorted(scores, "left")
            counts[1] += column.searchsorted(scores, "right")
    rankings = []
    for (_, tied), counts in zip(levels, below, strict=True):
        (at_least, above), found = len(logits) - counts[:, ::-1], np.cumsum(tied[::-1])
        negatives = len(logits) - int(tied.sum())
        rankings.append(Ranking(found, at_least - found, above - found + tied[::-1], negatives))
    return rankings


def _ranked(
    overall: dict[str, float],
    each: dict[str, np.ndarray],
    predicted: np.ndarray,
    rankings: list[Ranking],
) -> Metrics:
    """An output whose figure is undefined is left out of that average."""
    for name in ("auc", "average_precision"):
        each[name] = np.array([getattr(ranking, name) for ranking in rankings])
        defined = each[name][~np.isnan(each[name])]
        overall[name] = float(defined.mean()) if len(defined) else math.nan
    return Metrics(overall, each, predicted, rankings)
