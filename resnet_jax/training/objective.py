"""From uint8 images to a loss and an accuracy; shared by training and evaluation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from input_pipeline.index import LabelKind
from resnet_jax import networks
from resnet_jax.config import Config
from resnet_jax.errors import InputError

MEAN_RGB = 255 * np.array(networks.MEAN_RGB, np.float32)
STD_RGB = 255 * np.array(networks.STD_RGB, np.float32)


def normalize_images(images: Array) -> Array:
    return (images.astype(jnp.float32) - MEAN_RGB) * (1 / STD_RGB)


class Objective(NamedTuple):
    """The kind of labels, and what follows from it in a compiled program.

    No figure of the data is in it, so a sweep's folds share a step: the loader standardises the
    targets, and gives the weights with each batch.
    """

    task: LabelKind = "classes"
    weighted: bool = False

    @classmethod
    def of(cls, config: Config, task: LabelKind) -> "Objective":
        if task == "regression" and config.data.balance != "none":
            raise InputError(
                f"data.balance is {config.data.balance}, but the labels are numbers, for a "
                "regression. Leave it out or, if they are classes, add --set data.task=classes."
            )
        return cls(task, config.data.balance == "loss")

    def label_shape(self, outputs: int) -> tuple[tuple[int, ...], Any]:
        """Of one example, and its type."""
        return ((), np.int32) if self.task == "classes" else ((outputs,), np.float32)

    def targets(self, logits: Array, labels: Array) -> Array:
        """Shaped like `logits`."""
        if self.task == "classes":
            return jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
        return labels.astype(logits.dtype)

    def hits(self, logits: Array, labels: Array) -> Array:
        """Whether each example's class, or all its labels, are right. A regression has no hits."""
        if self.task == "regression":
            return jnp.zeros(len(logits), logits.dtype)
        if self.task == "multilabel":
            return ((logits > 0) == (labels > 0)).all(axis=-1).astype(logits.dtype)
        return (label_rank(logits, labels) == 0).astype(logits.dtype)

    def smoothed(self, targets: Array, smoothing: float) -> Array:
        """Each label is two classes of its own. A regression's values stay as they are."""
        if not smoothing or self.task == "regression":
            return targets
        if self.task == "multilabel":
            return targets + smoothing * (0.5 - targets)
        return optax.smooth_labels(targets, smoothing)

    def losses(
        self, config: Config, logits: Array, targets: Array, weights: Array | None = None
    ) -> Array:
        """`[batch]`, from two arrays `[batch, outputs]`, and weights for its rows or its cells.

        Huber's loss bounds the gradient as cross-entropy does, so a recipe's learning rate suits a
        regression too, and an outlier does not take over.
        """
        if config.loss or self.task == "classes":
            losses = (config.loss or optax.softmax_cross_entropy)(logits, targets)
            losses = losses.astype(logits.dtype)
            return losses if weights is None else losses * weights.mean(axis=-1)
        each = optax.huber_loss if self.task == "regression" else optax.sigmoid_binary_cross_entropy
        cells = each(logits, targets)
        return (cells if weights is None else cells * weights).mean(axis=-1)


CLASSES = Objective()


def label_rank(logits: Array, labels: Array) -> Array:
    """How many classes come before each image's own: 0 is a top-1 hit, below 5 a top-5 hit.

    Ties go to the lower class, as in `argmax`, and a NaN counts against the label.
    """
    own = jnp.take_along_axis(logits, labels[:, None], axis=-1)
    earlier = jnp.arange(logits.shape[-1]) < labels[:, None]
    return jnp.where(earlier, ~(logits < own), ~(logits <= own)).sum(axis=-1)
