"""BatchNorm in training mode, alone and with its ReLU.

With an `axis`, the batch is that of all the devices along it, under `shard_map`. The gradients of
the parameters stay each device's own, as those of every other layer do.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

EPSILON = 1e-5

T = TypeVar("T")


class Moments(NamedTuple):
    """A batch's mean and biased variance, each `[channels]`."""

    mean: Array
    var: Array


def widen(x: Array) -> Array:
    """`x` in at least float32, the type of every sum."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def channel_sum(x: Array) -> Array:
    return widen(x).reshape(-1, x.shape[-1]).sum(axis=0)


def _channel_sums(a: Array, b: Array) -> tuple[Array, Array]:
    """Two sums as one reduction. Given two, XLA launches two kernels, and may read twice."""
    zero = jnp.zeros((), a.dtype)
    axes = tuple(range(a.ndim - 1))
    return jax.lax.reduce((a, b), (zero, zero), lambda s, t: (s[0] + t[0], s[1] + t[1]), axes)


def average(values: T, axis: str | None) -> T:
    return jax.lax.pmean(values, axis) if axis else values


def moments(x: Array, axis: str | None = None) -> Moments:
    """Both moments from one read of `x`, by the same formula as Flax."""
    sums = _channel_sums(widen(x), jnp.square(widen(x)))
    return moments_from_sums(sums, x.size // x.shape[-1], axis)


def moments_from_sums(sums: tuple[Array, ...], rows: int, axis: str | None) -> Moments:
    """From one device's sums of `x` and of its square."""
    total, squares = average(sums, axis)
    mean = total / rows
    return Moments(mean, jnp.maximum(squares / rows - jnp.square(mean), 0))


def batch_norm_reference(x: Array, scale: Array, bias: Array) -> tuple[Array, Moments]:
    """The definition: `(x - mean) / sqrt(var + eps) * scale + bias` over all but the last axis."""
    wide, axes = widen(x), tuple(range(x.ndim - 1))
    batch = Moments(wide.mean(axes), wide.var(axes))
    return normalize(x, batch, scale, bias).astype(x.dtype), batch


def normalize(x: Array, batch: Moments, scale: Array, bias: Array) -> Array:
    return (widen(x) - batch.mean) * (scale * jax.lax.rsqrt(batch.var + EPSILON)) + bias


def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    relu: bool,
    axis: str | None = None,
    batch: Moments | None = None,
) -> tuple[Array, Moments]:
    """`batch_norm_reference`, and a ReLU if asked. The moments, or `batch`, carry no gradient.

    Only `x` is kept for the backward pass, which is one reduction and one elementwise kernel.
    """
    batch = batch or moments(jax.lax.stop_gradient(x), axis)
    return _batch_norm(relu, axis, x, batch, scale, bias), batch


def with_epsilon(batch: Moments, epsilon: float) -> Moments:
    """Moments with which `normalize` uses this epsilon in place of its own."""
    return Moments(batch.mean, batch.var + (epsilon - EPSILON))


def _forward(
    relu: bool, axis: str | None, x: Array, batch: Moments, scale: Array, bias: Array
) -> Array:
    y = normalize(x, batch, scale, bias)
    return (jnp.maximum(y, 0) if relu else y).astype(x.dtype)


_Saved = tuple[Array, Moments, Array, Array]


def _forward_and_save(relu: bool, axis: str | None, *saved: *_Saved) -> tuple[Array, _Saved]:
    return _forward(relu, axis, *saved), saved


def _backward(
    relu: bool, axis: str | None, saved: _Saved, dy: Array
) -> tuple[Array, None, Array, Array]:
    x, batch, scale, bias = saved
    if relu:
        # The mask as a float: XLA recomputes it in both kernels, but would store a boolean.
        dy = widen(dy) * jnp.maximum(jnp.sign(normalize(x, batch, scale, bias)), 0)
    dscale, dbias = parameter_gradients(x, dy, batch)
    return input_gradient(x, dy, batch, scale, *average((dscale, dbias), axis)), None, dscale, dbias


_batch_norm = jax.custom_vjp(_forward, nondiff_argnums=(0, 1))
_batch_norm.defvjp(_forward_and_save, _backward)


def parameter_gradients(x: Array, dy: Array, batch: Moments) -> tuple[Array, Array]:
    """The gradients of the scale and the bias."""
    products, dbias = _channel_sums(widen(dy) * (widen(x) - batch.mean), widen(dy))
    return products * jax.lax.rsqrt(batch.var + EPSILON), dbias


def through_moments(
    batch: Moments, dscale: Array, dbias: Array, rows: int, axis: str | None
) -> tuple[Array, Array]:
    """What the moments add to `input_gradient`: the slope in `x - mean`, and the offset."""
    inverse_std = jax.lax.rsqrt(batch.var + EPSILON)
    return average((dscale * inverse_std / rows, dbias / rows), axis)


def input_gradient(
    x: Array, dy: Array, batch: Moments, scale: Array, dscale: Array, dbias: Array
) -> Array:
    """The gradient of `x`, with its paths through the mean and the variance."""
    slope, offset = through_moments(batch, dscale, dbias, x.size // x.shape[-1], None)
    through = (widen(x) - batch.mean) * slope + offset
    return ((widen(dy) - through) * (scale * jax.lax.rsqrt(batch.var + EPSILON))).astype(x.dtype)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """A ReLU whose backward pass reads its output, which the next layer keeps anyway.

    `jax.nn.relu` reads its input, so XLA has to write that too and cannot fuse it into a matmul.
    """
    return jnp.maximum(x, 0)


# Not `y > 0`, which XLA rewrites to `x > 0`.
relu.defjvps(lambda dx, y, x: jnp.where(y != 0, dx, 0))
