"""A run's finished epochs, and what follows from them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from resnet_jax.config import EarlyStoppingConfig
from resnet_jax.errors import InputError


@dataclass(frozen=True)
class Epoch:
    """A row of `training_log.csv`. Epochs count from 1.

    Accuracies, F1 and AUC are in percent. A metric that the run does not have is None.
    """

    epoch: int
    lr: float
    """Of the epoch's last step."""
    train_loss: float
    train_acc: float | None
    val_loss: float
    val_acc: float | None
    """With several labels an image, the share of images whose labels are all right."""
    epoch_time_s: float
    """Training and validation."""
    images_per_sec: float
    """While training."""
    val_top5: float | None
    data_wait_percent: float
    """The share of the training time in which the devices had no batch to work on."""
    step: int
    """Steps done since the run began."""
    val_balanced_accuracy: float | None = None
    val_macro_f1: float | None = None
    val_auc: float | None = None
    val_mae: float | None = None
    """In the targets' units, like `val_rmse`."""
    val_rmse: float | None = None
    val_r2: float | None = None

    def metrics(self) -> dict[str, float]:
        """Each field that has a value, by name."""
        fields = dataclasses.asdict(self).items()
        return {name: float(value) for name, value in fields if value is not None}


class Criterion(NamedTuple):
    """What makes one epoch, or one member of a sweep, better than another."""

    column: str
    words: str

    def merit(self, metrics: Mapping[str, Any]) -> float:
        """Higher is better. The loss stands in for an AUC that one class alone cannot have."""
        if self.column != "val_loss" and metrics.get(self.column) is not None:
            return metrics[self.column]
        return -math.inf if metrics.get("val_loss") is None else -metrics["val_loss"]

    def describe(self, metrics: Mapping[str, Any]) -> str:
        """Such as `top-1: 91.20%`."""
        if self.column != "val_loss" and metrics.get(self.column) is not None:
            return f"{self.words}: {metrics[self.column]:.2f}%"
        text = f"loss: {metrics['val_loss']:.4g}"
        if metrics.get("val_mae") is not None:
            r2 = "" if metrics.get("val_r2") is None else f", R2 {metrics['val_r2']:.3f}"
            text += f" (MAE {metrics['val_mae']:.4g}{r2})"
        return text


CRITERIA = {
    "top1": Criterion("val_acc", "top-1"),
    "balanced_accuracy": Criterion("val_balanced_accuracy", "balanced accuracy"),
    "macro_f1": Criterion("val_macro_f1", "macro F1"),
    "auc": Criterion("val_auc", "AUC"),
    "loss": Criterion("val_loss", "loss"),
}


def resolve_best_by(best_by: str, task: str) -> str:
    """A key of `CRITERIA`. A recipe for any task can ask for `balanced_accuracy`: a regression has
    no rare class to ignore, and goes by its loss."""
    if task == "regression" and best_by not in ("auto", "loss", "balanced_accuracy"):
        raise InputError(
            f"best_by is {best_by}, but the labels are numbers, for a regression. Use --set "
            "best_by=loss or, if they are classes, --set data.task=classes."
        )
    if best_by == "auto" or task == "regression":
        return {"classes": "top1", "multilabel": "auc", "regression": "loss"}[task]
    return best_by


def best_epoch(history: Sequence[Epoch], best_by: str = "top1") -> Epoch:
    """Of equals, the latest. One without a finite loss was not saved."""
    merit = CRITERIA[best_by].merit
    return max(history, key=lambda row: (math.isfinite(row.val_loss), merit(vars(row)), row.epoch))


def should_stop_early(
    history: Sequence[Epoch],
    config: EarlyStoppingConfig,
    patience_from: int = 0,
    best_by: str = "top1",
) -> bool:
    """Only epochs after `patience_from` use up the patience."""
    best, stale = float("-inf"), 0
    for row in history:
        improved = (merit := CRITERIA[best_by].merit(vars(row))) > best + config.min_delta
        best, stale = (merit, 0) if improved else (best, stale + (row.epoch > patience_from))
    return 0 < config.patience <= stale
