"""A 3x3 convolution of 64 channels, with the norm and ReLU before it and the sums after it.

`norm` is a mean, a gain and a bias. The activated input is never written: the forward pass and the
kernel's gradient each compute it as they load `x`.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels.conv import conv_reference
from resnet_jax.kernels.hopper import fusions
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import CHANNELS, CHUNK_BYTES, WARPGROUP, floats
from resnet_jax.kernels.hopper.fusions import Operands, plain_reference
from resnet_jax.kernels.hopper.norm import rows_of
from resnet_jax.kernels.norm import widen

SOURCE = Path(__file__).with_suffix(".cu")

_COLUMNS = 8
_MOST_ROWS = 28  # of a tile, whose accumulator then leaves three warpgroups their registers
_WARPGROUPS = 3
_WEIGHT_BYTES = 9 * CHANNELS * CHANNELS * 2

Sums = tuple[Array, ...]


def fits(x: Any, features: int) -> bool:
    """The kernels count chunks in 32 bits."""
    return launching.is_half(x.dtype) and x.shape[-1] == features == CHANNELS and x.size < 2**34


def forward_reference(x: Array, norm: Sequence[Array], kernel: Array) -> tuple[Array, Sums]:
    """The sums are those of the output and of its square."""
    y = conv_reference(_activated(x, norm), kernel)
    return y, plain_reference(fusions.MOMENTS, Operands(addend=rows_of(y))).sums


def forward(
    multiprocessors: int, x: Array, norm: Sequence[Array], kernel: Array
) -> tuple[Array, Sums]:
    weights = launching.for_tensor_cores(kernel, x.dtype)
    return _convolve("hopper_wgmma_conv", multiprocessors, x, jnp.stack(norm), weights)


def backward_reference(
    dy: Array, x: Array, norm: Sequence[Array], kernel: Array
) -> tuple[Array, Sums, Array]:
    """The gradient of the ReLU's input, its `fusions.NORM_SUMS`, and the kernel's gradient."""
    wide = map(widen, (_activated(x, norm), kernel.astype(x.dtype)))
    dx, dkernel = jax.vjp(conv_reference, *wide)[1](widen(dy))
    dx = dx.astype(x.dtype)
    operands = Operands(addend=rows_of(dx), other=rows_of(x), vectors=tuple(norm))
    gated = fusions.NORM_SUMS.formula(dx, widen(x), *norm)
    return gated, plain_reference(fusions.NORM_SUMS, operands).sums, dkernel


def backward(
    multiprocessors: int, dy: Array, x: Array, norm: Sequence[Array], kernel: Array
) -> tuple[Array, Sums, Array]:
    inputs = (dy, x, jnp.stack(norm))
    weights = launching.for_tensor_cores(kernel[::-1, ::-1].swapaxes(2, 3), x.dtype)
    gated, sums = _convolve("hopper_wgmma_conv_back", multiprocessors, *inputs, weights)

    rows = _tile_rows(x)
    shared = 2 * (_buffer_bytes(rows, 0) + _buffer_bytes(rows, 1))
    launch = _kernel("hopper_wgmma_conv_kernel_back", multiprocessors, x, 3 * CHANNELS, shared)
    (parts,) = ptx.call(launch, (floats(launch.blocks, 3, CHANNELS, 3, CHANNELS),), *inputs)
    return gated, sums, parts.sum(axis=0).transpose(2, 0, 1, 3)[::-1, ::-1]


def _activated(x: Array, norm: Sequence[Array]) -> Array:
    return fusions.ACTIVATE.formula(widen(x), *norm).astype(x.dtype)


def _convolve(name: str, multiprocessors: int, x: Array, *rest: Array) -> tuple[Array, Sums]:
    rows = _tile_rows(x)
    shared = _WEIGHT_BYTES + _WARPGROUPS * _buffer_bytes(rows, 1)
    launch = _kernel(name, multiprocessors, x, rows * _COLUMNS, shared)
    y, sums = ptx.call(launch, (x, floats(launch.blocks, 2, CHANNELS)), x, *rest)
    return y, tuple(sums.sum(axis=0))


def _tile_rows(x: Array) -> int:
    """Even, and as few as the fewest tiles need."""
    return 2 * math.ceil(x.shape[1] / math.ceil(x.shape[1] / _MOST_ROWS) / 2)


def _buffer_bytes(rows: int, halo: int) -> int:
    return (rows + 2 * halo) * (_COLUMNS + 2 * halo) * 8 * CHUNK_BYTES


def _kernel(name: str, multiprocessors: int, x: Array, columns: int, shared: int) -> ptx.Kernel:
    (batch, height, width, _), rows = x.shape, _tile_rows(x)
    tiles = batch * math.ceil(height / rows) * math.ceil(width / _COLUMNS)
    constants = {"BATCH": batch, "HEIGHT": height, "WIDTH": width, "ROWS": rows}
    macros = constants | launching.product_macros(x.dtype, columns)
    blocks, flops = min(multiprocessors, tiles), 2 * 9 * CHANNELS * x.size
    return ptx.Kernel(SOURCE, name, macros, blocks, _WARPGROUPS * WARPGROUP, shared, flops)
