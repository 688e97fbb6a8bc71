"""Which examples a run trains and validates on: a fold, a bootstrap or a subset."""

import dataclasses
import functools

import numpy as np

from input_pipeline.index import Dataset
from input_pipeline.randomness import Stream, uniform
from resnet_jax.config import Config
from resnet_jax.errors import InputError


def choose_rows(config: Config, count: int, holdout: float) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows. The split ignores the seed, so that runs can be compared."""
    data, order = config.data, _fixed_order(count)
    start, stop = 0, max(1, round(holdout * count)) if holdout else 0
    if data.folds:
        if data.fold is None or data.folds > count:
            raise InputError(
                f"data.folds is {data.folds}: that needs as many examples, and one fold to "
                "validate on. Choose it with --set data.fold=0, or run them all with sweep."
            )
        start, stop = (count * fold // data.folds for fold in (data.fold, data.fold + 1))
    validates = np.zeros(count, bool)
    validates[order[start:stop]] = True
    train = np.flatnonzero(~validates)
    size = round(data.fraction * len(train))
    if data.bootstrap:
        draws = uniform(config.seed, Stream.RESAMPLE, np.arange(size))[:, 0]
        train = train[np.sort((draws * len(train)).astype(np.int64))]
    elif size < len(train):
        draws = uniform(config.seed, Stream.RESAMPLE, train)[:, 0]
        train = train[np.sort(np.argsort(draws)[:size])]
    return train, np.flatnonzero(validates)


def choose_images(config: Config, dataset: Dataset) -> Dataset:
    """Folds divide the training split, and take the validation split's place."""
    data = config.data
    if not (data.folds or data.bootstrap or data.fraction < 1):
        return dataset
    train, fold = choose_rows(config, len(dataset.train), 0)
    val = dataset.train.select(fold) if data.folds else dataset.val
    held_out = dataset.held_out or bool(data.folds)
    return dataclasses.replace(
        dataset, train=dataset.train.select(train), val=val, held_out=held_out
    )


@functools.lru_cache(4)
def _fixed_order(count: int) -> np.ndarray:
    return np.argsort(uniform(0, Stream.SPLIT, np.arange(count))[:, 0], kind="stable")
