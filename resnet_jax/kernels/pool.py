"""BatchNorm, ReLU and a max pool as one operation. A ResNet's pool is 3x3, of stride 2."""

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
    x: Array,
    scale: Array,
    bias: Array,
    axis: str | None = None,
    batch: Moments | None = None,
    *,
    window: max_pool.Window = WINDOW,
    epsilon: float = norm.EPSILON,
    unpool: max_pool.Unpool = max_pool.unpool,
) -> tuple[Array, Moments]:
    """`norm_relu_pool_reference`, pooling first. The moments, if known `batch`, have no gradient.

    Norm and ReLU are monotonic in each channel, so a window's winner is its largest input, or its
    smallest where the scale is negative. They then run on a quarter of the pixels, and so do the
    sums of the backward pass. The winner's place is kept, as in `max_pool`.
    """
    batch = batch or norm.moments(jax.lax.stop_gradient(x), axis)
    arguments = (x, norm.with_epsilon(batch, epsilon), scale, bias)
    return _norm_relu_pool(axis, window, unpool, *arguments), batch


_Saved = tuple[Array, Array, Array, Moments, Array, Array]


def _forward(
    axis: str | None,
    window: max_pool.Window,
    unpool: max_pool.Unpool,
    x: Array,
    batch: Moments,
    scale: Array,
    bias: Array,
) -> tuple[Array, _Saved]:
    sign = jnp.where(scale < 0, -1, 1).astype(x.dtype)
    winners, place = max_pool.winners(x * sign, window)
    winners *= sign
    y = jnp.maximum(norm.normalize(winners, batch, scale, bias), 0).astype(x.dtype)
    return y, (x, winners, place, batch, scale, bias)


def _backward(
    axis: str | None, window: max_pool.Window, unpool: max_pool.Unpool, saved: _Saved, dy: Array
) -> tuple[Array, None, Array, Array]:
    x, winners, place, batch, scale, bias = saved
    dy = jnp.where(norm.normalize(winners, batch, scale, bias) > 0, dy, 0)
    dscale, dbias = norm.parameter_gradients(winners, dy, batch)
    through = norm.through_moments(batch, dscale, dbias, x.size // x.shape[-1], axis)
    gain = scale * jax.lax.rsqrt(batch.var + norm.EPSILON)
    dx = unpool(dy, place, x.shape, window, x, batch.mean, gain, *through)
    return dx, None, dscale, dbias


_norm_relu_pool = jax.custom_vjp(lambda *given: _forward(*given)[0], nondiff_argnums=(0, 1, 2))
_norm_relu_pool.defvjp(_forward, _backward)
