"""From a config to its table, its rows and their scaling."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from resnet_jax.config import DEMO_TABLE, Config
from resnet_jax.errors import InputError
from resnet_jax.tabular.tables import NumericTable, generated_table, read_table
from resnet_jax.training.selection import choose_rows

_FLOAT64_NOISE, _SIX_DIGITS = 1e-12, 4e-6
"""Relative to a value: what a long sum loses, and a step or two of its sixth digit."""


@dataclass(frozen=True)
class Rows:
    """One run's view of a table, whose last column is the target."""

    config: Config
    table: NumericTable
    train: np.ndarray
    val: np.ndarray
    mean: np.ndarray
    """Of each column, over the training rows alone, like `deviation`."""
    deviation: np.ndarray

    @property
    def steps(self) -> int:
        """In an epoch, which leaves out the rows that do not fill its last batch."""
        return len(self.train) // self.config.batch_size


def find_rows(configs: list[Config], *, whole: bool = False) -> list[Rows]:
    """Each file is read once. `whole` keeps its identifiers and totals."""
    tables: dict[object, NumericTable] = {}
    found = []
    for config in configs:
        key = (config.data.path, config.data.target, config.data.inputs)
        if key not in tables:
            tables[key] = _read(config, whole)
        found.append(_rows(config, tables[key]))
    return found


def is_constant(columns: np.ndarray) -> np.ndarray:
    """For each of `[columns, rows]`, but for rounding, which scaling would blow up to a signal."""
    spread, size = np.ptp(columns, axis=1), np.abs(columns).max(axis=1)
    constant = spread <= 1e-30
    narrow = (spread <= _SIX_DIGITS * size) | (size <= _FLOAT64_NOISE)
    for n in np.flatnonzero(narrow & ~constant):
        constant[n] = _differ_by_rounding(np.unique(columns[n]))
    return constant


def _differ_by_rounding(values: np.ndarray) -> bool:
    """They are sorted and close. Close values may be real, as time stamps are."""
    spread, size = np.ptp(values), np.abs(values).max()
    if size < 2**53 and not (values % 1).any():
        return False
    if spread <= _FLOAT64_NOISE * size or spread <= min(1e-8 * size, 1e-6):
        return True
    if spread > _SIX_DIGITS * size:  # what is left where equal numbers cancel has few bits
        return not (np.frexp(values)[0] * 2**12 % 1).any()
    return len(values) <= 16 and bool(spread < 0.1)  # the last digit, of float32 or of text


def _read(config: Config, whole: bool) -> NumericTable:
    data = config.data
    if data.path == DEMO_TABLE:
        if data.target not in (None, "y") or data.inputs:
            raise InputError("--target and data.inputs are for a table of yours: give --data.")
        return generated_table()
    if data.path is None:
        raise InputError(f"The recipe {config.name} names no table. Give one with --data.")
    if (path := Path(data.path).expanduser()).is_dir():
        raise InputError(f"{path} is a folder. Give one table, or train on each with sweep.")
    if data.target is None:
        raise InputError(f"Name the column of {path} to predict, with --target.")
    inputs = [name.strip() for name in data.inputs.split(",")] if data.inputs else []
    try:
        return read_table(path, data.target, inputs, whole=whole)
    except DataError as error:
        raise InputError(str(error)) from None


def _rows(config: Config, table: NumericTable) -> Rows:
    train, val = choose_rows(config, len(table.values), config.data.holdout)
    if len(train) < config.batch_size:
        raise InputError(
            f"batch_size is {config.batch_size:,}, but {config.data.path} gives only "
            f"{len(train):,} training rows. Give a smaller --batch-size."
        )
    columns = np.ascontiguousarray(table.values[train].T)
    deviation = np.where(is_constant(columns), 1, columns.std(axis=1))
    train, val = train.astype(np.int32), val.astype(np.int32)
    return Rows(config, table, train, val, columns.mean(axis=1), deviation)
