"""What the image networks learn: each a `step.Task`, to be run under `shard_map`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.config import Config
from resnet_jax.errors import InputError, blaming
from resnet_jax.gpu.devices import DATA_AXIS, PRECISIONS
from resnet_jax.kernels.exchange import mean_over_devices
from resnet_jax.kernels.norm import widen
from resnet_jax.models.custom import CustomModel
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import Model, build_model
from resnet_jax.models.ssd import default_boxes
from resnet_jax.networks import BOXES_PER_IMAGE, NETWORKS
from resnet_jax.training.augment import augment, previous
from resnet_jax.training.multibox import match, multibox_loss
from resnet_jax.training.objective import Objective, normalize_images
from resnet_jax.training.resizing import resize
from resnet_jax.training.step import LossOutput

_DROPOUT_STREAM = 2**32 - 1  # no step has this number, so augmentation never draws the same


def input_shapes(
    config: Config, objective: Objective, outputs: int
) -> list[tuple[tuple[int, ...], Any]]:
    """The shape and type of each input of the config's task, for one example."""
    image = ((config.data.image_size, config.data.image_size, 3), np.uint8)
    if NETWORKS[config.model.name].detects:
        return [image, ((BOXES_PER_IMAGE,), np.int32), ((BOXES_PER_IMAGE, 4), np.float32)]
    labels = objective.label_shape(outputs)
    return [image, labels, (labels[0], np.float32)] if objective.weighted else [image, labels]


def image_task(config: Config, objective: Objective, model: Model) -> "Supervised | Detection":
    if NETWORKS[config.model.name].detects:
        return Detection(model)
    return Supervised(config, objective, model)


def check_model(config: Config, num_classes: int) -> None:
    """A user's, in both modes and at the sizes that it will get."""
    dtype, resizing = PRECISIONS[config.precision].dtype, config.resizing
    for train, sizes in ((True, {config.train_size, resizing.start}), (False, {config.val_size})):
        model = build_model(config, num_classes, ReferenceLayers(dtype, train=train))
        if isinstance(model, CustomModel):
            model.check(num_classes, sizes - {0})


def check_loss(config: Config, outputs: int) -> None:
    assert config.loss
    given = jax.ShapeDtypeStruct((rows := 8 if outputs == 7 else 7, outputs), np.float32)
    with blaming("The recipe's loss", config.loss):
        found = jax.eval_shape(config.loss, given, given)
    if getattr(found, "shape", None) != (rows,):
        what = f"the shape {list(found.shape)}" if hasattr(found, "shape") else type(found).__name__
        raise InputError(
            f"The recipe's loss gives {what} for logits and targets {list(given.shape)}, but must "
            f"give one value for each example, [batch]: [{rows}]. The trainer takes the mean."
        )


class _Labelled(NamedTuple):
    images: Array
    labels: Array
    partner_labels: Array | None
    partner_shares: Array
    dropout_keys: Array | None
    weights: Array | None
    """`[batch, 1]` for classes, and otherwise one for each label, like `partner_weights`."""
    partner_weights: Array | None


@dataclass(frozen=True)
class Supervised:
    """The inputs are uint8 images, their classes, labels or values, and perhaps weights."""

    config: Config
    objective: Objective
    model: Model

    def examples(
        self, seed: Any, step: Array, images: Array, labels: Array, weights: Array | None = None
    ) -> _Labelled:
        with jax.named_scope("augment"):
            batch = augment(self.config.augment, seed, step, images, labels)
            images = resize(batch.images, self.config.train_size)
        keys = None
        if NETWORKS[self.config.model.name].dropout or self.config.model.build:
            keys = example_keys(seed, step, len(labels))
        shares = jnp.broadcast_to(batch.partner_share, labels.shape[:1])
        partner_weights = None
        if weights is not None:
            weights = weights.reshape(len(labels), -1)
            partner_weights = None if batch.partner_labels is None else previous(weights)
        return _Labelled(
            images, labels, batch.partner_labels, shares, keys, weights, partner_weights
        )

    def loss(self, variables: Any, examples: _Labelled) -> LossOutput:
        keys = () if examples.dropout_keys is None else (examples.dropout_keys,)
        if self.config.model.freeze_backbone:
            params = variables["params"]
            variables = variables | {
                "params": jax.lax.stop_gradient(params) | {"head": params["head"]}
            }
        model: Any = self.model
        logits, changed = model.apply(variables, examples.images, *keys, mutable="batch_stats")
        with jax.named_scope("loss"):
            targets, hits, weights = self._mixed(logits, examples)
            targets = self.objective.smoothed(targets, self.config.label_smoothing)
            loss = self.objective.losses(self.config, logits, targets, weights).mean()
        statistics = changed.get("batch_stats", {})
        # They are averaged with the gradients, so a user's counters travel as floats.
        return LossOutput(loss, hits.mean(), jax.tree.map(widen, statistics))

    def _mixed(self, logits: Array, examples: _Labelled) -> tuple[Array, Array, Array | None]:
        """Each example's targets, hit and weights, with its partner's share in them."""

        def scored(labels: Array) -> tuple[Array, Array]:
            return self.objective.targets(logits, labels), self.objective.hits(logits, labels)

        (targets, hits), weights = scored(examples.labels), examples.weights
        if examples.partner_labels is None:
            return targets, hits, weights
        shares, (other, other_hits) = examples.partner_shares, scored(examples.partner_labels)
        pull = shares[:, None]
        if weights is not None and examples.partner_weights is not None:
            # Cross-entropy is linear in its targets, so this is the sum of both weighted losses.
            theirs = pull * examples.partner_weights
            weights = (1 - pull) * weights + theirs
            pull = theirs / weights
        return targets + pull * (other - targets), hits + shares * (other_hits - hits), weights


def example_keys(seed: Any, step: Array, rows: int) -> Array:
    """A random key for each of this device's rows, from its place in the global batch."""
    stream = jax.random.fold_in(jax.random.key(jnp.uint32(seed)), np.uint32(_DROPOUT_STREAM))
    places = jax.lax.axis_index(DATA_AXIS) * rows + jnp.arange(rows)
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(stream, step), places)


class _Matched(NamedTuple):
    images: Array
    classes: Array
    offsets: Array
    weights: Array


@dataclass(frozen=True)
class Detection:
    """The inputs are uint8 images, and the labels and boxes of their objects. No accuracy."""

    model: Model

    def examples(
        self, seed: Any, step: Array, images: Array, labels: Array, boxes: Array
    ) -> _Matched:
        with jax.named_scope("loss"):
            classes, offsets = match(default_boxes(), boxes, labels)
            # The loss is divided by the matches of the global batch, however that is split.
            matches = (classes > 0).sum(axis=1).mean(dtype=offsets.dtype)
            rows = len(images) * jax.lax.axis_size(DATA_AXIS)
            weight = 1 / jnp.maximum(mean_over_devices(matches, DATA_AXIS), 1 / rows)
        with jax.named_scope("augment"):
            images = normalize_images(images)
        return _Matched(images, classes, offsets, jnp.broadcast_to(weight, len(images)))

    def loss(self, variables: Any, examples: _Matched) -> LossOutput:
        found: Any = self.model.apply(variables, examples.images)
        with jax.named_scope("loss"):
            losses = multibox_loss(found, examples.classes, examples.offsets)
            return LossOutput((examples.weights * losses).mean(), jnp.zeros(()), {})
