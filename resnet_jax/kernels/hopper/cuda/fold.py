"""The arithmetic of `kernels/fold.py` on the weights, with its gradient by hand, in three kernels.

Weights are rounded before a bias is taken from them, so a mean that is left in the input cancels
exactly, forwards and backwards.
"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels.fold import vector_matmul
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import floats
from resnet_jax.kernels.hopper.fusions import for_wgmma
from resnet_jax.kernels.norm import EPSILON, widen

SOURCE = Path(__file__).with_suffix(".cu")


class Layer(NamedTuple):
    """A 1x1 convolution, and the sums over the rows of its centred input `a`."""

    weights: Array
    """`[in, out]`"""
    projected: Array
    """`a'a @ weights`"""
    total: Array


class Folded(NamedTuple):
    weights: Array
    """`[out, in]`, with the gain."""
    bias: Array
    mean: Array
    var: Array
    gain: Array
    offset: Array
    """The mean of `a @ weights`."""


def fits(weights: Array) -> bool:
    """A block has a thread for each input."""
    inputs, outputs = weights.shape
    return inputs % 32 == outputs % 8 == 0 and inputs <= 1024


def forward_reference(
    rows: int, dtype: Any, layer: Layer, centre: Array, scale: Array, bias: Array
) -> Folded:
    weights, projected, total = layer
    offset = vector_matmul(total, weights) / rows
    var = jnp.maximum((weights * projected).sum(axis=0) / rows - offset**2, 0)
    gain = scale * jax.lax.rsqrt(var + EPSILON)
    folded = for_wgmma(weights * gain, dtype)
    bias -= vector_matmul(total, widen(folded.T)) / rows
    return Folded(folded, bias, offset + vector_matmul(centre, weights), var, gain, offset)


def forward(
    rows: int, dtype: Any, layer: Layer, centre: Array, scale: Array, bias: Array
) -> Folded:
    inputs, outputs = layer.weights.shape
    results = (jax.ShapeDtypeStruct((outputs, inputs), dtype), *[floats(outputs)] * 5)
    launch = _kernel("hopper_fold", rows, dtype, layer, outputs // 8, inputs)
    return Folded(*ptx.call(launch, results, *layer, centre, scale, bias))


def backward_reference(
    rows: int, layer: Layer, folded: Folded, outer: Array, dbias: Array
) -> tuple[Array, Array, Array]:
    """From `a'dy` and the sum of `dy`: the gradients of the weights and the scale, and `V`.

    Through the variance, `a` has the gradient `aS`, where `S = V' @ folded.weights`.
    """
    weights, projected, total = layer
    direct = outer - jnp.outer(total, dbias / rows)
    dgain, inverse_std = (direct * weights).sum(axis=0), jax.lax.rsqrt(folded.var + EPSILON)
    slope = -dgain * inverse_std**2 / rows
    dweights = folded.gain * (direct + slope * (projected - jnp.outer(total, folded.offset)))
    return dweights, dgain * inverse_std, for_wgmma(weights * slope, folded.weights.dtype)


def backward(
    rows: int, layer: Layer, folded: Folded, outer: Array, dbias: Array
) -> tuple[Array, ...]:
    inputs, outputs = layer.weights.shape
    results = (layer.weights, floats(outputs), folded.weights)
    launch = _kernel("hopper_fold_back", rows, folded.weights.dtype, layer, outputs // 8, inputs)
    return ptx.call(launch, results, *layer, folded.var, folded.gain, folded.offset, outer, dbias)


def input_backward_reference(
    rows: int, layer: Layer, folded: Folded, square: Array, dbias: Array
) -> tuple[Array, Array]:
    """`M` and `r` such that the whole gradient of `a` is `[dy, a] @ M' + r`. `square` is `S`."""
    both = jnp.concatenate([folded.weights.T, for_wgmma(square.T, folded.weights.dtype)], axis=1)
    return both, -vector_matmul(jnp.concatenate([dbias, layer.total]), widen(both.T)) / rows


def input_backward(
    rows: int, layer: Layer, folded: Folded, square: Array, dbias: Array
) -> tuple[Array, ...]:
    (inputs, outputs), dtype = layer.weights.shape, folded.weights.dtype
    results = (jax.ShapeDtypeStruct((inputs, outputs + inputs), dtype), floats(inputs))
    launch = _kernel("hopper_fold_input_back", rows, dtype, layer, inputs, 128)
    return ptx.call(launch, results, layer.weights, folded.gain, dbias, square, layer.total)


def _kernel(
    name: str, rows: int, dtype: Any, layer: Layer, blocks: int, threads: int
) -> ptx.Kernel:
    inputs, outputs = layer.weights.shape
    constants = {"INPUTS": inputs, "OUTPUTS": outputs, "ROWS": rows}
    macros = {**constants, "EPSILON": str(EPSILON), **launching.type_macros(dtype)}
    return ptx.Kernel(SOURCE, name, macros, blocks, threads)
