"""`predict`: a model's answers for image files, on the terminal, as JSON and in files."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.loose import LooseFiles
from resnet_jax.errors import InputError
from resnet_jax.inference.heatmaps import Heatmaps
from resnet_jax.inference.predictor import Answer, link
from resnet_jax.storage import outputs
from resnet_jax.text import csv_text, significant
from resnet_jax.weights.pretrained import PretrainedModel

Write = Callable[[int, Answer | None], None]
"""Takes an image's number and its answer. One that is unreadable has none, and keeps its row."""

log = logging.getLogger(__name__)


def prediction(trained: PretrainedModel, file: str, answer: Answer, top: int) -> dict[str, Any]:
    values = link(trained)(answer.outputs)
    if trained.task == "regression":
        return {"file": file, "values": dict(zip(trained.classes, values.tolist(), strict=True))}
    fields: dict[str, Any] = {"file": file}
    if trained.task == "multilabel":
        fields["labels"] = _labels(trained, answer)
        top = max(top, len(fields["labels"]))
    fields["top"] = [
        {
            "index": index,
            "name": trained.class_names[index],
            "probability": float(values[index]),
            "label": trained.classes[index],
        }
        for index in np.argsort(-answer.outputs, kind="stable")[:top].tolist()
    ]
    return fields


def lines(fields: dict[str, Any]) -> list[str]:
    """Of a `prediction`."""
    guesses = [f"  {g['probability']:6.1%}  {g['name']}" for g in fields.get("top", ())]
    values = [f"  {significant(x):>8}  {name}" for name, x in fields.get("values", {}).items()]
    return [fields["file"], *guesses, *values]


@dataclass(frozen=True)
class Outputs:
    """The files that were asked for."""

    table: Path | None
    embeddings: Path | None
    heatmaps: Path | None

    def __post_init__(self) -> None:
        for path, flag, ending in (
            (self.table, "--out", ".csv"),
            (self.embeddings, "--embeddings", ".npy"),
        ):
            if path and path.suffix.lower() != ending:
                raise InputError(f"The name of {flag} must end in {ending}, but it is {path}.")
            if path and self.heatmaps and self.heatmaps.resolve().is_relative_to(path.resolve()):
                raise InputError("Two outputs have the same name. Give each its own.")

    def check(self, guard: outputs.Guard, trained: PretrainedModel, files: LooseFiles) -> None:
        if self.heatmaps:
            Heatmaps(self.heatmaps, files, trained).check(guard)
        guard = replace(guard, inputs=[*guard.inputs, *map(Path, files.paths)])
        if self.table:  # one to which somebody has added a column is theirs
            header = re.escape(csv_text([_header(trained)]).encode())
            guard.check(self.table, "--out", outputs.starts_with(header))
        if self.embeddings:
            guard.check(self.embeddings, "--embeddings")

    @contextlib.contextmanager
    def writer(self, trained: PretrainedModel, files: LooseFiles, features: int) -> Iterator[Write]:
        header, heatmaps = (
            _header(trained),
            self.heatmaps and Heatmaps(self.heatmaps, files, trained),
        )
        with contextlib.ExitStack() as stack:
            if table := self.table and stack.enter_context(outputs.writing(self.table)):
                table.write(csv_text([header]).encode())
            if array := self.embeddings and stack.enter_context(outputs.writing(self.embeddings)):
                layout = {"descr": "<f4", "fortran_order": False, "shape": (len(files), features)}
                np.lib.format.write_array_header_1_0(array, layout)

            def write(index: int, answer: Answer | None) -> None:
                if table:
                    cells = _cells(trained, answer) if answer else [None] * (len(header) - 1)
                    table.write(csv_text([[files.paths[index], *cells]]).encode())
                if array:
                    vector = answer.embedding if answer else np.full(features, np.nan)
                    array.write(vector.astype("<f4").tobytes())
                if heatmaps and answer:
                    heatmaps.write(index, answer)

            yield write
        names = ("table of predictions is", "embeddings are in", "heat maps are in")
        for name, path in zip(names, (self.table, self.embeddings, self.heatmaps), strict=True):
            if path:
                log.info(f"The {name} {path}")


def _header(trained: PretrainedModel) -> list[str]:
    first = ["file"] if trained.task == "regression" else ["file", "label", "probability"]
    return first + [f"{name} (output)" if name in first else name for name in trained.classes]


def _labels(trained: PretrainedModel, answer: Answer) -> list[str]:
    return [trained.classes[index] for index in np.flatnonzero(answer.outputs > 0)]


def _cells(trained: PretrainedModel, answer: Answer) -> list[Any]:
    """With several labels, `probability` is that all of them are right."""
    values = link(trained)(answer.outputs)
    if trained.task == "regression":
        return list(values)
    if trained.task == "multilabel":
        sure = float(np.maximum(values, 1 - values).prod())
        return [";".join(_labels(trained, answer)), sure, *values.tolist()]
    return [trained.classes[answer.outputs.argmax()], float(values.max()), *values.tolist()]
