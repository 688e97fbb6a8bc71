"""From uint8 images to a loss and an accuracy; shared by training and evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax import networks

MEAN_RGB = 255 * np.array(networks.MEAN_RGB, np.float32)
STD_RGB = 255 * np.array(networks.STD_RGB, np.float32)


def normalize_images(images: Array) -> Array:
    return (images.astype(jnp.float32) - MEAN_RGB) * (1 / STD_RGB)


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """Each image's loss, `[batch]`. Smoothing spreads its share over all classes, as in PyTorch."""
    classes = logits.shape[-1]
    targets = jax.nn.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
    return -(targets * jax.nn.log_softmax(logits)).sum(axis=-1)


def label_rank(logits: Array, labels: Array) -> Array:
    """How many classes come before each image's own: 0 is a top-1 hit, below 5 a top-5 hit.

    Ties go to the lower class, as in `argmax`, and a NaN counts against the label.
    """
    own = jnp.take_along_axis(logits, labels[:, None], axis=-1)
    earlier = jnp.arange(logits.shape[-1]) < labels[:, None]
    return jnp.where(earlier, ~(logits < own), ~(logits <= own)).sum(axis=-1)
