"""One layer's fold at a block boundary: from its input's sums to its weights, and back."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.fold import project
from resnet_jax.kernels.hopper.cuda import fold as cuda
from resnet_jax.kernels.hopper.cuda.junction import Gradient
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.fusions import Operands, Results, transposed_matmul
from resnet_jax.kernels.norm import average

_HALVES_FROM = 512  # inputs; with fewer, splitting the operands takes as long as it saves

Fold = tuple[cuda.Layer, cuda.Folded]


def fold(
    run: Runner, axis: str | None, centred: Results, centre: Array, weights: Array, *affine: Array
) -> Fold:
    """`affine` are the norm's scale and bias."""
    rows, dtype = len(centred.value), centred.value.dtype
    total, products = average((centred.sums[0], centred.outer), axis)
    layer = cuda.Layer(weights, _project(products, weights, dtype), total)
    forward = cuda.forward if run.cuda and cuda.fits(weights) else cuda.forward_reference
    return layer, forward(rows, dtype, layer, centre, *affine)


def unfold(
    run: Runner, axis: str | None, back: Gradient, index: int, held: Fold, centred: Array
) -> tuple[tuple[Array, Array, Array], Operands]:
    """The gradients of a layer's parameters, and the one matmul that gives its input's."""
    kernels = (cuda.backward, cuda.input_backward)
    references = (cuda.backward_reference, cuda.input_backward_reference)
    (layer, folded), rows, dbias = held, len(centred), back.total
    of_weights, of_input = kernels if run.cuda and cuda.fits(layer.weights) else references
    dweights, dscale, pulled = of_weights(rows, layer, folded, back.outers[index], dbias)
    shared = average((transposed_matmul(pulled, folded.weights), dbias), axis)
    both, row = of_input(rows, layer, folded, *shared)
    operands = Operands((back.value, centred), both.T, vectors=(row,))
    if back.directs:
        operands = Operands((centred,), both.T[len(dbias) :], back.directs[index], vectors=(row,))
    return (dweights, dscale, dbias), operands


def _project(products: Array, weights: Array, dtype: Any) -> Array:
    """In a 16-bit step, tensor cores do a large one on the high and low halves of both sides."""
    if len(products) < _HALVES_FROM or jnp.dtype(dtype).itemsize > 2:
        return project(products, weights)

    def halves(x: Array, *order: int) -> Array:
        high = jax.lax.reduce_precision(x, 8, 7)
        return jnp.concatenate([(high, x - high)[half] for half in order]).astype(jnp.bfloat16)

    return transposed_matmul(halves(products, 0, 0, 1), halves(weights, 0, 1, 0))
