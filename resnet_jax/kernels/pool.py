"""BatchNorm, ReLU and a max pool as one operation. A ResNet's pool is 3x3, of stride 2."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels import max_pool, norm
from resnet_jax.kernels.norm import Moments

WINDOW = max_pool.Window(3, 2, (1, 1))


def norm_relu_pool_reference(x: Array, scale: Array, bias: Array) -> tuple[Array, Moments]:
    y, batch = norm.batch_norm_reference(x, scale, bias)
    return max_pool.max_pool_reference(jax.nn.relu(y), WINDOW), batch


def norm_relu_pool(
    x: Array, scale: Array, bias: Array, axis: str | None = None, batch: Moments | None = None
) -> tuple[Array, Moments]:
    """`norm_relu_pool_reference`, pooling first. The moments, if known `batch`, have no gradient.

    Norm and ReLU are monotonic in each channel, so a window's winner is its largest input, or its
    smallest where the scale is negative. They then run on a quarter of the pixels, and so do the
    sums of the backward pass. The winner's place is kept, as in `max_pool`.
    """
    batch = batch or norm.moments(jax.lax.stop_gradient(x), axis)
    return _norm_relu_pool(axis, x, batch, scale, bias), batch


_Saved = tuple[Array, Array, Array, Moments, Array, Array]


def _forward(
    axis: str | None, x: Array, batch: Moments, scale: Array, bias: Array
) -> tuple[Array, _Saved]:
    sign = jnp.where(scale < 0, -1, 1).astype(x.dtype)
    winners, place = max_pool.winners(x * sign, WINDOW)
    winners *= sign
    y = jnp.maximum(norm.normalize(winners, batch, scale, bias), 0).astype(x.dtype)
    return y, (x, winners, place, batch, scale, bias)


def _backward(axis: str | None, saved: _Saved, dy: Array) -> tuple[Array, None, Array, Array]:
    x, winners, place, batch, scale, bias = saved
    dy = jnp.where(norm.normalize(winners, batch, scale, bias) > 0, dy, 0)
    dscale, dbias = norm.parameter_gradients(winners, dy, batch)
    shared = norm.average((dscale, dbias), axis)
    unpooled = max_pool.to_winners(dy, place, x.shape, WINDOW)
    return norm.input_gradient(x, unpooled, batch, scale, *shared), None, dscale, dbias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _norm_relu_pool(axis: str | None, x: Array, batch: Moments, scale: Array, bias: Array) -> Array:
    return _forward(axis, x, batch, scale, bias)[0]


_norm_relu_pool.defvjp(_forward, _backward)


def norm_relu_max_pool(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    window: max_pool.Window,
    epsilon: float,
    axis: str | None = None,
) -> tuple[Array, Moments]:
    """As `norm_relu_pool`, for any window and epsilon."""
    batch, sign = _moments(axis, x), jnp.where(scale < 0, -1, 1).astype(x.dtype)
    winners = max_pool.max_pool(x * sign, window) * sign
    y = norm.normalize(winners, norm.with_epsilon(batch, epsilon), scale, bias)
    return norm.relu(y.astype(x.dtype)), jax.lax.stop_gradient(batch)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _moments(axis: str | None, x: Array) -> Moments:
    """`norm.moments`, with a gradient that is elementwise in `x`."""
    return norm.moments(x, axis)


def _moments_forward(axis: str | None, x: Array) -> tuple[Moments, tuple[Array, Array]]:
    batch = norm.moments(x, axis)
    return batch, (x, batch.mean)


def _moments_backward(axis: str | None, saved: tuple[Array, Array], grads: Moments) -> tuple[Array]:
    (x, mean), (dmean, dvar) = saved, norm.average(grads, axis)
    share = x.shape[-1] / x.size
    return ((share * (dmean + 2 * dvar * (norm.widen(x) - mean))).astype(x.dtype),)


_moments.defvjp(_moments_forward, _moments_backward)
