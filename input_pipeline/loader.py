"""Batches for training and validation. Each is a pure function of the seed and its number."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import grain
import numpy as np

from input_pipeline import crops
from input_pipeline.decode import decode_image
from input_pipeline.errors import DataError
from input_pipeline.index import Dataset, Split
from input_pipeline.randomness import Stream, epoch_order, uniform
from input_pipeline.resources import usable_cpus, usable_memory_bytes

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


class Loader:
    def __init__(self, dataset: Dataset, settings: LoaderSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self.steps_per_epoch = len(dataset.train) // settings.batch_size
        self.val_steps = math.ceil(len(dataset.val) / settings.batch_size)
        self.workers = settings.workers or usable_cpus()
        size = settings.image_size
        self._shape = (size, size, 3)

        random_crop = settings.crop == "resized"
        # A network trained on random resized crops is evaluated on the middle 87.5%.
        short_side = round(size / 0.875) if random_crop else size
        centre = functools.partial(crops.centre_crop, size=size, short_side=short_side)
        fixed_images = len(dataset.val) + (0 if random_crop else len(dataset.train))
        fits = fixed_images * math.prod(self._shape) <= CACHE_SHARE * usable_memory_bytes()
        keep = settings.cache and fits
        self.cached = keep and not random_crop
        self._train = _Images(dataset, dataset.train, centre, self._shape, keep=self.cached)
        self._val = _Images(dataset, dataset.val, centre, self._shape, keep=keep)
        self._order = functools.lru_cache(2)(epoch_order)
        self._order_lock = threading.Lock()

    def train_window(self, first_step: int, steps: int = 1) -> Batch:
        """The batches of consecutive steps, stacked: `[steps, batch, ...]`."""
        settings, split = self.settings, self.dataset.train
        indices = np.concatenate([self._indices(first_step + n) for n in range(steps)])
        positions = first_step * settings.batch_size + np.arange(len(indices))

        if settings.crop == "resized":
            draws = uniform(settings.seed, Stream.CROP, positions, crops.RESIZED_CROP_DRAWS)
            images = np.empty((len(indices), *self._shape), np.uint8)
            for row, index in enumerate(indices):
                image = self._train.decode(index)
                box = crops.random_resized_box(image.shape[0], image.shape[1], draws[row].tolist())
                images[row] = crops.resized_crop(image, box, settings.image_size)
        else:
            images = self._train.fitted(indices)
        if settings.flip:
            flipped = uniform(settings.seed, Stream.FLIP, positions)[:, 0] < 0.5
            images[flipped] = images[flipped].take(np.arange(settings.image_size)[::-1], axis=2)
        return Batch(
            images.reshape(steps, -1, *self._shape), split.labels[indices].reshape(steps, -1)
        )

    def _indices(self, step: int) -> np.ndarray:
        """An epoch is one shuffle of the set, less the images that do not fill its last batch."""
        epoch, number = divmod(step, self.steps_per_epoch)
        with self._order_lock:  # or every worker would shuffle the new epoch at once
            order = self._order(self.settings.seed, epoch, len(self.dataset.train))
        return order[number * self.settings.batch_size :][: self.settings.batch_size]

    def val_batch(self, number: int) -> Batch:
        split, size = self.dataset.val, self.settings.batch_size
        indices = np.arange(number * size, min((number + 1) * size, len(split)))
        batch = Batch(np.zeros((size, *self._shape), np.uint8), np.full(size, PADDING, np.int32))
        batch.images[: len(indices)] = self._val.fitted(indices)
        batch.labels[: len(indices)] = split.labels[indices]
        return batch

    def train_windows(
        self, start: int, stop: int, steps: int = 1
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """The windows that cover the steps from `start` to `stop`. Each begins at a multiple of
        `steps`, so a step's row is its number modulo that."""
        make = functools.partial(self.train_window, steps=steps)
        return self._prefetched(make, range(start - start % steps, stop, steps), steps)

    def val_batches(self) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """Every validation image exactly once."""
        return self._prefetched(self.val_batch, range(self.val_steps), 1)

    @contextlib.contextmanager
    def _prefetched(
        self, make: Callable[[int], Batch], numbers: range, batches_each: int
    ) -> Iterator[Iterator[Batch]]:
        # Grain's elements are whole batches: it spends up to 0.4 ms on each, whatever its size.
        each_bytes = batches_each * self.settings.batch_size * math.prod(self._shape)
        ahead = max(1, min(2 * self.workers, BUFFER_BYTES // each_bytes))
        options = grain.ReadOptions(min(self.workers, ahead), prefetch_buffer_size=ahead)
        batches = grain.MapDataset.source(numbers).map(make).to_iter_dataset(options).__iter__()
        try:
            yield batches
        finally:
            batches.close()


class _Images:
    """A split's images, fitted to the network's size. With `keep`, each is decoded only once."""

    def __init__(
        self,
        dataset: Dataset,
        split: Split,
        fit: Callable[[np.ndarray], np.ndarray],
        shape: tuple[int, int, int],
        *,
        keep: bool,
    ) -> None:
        self._root, self._records, self._fit = dataset.root, split.records, fit
        self._kept = np.empty((len(split), *shape), np.uint8) if keep else None
        self._have = np.zeros(len(split), bool)

    def decode(self, index: int) -> np.ndarray:
        try:
            return decode_image(self._records.read(index))
        except (DataError, OSError) as error:
            path = self._root / self._records.name(index)
            raise DataError(f"Cannot read {path}: {error}. Replace or remove it.") from None

    def fitted(self, indices: np.ndarray) -> np.ndarray:
        if self._kept is None:
            return np.stack([self._fit(self.decode(index)) for index in indices])
        for index in indices[~self._have[indices]]:
            self._kept[index] = self._fit(self.decode(index))
            self._have[index] = True
        return self._kept.take(indices, axis=0)
