"""Batches for training and validation. Each is a pure function of the seed and its number."""

import contextlib
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import grain
import numpy as np

from input_pipeline import crops
from input_pipeline.images import ImageCache, Images, decoded_bytes
from input_pipeline.index import Dataset
from input_pipeline.randomness import Stream, epoch_order, uniform
from input_pipeline.resources import usable_cpus, usable_memory_bytes
from input_pipeline.workers import Workers, anonymous_file

BUFFER_BYTES = 2**30
"""The most that batches being made, or waiting to be used, hold. One batch is always allowed."""
CACHE_SHARE = 0.25
"""The share of the usable memory that decoded images may take."""
PADDING = -1
"""The label of the rows that fill up the last validation batch."""


class Batch(NamedTuple):
    images: np.ndarray
    """uint8 `[..., batch, size, size, 3]`"""
    labels: np.ndarray
    """int32 `[..., batch]`"""


@dataclass(frozen=True)
class LoaderSettings:
    batch_size: int
    image_size: int
    seed: int = 0
    crop: str = "none"
    flip: bool = True
    workers: int = 0
    cache: bool = True
    padding: int = 4
    skip_unreadable: bool = False
    rows: tuple[int, int] | None = None
    """Where this process's share of each batch starts and stops, if it is one of several."""
    neighbours: int = 1
    """The processes of the run that share this host's memory."""
    val_size: int = 0
    """0 is `image_size`."""


class Loader:
    def __init__(self, dataset: Dataset, settings: LoaderSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self.steps_per_epoch = len(dataset.train) // settings.batch_size
        self.val_steps = math.ceil(len(dataset.val) / settings.batch_size)
        self.workers = settings.workers or min(
            usable_cpus(), max(1, (os.cpu_count() or 1) // settings.neighbours)
        )
        self._rows = np.arange(*settings.rows or (settings.batch_size,))
        size, resized = settings.image_size, settings.crop == "resized"
        self._shape = (size, size, 3)
        self._val_size = val_size = settings.val_size or size
        self._short_side = crops.validation_short_side(val_size, settings.crop)

        room = CACHE_SHARE * usable_memory_bytes() / settings.neighbours if settings.cache else 0
        val_bytes, train_bytes = (
            3 * len(dataset.val) * val_size**2,
            3 * len(dataset.train) * size**2,
        )
        keep_val = val_bytes <= room
        room -= keep_val * val_bytes
        if resized and room:
            train_bytes = decoded_bytes(dataset.train)
        self.cached = 0 < train_bytes <= room
        self._shelf = ImageCache(anonymous_file(), room) if resized and self.cached else None
        if self._shelf:
            weakref.finalize(self, os.close, self._shelf.descriptor)

        self._pool = Workers(self.workers, [self._shelf.descriptor] if self._shelf else [])
        images = functools.partial(Images, workers=self._pool, skip=settings.skip_unreadable)
        self._val = images(dataset.val, val_size, keep_centres=keep_val)
        self._train = images(dataset.train, size, keep_centres=self.cached and not resized)
        self._order = functools.lru_cache(2)(epoch_order)
        self._order_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    @property
    def skipped(self) -> list[str]:
        """A sentence for each unreadable image that was passed over so far."""
        return sorted([*self._train.skipped.copy().values(), *self._val.skipped.copy().values()])

    def train_window(self, first_step: int, steps: int = 1) -> Batch:
        """The batches of consecutive steps, stacked: `[steps, batch, ...]`."""
        settings, numbers = self.settings, np.arange(first_step, first_step + steps)
        indices = np.concatenate([self._indices(step)[self._rows] for step in numbers.tolist()])
        positions = (numbers[:, None] * settings.batch_size + self._rows).ravel()
        flips = (uniform(settings.seed, Stream.FLIP, positions)[:, 0] < 0.5) & settings.flip

        if settings.crop == "resized":
            draws = uniform(settings.seed, Stream.CROP, positions, crops.RESIZED_CROP_DRAWS)
            images = self._train.resized_crops(indices, draws, flips, self._shelf)
        else:
            images = self._train.centres(indices, settings.image_size)
            originals = images[flips]
            crops.mirror(originals, out=(mirrored := np.empty_like(originals)))
            images[flips] = mirrored
        if settings.crop == "pad":
            draws = uniform(settings.seed, Stream.CROP, positions, 2)
            images = crops.pad_and_crop(images, settings.padding, draws)
        labels = self.dataset.train.labels[indices]
        return Batch(images.reshape(steps, -1, *self._shape), labels.reshape(steps, -1))

    def _indices(self, step: int) -> np.ndarray:
        """An epoch is one shuffle of the set, less the images that do not fill its last batch."""
        epoch, number = divmod(step, self.steps_per_epoch)
        with self._order_lock:  # or every worker would shuffle the new epoch at once
            order = self._order(self.settings.seed, epoch, len(self.dataset.train))
        return order[number * self.settings.batch_size :][: self.settings.batch_size]

    def val_batch(self, number: int) -> Batch:
        split, size = self.dataset.val, len(self._rows)
        shape = (size, self._val_size, self._val_size, 3)
        batch = Batch(np.zeros(shape, np.uint8), np.full(size, PADDING, np.int32))
        wanted = number * self.settings.batch_size + self._rows
        wanted = wanted[wanted < len(split)]
        batch.images[: len(wanted)] = self._val.centres(found := wanted.copy(), self._short_side)
        # A skipped image is left out, so that the one in its place does not count twice.
        batch.labels[: len(wanted)] = np.where(found == wanted, split.labels[wanted], PADDING)
        return batch

    def train_windows(
        self, start: int, stop: int, steps: int = 1
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """The windows that cover the steps from `start` to `stop`. Each begins at a multiple of
        `steps`, so a step's row is its number modulo that."""
        make = functools.partial(self.train_window, steps=steps)
        return self._prefetched(
            make, range(start - start % steps, stop, steps), steps * math.prod(self._shape)
        )

    def val_batches(self) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """Every validation image exactly once."""
        return self._prefetched(self.val_batch, range(self.val_steps), 3 * self._val_size**2)

    @contextlib.contextmanager
    def _prefetched(
        self, make: Callable[[int], Batch], numbers: range, row_bytes: int
    ) -> Iterator[Iterator[Batch]]:
        # Grain's elements are whole batches: it spends up to 0.4 ms on each, whatever its size.
        each_bytes = len(self._rows) * row_bytes
        ahead = max(1, min(2 * self.workers, BUFFER_BYTES // each_bytes))
        options = grain.ReadOptions(min(self.workers, ahead), prefetch_buffer_size=ahead)
        batches = grain.MapDataset.source(numbers).map(make).to_iter_dataset(options).__iter__()
        try:
            yield batches
        finally:
            batches.close()
