"""`kernels/norm.py`'s BatchNorm with each sum apart.

A CPU walks two sums in one reduction a channel at a time, up to ten times as slowly.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels import norm
from resnet_jax.kernels.norm import Moments, channel_sum, widen


def batch_norm(
    x: Array, scale: Array, bias: Array, *, relu: bool, axis: str | None = None
) -> tuple[Array, Moments]:
    """`batch_norm_reference`, then a ReLU if asked. The moments carry no gradient."""
    wide = widen(jax.lax.stop_gradient(x))
    sums = channel_sum(wide), channel_sum(jnp.square(wide))
    batch = norm.moments_from_sums(sums, x.size // x.shape[-1], axis)
    y = _normalize(axis, x, batch, scale, bias)
    return (norm.relu(y) if relu else y), batch


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(axis: str | None, x: Array, batch: Moments, scale: Array, bias: Array) -> Array:
    return norm.normalize(x, batch, scale, bias).astype(x.dtype)


_Saved = tuple[Array, Moments, Array]


def _forward(
    axis: str | None, x: Array, batch: Moments, scale: Array, bias: Array
) -> tuple[Array, _Saved]:
    return _normalize(axis, x, batch, scale, bias), (x, batch, scale)


def _backward(axis: str | None, saved: _Saved, dy: Array) -> tuple[Array, None, Array, Array]:
    x, batch, scale = saved
    products = channel_sum(widen(dy) * (widen(x) - batch.mean))
    dscale, dbias = products * jax.lax.rsqrt(batch.var + norm.EPSILON), channel_sum(dy)
    shared = norm.average((dscale, dbias), axis)
    return norm.input_gradient(x, dy, batch, scale, *shared), None, dscale, dbias


_normalize.defvjp(_forward, _backward)
