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
from input_pipeline.images import Images
from input_pipeline.index import Dataset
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
    padding: int = 4
    skip_unreadable: bool = False


class Loader:
    def __init__(self, dataset: Dataset, settings: LoaderSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self.steps_per_epoch = len(dataset.train) // settings.batch_size
        self.val_steps = math.ceil(len(dataset.val) / settings.batch_size)
        self.workers = settings.workers or usable_cpus()
        size = settings.image_size
        self._shape = (size, size, 3)

        # A network trained on random resized crops is evaluated on the middle 87.5%.
        short_side = round(size / 0.875) if settings.crop == "resized" else size
        centre = functools.partial(crops.centre_crop, size=size, short_side=short_side)
        room = CACHE_SHARE * usable_memory_bytes() if settings.cache else 0
        images = functools.partial(Images, skip=settings.skip_unreadable)
        self._val = images(dataset.val, centre, self._shape, room_bytes=room)
        room -= self._val.kept_bytes
        if settings.crop == "resized":
            self._train = images(dataset.train, lambda image: image, None, room_bytes=room)
        else:
            self._train = images(dataset.train, centre, self._shape, room_bytes=room)
        self.cached = self._train.kept_bytes > 0
        self._order = functools.lru_cache(2)(epoch_order)
        self._order_lock = threading.Lock()

    @property
    def skipped(self) -> list[str]:
        """A sentence for each unreadable image that was passed over so far."""
        return sorted([*self._train.skipped.copy().values(), *self._val.skipped.copy().values()])

    def train_window(self, first_step: int, steps: int = 1) -> Batch:
        """The batches of consecutive steps, stacked: `[steps, batch, ...]`."""
        settings = self.settings
        indices = np.concatenate([self._indices(first_step + n) for n in range(steps)])
        positions = first_step * settings.batch_size + np.arange(len(indices))
        flips = (uniform(settings.seed, Stream.FLIP, positions)[:, 0] < 0.5) & settings.flip

        if (images := self._train.all_kept(indices)) is not None:
            originals = images[flips]
            crops.mirror(originals, out=(mirrored := np.empty_like(originals)))
            images[flips] = mirrored
        else:
            images = self._one_by_one(indices, positions, flips)
        if settings.crop == "pad":
            draws = uniform(settings.seed, Stream.CROP, positions, 2)
            images = crops.pad_and_crop(images, settings.padding, draws)
        labels = self.dataset.train.labels[indices]
        return Batch(images.reshape(steps, -1, *self._shape), labels.reshape(steps, -1))

    def _one_by_one(
        self, indices: np.ndarray, positions: np.ndarray, flips: np.ndarray
    ) -> np.ndarray:
        """Decode, crop and flip. An entry of `indices` changes if its image is skipped."""
        settings, images = self.settings, np.empty((len(indices), *self._shape), np.uint8)
        if resized := settings.crop == "resized":
            draws = uniform(
                settings.seed, Stream.CROP, positions, crops.RESIZED_CROP_DRAWS
            ).tolist()
        for row, (index, flip) in enumerate(zip(indices.tolist(), flips.tolist(), strict=True)):
            indices[row], image = self._train.get(index)
            if resized:
                box = crops.random_resized_box(image.shape[0], image.shape[1], draws[row])
                image = crops.resized_crop(image, box, settings.image_size)
            if flip:
                crops.mirror(image, out=images[row])
            else:
                images[row] = image
        return images

    def _indices(self, step: int) -> np.ndarray:
        """An epoch is one shuffle of the set, less the images that do not fill its last batch."""
        epoch, number = divmod(step, self.steps_per_epoch)
        with self._order_lock:  # or every worker would shuffle the new epoch at once
            order = self._order(self.settings.seed, epoch, len(self.dataset.train))
        return order[number * self.settings.batch_size :][: self.settings.batch_size]

    def val_batch(self, number: int) -> Batch:
        split, size = self.dataset.val, self.settings.batch_size
        batch = Batch(np.zeros((size, *self._shape), np.uint8), np.full(size, PADDING, np.int32))
        for row, index in enumerate(range(number * size, min((number + 1) * size, len(split)))):
            found, image = self._val.get(index)
            if found == index:  # a skipped image is left out, so that none counts twice
                batch.images[row], batch.labels[row] = image, split.labels[index]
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
