"""`kernels/max_pool.py`'s pool, with a backward pass that a CPU can vectorise."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.max_pool import Window, winners
from resnet_jax.kernels.norm import widen


def max_pool(x: Array, window: Window) -> Array:
    return _max_pool(window, x.shape, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _max_pool(window: Window, shape: tuple[int, ...], x: Array) -> Array:
    return winners(x, window)[0]


def _backward(window: Window, shape: tuple[int, ...], place: Array, dy: Array) -> tuple[Array]:
    """Pixel `stride * i + p` is tap `p + before - stride * d` of window `i + d`.

    Each phase `p` is computed apart, so that its taps are constants.
    """
    size, stride, (before, _) = window
    batch, height, width, channels = shape
    rows, cols = -(-height // stride), -(-width // stride)

    def phase(p: int, q: int) -> Array:
        total = widen(jnp.zeros((batch, rows, cols, channels), dy.dtype))
        taps = (range((n + before) % stride, size, stride) for n in (p, q))
        for row, col in itertools.product(*taps):
            down, right = (p + before - row) // stride, (q + before - col) // stride
            vertical = (-down, rows - dy.shape[1] + down, 0)
            horizontal = (-right, cols - dy.shape[2] + right, 0)
            won = jnp.where(place == size * row + col, dy, 0)
            shift = ((0, 0, 0), vertical, horizontal, (0, 0, 0))
            total += jax.lax.pad(won, jnp.zeros((), dy.dtype), shift)
        return total.astype(dy.dtype)

    lines = [jnp.stack([phase(p, q) for q in range(stride)], axis=3) for p in range(stride)]
    dx = jnp.stack(lines, axis=2).reshape(batch, stride * rows, stride * cols, channels)
    return (dx[:, :height, :width],)


_max_pool.defvjp(lambda window, shape, x: winners(x, window), _backward)
