"""Training images exactly as the network gets them, in a grid with their labels."""

import contextlib
import io
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from PIL import Image, ImageDraw, ImageFont

from input_pipeline.class_names import readable_names
from input_pipeline.index import Dataset
from resnet_jax.config import Config, override
from resnet_jax.gpu.devices import DATA_AXIS
from resnet_jax.training.augment import Augmented, augment
from resnet_jax.training.data import build_loader
from resnet_jax.training.objective import MEAN_RGB, STD_RGB

SAMPLES = 32
_COLUMNS, _TILE, _GAP, _CAPTION = 8, 160, 8, 36


class Sample(NamedTuple):
    image: np.ndarray
    shares: dict[str, float]
    """Its labels in words, and the share of each: two under Mixup or CutMix."""


def _samples(config: Config, dataset: Dataset) -> list[Sample]:
    config = override(config, {"data.skip_unreadable": True, "data.cache": "off"})
    config = override(config, {"batch_size": min(SAMPLES, len(dataset.train))})
    loader = build_loader(config, dataset)
    images, labels = (array[0] for array in loader.train_window(0)[:2])

    def run(images: Array, rows: Array) -> Augmented:
        return augment(config.augment, config.seed, jax.numpy.int32(0), images, rows)

    mesh, whole = Mesh(np.array(jax.devices("cpu")[:1]), (DATA_AXIS,)), PartitionSpec()
    sharded = jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    pixels, partners, share = jax.device_get(jax.jit(sharded)(images, np.arange(len(images))))
    values = loader.target_scale.in_units(labels) if loader.target_scale else labels
    names = list(readable_names(dataset).values())
    texts = [_in_words(label, names, dataset.task) for label in values]
    samples = []
    for row, image in enumerate((pixels * STD_RGB + MEAN_RGB).round().astype(np.uint8)):
        shares = {texts[row]: 1.0}
        if partners is not None and texts[partners[row]] != texts[row]:
            shares = {texts[row]: 1 - share, texts[partners[row]]: share}
        samples.append(Sample(image, shares))
    return samples


def _in_words(label: np.ndarray, names: list[str], task: str) -> str:
    if task == "classes":
        return names[int(label)]
    if task == "multilabel":
        return ", ".join(itertools.compress(names, label)) or "(no label)"
    return ", ".join(f"{name} {value:.4g}" for name, value in zip(names, label, strict=True))


def contact_sheet(config: Config, dataset: Dataset, image_format: str) -> bytes:
    samples = _samples(config, dataset)
    columns = min(_COLUMNS, len(samples))
    width, height = _TILE + _GAP, _TILE + _CAPTION
    size = (columns * width + _GAP, math.ceil(len(samples) / columns) * height + _GAP)
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(13)
    for number, sample in enumerate(samples):
        # A tile of its own for each, which cuts off a long name.
        tile = Image.new("RGB", (_TILE, height), "white")
        image = Image.fromarray(sample.image)
        tile.paste(image.resize((_TILE, _TILE), 0 if image.width < _TILE else Image.Resampling.BOX))
        lines = [
            f"{share:.0%} {name}" if len(sample.shares) > 1 else name
            for name, share in sample.shares.items()
        ]
        ImageDraw.Draw(tile).text((0, _TILE + 1), "\n".join(lines), "black", font, spacing=2)
        sheet.paste(tile, (_GAP + number % columns * width, _GAP + number // columns * height))
    sheet.save(encoded := io.BytesIO(), image_format)
    return encoded.getvalue()


def is_sheet(path: Path) -> bool:
    """By the grid's size and its white margin. Raises `OSError` for what is no image."""
    with contextlib.suppress(Image.DecompressionBombError), Image.open(path) as image:
        columns, spare_width = divmod(image.width - _GAP, _TILE + _GAP)
        rows, spare_height = divmod(image.height - _GAP, _TILE + _CAPTION)
        fits = columns == _COLUMNS or (rows == 1 and columns < _COLUMNS)
        if fits and not spare_width and not spare_height and 0 < rows * columns <= SAMPLES:
            return min(image.crop((0, 0, image.width, _GAP // 2)).convert("L").tobytes()) > 224
    return False
