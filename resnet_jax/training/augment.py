"""The augmentation that runs on the device, inside the step, after torchvision's.

Every device draws the numbers of the whole batch from the seed and the step, and takes its own
rows, so the result is the same for any number of devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.config import AugmentConfig
from resnet_jax.gpu.devices import DATA_AXIS
from resnet_jax.training.objective import normalize_images
from resnet_jax.training.trivial_augment import trivial_augment

_ERASE_AREA = (0.02, 0.33)
_ERASE_ASPECT = (0.3, 3.3)
_ERASE_ATTEMPTS = 10
_TURN_STREAM = 3  # after the three that the key is split into


class Augmented(NamedTuple):
    images: Array
    """Normalised, float32."""
    partner_labels: Array | None = None
    partner_share: Array | float = 0.0
    """How much of each image, and of its target, is its partner's."""


def augment(
    config: AugmentConfig, seed: int, step: Array, images: Array, labels: Array
) -> Augmented:
    """One device's rows, under `shard_map`. `images` is uint8 `[rows, size, size, 3]`."""
    if config == AugmentConfig():
        return Augmented(normalize_images(images))
    key = jax.random.fold_in(jax.random.key(jnp.uint32(seed)), step)
    trivial_key, erase_key, mix_key = jax.random.split(key, 3)
    if config.vertical_flip or config.quarter_turns:
        draws = _own_draws(jax.random.fold_in(key, _TURN_STREAM), len(images), 3)
        images = _flip_and_turn(config, images, draws < 0.5)
    if config.trivial:
        images = trivial_augment(images, _own_draws(trivial_key, len(images), 3))
    images = normalize_images(images)
    if config.erase:
        draws = _own_draws(erase_key, len(images), 3 + 2 * _ERASE_ATTEMPTS)
        images = jax.vmap(_erase, (0, 0, None))(images, draws, config.erase)
    if not (config.mixup or config.cutmix):
        return Augmented(images)
    weights = _partner_weights(config, mix_key, images.shape[1])
    mixed = images + weights[..., None] * (previous(images) - images)
    return Augmented(mixed, previous(labels), weights.mean())


def _own_draws(key: Array, rows: int, draws: int) -> Array:
    everyone = jax.random.uniform(key, (jax.lax.axis_size(DATA_AXIS) * rows, draws))
    return jax.lax.dynamic_slice_in_dim(everyone, jax.lax.axis_index(DATA_AXIS) * rows, rows)


def previous(rows: Array) -> Array:
    """Each row's partner: the one before it in the global batch."""
    devices = jax.lax.axis_size(DATA_AXIS)
    if devices == 1:  # no collective, which would end a CUDA graph
        return jnp.roll(rows, 1, axis=0)
    handed_on = jax.lax.ppermute(
        rows[-1:], DATA_AXIS, [(d, (d + 1) % devices) for d in range(devices)]
    )
    return jnp.concatenate([handed_on, rows[:-1]])


def _flip_and_turn(config: AugmentConfig, images: Array, coins: Array) -> Array:
    """A quarter turn and a half turn, each on the toss of a coin, make the four turns alike."""
    flip, quarter, half = coins.T[..., None, None, None]
    if config.vertical_flip:
        images = jnp.where(flip, images[:, ::-1], images)
    if config.quarter_turns:
        images = jnp.where(quarter, jnp.rot90(images, axes=(1, 2)), images)
        images = jnp.where(half, images[:, ::-1, ::-1], images)
    return images


def _rectangle(size: int, top: Array, left: Array, height: Array, width: Array) -> Array:
    y, x = jnp.indices((size, size))
    return (top <= y) & (y < top + height) & (left <= x) & (x < left + width)


def _erase(image: Array, draws: Array, probability: float) -> Array:
    """Zhong et al. 2017: set a random rectangle to the mean colour, taking the first that fits."""
    size, (chance, down, across) = len(image), draws[:3]
    area_draws, aspect_draws = draws[3:].reshape(2, -1)
    area = size**2 * (_ERASE_AREA[0] + area_draws * (_ERASE_AREA[1] - _ERASE_AREA[0]))
    aspect = _ERASE_ASPECT[0] * (_ERASE_ASPECT[1] / _ERASE_ASPECT[0]) ** aspect_draws
    heights, widths = jnp.round(jnp.sqrt(area * aspect)), jnp.round(jnp.sqrt(area / aspect))
    fits = (heights < size) & (widths < size)
    height, width = heights[fits.argmax()], widths[fits.argmax()]
    top, left = jnp.floor(down * (size - height + 1)), jnp.floor(across * (size - width + 1))
    erased = _rectangle(size, top, left, height, width) & fits.any() & (chance < probability)
    return jnp.where(erased[..., None], 0, image)


def _partner_weights(config: AugmentConfig, key: Array, size: int) -> Array:
    """`[size, size]`, for the whole batch: even for Mixup, and a rectangle for CutMix."""
    place_key, share_key = jax.random.split(key)
    coin, down, across = jax.random.uniform(place_key, (3,))
    cut = coin < 0.5 if config.mixup and config.cutmix else bool(config.cutmix)
    alpha = jnp.where(cut, config.cutmix, config.mixup)
    share = jax.random.beta(share_key, alpha, alpha)
    half = jnp.floor(size * jnp.sqrt(share) / 2)
    top, left = jnp.floor(down * size) - half, jnp.floor(across * size) - half
    return jnp.where(cut, _rectangle(size, top, left, 2 * half, 2 * half), share)
