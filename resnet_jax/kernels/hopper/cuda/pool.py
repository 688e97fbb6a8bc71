"""A max pool's gradient and an average pool. Their references are the other paths' own."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels import max_pool
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import CHUNK_BYTES

SOURCE = Path(__file__).with_suffix(".cu")

_THREADS = 256


def unpool(
    dy: Array, places: Array, shape: tuple[int, ...], window: max_pool.Window, *norm: Any
) -> Array:
    """`max_pool.unpool`"""
    (size, stride, (before, _)), dx = window, jax.ShapeDtypeStruct(shape, dy.dtype)
    if not launching.in_chunks(dx):
        return max_pool.unpool(dy, places, shape, window, *norm)
    constants = {"SIZE": size, "STRIDE": stride, "BEFORE": before, "NORM": int(bool(norm))}
    constants |= {"POOLED_HEIGHT": dy.shape[1], "POOLED_WIDTH": dy.shape[2]}
    cells = [math.ceil((side + before) / stride) for side in shape[1:3]]
    inputs = (norm[0], jnp.stack(norm[1:])) if norm else ()
    return ptx.call(_kernel("hopper_unpool", dx, cells, constants), (dx,), dy, places, *inputs)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def average_pool(x: Array, counts_padding: bool) -> Array:
    """Over 3x3, keeping the size, for an `x` that is `launching.in_chunks`."""
    return _average(False, counts_padding, x)


def _average(gradient: bool, counts_padding: bool, x: Array) -> Array:
    constants = {"GRADIENT": int(gradient), "COUNTS_PADDING": int(counts_padding)}
    return ptx.call(_kernel("hopper_average_pool", x, x.shape[1:3], constants), (x,), x)[0]


average_pool.defvjp(
    lambda x, counts_padding: (average_pool(x, counts_padding), None),
    lambda counts_padding, _, dy: (_average(True, counts_padding, dy),),
)


def _kernel(name: str, x: Any, cells: Sequence[int], constants: dict[str, int]) -> ptx.Kernel:
    sizes = dict(zip(("BATCH", "HEIGHT", "WIDTH", "CHANNELS"), x.shape, strict=True))
    chunks = x.shape[0] * math.prod(cells) * x.shape[-1] * x.dtype.itemsize // CHUNK_BYTES
    macros = {**constants, **sizes, **launching.type_macros(x.dtype)}
    return ptx.Kernel(SOURCE, name, macros, math.ceil(chunks / _THREADS), _THREADS)
