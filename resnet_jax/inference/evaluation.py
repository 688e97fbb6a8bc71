"""How well a model did: the record that `evaluate` prints and draws, for images and for tables."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from resnet_jax.inference.intervals import Intervals
from resnet_jax.training.metrics import Metrics

FORMAT_VERSION = 1
CONFUSED_PAIRS = 50
MISTAKES = 24
_MOST_IN_MATRIX = 2048


@dataclass(frozen=True)
class Confusion:
    true: str
    predicted: str
    images: int
    share: float
    """Of the true class's images."""


@dataclass(frozen=True)
class Mistake:
    example: int
    """Its place among those scored."""
    name: str | int
    """A file's, or the number of a table's row."""
    true: str | float
    predicted: str | float
    size: float
    """The wrong class's probability; with several labels the loss; or the error."""
    target: str | None = None
    """In a regression with several, the one that is furthest off."""


@dataclass(frozen=True)
class Evaluation:
    task: str
    labels: Sequence[str]
    """The outputs as a data set names them."""
    names: Sequence[str]
    """As people do."""
    true: np.ndarray
    metrics: Metrics
    intervals: Intervals
    mistakes: Sequence[Mistake]
    """The worst first."""
    split: str
    """What was scored, in words."""
    loss: float | None = None
    unit: str = "image"
    """Or `row`."""
    unreadable: Sequence[str] = ()
    conditions: dict[str, Any] = field(default_factory=dict)

    @property
    def mistake_columns(self) -> list[str]:
        size = {"classes": "probability", "multilabel": "loss", "regression": "error"}[self.task]
        target = ["target"] if self.task == "regression" and len(self.names) > 1 else []
        return ["file" if self.unit == "image" else "row", *target, "true", "predicted", size]

    def mistake_rows(self) -> list[list[Any]]:
        return [
            [m.name, *([m.target] if m.target else []), m.true, m.predicted, m.size]
            for m in self.mistakes
        ]

    def weakest_first(self) -> list[int]:
        """The classes that the data has, by recall; or all labels, by F1."""
        each = self.metrics.each
        if self.task == "multilabel":
            return np.lexsort((each["f1"], each["images"] == 0)).tolist()
        return [n for n in np.argsort(each["recall"], kind="stable").tolist() if each["images"][n]]

    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """True class, predicted class and count, of every pair that occurs: the commonest first."""
        width = len(self.names)
        cells, counts = np.unique(
            self.true.astype(np.int64) * width + self.metrics.predicted, return_counts=True
        )
        order = np.argsort(-counts, kind="stable")
        return cells[order] // width, cells[order] % width, counts[order]

    def confusion(self, classes: Sequence[int]) -> np.ndarray:
        """A row for each of these true classes. A last column counts all other predictions."""
        places = np.full(len(self.names), len(classes))
        places[classes] = np.arange(len(classes))
        matrix = np.zeros((len(classes) + 1,) * 2, int)
        np.add.at(matrix, (places[self.true], places[self.metrics.predicted]), 1)
        return matrix[:-1]

    def confused(self) -> list[Confusion]:
        true, predicted, counts = self.pairs()
        wrong, sizes = (
            np.flatnonzero(true != predicted)[:CONFUSED_PAIRS],
            self.metrics.each["images"],
        )
        return [
            Confusion(self.names[a], self.names[b], int(count), float(count / sizes[a]))
            for a, b, count in zip(true[wrong], predicted[wrong], counts[wrong], strict=True)
        ]

    def as_dict(self) -> dict[str, Any]:
        each = {name: values.tolist() for name, values in self.metrics.each.items()}

        def figures(output: int) -> dict[str, float]:
            return {name: values[output] for name, values in each.items()}

        fields: dict[str, Any] = {"task": self.task, f"{self.unit}s": len(self.true)}
        fields |= self.metrics.overall | ({} if self.loss is None else {"loss": self.loss})
        fields |= {"intervals": self.intervals.bounds, "groups": self.intervals.groups}
        fields |= {"split": self.split} | msgspec.to_builtins(self.conditions)
        if self.task == "regression":
            fields["targets"] = [{"name": name} | figures(n) for n, name in enumerate(self.names)]
        else:
            fields["model_classes"] = len(self.names)
            fields["classes"] = [
                {"index": n, "label": self.labels[n], "name": self.names[n]}
                | figures(n)
                | ({"top1": each["recall"][n]} if self.task == "classes" else {})
                for n in self.weakest_first()
            ]
        if self.task == "classes":
            fits = (width := len(self.names)) <= _MOST_IN_MATRIX
            fields["confused"] = list(map(dataclasses.asdict, self.confused()))
            fields["confusion"] = self.confusion(range(width))[:, :-1].tolist() if fits else None
        mistakes = [
            dict(zip(self.mistake_columns, row, strict=True)) for row in self.mistake_rows()
        ]
        return fields | {
            "mistakes": mistakes,
            "unreadable": self.unreadable,
            "format_version": FORMAT_VERSION,
        }


def worst(badness: np.ndarray, is_wrong: np.ndarray) -> list[int]:
    wrong = np.flatnonzero(is_wrong)
    return wrong[np.argsort(-badness[wrong], kind="stable")[:MISTAKES]].tolist()


def largest_errors(
    true: np.ndarray, values: np.ndarray, targets: Sequence[str], names: Sequence[str | int]
) -> list[Mistake]:
    """Several targets are compared in their own standard deviations."""
    errors, deviations = values - true.astype(np.float64), true.std(axis=0, dtype=np.float64)
    scaled = np.abs(errors) / np.where(deviations > 0, deviations, 1)
    mistakes = []
    for n in worst(scaled.max(axis=1), scaled.any(axis=1)):
        cell = n, int(scaled[n].argmax())
        # By way of text, a float32 label keeps the digits that the table had.
        figures = [float(str(x[cell])) for x in (true, values, errors)]
        target = targets[cell[1]] if len(targets) > 1 else None
        mistakes.append(Mistake(n, names[n], figures[0], figures[1], figures[2], target))
    return mistakes
