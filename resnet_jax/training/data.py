"""From a config to its data set and loader."""

import atexit
import logging
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from input_pipeline.demo import ensure_demo_set
from input_pipeline.errors import DataError
from input_pipeline.index import Dataset
from input_pipeline.layouts import open_dataset
from resnet_jax.config import DEMO_DATA, Config
from resnet_jax.errors import InputError
from resnet_jax.runtime import paths

if TYPE_CHECKING:
    from input_pipeline.loader import Loader

log = logging.getLogger(__name__)


def index_dataset(config: Config, *, allow_fatal_problems: bool = False) -> Dataset:
    """Raises `DataError`."""
    path = config.data.path
    if path is None:
        raise InputError(f"The recipe {config.name} names no data. Give its folder with --data.")
    return open_dataset(
        data_folder(path),
        holdout=config.data.holdout,
        cache_folder=paths.cache_root() / "index",
        allow_fatal_problems=allow_fatal_problems,
        always_hold_out=config.data.always_hold_out,
    )


def find_dataset(config: Config) -> Dataset:
    """Index the config's data, check its class count, and say what the user should know."""
    try:
        dataset = index_dataset(config)
    except DataError as error:
        raise InputError(str(error)) from None
    for note in dataset.notes:
        log.info(note)
    for problem in dataset.problems:
        log.warning(problem.message)
    require_class_count(config, dataset)
    return dataset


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
