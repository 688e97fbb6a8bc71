"""The fused block boundary: from one bottleneck's 3x3 convolution to the next one's first norm.

That is a norm and its ReLU, the fold of `fold.py`, and the next block's narrowing convolution
with the sums for its norm. Seen whole, its backward pass needs no kernel that only masks or sums
the wide tensor: the matmul that makes the wide gradient also adds the shortcut's, masks it from
one bit an element, sums its columns, and may multiply it for the folded weights' gradient.

`prepare` runs where a block ends, and `finish` where the next begins and has its weights at hand.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels import fold
from resnet_jax.kernels.conv import subsample
from resnet_jax.kernels.hopper import folding, fusions, norm
from resnet_jax.kernels.hopper.cuda import junction
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.fusions import Operands
from resnet_jax.kernels.hopper.norm import rows_of
from resnet_jax.kernels.hopper.tiles import takes_a_quarter
from resnet_jax.kernels.norm import (
    Moments,
    batch_norm_reference,
    moments_from_sums,
    widen,
)

Layer = tuple[Array, Array, Array]
"""A 1x1 convolution's weights `[in, out]`, and its norm's scale and bias."""


class Block(NamedTuple):
    """What the end of a block depends on."""

    narrow: Array
    """The 3x3 convolution's output, `[batch, height, width, channels]`."""
    scale: Array
    bias: Array
    shortcut: Array
    layers: tuple[Layer, ...]
    """The widening layer, and the shortcut's if it has one."""


class Pending(NamedTuple):
    """A block, and what has been computed from it, which carries no gradient."""

    block: Block
    batch: Moments
    centres: tuple[Array, ...]
    centred: tuple[Array, ...]
    """The layers' inputs. If they are left out, `finish` computes them again."""
    folds: tuple[folding.Fold, ...]


class Finished(NamedTuple):
    wide: Array
    narrow: Any
    """The next block's first convolution of `wide`, if there is a next block."""
    batch: Any
    """The moments of `narrow`, without a gradient."""


def boundary_reference(block: Block, next_weights: Array) -> tuple[Array, Array]:
    """The fields `wide` and `narrow` of `finish(prepare(block), next_weights)`."""
    activated = jax.nn.relu(batch_norm_reference(block.narrow, block.scale, block.bias)[0])
    inputs = (activated, block.shortcut)
    branches = [fold.Branch(x, *layer) for x, layer in zip(inputs, block.layers, strict=False)]
    wide, _ = fold.fold_reference(branches, None if len(branches) > 1 else block.shortcut)
    return wide, wide @ next_weights.astype(wide.dtype)


def prepare(
    run: Runner, axis: str | None, block: Block, batch: Moments
) -> tuple[Pending, list[Moments]]:
    """`batch` is of `block.narrow`. It also gives the moments of each layer's norm."""
    narrow, _, bias, shortcut, layers = jax.lax.stop_gradient(block)
    # The ReLU of a norm's bias is no further from the mean than its scale, and costs no kernel.
    estimates = [jnp.maximum(bias, 0)]
    if len(layers) > 1:
        estimates.append(fold.estimate_mean(widen(shortcut), axis))
    # Rounded, so that the ReLU's zeros are exact when they are centred.
    centres = tuple(widen(x.astype(narrow.dtype)) for x in estimates)
    results = _centre(run, block, batch, centres)
    each = zip(layers, centres, results, strict=True)
    folds = tuple(folding.fold(run, axis, done, centre, *layer) for layer, centre, done in each)
    pending = Pending(block, batch, centres, tuple(done.value for done in results), folds)
    return pending, [Moments(folded.mean, folded.var) for _, folded in folds]


def _centre(run: Runner, block: Block, batch: Moments, centres: tuple[Array, ...]) -> list[Any]:
    """The fused kernel that makes each layer's input."""
    (narrow, scale, bias, shortcut, _), batch, centres = jax.lax.stop_gradient(
        (block, batch, centres)
    )
    vectors = (*norm.constants(batch, scale, bias), centres[0])
    results = [run(fusions.ACTIVATE_CENTRE, Operands(addend=rows_of(narrow), vectors=vectors))]
    if len(centres) > 1:
        operands = Operands(addend=rows_of(shortcut), vectors=centres[1:])
        # A wider shortcut is strided, and XLA centres it in the pass that picks out its pixels.
        strided = shortcut.shape[-1] > narrow.shape[-1]
        results.append((fusions.reference if strided else run)(fusions.CENTRE, operands))
    return results


def finish(
    run: Runner, axis: str | None, pending: Pending, next_weights: Array | None, stride: int = 1
) -> Finished:
    """`stride` is that of the next block's shortcut, which is all that reads `wide`."""
    if not pending.centred:
        again = _centre(run, pending.block, pending.batch, pending.centres)
        pending = pending._replace(centred=tuple(done.value for done in again))
    wide, narrow, sums = _finish(run, axis, stride, pending, next_weights)
    pixels = pending.block.narrow.shape[:-1]
    if narrow is None:
        return Finished(wide, None, None)
    batch = moments_from_sums(jax.lax.stop_gradient(sums), math.prod(pixels), axis)
    return Finished(wide, narrow.reshape(*pixels, -1), batch)


