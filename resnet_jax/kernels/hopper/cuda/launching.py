"""What the launches of the CUDA C kernels share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

CHANNELS = 64
"""Of the convolutions: the rows of one `wgmma`."""
CHUNK_BYTES = 16
WARPGROUP = 128
SHARED_BYTES = 228 * 1024
"""Of a multiprocessor. The driver keeps 1 KiB of that for each block."""

_HALF_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def is_half(dtype: Any) -> bool:
    return jnp.dtype(dtype).name in _HALF_TYPES


def in_chunks(x: Any) -> bool:
    """Whether its channels fill whole chunks, which a kernel can count in 31 bits."""
    size = jnp.dtype(x.dtype).itemsize
    return size <= 4 and x.shape[-1] * size % CHUNK_BYTES == 0 and x.size < 2**32


def type_macros(dtype: Any) -> dict[str, int | str]:
    """A kernel in float32 has no use for its half type."""
    dtype = jnp.dtype(dtype)
    return {"ELEMENT_BYTES": dtype.itemsize, "HALF_TYPE": _HALF_TYPES.get(dtype.name, "bf16")}


def product_macros(dtype: Any, width: int) -> dict[str, int | str]:
    """For `product` of `device.cuh`: inline assembly must spell out each of its registers."""
    places = ",".join(f"%{index}" for index in range(width // 2))
    after = ",".join(f'"%{width // 2 + index}"' for index in range(4))
    registers = ",".join(f'"+f"(d[{index}])' for index in range(width // 2))
    return {**type_macros(dtype), "PRODUCTS(F)": f'F({width},"{places}",{after},{registers})'}


def for_tensor_cores(weights: Array, dtype: Any) -> Array:
    """`[..., 64]` as core matrices, in the order that gives a thread two neighbouring channels."""
    return weights.astype(dtype).reshape(-1, 8, 4, 8, 2).transpose(0, 2, 4, 3, 1).ravel()


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
