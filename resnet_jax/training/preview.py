"""Training images exactly as the network gets them, for a person to look at."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from input_pipeline.index import Dataset
from resnet_jax.config import Config
from resnet_jax.gpu.devices import DATA_AXIS
from resnet_jax.training.augment import Augmented, augment
from resnet_jax.training.data import build_loader
from resnet_jax.training.objective import MEAN_RGB, STD_RGB


class Sample(NamedTuple):
    image: np.ndarray
    shares: dict[str, float]
    """Its classes, and the share of each: two under Mixup or CutMix."""


def augmented_samples(config: Config, dataset: Dataset, count: int) -> list[Sample]:
    config = dataclasses.replace(config, batch_size=min(count, len(dataset.train)))
    images, labels = (array[0] for array in build_loader(config, dataset).train_window(0))

    def run(images: Array, labels: Array) -> Augmented:
        return augment(config.augment, config.seed, jax.numpy.int32(0), images, labels)

    mesh, whole = Mesh(np.array(jax.devices("cpu")[:1]), (DATA_AXIS,)), PartitionSpec()
    sharded = jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    pixels, partners, share = jax.device_get(jax.jit(sharded)(images, labels))
    samples = []
    for row, image in enumerate((pixels * STD_RGB + MEAN_RGB).round().astype(np.uint8)):
        shares = {dataset.classes[labels[row]]: 1.0}
        if partners is not None and partners[row] != labels[row]:
            shares = dict.fromkeys(shares, 1 - share) | {dataset.classes[partners[row]]: share}
        samples.append(Sample(image, shares))
    return samples
