"""A small BatchNorm, with its shortcut and its ReLU, as one kernel each way.

A step of few rows is bound by its number of kernels, and XLA needs three or four for a norm, since
the sums must be complete before any row is normalised.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import CHUNK_BYTES
from resnet_jax.kernels.norm import EPSILON, Moments, batch_norm_reference

SOURCE = Path(__file__).with_suffix(".cu")

_THREADS = 256
_LARGEST_CLUSTER = 8
_ENOUGH_BLOCKS = 128


def fits(rows: int, channels: int) -> bool:
    """A thread holds up to eight chunks of a matrix. With more, XLA's kernels are as fast."""
    return channels % 16 == 0 and rows <= (8192 if channels <= 64 else 4096)


def small_batch_norm_reference(
    x: Array, scale: Array, bias: Array, shortcut: Array | None, *, relu: bool
) -> tuple[Array, Moments]:
    """The variance is the unbiased one, as the running statistics take it."""
    y, batch = batch_norm_reference(x, scale, bias)
    y = y if shortcut is None else y + shortcut
    return jax.nn.relu(y) if relu else y, batch._replace(var=batch.var * _unbiased(x))


def small_batch_norm(
    x: Array, scale: Array, bias: Array, shortcut: Array | None, *, relu: bool
) -> tuple[Array, Moments]:
    """The reference, for shapes that `fits`. The moments have no gradient."""
    flat, shortcut = jax.tree.map(lambda a: a.reshape(-1, x.shape[-1]), (x, shortcut))
    y, batch = _norm(relu, flat, scale, bias, shortcut)
    return y.reshape(x.shape), jax.lax.stop_gradient(batch)


def _unbiased(x: Array) -> float:
    return (rows := x.size // x.shape[-1]) / max(rows - 1, 1)


def _layout(rows: int, chunks: int) -> tuple[int, int]:
    """A strip's width in chunks, and its blocks. Wide strips read faster, but are fewer."""
    across, cluster = 4 if chunks >= 32 and chunks % 4 == 0 else 2, 1
    while cluster < _LARGEST_CLUSTER and rows > 128 * cluster:
        if chunks // across * cluster >= _ENOUGH_BLOCKS and rows * across <= 4 * _THREADS * cluster:
            break
        cluster *= 2
    return across, cluster


def _kernel(name: str, x: Array, relu: bool, shortcut: bool) -> ptx.Kernel:
    (rows, channels), itemsize = x.shape, jnp.dtype(x.dtype).itemsize
    across, cluster = _layout(rows, chunks := channels * itemsize // CHUNK_BYTES)
    constants = {
        **{"ROWS": rows, "CHANNELS": channels, "CLUSTER": cluster},
        **{"ACROSS": across, "RELU": int(relu), "SHORTCUT": int(shortcut)},
        **{
            "EPSILON": str(EPSILON),
            "UNBIASED": str(_unbiased(x)),
            **launching.type_macros(x.dtype),
        },
    }
    shared = 8 * CHUNK_BYTES * across // itemsize * (cluster + _THREADS // 32)
    blocks = chunks // across * cluster
    return ptx.Kernel(SOURCE, name, constants, blocks, _THREADS, shared)


_Saved = tuple[Array, Moments, Array, Array, Array | None]


def _forward(
    relu: bool, x: Array, scale: Array, bias: Array, shortcut: Array | None
) -> tuple[tuple[Array, Moments], _Saved]:
    kernel = _kernel("hopper_small_norm", x, relu, shortcut is not None)
    inputs = jax.tree.leaves((x, scale, bias, shortcut))
    y, mean, var, unbiased = ptx.call(kernel, (x, scale, scale, scale), *inputs)
    saved = (x, Moments(mean, var), scale, bias, None if shortcut is None else y)
    return (y, Moments(mean, unbiased)), saved


def _backward(relu: bool, saved: _Saved, grads: tuple[Array, Moments]) -> tuple[Array | None, ...]:
    x, _, scale, _, y = saved
    kernel = _kernel("hopper_small_norm_back", x, relu, y is not None)
    outputs, inputs = jax.tree.leaves((x, y, scale, scale)), jax.tree.leaves((grads[0], saved))
    dx, *dshortcut, dscale, dbias = ptx.call(kernel, tuple(outputs), *inputs)
    return dx, dscale, dbias, dshortcut[0] if dshortcut else None


_norm = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_norm.defvjp(_forward, _backward)
