"""Progressive resizing: the side of the images that the network trains on, epoch by epoch."""

import jax
from jax import Array

from resnet_jax.config import Config


def size_in_epoch(config: Config, epoch: int) -> int:
    """Epochs count from 0. The sizes before the last share their epochs evenly."""
    resizing, last = config.resizing, config.train_size
    early_epochs = min(round(resizing.until * config.epochs), config.epochs - 1)
    if not resizing.start or epoch >= early_epochs:
        return last
    rises = resizing.sizes - 1
    return resizing.start + (last - resizing.start) * (epoch * rises // early_epochs) // rises


def sizes_from(config: Config, first_epoch: int) -> dict[int, int]:
    """Of each epoch that is still to come."""
    return {epoch: size_in_epoch(config, epoch) for epoch in range(first_epoch, config.epochs)}


def resize(images: Array, size: int) -> Array:
    """Float images `[batch, side, side, 3]`, with the loader's antialiased bilinear filter."""
    shape = (len(images), size, size, 3)
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if images.shape == shape:
        return images
    return jax.image.resize(images, shape, "bilinear", precision=precision)
