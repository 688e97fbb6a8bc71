"""The kernel's gradient of a 3x3 convolution in TF32, at which cuDNN has half of its usual rate."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels.conv import conv_reference
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import CHANNELS, WARPGROUP, floats

SOURCE = Path(__file__).with_suffix(".cu")

_IMAGES = 8  # that one product sums over
_MOST_COLUMNS = 16  # of a line; six lines fill the shared memory


def fits(x: Any, features: int) -> bool:
    """At a stride of 1. The kernel counts chunks in 31 bits."""
    whole = not (len(x) % _IMAGES or x.shape[-1] % CHANNELS or features % CHANNELS)
    largest = math.prod(x.shape[:-1]) * max(x.shape[-1], features)
    return x.dtype == jnp.float32 and whole and largest < 2**32


def kernel_gradient_reference(x: Array, dy: Array) -> Array:
    like = jax.ShapeDtypeStruct((3, 3, x.shape[-1], dy.shape[-1]), x.dtype)
    return jax.linear_transpose(lambda kernel: conv_reference(x, kernel), like)(dy)[0]


def kernel_gradient(multiprocessors: int, x: Array, dy: Array) -> Array:
    (batch, height, width, inputs), outputs = x.shape, dy.shape[-1]
    across, tiles = math.ceil(width / _MOST_COLUMNS), inputs * outputs // CHANNELS**2
    columns, lines = math.ceil(width / across), batch // _IMAGES * across * height
    runs = max(1, min(multiprocessors // tiles, lines))
    macros = {"BATCH": batch, "HEIGHT": height, "WIDTH": width, "COLUMNS": columns}
    macros |= {"INPUTS": inputs, "OUTPUTS": outputs}
    launch = ptx.Kernel(
        SOURCE,
        "hopper_wgmma_conv_tf32",
        macros | launching.product_macros(x.dtype, 3 * CHANNELS),
        blocks=runs * tiles,
        threads=3 * WARPGROUP,
        shared_bytes=(3 + 4 * (columns + 2) + 2 * columns) * CHANNELS * _IMAGES * 4,
        flops=2 * 9 * outputs * x.size,
    )
    (parts,) = ptx.call(launch, (floats(runs, outputs, 3, 3, inputs),), x, dy)
    return parts.sum(axis=0).transpose(1, 2, 3, 0)
