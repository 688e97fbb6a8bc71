"""A ResNet's convolutions as matmuls, at the shapes where that is faster on a CPU.

The times are CPU time on AVX2 for a batch of 32, with both gradients.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.kernels import conv as general
from resnet_jax.kernels.norm import widen

# In a narrower layer, a second form costs more to compile than it saves.
_FROM_FEATURES = 64
# Fewer tiles than this do not pay for transforming the kernel.
_WINOGRAD_FROM_TILES = 64
# Six shifted copies of a larger map do not fit in the cache, and a smaller one takes no time.
_SHIFTED_ELEMENTS = range(2**17, 2**19 + 1)

# Winograd's F(2, 3): two outputs from four products. Lavin and Gray, arXiv:1509.09308.
_TO_TILE = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_TO_TAPS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
_TO_OUTPUTS = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])


def conv(x: Array, kernel: Array, stride: int = 1) -> Array:
    """`conv_reference`, in the form that trains fastest."""
    size, _, channels, features = kernel.shape
    batch, height, width, _ = x.shape
    if size == 1 or features < _FROM_FEATURES:
        return general.conv(x, kernel, stride)
    if channels == 3:  # the patches are larger than the output, and need not be kept
        return _summed_wide(jax.checkpoint(partial(by_patches, stride=stride)), x, kernel)
    if collapses(x, kernel, stride):
        return conv_of_small_map(x, kernel, stride)
    tiles = batch * math.ceil(height / 2) * math.ceil(width / 2)
    # Beside the main product, transforming the map costs its pixels over the channels.
    if (
        (size, stride) == (3, 1)
        and tiles >= _WINOGRAD_FROM_TILES
        and 2 * height * width <= features
    ):
        return _summed_wide(by_winograd, x, kernel)
    if (size, stride) == (3, 1) and x.size in _SHIFTED_ELEMENTS:
        return _summed_wide(by_shifts, x, kernel)
    return general.conv_reference(x, kernel, stride)


def collapses(x: Array, kernel: Array, stride: int) -> bool:
    """Whether the output is smaller than the kernel, where XLA takes up to 30 times too long."""
    size, _, _, features = kernel.shape
    return features >= _FROM_FEATURES and math.ceil(min(x.shape[1:3]) / stride) < size


def conv_of_small_map(x: Array, kernel: Array, stride: int) -> Array:
    return _summed_wide(partial(by_taps, stride=stride), x, kernel)


def _summed_wide(form: Callable[[Array, Array], Array], x: Array, kernel: Array) -> Array:
    """In half precision, only the operands and the result are rounded, as in XLA's own."""
    return form(widen(x), widen(kernel.astype(x.dtype))).astype(x.dtype)


def by_patches(x: Array, kernel: Array, stride: int) -> Array:
    """One matmul. A 7x7 stem at 64 px takes 55 ms, and XLA's own 150."""
    size = len(kernel)
    x = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    for axis in (2, 1):
        span = x.shape[axis] - size + 1
        taps = [jax.lax.slice_in_dim(x, tap, tap + span, stride, axis) for tap in range(size)]
        x = jnp.concatenate(taps, axis=-1)
    return _matmul(x, kernel.reshape(x.shape[-1], -1))


def by_taps(x: Array, kernel: Array, stride: int) -> Array:
    """A matmul for each tap, over the pixels that it meets. On a 2x2 map, 5 in 9 are padding."""
    terms = []
    spans = (_spans(length, len(kernel), stride) for length in x.shape[1:3])
    for (row, rows, vertical), (col, cols, horizontal) in itertools.product(*spans):
        met = jax.lax.slice_in_dim(jax.lax.slice_in_dim(x, *rows, stride, 1), *cols, stride, 2)
        terms.append(
            jnp.pad(_matmul(met, kernel[row, col]), [(0, 0), vertical, horizontal, (0, 0)])
        )
    return sum(terms[1:], terms[0])


def _spans(
    length: int, size: int, stride: int
) -> Iterator[tuple[int, tuple[int, int], tuple[int, int]]]:
    """Each tap that meets an axis, the range that it reads, and the outputs missed at each end."""
    for tap in range(size):
        read = np.arange(0, length, stride) + tap - size // 2
        before, after = int((read < 0).sum()), int((read >= length).sum())
        if before + after < len(read):
            yield tap, (int(read[before]), int(read[-1 - after]) + 1), (before, after)


@jax.custom_vjp
def by_shifts(x: Array, kernel: Array) -> Array:
    """XLA's 3x3 of stride 1, with the kernel's gradient as one matmul.

    That is of `dy` at three heights by `x` at three widths. On AVX-512 it saves 7% of
    ResNet-18's step at 64 px, and under JAX 0.11 3%.
    """
    return general.conv_reference(x, kernel, 1)


def _shifts_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    (_, height, width, channels), features = x.shape, dy.shape[-1]
    (dx,) = jax.linear_transpose(lambda x: general.conv_reference(x, kernel, 1), x)(dy)
    wide = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    columns = jnp.concatenate([wide[:, :, tap : tap + width] for tap in range(3)], axis=-1)
    tall = jnp.pad(jnp.moveaxis(dy, -1, 0), [(0, 0), (0, 0), (1, 1), (0, 0)])
    rows = jnp.concatenate([tall[:, :, 2 - tap : 2 - tap + height] for tap in range(3)])
    taps = rows.reshape(3 * features, -1) @ columns.reshape(-1, 3 * channels)
    return dx, taps.reshape(3, features, 3, channels).transpose(0, 2, 3, 1)


by_shifts.defvjp(
    lambda x, kernel: (general.conv_reference(x, kernel, 1), (x, kernel)), _shifts_backward
)


def by_winograd(x: Array, kernel: Array) -> Array:
    """A 3x3 of stride 1 with 4 in 9 of the products. At 4x4x256 it takes 32 ms, and XLA's own 61.

    The transforms are matmuls too, which take no time to compile.
    """
    batch, height, width, channels = x.shape
    down, across = _to_tiles(height), _to_tiles(width)
    rows, cols = down.shape[1], across.shape[1]
    to_tiles = np.einsum("aih,bjw->abijhw", down, across).reshape(-1, height * width)
    tiles = _transform(to_tiles, x.transpose(1, 2, 0, 3)).reshape(16, -1, channels)
    taps = _transform(np.kron(_TO_TAPS, _TO_TAPS), kernel).reshape(16, channels, -1)
    y = _transform(np.kron(_TO_OUTPUTS, _TO_OUTPUTS), tiles @ taps)
    y = y.reshape(2, 2, rows, cols, batch, -1).transpose(4, 2, 0, 3, 1, 5)
    return y.reshape(batch, 2 * rows, 2 * cols, -1)[:, :height, :width]


def _transform(matrix: np.ndarray, values: Array) -> Array:
    """With the gradient by a transposed constant: XLA gives autodiff's to a slower library."""

    def times(matrix: np.ndarray, values: Array) -> Array:
        return matrix.astype(values.dtype) @ values

    product = jax.custom_vjp(partial(times, matrix))
    product.defvjp(lambda v: (times(matrix, v), None), lambda _, dy: (times(matrix.T, dy),))
    return product(values.reshape(matrix.shape[1], -1))


def _to_tiles(length: int) -> np.ndarray:
    """`[4, tiles, length]`: pads an axis, cuts it into overlapping tiles, and transforms each."""
    read = np.arange(4)[:, None] + np.arange(-1, length - 1, 2)
    return np.tensordot(_TO_TILE, read[..., None] == np.arange(length), 1)


def _matmul(x: Array, weights: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ weights).reshape(*x.shape[:-1], -1)
