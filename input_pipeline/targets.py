"""What training makes of labels: standardised values, and weights that balance classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TargetScale:
    """A regression learns `(value - mean) / deviation`, so that no setting depends on the units."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def of(cls, values: np.ndarray) -> "TargetScale":
        """From `[examples, targets]`. A target that never varies is only shifted."""
        mean, deviation = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
        return cls(tuple(mean.tolist()), tuple(np.where(deviation > 0, deviation, 1).tolist()))

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return ((values - np.array(self.mean)) / self.deviation).astype(np.float32)

    def in_units(self, outputs: Any) -> Any:
        """Of a NumPy or a JAX array."""
        return outputs * np.array(self.deviation) + np.array(self.mean)


class LossWeights:
    """Under which every class counts alike, as do the images with and without each label.

    They are scikit-learn's `balanced`, and average 1 over the split.
    """

    def __init__(self, labels: np.ndarray) -> None:
        if labels.ndim == 1:
            counts = np.bincount(labels)
        else:
            present = np.count_nonzero(labels, axis=0)
            counts = np.stack([len(labels) - present, present])
        weights = len(labels) / (np.count_nonzero(counts, axis=0) * np.maximum(counts, 1))
        self._weights = weights.astype(np.float32)

    def of(self, labels: np.ndarray) -> np.ndarray:
        """Shaped like `labels`."""
        if self._weights.ndim == 1:
            return self._weights[labels]
        return np.where(labels > 0, self._weights[1], self._weights[0])


def sampling_weights(labels: np.ndarray) -> np.ndarray:
    """Each image's chance if a class or label is drawn first, and then one of its images.

    Having no label counts as one more label.
    """
    if labels.ndim == 1:
        return 1 / np.bincount(labels)[labels]
    unlabelled = ~labels.any(axis=1)
    shares = 1 / np.maximum(np.count_nonzero(labels, axis=0), 1)
    return np.einsum("il,l->i", labels, shares) + unlabelled / max(unlabelled.sum(), 1)
