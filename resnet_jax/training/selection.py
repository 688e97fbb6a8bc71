"""Which examples a run trains and validates on: a fold, a bootstrap or a subset."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from input_pipeline.index import Dataset, LabelColumns
from input_pipeline.layouts.classes import Found
from input_pipeline.layouts.identical import with_identical_joined
from input_pipeline.partition import fold_of_each
from input_pipeline.randomness import Stream, uniform
from resnet_jax.config import Config, DataConfig
from resnet_jax.errors import InputError


def label_columns(data: DataConfig) -> LabelColumns:
    return LabelColumns(data.target, data.task, data.group)


def ready_to_split(found: Found, cache: Path, *configs: Config) -> Found:
    """Identical images are looked for only if one of these runs makes a split of its own."""
    splits = any(config.data.folds or config.data.always_hold_out for config in configs)
    return with_identical_joined(found, cache) if splits or len(found.splits) == 1 else found


def choose_rows(config: Config, count: int, holdout: float) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows. The split ignores the seed, so that runs can be compared."""
    data, order = config.data, _fixed_order(count)
    start, stop = 0, max(1, round(holdout * count)) if holdout else 0
    if data.folds:
        fold = _fold(data, count)
        start, stop = (count * n // data.folds for n in (fold, fold + 1))
    validates = np.zeros(count, bool)
    validates[order[start:stop]] = True
    return _training_rows(config, validates), np.flatnonzero(validates)


def _fold(data: DataConfig, count: int) -> int:
    if data.fold is None or data.folds > count:
        raise InputError(
            f"data.folds is {data.folds}: that needs as many examples, and one fold to "
            "validate on. Choose it with --set data.fold=0, or run them all with sweep."
        )
    return data.fold


def _training_rows(config: Config, validates: np.ndarray) -> np.ndarray:
    data, train = config.data, np.flatnonzero(~validates)
    size = round(data.fraction * len(train))
    if data.bootstrap:
        draws = uniform(config.seed, Stream.RESAMPLE, np.arange(size))[:, 0]
        train = train[np.sort((draws * len(train)).astype(np.int64))]
    elif size < len(train):
        draws = uniform(config.seed, Stream.RESAMPLE, train)[:, 0]
        train = train[np.sort(np.argsort(draws)[:size])]
    return train


def choose_images(config: Config, dataset: Dataset) -> Dataset:
    """Folds divide the training split, and take the validation split's place."""
    data = config.data
    if not (data.folds or data.bootstrap or data.fraction < 1):
        return dataset
    if data.folds and dataset.train.groups is not None:
        validates = _fold_by_group(data, dataset)
        train, fold = _training_rows(config, validates), np.flatnonzero(validates)
    else:
        train, fold = choose_rows(config, len(dataset.train), 0)
    val = dataset.train.select(fold) if data.folds else dataset.val
    held_out = dataset.held_out or bool(data.folds)
    return dataclasses.replace(
        dataset, train=dataset.train.select(train), val=val, held_out=held_out
    )


def _fold_by_group(data: DataConfig, dataset: Dataset) -> np.ndarray:
    fold, folds = (
        _fold(data, len(dataset.train)),
        fold_of_each(dataset.train, data.folds, dataset.task),
    )
    if len(np.unique(folds)) < data.folds:
        groups = len(np.unique(np.asarray(dataset.train.groups)))
        what = f"groups by {name}" if (name := dataset.columns.group) else "different images"
        raise InputError(
            f"data.folds is {data.folds}, but the training split has only {groups:,} {what} to "
            "divide. Give fewer folds."
        )
    return folds == fold


@functools.lru_cache(4)
def _fixed_order(count: int) -> np.ndarray:
    return np.argsort(uniform(0, Stream.SPLIT, np.arange(count))[:, 0], kind="stable")
