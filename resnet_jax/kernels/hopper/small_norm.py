"""A small BatchNorm, with its shortcut and its ReLU, as one kernel each way.

A step of few rows is bound by its number of kernels, and XLA needs two or three for a norm, since
the sums must be complete before any row is normalised. Here a block takes the channels of one
memory sector, and holds all its rows in registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.hopper.kernel import COMPILER_PARAMS
from resnet_jax.kernels.hopper.main_loop import load, spread
from resnet_jax.kernels.hopper.tiles import SECTOR_BYTES
from resnet_jax.kernels.norm import EPSILON, Moments, batch_norm_reference


def small_batch_norm_reference(
    x: Array, scale: Array, bias: Array, shortcut: Array | None, *, relu: bool
) -> tuple[Array, Moments]:
    y, batch = batch_norm_reference(x, scale, bias)
    y = y if shortcut is None else y + shortcut
    return jax.nn.relu(y) if relu else y, batch


def small_batch_norm(
    x: Array, scale: Array, bias: Array, shortcut: Array | None, *, relu: bool
) -> tuple[Array, Moments]:
    """The reference, for shapes that `tiles.fits_small_norm`. The moments have no gradient."""
    flat, shortcut = jax.tree.map(lambda a: a.reshape(-1, x.shape[-1]), (x, shortcut))
    y, batch = _norm(relu, flat, scale, bias, shortcut)
    return y.reshape(x.shape), jax.lax.stop_gradient(batch)


class _Channels:
    """One block's channels of every matrix `[rows, channels]` and vector `[channels]`."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._columns = pl.ds(jax.lax.axis_index("strip") * shape[1], shape[1])

    def matrix(self, ref: Any) -> Array:
        return load(ref.at[:, self._columns], plgpu.Layout.WGMMA).astype(jnp.float32)

    def vector(self, ref: Any) -> Array:
        return load(ref.at[self._columns], plgpu.Layout.WGMMA.reduce(0))

    def rows(self, vector: Array) -> Array:
        return spread(vector, self.shape, 1)

    def write(self, ref: Any, value: Array) -> None:
        ref[(slice(None),) * (value.ndim - 1) + (self._columns,)] = value.astype(ref.dtype)


def _launch(
    name: str, body: Callable[..., None], inputs: tuple[Array, ...], outputs: tuple[Array, ...]
) -> Any:
    """The results have the types of `outputs`."""
    (rows, columns), width = inputs[0].shape, SECTOR_BYTES // inputs[0].dtype.itemsize
    return plgpu.kernel(
        lambda *refs: body(_Channels((rows, width)), *refs),
        out_type=tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs),
        grid=(columns // width,),
        grid_names=("strip",),
        kernel_name=f"hopper_{name}",
        compiler_params=COMPILER_PARAMS,
    )(*inputs)


@functools.partial(jax.jit, static_argnums=0)
def launch_forward(
    relu: bool, x: Array, scale: Array, bias: Array, shortcut: Array | None
) -> tuple[Array, Moments]:
    def body(channels: _Channels, x_ref: Any, scale_ref: Any, bias_ref: Any, *refs: Any) -> None:
        *shortcuts, y_ref, mean_ref, var_ref = refs
        values, scale, bias = (
            channels.matrix(x_ref),
            channels.vector(scale_ref),
            channels.vector(bias_ref),
        )
        mean = values.sum(axis=0) * (1 / len(x))
        values -= channels.rows(mean)
        var = (values * values).sum(axis=0) * (1 / len(x))
        y = values * channels.rows(scale * jax.lax.rsqrt(var + EPSILON)) + channels.rows(bias)
        y = sum(map(channels.matrix, shortcuts), y)
        channels.write(y_ref, jnp.maximum(y, 0) if relu else y)
        channels.write(mean_ref, mean)
        channels.write(var_ref, var)

    inputs = tuple(jax.tree.leaves((x, scale, bias, shortcut)))
    y, mean, var = _launch("strip_norm", body, inputs, (x, scale, scale))
    return y, Moments(mean, var)


@functools.partial(jax.jit, static_argnums=0)
def launch_backward(
    gated: bool, dy: Array, x: Array, batch: Moments, scale: Array, y: Array | None
) -> tuple[Array, ...]:
    """The gradients of `x`, the scale and the bias; then, if `gated`, `dy` through the ReLU."""
    inputs = tuple(jax.tree.leaves((dy, x, batch, scale, y)))

    def body(channels: _Channels, *refs: Any) -> None:
        (dy_ref, x_ref, *others), outputs = refs[: len(inputs)], refs[len(inputs) :]
        dy = channels.matrix(dy_ref)
        mean, var, scale = map(channels.vector, others[:3])
        if y is not None:
            dy = jnp.where(channels.matrix(others[3]) > 0, dy, 0)
        deviation, inverse_std = (
            channels.matrix(x_ref) - channels.rows(mean),
            jax.lax.rsqrt(var + EPSILON),
        )
        dscale, dbias = (dy * deviation).sum(axis=0) * inverse_std, dy.sum(axis=0)
        slope, offset = dscale * inverse_std * (1 / len(x)), dbias * (1 / len(x))
        dx = dy - deviation * channels.rows(slope) - channels.rows(offset)
        results = (dx * channels.rows(scale * inverse_std), dscale, dbias, dy)
        for ref, value in zip(outputs, results, strict=False):
            channels.write(ref, value)

    return _launch(
        "strip_norm_back", body, inputs, (x, scale, scale, x) if gated else (x, scale, scale)
    )


_Saved = tuple[Array, Moments, Array, Array | None, Array | None]


def _forward(
    relu: bool, x: Array, scale: Array, bias: Array, shortcut: Array | None
) -> tuple[tuple[Array, Moments], _Saved]:
    y, batch = launch_forward(relu, x, scale, bias, shortcut)
    return (y, batch), (x, batch, scale, y if relu else None, shortcut)


def _backward(relu: bool, saved: _Saved, grads: tuple[Array, Moments]) -> tuple[Array | None, ...]:
    *rest, shortcut = saved
    dx, dscale, dbias, *dshortcut = launch_backward(shortcut is not None, grads[0], *rest)
    return dx, dscale, dbias, dshortcut[0] if dshortcut else None


_norm = jax.custom_vjp(launch_forward, nondiff_argnums=(0,))
_norm.defvjp(_forward, _backward)
