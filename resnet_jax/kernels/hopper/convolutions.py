"""Our convolutions as operations with their norms, and with their gradients."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.hopper import norm
from resnet_jax.kernels.hopper.cuda import conv, conv_tf32, stem
from resnet_jax.kernels.hopper.dispatch import Runner
from resnet_jax.kernels.hopper.fusions import ACTIVATE, NORM_SUMS, Operands
from resnet_jax.kernels.hopper.norm import rows_of
from resnet_jax.kernels.norm import Moments, moments_from_sums


def stem_norm_relu_pool(
    run: Runner, axis: str | None, images: Array, kernel: Array, scale: Array, bias: Array
) -> tuple[Array, Moments]:
    """`pool.norm_relu_pool` of the stem's convolution. The images and moments have no gradient.

    A negative scale moves its sign into the kernel, so that every window's winner is its largest.
    """
    sign, images = jnp.where(scale < 0, -1, 1), jax.lax.stop_gradient(images)
    y, batch = _stem(run, axis, images, kernel * sign, scale * sign, bias)
    return y, jax.lax.stop_gradient(Moments(batch.mean * sign, batch.var))


_StemSaved = tuple[Array, Array, Array, Array, Moments, tuple[Array, ...]]


def _stem_forward(
    run: Runner, axis: str | None, images: Array, kernel: Array, scale: Array, bias: Array
) -> tuple[tuple[Array, Moments], _StemSaved]:
    winners, places, sums = run.either(stem.forward, stem.forward_reference)(images, kernel)
    batch = moments_from_sums(sums, 4 * len(rows_of(winners)), axis)
    vectors = norm.constants(batch, scale, bias)
    y = run(ACTIVATE, Operands(addend=rows_of(winners), vectors=vectors)).value
    return (y.reshape(winners.shape), batch), (images, kernel, winners, places, batch, vectors)


def _stem_backward(
    run: Runner, axis: str | None, saved: _StemSaved, grads: tuple[Array, Moments]
) -> tuple[None, Array, Array, Array]:
    (images, kernel, winners, places, batch, vectors), (dy, _) = saved, grads
    operands = Operands(addend=rows_of(dy), other=rows_of(winners), vectors=vectors)
    sums = run(NORM_SUMS, operands).sums
    through, dscale, dbias = norm.slopes(axis, sums, batch, 4 * len(operands.addend))
    backward = run.either(stem.backward, stem.backward_reference)
    return None, backward(images, kernel, dy, places, (*vectors, *through)), dscale, dbias


_stem = jax.custom_vjp(lambda *arguments: _stem_forward(*arguments)[0], nondiff_argnums=(0, 1))
_stem.defvjp(_stem_forward, _stem_backward)


def norm_relu_conv(
    run: Runner,
    axis: str | None,
    x: Array,
    batch: Moments,
    scale: Array,
    bias: Array,
    kernel: Array,
) -> tuple[Array, Moments]:
    """The 3x3 convolution of `norm.activate`, and its output's moments, which have no gradient."""
    return _with_moments(*_normed(run, axis, x, batch, scale, bias, kernel), axis)


def bias_relu_conv(
    run: Runner, axis: str | None, x: Array, bias: Array, kernel: Array
) -> tuple[Array, Moments]:
    """As `norm_relu_conv`, of `relu(x + bias)`."""
    return _with_moments(*_biased(run, x, bias, kernel), axis)


def _with_moments(y: Array, sums: conv.Sums, axis: str | None) -> tuple[Array, Moments]:
    return y, moments_from_sums(jax.lax.stop_gradient(sums), math.prod(y.shape[:-1]), axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normed(
    run: Runner,
    axis: str | None,
    x: Array,
    batch: Moments,
    scale: Array,
    bias: Array,
    kernel: Array,
) -> tuple[Array, conv.Sums]:
    forward = run.either(conv.forward, conv.forward_reference)
    return forward(x, norm.constants(batch, scale, bias), kernel)


def _normed_backward(
    run: Runner,
    axis: str | None,
    saved: tuple[Array, Moments, Array, Array, Array],
    grads: tuple[Array, conv.Sums],
) -> tuple[Array, None, Array, Array, Array]:
    x, batch, scale, bias, kernel = saved
    vectors = norm.constants(batch, scale, bias)
    backward = run.either(conv.backward, conv.backward_reference)
    gated, sums, dkernel = backward(grads[0], x, vectors, kernel)
    operands = Operands(addend=rows_of(gated), other=rows_of(x), vectors=vectors)
    dx, dscale, dbias = norm.gradients(run, axis, operands, sums, batch)
    return dx.reshape(x.shape), None, dscale, dbias, dkernel


_normed.defvjp(lambda run, axis, *saved: (_normed(run, axis, *saved), saved), _normed_backward)


def _only(bias: Array) -> tuple[Array, Array, Array]:
    return jnp.zeros_like(bias), jnp.ones_like(bias), bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _biased(run: Runner, x: Array, bias: Array, kernel: Array) -> tuple[Array, conv.Sums]:
    return run.either(conv.forward, conv.forward_reference)(x, _only(bias), kernel)


def _biased_backward(
    run: Runner, saved: tuple[Array, Array, Array], grads: tuple[Array, conv.Sums]
) -> tuple[Array, Array, Array]:
    x, bias, kernel = saved
    backward = run.either(conv.backward, conv.backward_reference)
    gated, (_, dbias), dkernel = backward(grads[0], x, _only(bias), kernel)
    return gated, dbias, dkernel


_biased.defvjp(lambda run, *saved: (_biased(run, *saved), saved), _biased_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def with_tf32_gradient(
    run: Runner, convolve: Callable[..., Array], x: Array, kernel: Array
) -> Array:
    """`convolve`, which is a 3x3 convolution that `conv_tf32` fits."""
    return convolve(x, kernel)


def _tf32_backward(
    run: Runner, convolve: Callable[..., Array], saved: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    x, kernel = saved
    of_kernel = run.either(conv_tf32.kernel_gradient, conv_tf32.kernel_gradient_reference)
    return jax.vjp(lambda x: convolve(x, kernel), x)[1](dy)[0], of_kernel(x, dy)


with_tf32_gradient.defvjp(lambda run, convolve, *saved: (convolve(*saved), saved), _tf32_backward)
