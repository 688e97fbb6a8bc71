"""A max pool that keeps each winner's place as int8.

Its input need not be kept, and its backward pass is a gather where XLA's own is a
`select_and_scatter`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.norm import widen


class Window(NamedTuple):
    size: int
    stride: int
    padding: tuple[int, int] = (0, 0)
    """Before and after, on both axes."""


def max_pool_reference(x: Array, window: Window) -> Array:
    size, stride, padding = window
    return jax.lax.reduce_window(
        x,
        -jnp.inf,
        jax.lax.max,
        (1, size, size, 1),
        (1, stride, stride, 1),
        ((0, 0), padding, padding, (0, 0)),
    )


def winners(x: Array, window: Window) -> tuple[Array, Array]:
    """Each window's maximum, and its place by rows. The first of equals wins, as in PyTorch."""
    size, stride, padding = window
    padded = jnp.pad(x, ((0, 0), padding, padding, (0, 0)), constant_values=-jnp.inf)
    batch, height, width, channels = padded.shape
    best, *others = (
        jax.lax.slice(
            padded,
            (0, row, col, 0),
            (batch, row + height - size + 1, col + width - size + 1, channels),
            (1, stride, stride, 1),
        )
        for row, col in itertools.product(range(size), repeat=2)
    )
    place = jnp.zeros(best.shape, jnp.int8)
    for index, candidate in enumerate(others, start=1):
        place = jnp.where(candidate > best, jnp.int8(index), place)
        best = jnp.maximum(best, candidate)
    return best, place


def to_winners(dy: Array, place: Array, shape: tuple[int, ...], window: Window) -> Array:
    """Send each window's gradient to its winner, by having each pixel of `shape` ask its windows.

    Pixel `stride * i + p` is tap `p + before - stride * d` of window `i + d`. The sum is wide.
    """
    size, stride, (before, _) = window
    batch, height, width, channels = shape
    rows, cols = -(-height // stride), -(-width // stride)
    cells = (batch, rows, stride, cols, stride, channels)
    p = jax.lax.broadcasted_iota(jnp.int8, cells, 2)
    q = jax.lax.broadcasted_iota(jnp.int8, cells, 4)

    def shifted(values: Array, down: int, right: int) -> Array:
        vertical = (-down, rows - dy.shape[1] + down, 0)
        horizontal = (-right, cols - dy.shape[2] + right, 0)
        shift = ((0, 0, 0), vertical, horizontal, (0, 0, 0))
        return jax.lax.pad(values, jnp.zeros((), values.dtype), shift)[:, :, None, :, None]

    dx = widen(jnp.zeros(cells, dy.dtype))
    reach = range(-((size - 1 - before) // stride), (stride - 1 + before) // stride + 1)
    for down, right in itertools.product(reach, repeat=2):
        row, col = p + before - stride * down, q + before - stride * right
        # A row outside the window gives a place that no winner has; a column would wrap around.
        won = (col >= 0) & (col < size) & (shifted(place, down, right) == size * row + col)
        dx += jnp.where(won, shifted(dy, down, right), 0)
    return dx.reshape(batch, stride * rows, stride * cols, channels)[:, :height, :width]


def unpool(dy: Array, place: Array, shape: tuple[int, ...], window: Window, *norm: Array) -> Array:
    """`to_winners`, in the type of `dy`, and on through a norm before the pool, if there is one.

    `norm` is then its input and mean, its gain, and the slope and offset of its moments' gradient.
    """
    dx = to_winners(dy, place, shape, window)
    if norm:
        x, mean, gain, slope, offset = norm
        dx = (dx - (widen(x) - mean) * slope - offset) * gain
    return dx.astype(dy.dtype)


Unpool = Callable[..., Array]


def max_pool(x: Array, window: Window, unpool: Unpool = unpool) -> Array:
    return _max_pool(window, x.shape, unpool, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _max_pool(window: Window, shape: tuple[int, ...], unpool: Unpool, x: Array) -> Array:
    return winners(x, window)[0]


_max_pool.defvjp(
    lambda window, shape, unpool, x: winners(x, window),
    lambda window, shape, unpool, place, dy: (unpool(dy, place, shape, window),),
)
