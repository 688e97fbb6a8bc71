"""From a config to its data set and loader."""

import atexit
import logging
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from input_pipeline.demo import ensure_demo_set
from input_pipeline.depth import PixelRange, describe_range
from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.fingerprint import Seen
from input_pipeline.index import Dataset
from input_pipeline.layouts import find_images
from input_pipeline.layouts.classes import assemble
from input_pipeline.layouts.unused import in_words
from input_pipeline.partition import held_out_counts
from input_pipeline.pixel_range import find_pixel_range, parse_pixel_range
from resnet_jax.config import DEMO_DATA, Config, DataConfig
from resnet_jax.errors import InputError
from resnet_jax.storage import paths
from resnet_jax.training import begun_data
from resnet_jax.training.record import RunRecord
from resnet_jax.training.selection import label_columns, ready_to_split

if TYPE_CHECKING:
    from input_pipeline.loader import Loader

log = logging.getLogger(__name__)


def index_dataset(
    config: Config, begun: RunRecord | None = None, seen: Seen | None = None
) -> Dataset:
    """With its problems, fatal ones too. Raises `DataError` if it cannot be indexed.

    A run that has `begun` keeps its splits and its pixel range. A new one does not hold out what
    its weights have `seen`.
    """
    data = config.data
    if data.path is None:
        raise InputError(f"The recipe {config.name} names no data. Give its folder with --data.")
    folder, cache = data_folder(data.path), paths.cache_root() / "index"
    if begun:
        dataset = begun_data.as_begun(config, begun, folder, cache)
    else:
        found = find_images(folder, data.splits, cache, label_columns(data))
        found = ready_to_split(found, cache, config)
        dataset = assemble(found, data.holdout, always_hold_out=data.always_hold_out)
        if seen:
            dataset = begun_data.after_earlier_run(dataset, found, data, seen)
    if not begun or begun.settings.get("data.holdout") != data.holdout:
        _require_holdout_applies(data, dataset)
    if begun and begun.settings.get("data.pixel_range", "auto") == data.pixel_range:
        return dataset.with_pixel_range(begun.pixel_range)
    return dataset.with_pixel_range(_pixel_range(data, dataset))


def find_dataset(
    config: Config, begun: RunRecord | None = None, seen: Seen | None = None
) -> Dataset:
    """Index the config's data, check its class count, and say what the user should know."""
    try:
        dataset = index_dataset(config, begun, seen).require_sound()
    except DataError as error:
        raise InputError(str(error)) from None
    for note in dataset.notes:
        log.info(note)
    for problem in dataset.problems:
        log.warning(problem.message)
    require_class_count(config, dataset)
    return dataset


def describe_reading(dataset: Dataset) -> list[tuple[str, str]]:
    """The banner's lines on how deep images are scaled, and on the files that are not used."""
    lines = [("Unused", line) for line in in_words(dataset.unused)]
    if dataset.pixel_range:
        lines.insert(0, ("Pixels", describe_range(dataset.pixel_range)))
    return lines


def _require_holdout_applies(data: DataConfig, dataset: Dataset) -> None:
    if dataset.held_out or data.holdout == DataConfig.holdout:
        return
    if dataset.layout != "packed":
        cause = f"{dataset.root} has a validation split. Leave the setting out"
    elif not _was_held_out_so(dataset, data.holdout):
        cause = (
            f"{dataset.root} is a packed set, whose validation images were fixed when it was "
            "packed. Leave the setting out, pack the originals again with it"
        )
    else:
        return
    raise NotADatasetError(
        f"data.holdout={data.holdout:g} cannot apply: {cause}, or add --set "
        "data.always_hold_out=true to hold out that share of the training split."
    )


def _was_held_out_so(packed: Dataset, share: float) -> bool:
    if packed.holdout:
        return packed.holdout == share
    if packed.task != "classes":
        return False
    classes = len(packed.classes)
    train, val = (np.bincount(one.labels, minlength=classes) for one in (packed.train, packed.val))
    return np.array_equal(val, held_out_counts(train + val, share))


def _pixel_range(data: DataConfig, dataset: Dataset) -> PixelRange | None:
    if data.pixel_range == "auto":
        return dataset.pixel_range or find_pixel_range(dataset.train)
    wanted = None if data.pixel_range == "each" else parse_pixel_range(data.pixel_range)
    if dataset.pixel_range not in (None, wanted):
        raise NotADatasetError(
            f"data.pixel_range cannot apply: {dataset.root} was packed with the range "
            f"{dataset.pixel_range}. Leave the setting out, or pack the originals again with it."
        )
    return wanted


def require_class_count(config: Config, dataset: Dataset) -> None:
    if config.model.num_classes not in (None, len(dataset.classes)):
        raise InputError(
            f"model.num_classes is {config.model.num_classes}, but {dataset.root} has "
            f"{len(dataset.classes)} classes. Check --data, or take the count from the data with "
            "--set model.num_classes=none."
        )


def require_whole_batch(config: Config, dataset: Dataset) -> None:
    if config.batch_size > len(dataset.train):
        raise InputError(
            f"batch_size is {config.batch_size:,}, but {dataset.root} has only "
            f"{len(dataset.train):,} training images. Give a smaller --batch-size."
        )


def build_loader(
    config: Config, dataset: Dataset, rows: tuple[int, int] | None = None, neighbours: int = 1
) -> "Loader":
    from input_pipeline.loader import Loader, LoaderSettings  # Grain imports JAX; indexing need not

    require_whole_batch(config, dataset)
    data = config.data
    settings = LoaderSettings(
        batch_size=config.batch_size,
        image_size=data.image_size,
        seed=config.seed,
        crop=data.crop,
        flip=data.flip,
        workers=data.workers,
        cache=data.cache == "auto",
        padding=data.padding,
        skip_unreadable=data.skip_unreadable,
        rows=rows,
        neighbours=neighbours,
        val_size=config.val_size,
        balance=data.balance,
    )
    return Loader(dataset, settings)


def data_folder(path: str) -> str | Path:
    """The demo's images are generated when they are first asked for."""
    return _demo_folder() if path == DEMO_DATA else path


def _demo_folder() -> Path:
    if cache := paths.cache_folder("demo"):
        try:
            return ensure_demo_set(cache)
        except OSError as error:
            log.warning(f"Cannot keep the demo set in {cache}: {error.strerror}.")
    scratch = tempfile.mkdtemp(prefix="resnet-jax-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return ensure_demo_set(Path(scratch))
