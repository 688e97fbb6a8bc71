"""TrivialAugment (Müller and Hutter 2021) on the device, with torchvision's wide ranges.

Each image gets one of fourteen operations. Every one is a warp, a blend or a table look-up, so all
images pass through those three stages, and two of them leave each image as it is.
"""

import jax
import jax.numpy as jnp
from jax import Array

OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"),
    *("Brightness", "Color", "Contrast", "Sharpness"),
    *("Posterize", "Solarize", "AutoContrast", "Equalize"),
)
BINS = 31


def trivial_augment(images: Array, draws: Array) -> Array:
    """uint8 `[n, size, size, 3]`, given uniform `draws` `[n, 3]`: operation, strength and sign."""
    operation = (draws[:, 0] * len(OPERATIONS)).astype(jnp.int32)
    strength = jnp.floor(draws[:, 1] * BINS) / (BINS - 1)
    return jax.vmap(_apply)(images, operation, strength, jnp.where(draws[:, 2] < 0.5, -1.0, 1.0))


def _apply(image: Array, operation: Array, strength: Array, sign: Array) -> Array:
    chosen = {name: operation == number for number, name in enumerate(OPERATIONS)}
    image = _warp(image, chosen, sign * strength)
    image = _blend(image, chosen, sign * strength)
    return _look_up(image, chosen, strength)


def _warp(image: Array, chosen: dict[str, Array], amount: Array) -> Array:
    """Each pixel takes the nearest source pixel, or black."""
    size = image.shape[0]
    y, x = jnp.indices((size, size)) + 0.5
    angle = chosen["Rotate"] * amount * jnp.radians(135.0)
    across, down = x - size / 2, y - size / 2
    source_x = size / 2 + jnp.cos(angle) * across - jnp.sin(angle) * down
    source_y = size / 2 + jnp.sin(angle) * across + jnp.cos(angle) * down
    shear, shift = 0.99 * amount, jnp.trunc(32 * amount)
    source_x += chosen["ShearX"] * shear * y - chosen["TranslateX"] * shift
    source_y += chosen["ShearY"] * shear * x - chosen["TranslateY"] * shift
    rows, columns = jnp.floor(source_y).astype(jnp.int32), jnp.floor(source_x).astype(jnp.int32)
    return image.at[rows, columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _blend(image: Array, chosen: dict[str, Array], amount: Array) -> Array:
    """Move away from, or towards, a black, grey, flat or blurred version."""
    x, size = image.astype(jnp.float32), image.shape[0]
    grey = jnp.floor((x * jnp.array([0.2989, 0.587, 0.114])).sum(axis=-1, keepdims=True))
    around = sum(x[i : size - 2 + i, j : size - 2 + j] for i in range(3) for j in range(3))
    blurred = x.at[1:-1, 1:-1].set(jnp.round((around + 4 * x[1:-1, 1:-1]) / 13))
    versions = {"Brightness": 0 * x, "Color": grey, "Contrast": grey.mean(), "Sharpness": blurred}
    away = sum(chosen[name] * (x - version) for name, version in versions.items())
    return jnp.clip(x + 0.99 * amount * away, 0, 255).astype(jnp.uint8)


def _look_up(image: Array, chosen: dict[str, Array], strength: Array) -> Array:
    levels, channels = jnp.arange(256)[:, None], jnp.arange(3)
    low, high = (bound(image, axis=(0, 1)).astype(jnp.int32) for bound in (jnp.min, jnp.max))
    dropped_bits = jnp.round(6 * strength).astype(jnp.int32)

    # The other images' counts fall out of bounds, and cost no atomic additions.
    bins = jnp.where(chosen["Equalize"], image.astype(jnp.int32), 256)
    counts = jnp.zeros((256, 3), jnp.int32).at[bins, channels].add(1, mode="drop")
    step = (image[..., 0].size - counts[high, channels]) // 255
    equalized = (counts.cumsum(axis=0) - counts + step // 2) // jnp.maximum(step, 1)

    stretched = (levels - low) * 255 // jnp.maximum(high - low, 1)
    tables = {
        "Posterize": levels >> dropped_bits << dropped_bits,
        "Solarize": jnp.where(levels >= 255 * (1 - strength), 255 - levels, levels),
        "AutoContrast": jnp.where(high > low, stretched, levels),
        "Equalize": jnp.where(step > 0, equalized, levels),
    }
    table = jnp.broadcast_to(levels, (256, 3))
    for name, candidate in tables.items():
        table = jnp.where(chosen[name], candidate, table)
    return jnp.clip(table, 0, 255).astype(jnp.uint8)[image, channels]
