"""A first-stage bottleneck's wide tensor, and its gradient, with all the products that read them.

The fused kernel has too few registers for that, since each of its warpgroups works alone. Here four
share a tile. The widening layer and its projection each have 64 inputs, and 256 outputs.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels.hopper import fusions
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import CHANNELS, WARPGROUP, floats
from resnet_jax.kernels.hopper.fusions import WORD_BITS, Operands, Results, for_wgmma

SOURCE = Path(__file__).with_suffix(".cu")

_WIDE = 4 * CHANNELS
_TILE_ROWS = 64
_PANEL_BYTES = _TILE_ROWS * CHANNELS * 2


class Gradient(NamedTuple):
    """Of the wide tensor before its ReLU, and what each layer needs of it."""

    value: Any
    """None after a projection, which leaves nothing else to read it."""
    total: Array
    outers: tuple[Array, ...]
    """`input.T @ value`"""
    directs: tuple[Array, ...] = ()
    """`value @ weights.T`, if that is done."""


def fits(inputs: Sequence[Any], columns: int, next_weights: Any) -> bool:
    """With a projection, the shared memory has no room for a wider next layer."""
    rows, widths = len(inputs[0]), {x.shape[1] for x in inputs}
    panels = 0 if next_weights is None else next_weights.shape[1] / CHANNELS
    sizes = (widths, columns, rows % 8) == ({CHANNELS}, _WIDE, 0) and rows < 2**25
    return launching.is_half(inputs[0].dtype) and sizes and panels in range(1, 4 - len(inputs))


def forward_reference(operands: Operands) -> Results:
    return fusions.reference(fusions.WIDEN, operands)


def forward(multiprocessors: int, operands: Operands) -> Results:
    (x, *_), factors, width = operands.factors, operands.factors, operands.next_weights.shape[1]
    constants = {"ADDEND": int(len(factors) == 1), "UPWARDS": 1}
    sizes = (len(factors), width // CHANNELS, 0)
    launch = _kernel("hopper_wgmma_junction", multiprocessors, x, *sizes, constants)
    mask = jax.ShapeDtypeStruct((_WIDE // WORD_BITS, len(x)), jnp.int32)
    outputs = (_matrix(x, _WIDE), mask, _matrix(x, width), floats(launch.blocks, 2, width))
    weights, following = (for_wgmma(w, x.dtype) for w in (operands.weights, operands.next_weights))
    inputs = (*(*factors, operands.addend)[:2], weights, *operands.vectors, following)
    wide, bits, narrow, sums = ptx.call(launch, outputs, *inputs)
    return Results(wide, mask=bits, next_value=narrow, next_sums=tuple(sums.sum(axis=0)))


def backward_reference(
    operands: Operands, inputs: Sequence[Array], weights: Sequence[Array]
) -> Gradient:
    """`operands` are `NARROW_BACK`'s, and each layer's `weights` are `[out, in]`."""
    done = fusions.plain_reference(fusions.NARROW_BACK, operands)
    outers = tuple(fusions.transposed_matmul(x, done.value) for x in inputs)
    directs = tuple(done.value @ each for each in weights)
    return Gradient(done.value if len(inputs) == 1 else None, done.sums[0], outers, directs)


def backward(
    multiprocessors: int, operands: Operands, inputs: Sequence[Array], weights: Sequence[Array]
) -> Gradient:
    (dnarrow,), dwide, layers = operands.factors, operands.addend, len(inputs)
    constants = {"ADDEND": 1, "UPWARDS": 0, "LINE": 2 * dwide.shape[1] * (dwide.ndim == 3)}
    sizes = (dnarrow.shape[1] // CHANNELS, layers, layers)
    launch = _kernel("hopper_wgmma_junction_back", multiprocessors, dnarrow, *sizes, constants)
    parts = (floats(launch.blocks, _WIDE), floats(launch.blocks, layers, CHANNELS, _WIDE))
    outputs = (*parts, inputs[0], _matrix(dnarrow, _WIDE) if layers == 1 else inputs[1])
    first, following = (
        for_wgmma(w, dnarrow.dtype) for w in (operands.weights, jnp.concatenate(weights, axis=1))
    )
    given = (dnarrow, first, dwide, operands.mask, following, inputs[0], inputs[-1])
    total, outers, direct, last = ptx.call(launch, outputs, *given)
    value, directs = (last, (direct,)) if layers == 1 else (None, (direct, last))
    return Gradient(value, total.sum(axis=0), tuple(outers.sum(axis=0)), directs)


def _matrix(like: Array, columns: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(like), columns), like.dtype)


def _kernel(
    name: str,
    multiprocessors: int,
    x: Array,
    depth: int,
    following: int,
    lefts: int,
    constants: dict[str, int],
) -> ptx.Kernel:
    """The three widths are in panels of 64."""
    sizes = {"ROWS": len(x), "DEPTH": depth, "NEXT_PANELS": following, "LEFTS": lefts}
    macros = {**constants, **sizes, **launching.product_macros(x.dtype, CHANNELS)}
    stage = (4 + depth + lefts) * _PANEL_BYTES + _TILE_ROWS * _WIDE // 8
    shared = 4 * (depth + following) * _PANEL_BYTES + 2 * stage
    blocks = min(multiprocessors, math.ceil(len(x) / _TILE_ROWS))
    flops = 2 * len(x) * _WIDE * CHANNELS * (depth + following + lefts)
    return ptx.Kernel(SOURCE, name, macros, blocks, 4 * WARPGROUP, shared, flops)
