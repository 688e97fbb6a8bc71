"""Training runs, side by side, as a document."""

import itertools
import math
from typing import Any

import numpy as np

from resnet_jax.profiling.runs import TrainingRun
from resnet_jax.report.document import COLOURS, Document, Figure, Point, Series, Table
from resnet_jax.text import first_few, printable
from resnet_jax.training.history import CRITERIA

_MOST_SAMPLES = 1500
# A figure's title, its unit, and its columns: the first drawn solid, the second dashed.
_BY_EPOCH = {
    "loss": ("Loss", "", {"val_loss": "validation", "train_loss": "training"}),
    "accuracy": ("Top-1 accuracy", "%", {"val_acc": "validation", "train_acc": "training"}),
    "balanced-accuracy": ("Balanced accuracy", "%", {"val_balanced_accuracy": "validation"}),
    "macro-f1": ("Macro F1", "%", {"val_macro_f1": "validation"}),
    "auc": ("AUC", "%", {"val_auc": "validation"}),
    "mae": ("Mean absolute error", "", {"val_mae": "validation"}),
    "rate": ("Learning rate", "", {"lr": ""}),
    "throughput": ("Throughput", "images/s", {"images_per_sec": ""}),
    "waiting": ("Waiting for data", "% of the time", {"data_wait_percent": ""}),
}
_BY_TIME = {
    "cpu": ("CPU", "cores", {"cpu_cores_used": "used", "cpu_cores": "given"}),
    "gpu-utilisation": ("GPU utilisation", "%", {"gpu_util_percent": ""}),
    "gpu-memory": ("GPU memory", "MiB", {"gpu_memory_mib": ""}),
    "gpu-power": ("GPU power", "W", {"gpu_power_w": ""}),
    "gpu-clock": ("GPU clock", "MHz", {"gpu_clock_mhz": ""}),
}


def runs_document(runs: list[TrainingRun]) -> Document:
    points = [
        Point(_label(run), [run.verdict, *run.damaged, *_interruptions(run), *run.changes])
        for run in runs
    ]
    document = Document("Training runs", [], points=points)
    for figures, x_key, x_title in (
        (_BY_EPOCH, "epoch", "epoch"),
        (_BY_TIME, "minutes", "minutes run"),
    ):
        for key, (title, unit, columns) in figures.items():
            series = [
                one
                for run, colour in zip(runs, itertools.cycle(COLOURS))
                for one in _series(run, colour, x_key, columns)
            ]
            if series:
                document.figures.append(Figure(key, title, x_title, unit, series))

    keys = dict.fromkeys(
        key for run in runs for key in run.settings if key not in ("name", "workdir")
    )
    values = [(key, *(str(run.settings.get(key)) for run in runs)) for key in keys]
    if differing := [row for row in values if len(set(row[1:])) > 1]:
        headings = {"setting ": ""} | {run.name: "" for run in runs}
        document.tables.append(Table("settings", "Settings that differ", headings, differing))
    forms = {"epoch": "g", "lr": ".2e", "train_loss": ".4f", "val_loss": ".4f"}
    for key in ("val_acc", "val_r2", *(CRITERIA[run.settings["best_by"]].column for run in runs)):
        if any(_has(run.epochs, key) for run in runs):
            forms.setdefault(key, ".2f")
    forms |= {"images_per_sec": ",.0f"}
    rows = [(run.name, *map(row.get, forms)) for run in runs for row in run.epochs]
    document.tables.append(Table("epochs", "Epochs", {"run": ""} | forms, rows))
    return document


def _has(rows: list[Any], column: str) -> bool:
    return any(row.get(column) is not None and not math.isnan(row[column]) for row in rows)


def _label(run: TrainingRun) -> str:
    return run.name if run.finished else f"{run.name} (unfinished)"


def _interruptions(run: TrainingRun) -> list[str]:
    if not (count := len(run.interruptions)):
        return []
    steps = first_few([f"{step:,}" for step in run.interruptions], 20)
    return [f"Started again {'once' if count == 1 else f'{count} times'}, from step {steps}."]


def _series(run: TrainingRun, colour: str, x_key: str, columns: dict[str, str]) -> list[Series]:
    rows: list[Any] = run.epochs if x_key == "epoch" else run.usage
    rows, name = rows[:: 1 + len(rows) // _MOST_SAMPLES], printable(_label(run))
    x, found = [row[x_key] for row in rows], []
    for number, (column, label) in enumerate(columns.items()):
        if _has(rows, column):
            y = [row.get(column) for row in rows]
            legend = f"{name}, {label}" if label else name
            found.append(Series(legend, "dashes" if number else "line", colour, x, y))
    if found and run.interruptions and "images_per_sec" in columns:
        at = np.interp(run.interruptions, [0, *(row["step"] for row in rows)], [0, *x])
        height = np.interp(at, x, found[0].y)
        found.append(Series(f"{name}, restarts", "crosses", colour, at.tolist(), height.tolist()))
    return found
