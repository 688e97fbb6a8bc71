"""What the measurements share: data made on the device, compiling, and timing."""

import functools
import math
import platform
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import DATA_AXIS
from resnet_jax.timing import Method, Timing, time_rounds, time_steps

ROUNDS = 5


def random_bits(count: int, seed: Array) -> Array:
    """Hashed positions: `jax.random` takes several times as long to compile for each shape."""
    x = lax.iota(np.uint32, count) + seed * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)  # MurmurHash3's finaliser
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def random_array(device: Any, shape: tuple[int, ...], dtype: Any, seed: int) -> Array:
    """Uniform in (-0.5, 0.5). Zeros draw less power, and a card would run faster on them."""
    return _uniform(jax.device_put(np.uint32(seed), device), shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _uniform(seed: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    odd = lax.bitcast_convert_type(random_bits(math.prod(shape), seed) | 1, np.int32)
    wide = jnp.promote_types(dtype, np.float32)
    return (odd.astype(wide) * 2.0**-32).astype(dtype).reshape(shape)


def zeros(device: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    with jax.default_device(device):  # or they are made on the first device, which may be full
        return jnp.zeros(shape, dtype, device=device).block_until_ready()


def compile_for(device: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """With the maker's own library for matrix products."""
    mesh = Mesh(np.array([device]), (DATA_AXIS,))
    return compile_program(jax.jit(function).lower(*arguments), mesh, library_matmuls=True)


class Repeated:
    """Calls `advance` on its own last result, without waiting in between."""

    def __init__(self, advance: Callable[[Any], Any], result: Any = None) -> None:
        self._advance, self.result = advance, result

    def step(self) -> None:
        self.result = self._advance(self.result)

    def wait(self) -> None:
        jax.block_until_ready(self.result)

    def steps_in(self, seconds: float) -> int:
        self.step()  # the first call loads kernels and opens connections
        return math.ceil(1000 * seconds / time_rounds(self.step, self.wait, 1).median_ms)

    def time(self, round_seconds: float, agree: Callable[[int], int] = int) -> Timing:
        """Processes that run one program must `agree` on the number of steps."""
        steps = agree(self.steps_in(round_seconds))
        return time_steps(self.step, self.wait, Method(ROUNDS, steps), on_cpu=False)


def finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def summary(error: Exception) -> str:
    """For the record, which names no hosts."""
    words = (word for word in str(error).split() if (platform.node() or " ") not in word)
    return " ".join(words)[:200]
