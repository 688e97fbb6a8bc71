"""95% confidence intervals, which say how far a score might move on other data of the same kind.

They come from a percentile bootstrap. Where the data has groups, it draws those whole, since one
patient's images are right or wrong together.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import scipy.special

from resnet_jax.training import metrics

RESAMPLES = 1000
_FEWEST = 6
"""Of fewer units, all lie on one side of the truth over 5% of the time, as then every draw does."""
_LIMITS = {"mae": (0, math.inf), "rmse": (0, math.inf), "r2": (-math.inf, 1)}
_Z = float(scipy.special.ndtri(0.975))

Interval = tuple[float, float]
Statistic = Callable[[np.ndarray], dict[str, float]]
"""Figures by name, from how often each example was drawn."""


@dataclass(frozen=True)
class Intervals:
    bounds: dict[str, Interval]
    """A figure that no resample moves has none, nor has one example or one group."""
    groups: int | None


def intervals(
    task: str,
    true: np.ndarray,
    outputs: np.ndarray,
    scored: metrics.Metrics,
    groups: np.ndarray | None,
) -> Intervals:
    units = np.arange(len(true)) if groups is None else np.unique(groups, return_inverse=True)[1]
    count = int(units.max()) + 1
    bounds = {}
    if count > 1:
        statistic = _statistic(task, true, outputs, scored.predicted)
        bounds = _bootstrap(statistic, units, count)
        if count < len(true):  # a rare class in one group is the same in every draw that has it
            bounds = _widened(bounds, _bootstrap(statistic, np.arange(len(true)), len(true)))
    if count > 1 and task != "regression":
        # A bootstrap sees no doubt in three images of three.
        top1 = np.array([scored.overall["top1"]]), np.array([len(true)])
        least = {"top1": _wilson(*top1)}
        if task == "classes":
            sizes = scored.each["images"]
            least["balanced_accuracy"] = _wilson(scored.each["recall"][sizes > 0], sizes[sizes > 0])
        bounds = _widened(bounds, least)
    # With few images in each of many classes, resampling biases a macro average downwards.
    bounds = {
        name: (min(low, scored.overall[name]), max(high, scored.overall[name]))
        for name, (low, high) in bounds.items()
        if low < high
    }
    return Intervals(bounds, None if groups is None else count)


def _widened(bounds: dict[str, Interval], least: dict[str, Interval]) -> dict[str, Interval]:
    both = {name: own + least.get(name, ()) for name, own in bounds.items()}
    return {name: (min(ends), max(ends)) for name, ends in both.items()}


def _bootstrap(statistic: Statistic, units: np.ndarray, count: int) -> dict[str, Interval]:
    rng = np.random.default_rng(0)
    draws = [
        statistic(
            np.bincount(rng.integers(count, size=count), minlength=count)[units].astype(float)
        )
        for _ in range(RESAMPLES)
    ]
    # Hesterberg's expanded percentiles: the plain ones are too narrow for few groups.
    reach = math.sqrt(count / (count - 1)) * scipy.special.stdtrit(count - 1, 0.975)
    tail, observed, bounds = scipy.special.ndtr(-reach), statistic(np.ones(len(units))), {}
    for name in draws[0]:
        if defined := [draw[name] for draw in draws if not math.isnan(draw[name])]:
            low, high = np.quantile(defined, [tail, 1 - tail]).tolist()
            if count < _FEWEST and low < high:  # so Student's interval is taken in
                half, (least, most) = reach * np.std(defined), _LIMITS.get(name, (0, 1))
                low = float(max(min(low, observed[name] - half), least))
                high = float(min(max(high, observed[name] + half), most))
            bounds[name] = low, high
    return bounds


def _statistic(
    task: str, true: np.ndarray, outputs: np.ndarray, predicted: np.ndarray
) -> Statistic:
    if task == "regression":
        return lambda weights: metrics.score_regression(true, predicted, weights).overall
    count, width = outputs.shape
    right = (true == predicted).reshape(count, -1).all(axis=1)
    present, chosen = (_indicators(x, width) for x in (true, predicted))
    stacked = scipy.sparse.vstack([present.multiply(chosen), present, chosen], format="csc")
    auc = _weighted_auc(true, outputs) if (task, width) == ("classes", 2) else None

    def counts(weights: np.ndarray) -> np.ndarray:
        return np.vstack([(stacked @ weights).reshape(3, width), np.full(width, weights.sum())])

    observed = counts(np.ones(count))

    def statistic(weights: np.ndarray) -> dict[str, float]:
        # A rare class that was not drawn keeps its figures. Left out, it would flatter the average.
        _, positives, _, images = drawn = counts(weights)
        is_lost = (positives == 0) & (observed[1] > 0)
        if task == "multilabel":
            is_lost |= positives == images
        figures = metrics.from_counts(task, *np.where(is_lost, observed, drawn))[0]
        del figures["macro_precision"], figures["macro_recall"]
        figures["top1"] = float(np.average(right, weights=weights))
        return figures | ({"auc": auc(weights)} if auc else {})

    return statistic


def _indicators(labels: np.ndarray, width: int) -> scipy.sparse.csc_array:
    """`[outputs, examples]`."""
    examples, outputs = np.nonzero(labels) if labels.ndim == 2 else (np.arange(len(labels)), labels)
    return scipy.sparse.csc_array(
        (np.ones(len(examples)), (outputs, examples)), (width, len(labels))
    )


def _weighted_auc(true: np.ndarray, logits: np.ndarray) -> Callable[[np.ndarray], float]:
    level = np.unique(metrics.softmax(np.asarray(logits))[:, 1], return_inverse=True)[1]

    def auc(weights: np.ndarray) -> float:
        negatives, positives = (np.bincount(level, weights * (true == side)) for side in (0, 1))
        pairs = positives.sum() * negatives.sum()
        return (
            float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else math.nan
        )

    return auc


def _wilson(shares: np.ndarray, sizes: np.ndarray) -> Interval:
    """Of the mean of independent shares: Wilson's interval of each, added in squares."""
    centre = (shares + _Z**2 / (2 * sizes)) / (1 + _Z**2 / sizes)
    half = (
        _Z * np.sqrt(shares * (1 - shares) / sizes + (_Z / (2 * sizes)) ** 2) / (1 + _Z**2 / sizes)
    )
    below, above = (np.linalg.norm(centre + side * half - shares) / len(shares) for side in (-1, 1))
    return max(float(shares.mean() - below), 0), min(float(shares.mean() + above), 1)
