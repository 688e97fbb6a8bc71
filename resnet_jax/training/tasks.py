"""What the image networks learn: each a `device_step.Task`, to be run under `shard_map`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.config import Config
from resnet_jax.gpu.devices import DATA_AXIS
from resnet_jax.kernels.exchange import mean_over_devices
from resnet_jax.models.registry import Model
from resnet_jax.models.ssd import default_boxes
from resnet_jax.networks import BOXES_PER_IMAGE, NETWORKS
from resnet_jax.training.augment import augment
from resnet_jax.training.multibox import match, multibox_loss
from resnet_jax.training.objective import cross_entropy, label_rank, normalize_images
from resnet_jax.training.resizing import resize
from resnet_jax.training.step import LossOutput

_DROPOUT_STREAM = 2**32 - 1  # no step has this number, so augmentation never draws the same


def input_shapes(config: Config) -> list[tuple[tuple[int, ...], Any]]:
    """The shape and type of each input of the config's task, for one example."""
    image = ((config.data.image_size, config.data.image_size, 3), np.uint8)
    if NETWORKS[config.model.name].detects:
        return [image, ((BOXES_PER_IMAGE,), np.int32), ((BOXES_PER_IMAGE, 4), np.float32)]
    return [image, ((), np.int32)]


def image_task(config: Config, model: Model) -> "Classification | Detection":
    if NETWORKS[config.model.name].detects:
        return Detection(model)
    return Classification(config, model, config.seed)


class _Labelled(NamedTuple):
    images: Array
    labels: Array
    partner_labels: Array | None
    partner_shares: Array
    dropout_keys: Array | None


@dataclass(frozen=True)
class Classification:
    """The inputs are uint8 images and their labels."""

    config: Config
    model: Model
    seed: Any
    """A number, or an array where several runs are vectorised."""

    def examples(self, step: Array, images: Array, labels: Array) -> _Labelled:
        with jax.named_scope("augment"):
            batch = augment(self.config.augment, self.seed, step, images, labels)
            images = resize(batch.images, self.config.train_size)
        keys = None
        if NETWORKS[self.config.model.name].dropout:
            keys = example_keys(self.seed, step, len(labels))
        shares = jnp.broadcast_to(batch.partner_share, labels.shape)
        return _Labelled(images, labels, batch.partner_labels, shares, keys)

    def outcome(self, variables: Any, examples: _Labelled) -> LossOutput:
        keys = () if examples.dropout_keys is None else (examples.dropout_keys,)
        if self.config.model.freeze_backbone:
            params = variables["params"]
            variables = variables | {
                "params": jax.lax.stop_gradient(params) | {"head": params["head"]}
            }
        logits, changed = self.model.apply(variables, examples.images, *keys, mutable="batch_stats")
        with jax.named_scope("loss"):
            scores = self._scores(logits, examples.labels)
            if examples.partner_labels is not None:
                partners = self._scores(logits, examples.partner_labels)
                pairs = zip(scores, partners, strict=True)
                scores = [own + examples.partner_shares * (other - own) for own, other in pairs]
            loss, accuracy = (score.mean() for score in scores)
        return LossOutput(loss, accuracy, changed.get("batch_stats", {}))

    def _scores(self, logits: Array, labels: Array) -> list[Array]:
        loss = cross_entropy(logits, labels, self.config.label_smoothing)
        return [loss, (label_rank(logits, labels) == 0).astype(loss.dtype)]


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

    def examples(self, step: Array, images: Array, labels: Array, boxes: Array) -> _Matched:
        with jax.named_scope("loss"):
            classes, offsets = match(default_boxes(), boxes, labels)
            # The loss is divided by the matches of the global batch, however that is split.
            matches = (classes > 0).sum(axis=1).mean(dtype=offsets.dtype)
            rows = len(images) * jax.lax.axis_size(DATA_AXIS)
            weight = 1 / jnp.maximum(mean_over_devices(matches, DATA_AXIS), 1 / rows)
        with jax.named_scope("augment"):
            images = normalize_images(images)
        return _Matched(images, classes, offsets, jnp.broadcast_to(weight, len(images)))

    def outcome(self, variables: Any, examples: _Matched) -> LossOutput:
        found: Any = self.model.apply(variables, examples.images)
        with jax.named_scope("loss"):
            losses = multibox_loss(found, examples.classes, examples.offsets)
            return LossOutput((examples.weights * losses).mean(), jnp.zeros(()), {})
