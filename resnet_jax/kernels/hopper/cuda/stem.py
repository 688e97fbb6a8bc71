"""The stem's 7x7 convolution and its max pool, whose large tensor is never written.

The forward pass gives only the winners, their places and the norm's sums. The backward pass
convolves again, and turns the winners' gradient straight into the kernel's.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels import max_pool
from resnet_jax.kernels.conv import conv_reference
from resnet_jax.kernels.hopper import fusions
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import CHANNELS, CHUNK_BYTES, WARPGROUP, floats
from resnet_jax.kernels.norm import channel_sum, widen
from resnet_jax.kernels.pool import WINDOW

SOURCE = Path(__file__).with_suffix(".cu")

_WIDEST = 256  # pixels of an image: a row of outputs and the kernel's gradient fill the registers
_WEIGHT_BYTES = 7 * 8 * 4 * CHANNELS * 2
_WINDOW_BYTES = 14 * CHUNK_BYTES
_BLOCKS_A_MULTIPROCESSOR = {"hopper_wgmma_stem": 3, "hopper_wgmma_stem_back": 2}


def fits(images: Any, features: int) -> bool:
    batch, height, width, _ = images.shape
    sides = height % 4 == width % 4 == 0 and width <= _WIDEST and batch * height * width < 2**29
    return launching.is_half(images.dtype) and features == CHANNELS and sides


def forward_reference(images: Array, kernel: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    """The sums are those of all outputs, and of their squares."""
    y = _convolve(images, _rounded(kernel, images.dtype))
    winners, places = max_pool.winners(y, WINDOW)
    return winners.astype(images.dtype), places, (channel_sum(y), channel_sum(y * y))


def forward(
    multiprocessors: int, images: Array, kernel: Array
) -> tuple[Array, Array, tuple[Array, ...]]:
    launch = _kernel("hopper_wgmma_stem", multiprocessors, images)
    batch, height, width, _ = images.shape
    pooled = partial(jax.ShapeDtypeStruct, (batch, height // 4, width // 4, CHANNELS))
    outputs = (pooled(images.dtype), pooled(jnp.int8), floats(launch.blocks, 2, CHANNELS))
    winners, places, sums = ptx.call(launch, outputs, *_operands(images, kernel))
    return winners, places, tuple(sums.sum(axis=0))


def backward_reference(
    images: Array, kernel: Array, dy: Array, places: Array, vectors: Sequence[Array]
) -> Array:
    """The kernel's gradient. `dy` is of the ReLU's output, and `vectors` are `NORM_BACK`'s."""
    y, pull = jax.vjp(partial(_convolve, images), _rounded(kernel, images.dtype))
    unpooled = max_pool.to_winners(dy, places, y.shape, WINDOW)
    return pull(fusions.NORM_BACK.formula(unpooled, y, *vectors))[0]


def backward(
    multiprocessors: int,
    images: Array,
    kernel: Array,
    dy: Array,
    places: Array,
    vectors: Sequence[Array],
) -> Array:
    launch = _kernel("hopper_wgmma_stem_back", multiprocessors, images)
    inputs = (*_operands(images, kernel), dy, places, jnp.stack(vectors))
    (parts,) = ptx.call(launch, (floats(launch.blocks, 4, CHANNELS, 7, 8),), *inputs)
    taps = parts.sum(axis=0).transpose(2, 0, 3, 1).reshape(7, 8, 4, CHANNELS)
    return taps[:, :7, :3] * vectors[1]


def _convolve(images: Array, kernel: Array) -> Array:
    return conv_reference(widen(images), kernel, 2)


def _rounded(kernel: Array, dtype: Any) -> Array:
    """XLA would drop a cast there and back."""
    return widen(jax.lax.optimization_barrier(kernel.astype(dtype)))


def _pixels(images: Array) -> int:
    """A row's outputs, in whole steps of a product."""
    return 16 * math.ceil(images.shape[2] / 32)


def _operands(images: Array, kernel: Array) -> tuple[Array, Array]:
    """With a fourth channel and an eighth column of taps. XLA pads once for both passes."""
    right = 2 * _pixels(images) + 3 - images.shape[2]
    taps = jnp.pad(kernel, ((0, 0), (0, 1), (0, 1), (0, 0)))
    padded = jnp.pad(images, ((0, 0), (3, 2), (3, right), (0, 1)))
    return padded, launching.for_tensor_cores(taps, images.dtype)


def _kernel(name: str, multiprocessors: int, images: Array) -> ptx.Kernel:
    """With the tallest strip that fits the shared memory."""
    (batch, height, width, _), pixels = images.shape, _pixels(images)
    back, resident = name.endswith("back"), _BLOCKS_A_MULTIPROCESSOR[name]

    def shared(strip: int) -> int:
        lines = (4 * strip + (5 if back else 7)) * (pixels + 3) * CHUNK_BYTES
        return _WEIGHT_BYTES + lines + back * (strip + 1) * (pixels // 2 + 1) * _WINDOW_BYTES

    room = launching.SHARED_BYTES // resident - 1024
    tallest = max(strip for strip in range(1, 9) if shared(strip) <= room)
    strips = math.ceil(height // 4 / tallest)
    strip = math.ceil(height // 4 / strips)
    constants = {"BATCH": batch, "HEIGHT": height // 2, "WIDTH": width // 2, "STRIP": strip}
    macros = constants | launching.product_macros(images.dtype, pixels)
    blocks, flops = (
        min(resident * multiprocessors, batch * strips),
        images.size * 49 * CHANNELS // 2,
    )
    return ptx.Kernel(SOURCE, name, macros, blocks, WARPGROUP, shared(strip), flops)
