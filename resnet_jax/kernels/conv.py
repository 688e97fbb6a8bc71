"""Convolutions: the plain one, the 1x1 as a matmul, and forms that suit tensor cores."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.kernels.norm import channel_sum

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_TRANSPOSE_FROM_ROWS = 10_000  # below this, the extra launch is not worth it
_CHANNEL_MULTIPLE = 8  # what tensor cores want


class Geometry(NamedTuple):
    size: tuple[int, int]
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    """Above and below, and left and right."""
    dilation: int = 1


def conv_reference(x: Array, kernel: Array, stride: int = 1) -> Array:
    """Convolve with `kernel` `[k, k, in, out]`, padded by `k // 2` on every side as in PyTorch."""
    pad = kernel.shape[0] // 2
    return jax.lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride, stride), [(pad, pad)] * 2, dimension_numbers=_LAYOUT
    )


def conv(x: Array, kernel: Array, stride: int = 1) -> Array:
    """`conv_reference`, with a 1x1 as a matmul so that XLA can fuse its neighbours into it."""
    if kernel.shape[0] > 1:
        return conv_reference(x, kernel, stride)
    x = subsample(x, stride)
    return affine(x.reshape(-1, x.shape[-1]), kernel[0, 0], None).reshape(*x.shape[:-1], -1)


def subsample(x: Array, stride: int) -> Array:
    """The pixels that a strided 1x1 convolution reads."""
    return jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))


@jax.custom_vjp
def affine(x: Array, weights: Array, bias: Array | None) -> Array:
    """`x @ weights + bias` in the type of `x`, with parameter gradients that are never narrowed."""
    if x.dtype == jnp.float32 and len(x) >= _TRANSPOSE_FROM_ROWS:
        # Hopper's TF32 cores need the summed axis innermost. The barrier makes XLA transpose the
        # weights once, where cuBLAS would do it for every tile: 1.6% of a step on an H200.
        transposed = jax.lax.optimization_barrier(weights.T.reshape(-1))
        y = jnp.einsum("ni,oi->no", x, transposed.reshape(weights.shape[::-1]))
    else:
        y = x @ weights.astype(x.dtype)
    return y if bias is None else y + bias.astype(x.dtype)


_Saved = tuple[Array, Array, Array | None]


def _affine_forward(*saved: *_Saved) -> tuple[Array, _Saved]:
    return affine(*saved), saved


def _affine_backward(saved: _Saved, dy: Array) -> _Saved:
    x, weights, bias = saved
    dx = jnp.einsum("no,io->ni", dy, weights.astype(x.dtype))
    dweights = jnp.einsum("ni,no->io", x, dy, preferred_element_type=weights.dtype)
    return dx, dweights, None if bias is None else channel_sum(dy)


affine.defvjp(_affine_forward, _affine_backward)


def stem_conv(images: Array, kernel: Array) -> Array:
    """`conv_reference(images, kernel, 2)` for a 7x7 kernel over three channels."""
    plain = functools.partial(conv_reference, stride=2)  # twice as fast on a CPU
    return jax.lax.platform_dependent(images, kernel, cpu=plain, default=windowed_stem)


def windowed_stem(images: Array, kernel: Array) -> Array:
    """`stem_conv` for a GPU.

    Tensor cores want many channels on both sides. Two neighbouring outputs read 27 values of each
    row, so 32 values of two rows become the channels of a 4x1 convolution that computes both.
    On an H200, cuDNN does that 2.5 times as fast as a 4x4 convolution over 2x2 patches.
    """
    batch, height, width, _ = images.shape
    rows, cols, pairs = -(-height // 2), -(-width // 2), -(-width // 4)
    edges = ((0, 0), (4, 2 + height % 2), (9, 12 * pairs + 11 - 3 * width))
    lines = jnp.pad(images.reshape(batch, height, -1), edges).reshape(batch, rows + 3, -1)
    lines = jax.lax.optimization_barrier(lines)  # or each value is computed in all its windows
    starts = 12 * np.arange(pairs)[:, None, None] + lines.shape[2] // 2 * np.arange(2)[:, None]
    places = (starts + np.arange(32)).reshape(pairs, 64)
    windows = lines.at[:, :, places].get(mode="promise_in_bounds")

    taps = kernel.reshape(7, 21, -1)
    both = [jnp.pad(taps, ((1, 0), (shift, 11 - shift), (0, 0))) for shift in (0, 6)]
    taps = jnp.concatenate(both, axis=2).reshape(4, 1, 64, -1).astype(images.dtype)
    y = jax.lax.conv_general_dilated(windows, taps, (1, 1), "VALID", dimension_numbers=_LAYOUT)
    return y.reshape(batch, rows, 2 * pairs, -1)[:, :, :cols]


def windowed_conv(images: Array, kernel: Array) -> Array:
    """`conv_reference` for a 3x3 kernel, as in `windowed_stem`: up to eight outputs at a time."""
    batch, height, width, channels = images.shape
    group = max(n for n in range(1, 9) if width % n == 0)
    window = 32 * math.ceil((group + 2) * channels / 32)
    edges = ((0, 0), (1, 1), (channels, window - (group + 1) * channels))
    lines = jax.lax.optimization_barrier(jnp.pad(images.reshape(batch, height, -1), edges))
    places = np.arange(0, width * channels, group * channels)[:, None] + np.arange(window)
    windows = lines.at[:, :, places].get(mode="promise_in_bounds")

    taps, spare = kernel.reshape(3, 1, 3 * channels, -1), window - 3 * channels
    shifts = range(0, group * channels, channels)
    each = [jnp.pad(taps, ((0, 0), (0, 0), (shift, spare - shift), (0, 0))) for shift in shifts]
    y = convolve_reference(windows, jnp.concatenate(each, axis=3), Geometry((3, 1)))
    return y.reshape(batch, height, width, -1)


@jax.custom_vjp
def paired_conv(x: Array, kernel: Array) -> Array:
    """`conv_reference` for a 3x3 kernel and an even width, two neighbouring outputs at a time.

    That is a third more arithmetic, in tiles twice as wide. At 64 channels in TF32 on an H200, the
    output and both gradients take 15% less time. In bf16 they gain nothing.
    """
    return _in_pairs(x, kernel)


def _in_pairs(x: Array, kernel: Array) -> Array:
    both = [jnp.pad(kernel, ((0, 0), (shift, 1 - shift), (0, 0), (0, 0))) for shift in (0, 1)]
    taps = jnp.concatenate(both, axis=3).astype(x.dtype)
    y = jax.lax.conv_general_dilated(x, taps, (1, 2), [(1, 1)] * 2, dimension_numbers=_LAYOUT)
    return y.reshape(*x.shape[:-1], -1)


def _paired_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Autodiff would make the input's gradient a strided one, which cuDNN is slower at."""
    x, kernel = saved
    (dkernel,) = jax.linear_transpose(lambda k: _in_pairs(x, k), kernel)(dy)
    return _in_pairs(dy, kernel[::-1, ::-1].swapaxes(2, 3)), dkernel


