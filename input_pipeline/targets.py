"""What training makes of labels: standardised values, and weights that balance classes."""

from dataclasses import dataclass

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

    def in_units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.array(self.deviation) + self.mean
