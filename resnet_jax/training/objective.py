"""From uint8 images to a loss and an accuracy; shared by training and evaluation."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from resnet_jax import networks
from resnet_jax.config import Config

MEAN_RGB = 255 * np.array(networks.MEAN_RGB, np.float32)
STD_RGB = 255 * np.array(networks.STD_RGB, np.float32)


def normalize_images(images: Array) -> Array:
    return (images.astype(jnp.float32) - MEAN_RGB) * (1 / STD_RGB)


def example_losses(config: Config, logits: Array, targets: Array) -> Array:
    """`[batch]`, from two arrays `[batch, classes]`."""
    losses = (config.loss or optax.softmax_cross_entropy)(logits, targets)
    return losses.astype(logits.dtype)


def label_rank(logits: Array, labels: Array) -> Array:
    """How many classes come before each image's own: 0 is a top-1 hit, below 5 a top-5 hit.

    Ties go to the lower class, as in `argmax`, and a NaN counts against the label.
    """
    own = jnp.take_along_axis(logits, labels[:, None], axis=-1)
    earlier = jnp.arange(logits.shape[-1]) < labels[:, None]
    return jnp.where(earlier, ~(logits < own), ~(logits <= own)).sum(axis=-1)
