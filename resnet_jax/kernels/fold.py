"""BatchNorm folded into the 1x1 convolution before it.

For `y = aW`, the batch statistics of the wide `y` follow from the mean `m` and the covariance `C`
of the narrow `a`: `mean(y) = mW` and `var(y) = diag(W'CW)`. Scaling `W` by
`scale / sqrt(var + eps)` and moving the rest into a bias leaves one matmul, and `y` is never
written, read or saved.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.conv import affine
from resnet_jax.kernels.norm import (
    EPSILON,
    Moments,
    average,
    batch_norm_reference,
    channel_sum,
    relu,
    widen,
)

# Rows from which each channel's centre is estimated. Anywhere within a few standard deviations of
# the mean is near enough for nothing to cancel.
_CENTRE_ROWS = 64


class Branch(NamedTuple):
    """A 1x1 convolution and its norm."""

    inputs: Array
    """`[batch, height, width, in]`"""
    weights: Array
    """`[in, out]`"""
    scale: Array
    bias: Array


def fold_reference(
    branches: Sequence[Branch], residual: Array | None = None
) -> tuple[Array, list[Moments]]:
    """`relu(residual + sum of BatchNorm(inputs @ weights))`, and each norm's moments."""
    outputs, moments = zip(
        *(
            batch_norm_reference(b.inputs @ b.weights.astype(b.inputs.dtype), b.scale, b.bias)
            for b in branches
        ),
        strict=True,
    )
    return jax.nn.relu(sum(outputs, 0 if residual is None else residual)), list(moments)


def fold(
    branches: Sequence[Branch], residual: Array | None = None, axis: str | None = None
) -> tuple[Array, list[Moments]]:
    """`fold_reference` as a single matmul over the branches' concatenated inputs.

    A norm ignores any shift of its input, so the inputs are centred first. Otherwise a large mean
    would cancel in the covariance and in the matmul, which TF32 and bf16 cannot afford.
    """
    flat = [b.inputs.reshape(-1, b.inputs.shape[-1]) for b in branches]
    centres = [estimate_mean(b.inputs, axis) for b in branches]
    centred = jnp.concatenate([a - c for a, c in zip(flat, centres, strict=True)], axis=1)
    offset, covariance = _mean_and_covariance(axis, centred)

    folded, start = [], 0
    for branch, centre in zip(branches, centres, strict=True):
        own = slice(start, start + len(centre))
        start = own.stop
        folded.append(_fold_layer(branch, centre, offset[own], covariance[own, own]))
    weights, biases, moments = zip(*folded, strict=True)

    y = affine(centred, jnp.concatenate(weights), sum(biases[1:], biases[0]))
    if residual is not None:
        y += residual.reshape(y.shape)  # as matrices: cuBLASLt fuses nothing across a reshape
    return relu(y).reshape(*branches[0].inputs.shape[:-1], -1), list(moments)


def _fold_layer(
    branch: Branch, centre: Array, offset: Array, covariance: Array
) -> tuple[Array, Array, Moments]:
    """The weights and the bias that do a layer and its norm on an input of mean `offset`."""
    _, weights, scale, bias = branch
    var = jnp.maximum(_quadratic_form(covariance, weights), 0)
    gain = scale * jax.lax.rsqrt(var + EPSILON)
    moments = Moments(vector_matmul(offset + centre, weights), var)
    return weights * gain, bias - vector_matmul(offset, weights) * gain, moments


def estimate_mean(x: Array, axis: str | None) -> Array:
    """An estimate of the mean of `x` that costs no pass over it: the middle row of a few images."""
    batch, height, width, _ = x.shape
    sample = jax.lax.stop_gradient(x)[: min(batch, math.ceil(_CENTRE_ROWS / width)), height // 2]
    return average(widen(sample).mean(axis=(0, 1)), axis).astype(x.dtype)


def project(covariance: Array, weights: Array) -> Array:
    """In full float32: with correlated input channels, the terms of a small variance cancel."""
    return jnp.matmul(covariance, weights, precision="highest")


def vector_matmul(vector: Array, matrix: Array) -> Array:
    # Not `@`, which would round to TF32 and cannot fuse with its neighbours.
    return (vector[:, None] * matrix).sum(axis=0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mean_and_covariance(axis: str | None, a: Array) -> tuple[Array, Array]:
    """Of the rows of `a` `[n, c]`. The gradient is one matmul and a row vector."""
    total = channel_sum(a)
    products = jnp.einsum("ni,nj->ij", a, a, preferred_element_type=total.dtype)
    mean, products = average((total / len(a), products), axis)
    return mean, products / len(a) - jnp.outer(mean, mean)


def _covariance_forward(
    axis: str | None, a: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    mean, covariance = _mean_and_covariance(axis, a)
    return (mean, covariance), (a, mean)


def _covariance_backward(
    axis: str | None, saved: tuple[Array, Array], grads: tuple[Array, Array]
) -> tuple[Array]:
    (a, mean), (dmean, dcovariance) = saved, average(grads, axis)
    # `_quadratic_form` gives a symmetric gradient, so `dC + dC'` is `2 dC`.
    symmetric = dcovariance * (2 / len(a))
    return (affine(a, symmetric, dmean / len(a) - vector_matmul(mean, symmetric)),)


_mean_and_covariance.defvjp(_covariance_forward, _covariance_backward)


@jax.custom_vjp
def _quadratic_form(covariance: Array, weights: Array) -> Array:
    """`diag(W'CW)` for a symmetric `C`."""
    return _quadratic_forward(covariance, weights)[0]


def _quadratic_forward(covariance: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    projected = project(covariance, weights)
    return (weights * projected).sum(axis=0), (weights, projected)


def _quadratic_backward(saved: tuple[Array, Array], dvar: Array) -> tuple[Array, Array]:
    weights, projected = saved
    return jnp.einsum("io,jo->ij", weights * dvar, weights), 2 * projected * dvar


_quadratic_form.defvjp(_quadratic_forward, _quadratic_backward)
