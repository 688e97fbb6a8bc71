"""`kernels.norm.batch_norm` or a bias, with its ReLU, as fused kernels."""

import functools

import jax
from jax import Array

from resnet_jax.kernels.conv import add_bias
from resnet_jax.kernels.hopper.fusions import (
    ACTIVATE,
    MOMENTS,
    NORM_BACK,
    NORM_SUMS,
    RELU_BACK,
    Operands,
    Run,
)
from resnet_jax.kernels.norm import EPSILON, Moments, moments_from_sums, relu, through_moments


def rows_of(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def moments(run: Run, x: Array, axis: str | None) -> Moments:
    """They carry no gradient."""
    x = rows_of(jax.lax.stop_gradient(x))
    return moments_from_sums(run(MOMENTS, Operands(addend=x)).sums, len(x), axis)


def constants(batch: Moments, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    """The first three vectors of every fusion that normalises."""
    return batch.mean, scale * jax.lax.rsqrt(batch.var + EPSILON), bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def activate(
    run: Run, axis: str | None, x: Array, batch: Moments, scale: Array, bias: Array
) -> Array:
    """`relu(norm(x))`. The gradient of `x` includes its paths through `batch`, its own moments."""
    operands = Operands(addend=rows_of(x), vectors=constants(batch, scale, bias))
    return run(ACTIVATE, operands).value.reshape(x.shape)


_Saved = tuple[Array, Moments, Array, Array]


def _forward(run: Run, axis: str | None, *saved: *_Saved) -> tuple[Array, _Saved]:
    return activate(run, axis, *saved), saved


def _backward(
    run: Run, axis: str | None, saved: _Saved, dy: Array
) -> tuple[Array, None, Array, Array]:
    x, batch, scale, bias = saved
    operands = Operands(addend=rows_of(dy), other=rows_of(x), vectors=constants(batch, scale, bias))
    dx, dscale, dbias = gradients(run, axis, operands, run(NORM_SUMS, operands).sums, batch)
    return dx.reshape(x.shape), None, dscale, dbias


activate.defvjp(_forward, _backward)


def gradients(
    run: Run, axis: str | None, operands: Operands, sums: tuple[Array, ...], batch: Moments
) -> tuple[Array, Array, Array]:
    """Of the input, the scale and the bias, from the operands and the sums of `NORM_SUMS`."""
    through, dscale, dbias = slopes(axis, sums, batch, len(operands.addend))
    operands = operands._replace(vectors=(*operands.vectors, *through))
    return run(NORM_BACK, operands).value, dscale, dbias


def slopes(
    axis: str | None, sums: tuple[Array, ...], batch: Moments, rows: int
) -> tuple[tuple[Array, Array], Array, Array]:
    """The last two vectors of `NORM_BACK`, and the gradients of the scale and the bias."""
    dscale, dbias = sums[0] * jax.lax.rsqrt(batch.var + EPSILON), sums[1]
    return through_moments(batch, dscale, dbias, rows, axis), dscale, dbias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def bias_relu(run: Run, x: Array, bias: Array) -> Array:
    """Its gradient and the bias's are one pass."""
    return relu(add_bias(x, bias))


def _bias_relu_backward(run: Run, y: Array, dy: Array) -> tuple[Array, Array]:
    gated = run(RELU_BACK, Operands(addend=rows_of(dy), other=rows_of(y)))
    return gated.value.reshape(y.shape), gated.sums[0]


bias_relu.defvjp(lambda *given: (bias_relu(*given),) * 2, _bias_relu_backward)
