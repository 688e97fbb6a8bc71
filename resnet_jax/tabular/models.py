"""Trained models of tables: finding them, exporting one, and predicting rows. It needs no JAX."""

import contextlib
import functools
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from input_pipeline.errors import DataError
from resnet_jax.config import Config, DataConfig
from resnet_jax.errors import InputError, refuse_newer
from resnet_jax.storage import paths
from resnet_jax.sweep import records
from resnet_jax.sweep.results import SweepResult, read_whole_results
from resnet_jax.tabular.tables import read_inputs
from resnet_jax.text import printable
from resnet_jax.training.selection import choose_rows

FORMAT, FORMAT_VERSION = "resnet-jax table model", 1

_USELESS = 2  # times the loss of always answering with the mean
BLOCK_ROWS = 8192

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """Lets `evaluate` know a model's own table, and the rows that validated it."""

    fingerprint: str
    holdout: float
    folds: int
    fold: int | None

    def held_out(self, rows: int) -> np.ndarray:
        config = Config(data=DataConfig(folds=self.folds, fold=self.fold))
        return choose_rows(config, rows, self.holdout)[1]


@dataclass(frozen=True)
class TableModel:
    columns: tuple[str, ...]
    """The inputs, and then the target."""
    arrays: dict[str, np.ndarray]
    """`mean` and `deviation` of each column, and `layer<n>/kernel` and `layer<n>/bias`."""
    member: int
    epoch: int
    training: Training | None = None

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """`[rows, inputs]` to `[rows]`, both in the table's own units."""
        mean, deviation = self.arrays["mean"], self.arrays["deviation"]
        x = (inputs - mean[:-1]) / deviation[:-1]
        for number in range(1, len(self.arrays) // 2):
            x = np.maximum(x, 0) if number > 1 else x
            x = x @ self.arrays[f"layer{number}/kernel"] + self.arrays[f"layer{number}/bias"]
        return x[:, 0] * deviation[-1] + mean[-1]


@dataclass(frozen=True)
class Predictions:
    target: str
    members: list[int]
    values: np.ndarray
    """For each row, the mean over the members. NaN for a row that is empty."""
    deviations: np.ndarray | None
    """Over the members, if there are several."""
    identifiers: list[tuple[str, list[str]]]
    """The name and the cells of each column of the table that names its rows."""


def is_table_model(path: Path) -> bool:
    """A work folder of `train` or `sweep` on tables, or a file that `export_member` wrote."""
    if records.is_sweep(path):
        return records.read_plan(path).tables
    with contextlib.suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("format") == FORMAT
    return False


def export_member(
    workdir: Path, out: Path, member: int | None = None, *, latest: bool = False
) -> TableModel:
    """By default the best member, at its best epoch."""
    if not records.is_sweep(workdir):
        raise InputError(f"{workdir} is exported already. Give the work folder of a run.")
    if out.resolve().is_relative_to((workdir / records.PARTS).resolve()):
        raise InputError(f"{out} is among the run's own saves. Give another file.")
    (model,) = _from_folder(
        workdir, [read_whole_results(workdir).member(member).member], latest=latest
    )
    facts = {"format": FORMAT, "format_version": FORMAT_VERSION, "member": model.member}
    facts |= {"epoch": model.epoch, "columns": json.dumps(model.columns)}
    facts["training"] = records.encode(model.training)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        data = save(model.arrays, {key: str(fact) for key, fact in facts.items()})
        paths.write_bytes(out, data, durable=True)
    except OSError as error:
        raise paths.cannot_write(out, error) from None
    return model


def predict_table(weights: Path, table: Path, member: int | None = None) -> Predictions:
    models = load_models(weights, member)
    *names, target = models[0].columns
    try:
        inputs = read_inputs(table, names)
    except DataError as error:
        raise InputError(str(error)) from None
    means, deviations = [], []
    for start in range(0, len(inputs.values), BLOCK_ROWS):
        each = np.stack([model.predict(inputs.values[start:][:BLOCK_ROWS]) for model in models])
        means.append(each.mean(axis=0))
        deviations += [each.std(axis=0, ddof=1)] if len(models) > 1 else []
    spread = np.concatenate(deviations) if deviations else None
    members = [model.member for model in models]
    return Predictions(target, members, np.concatenate(means), spread, inputs.identifiers)


def load_models(weights: Path, member: int | None, *, latest: bool = False) -> list[TableModel]:
    """One member, or else the ensemble of those with the best-ranked settings."""
    if not weights.is_dir():
        if member is not None:
            raise InputError(f"{weights} holds one model. --member is for a sweep's folder.")
        return [_from_file(weights)]
    result = read_whole_results(weights)
    numbers = [result.member(member).member]
    if member is None:
        targets = sorted({one.columns[-1] for one in records.read_plan(weights).members})
        if len(targets) > 1:
            raise InputError(
                f"The members predict {' and '.join(targets)}. Choose one with --member."
            )
        numbers = _best_ranked(result)
    models = _from_folder(weights, numbers, latest=latest)

    def learned(model: TableModel) -> bool:
        variance = float(model.arrays["deviation"][-1]) ** 2
        return (result.members[model.member].val_loss or 0) <= _USELESS * variance

    if 0 < len(sound := list(filter(learned, models))) < len(models):
        log.warning(
            "Left out, as far worse than the target's mean: "
            f"{len(models) - len(sound):,} of {len(models):,} members."
        )
    return sound or models


def _best_ranked(result: SweepResult) -> list[int]:
    """The members that differ only in seed and fold, have weights, and did not diverge."""
    sound = {m.member for m in result.members if m.best_epoch and m.status != "diverged"}
    rank = next(rank for rank in result.ranking if sound.intersection(rank.members))
    if rank.settings:
        listed = ", ".join(f"{key}={value}" for key, value in rank.settings.items())
        log.info(f"Using the best-ranked settings: {printable(listed)}.")
    return [number for number in rank.members if number in sound]


def _from_folder(workdir: Path, numbers: list[int], *, latest: bool) -> list[TableModel]:
    plan, saved = records.read_plan(workdir), records.read_saved(workdir)

    @functools.cache
    def stacked(folder: Path) -> dict[str, np.ndarray]:
        file: Any
        with safe_open(folder / records.ARRAYS, "numpy") as file:
            names, prefix = file.keys(), "best_params/"
            if latest:
                has_average = any(name.startswith("state/ema/") for name in names)
                prefix = "state/ema/params/" if has_average else "state/params/"
            wanted = ["mean", "deviation", *(name for name in names if name.startswith(prefix))]
            return {name.removeprefix(prefix): file.get_tensor(name) for name in wanted}

    return [
        TableModel(
            plan.members[number].columns,
            {name: rows[saved[number].row] for name, rows in stacked(saved[number].folder).items()},
            number,
            saved[number].score.epochs if latest else saved[number].score.best_epoch,
            Training(
                plan.members[number].data,
                *(plan.settings(number)[f"data.{key}"] for key in ("holdout", "folds", "fold")),
            ),
        )
        for number in numbers
    ]


def _from_file(path: Path) -> TableModel:
    file: Any
    try:
        with safe_open(path, "numpy") as file:
            facts, names = file.metadata(), file.keys()
            refuse_newer(path, int(facts["format_version"]), FORMAT_VERSION)
            arrays = {name: file.get_tensor(name) for name in names}
        columns = tuple(map(str, json.loads(facts["columns"])))
        training = (
            msgspec.json.decode(facts["training"], type=Training) if "training" in facts else None
        )
        model = TableModel(columns, arrays, int(facts["member"]), int(facts["epoch"]), training)
        model.predict(np.zeros((1, len(columns) - 1)))  # raises if the arrays do not fit together
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path} is not a table model that export wrote: {error}.") from None
    return model