_Outputs = tuple[Array, Array | None, tuple[Array, ...]]
_Saved = tuple[Pending, Array | None, Array, Array]


def _forward(
    run: Runner, axis: str | None, stride: int, pending: Pending, next_weights: Array | None
) -> tuple[_Outputs, _Saved]:
    block = pending.block
    first, *others = folded = [folded for _, folded in pending.folds]
    operands = Operands(
        pending.centred,
        jnp.concatenate([each.weights for each in folded], axis=1).T,
        addend=None if len(block.layers) > 1 else rows_of(block.shortcut),
        vectors=(sum((each.bias for each in others), first.bias),),
        next_weights=next_weights,
    )
    if junction.fits(pending.centred, len(first.bias), next_weights):
        done = run.either(junction.forward, junction.forward_reference)(operands)
    else:
        done = run(fusions.WIDEN, operands)
    saved = (pending, next_weights, done.value, done.mask)
    wide = subsample(done.value.reshape(*block.narrow.shape[:-1], -1), stride)
    return (wide, done.next_value, done.next_sums), saved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _finish(
    run: Runner, axis: str | None, stride: int, pending: Pending, next_weights: Array | None
) -> _Outputs:
    return _forward(run, axis, stride, pending, next_weights)[0]


def _backward(
    run: Runner, axis: str | None, stride: int, saved: _Saved, grads: _Outputs
) -> tuple[Pending, Array | None]:
    (pending, next_weights, wide, mask), (dwide, dnarrow, _) = saved, grads
    block, centred = pending.block, pending.centred
    pixels = block.narrow.shape[:-1]
    if stride == 1:
        dwide = rows_of(dwide)
    elif takes_a_quarter(dwide, pixels):
        dwide = dwide.reshape(-1, *dwide.shape[2:])
    else:
        dwide = fusions.with_zeros_between(dwide, *pixels[1:])
    operands, dnext_weights = Operands(addend=dwide, mask=mask, left=centred[0]), None
    if next_weights is not None and dnarrow is not None:
        operands = operands._replace(factors=(dnarrow,), weights=next_weights.T)
        dnext_weights = fusions.transposed_matmul(wide, dnarrow)
    if junction.fits(centred, wide.shape[1], next_weights):
        backward = run.either(junction.backward, junction.backward_reference)
        back = backward(operands, centred, [folded.weights for _, folded in pending.folds])
    else:
        done = run(fusions.NARROW_BACK, operands)
        apart = jax.lax.optimization_barrier(done.value)  # or XLA copies both inputs into one
        outers = (done.outer, *(fusions.transposed_matmul(x, apart) for x in centred[1:]))
        back = junction.Gradient(done.value, done.sums[0], outers)
    layers = enumerate(zip(pending.folds, centred, strict=True))
    each = (folding.unfold(run, axis, back, index, *layer) for index, layer in layers)
    dlayers, (operands, *skip) = zip(*each, strict=True)

    dshortcut = run(fusions.SHORTCUT_BACK, *skip).value if skip else back.value
    x, constants = rows_of(block.narrow), norm.constants(pending.batch, block.scale, block.bias)
    gated = run(
        fusions.WIDEN_BACK, operands._replace(other=x, vectors=constants + operands.vectors)
    )
    operands = Operands(addend=gated.value, other=x, vectors=constants)
    dx, dscale, dbias = norm.gradients(run, axis, operands, gated.sums, pending.batch)
    dx, dshortcut = dx.reshape(block.narrow.shape), dshortcut.reshape(block.shortcut.shape)
    dblock = Block(dx, dscale, dbias, dshortcut, dlayers)
    return Pending(dblock, None, None, None, None), dnext_weights  # type: ignore[arg-type]


_finish.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow(run: Runner, x: Array, weights: Array) -> tuple[Array, tuple[Array, ...]]:
    done = run(fusions.NARROW, Operands((x,), weights))
    return done.value, done.sums


def _narrow_backward(
    run: Runner, saved: tuple[Array, Array], grads: tuple[Array, tuple[Array, ...]]
) -> tuple[Array, Array]:
    (x, weights), (dy, _) = saved, grads
    return dy @ weights.T.astype(x.dtype), fusions.transposed_matmul(x, dy)


_narrow.defvjp(lambda run, *saved: (_narrow(run, *saved), saved), _narrow_backward)


def begin(run: Runner, axis: str | None, x: Array, weights: Array) -> Finished:
    """`finish`, for a block whose input is already there."""
    narrow, sums = _narrow(run, rows_of(x), weights)
    batch = moments_from_sums(jax.lax.stop_gradient(sums), len(narrow), axis)
    return Finished(x, narrow.reshape(*x.shape[:-1], -1), batch)