paired_conv.defvjp(lambda *saved: (_in_pairs(*saved), saved), _paired_backward)


def _patches(x: Array, side: int) -> Array:
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // side, side, width // side, side * channels).swapaxes(2, 3)
    return x.reshape(batch, height // side, width // side, side * side * channels)


def convolve_reference(x: Array, kernel: Array, geometry: Geometry) -> Array:
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (geometry.stride,) * 2,
        [(pad, pad) for pad in geometry.padding],
        rhs_dilation=(geometry.dilation,) * 2,
        dimension_numbers=_LAYOUT,
    )


def convolve(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """`convolve_reference`, with channel counts that suit the tensor cores."""
    if geometry == Geometry((1, 1)):
        return conv(x, kernel)
    if geometry.dilation > 1 and geometry.stride == 1:
        return _dilated_conv(x, kernel, geometry)
    features, kernel = kernel.shape[-1], _pad_channels(kernel, 3)
    if x.shape[-1] == 3 and geometry.dilation == 1:
        return _image_conv(x, kernel, geometry)[..., :features]
    return convolve_reference(x, kernel, geometry)[..., :features]


def _image_conv(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """Each stride's square goes into the channels: AlexNet's 11x11 becomes a 3x3 over 48."""
    stride, kernel_edges, image_edges = geometry.stride, [], []
    if stride == 1:
        return convolve_reference(_pad_channels(images, 3), _pad_channels(kernel, 2), geometry)
    for length, size, pad in zip(images.shape[1:3], geometry.size, geometry.padding, strict=True):
        extra, outputs = -size % stride, (length + 2 * pad - size) // stride + 1
        kernel_edges.append((0, extra))
        image_edges.append((pad, (outputs - 1) * stride + size + extra - length - pad, 0))
    images = jax.lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *image_edges, (0, 0, 0)])
    kernel = jnp.pad(jnp.moveaxis(kernel, 3, 0), [(0, 0), *kernel_edges, (0, 0)])
    images, kernel = (_pad_channels(_patches(x, stride), 3) for x in (images, kernel))
    return convolve_reference(
        images, jnp.moveaxis(kernel, 0, 3), Geometry((kernel.shape[1], kernel.shape[2]))
    )


def _dilated_conv(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """As one matmul over all taps.

    XLA would compute the kernel's gradient by transposes and a filter as large as the image.
    """
    return conv(all_taps(x, geometry), kernel.reshape(1, 1, -1, kernel.shape[-1]))


def all_taps(x: Array, geometry: Geometry) -> Array:
    """All that each output reads, as its channels."""
    x = jnp.pad(x, [(0, 0), *((pad, pad) for pad in geometry.padding), (0, 0)])
    rows, cols = (range(0, size * geometry.dilation, geometry.dilation) for size in geometry.size)
    height, width = x.shape[1] - rows[-1], x.shape[2] - cols[-1]
    each = [x[:, row : row + height, col : col + width] for row in rows for col in cols]
    return jnp.concatenate([subsample(tap, geometry.stride) for tap in each], axis=-1)


def _pad_channels(x: Array, axis: int) -> Array:
    extra = -x.shape[axis] % _CHANNEL_MULTIPLE
    return jnp.pad(x, [(0, extra * (index == axis)) for index in range(x.ndim)]) if extra else x


@jax.custom_vjp
def add_bias(x: Array, bias: Array) -> Array:
    """In the type of `x`, in which cuDNN can add it, but with a gradient that is summed wide."""
    return x + bias.astype(x.dtype)


add_bias.defvjp(lambda x, bias: (add_bias(x, bias), None), lambda _, dy: (dy, channel_sum(dy)))
