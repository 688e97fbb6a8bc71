"""The bandwidth of a device's memory: STREAM's four operations, and other ways to read.

Each operation is repeated in a loop on the device, so only the smallest arrays wait for launches.
It takes `zero`, a number that the compiler cannot know and that follows the loop's counter. So no
pass can be hoisted out of the loop, and no copy can be dropped.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from resnet_jax.gpu.cards import Card
from resnet_jax.hardware.plan import GIB, ProbePlan
from resnet_jax.hardware.probe import Repeated, random_array, random_bits, zeros
from resnet_jax.hardware.record import Bandwidth

_ROW = 256
"""Elements: 1 KiB."""
_BYTES_A_PROGRAM = 8 * GIB


class Access(NamedTuple):
    function: Callable[[Array, Array, Array], Array]
    """Of two float32 vectors, and `zero`."""
    arrays: int = 2
    """Those read and written, in the size of the result."""


def _opaque(a: Array, zero: Array) -> Array:
    """Nothing may be done to `a` before this, or it is hoisted, and costs a pass of its own."""
    return a + zero.astype(a.dtype)


def _strided(a: Array, _: Array, zero: Array, stride: int) -> Array:
    return lax.dynamic_index_in_dim(a.reshape(-1, stride), zero, axis=1, keepdims=False)


def _transposed(a: Array, _: Array, zero: Array) -> Array:
    """Flattened again, or the compiler would only relabel the axes."""
    return _opaque(a, zero).reshape(2 ** (len(a).bit_length() // 2), -1).T.ravel()


def _random(a: Array, _: Array, zero: Array, width: int, share: int) -> Array:
    rows = a.reshape(-1, width) if width > 1 else a
    places = random_bits(len(rows) // share, zero) % np.uint32(len(rows))
    return rows.at[places].get(mode="promise_in_bounds")


STREAM = {
    "copy": Access(lambda a, b, zero: _opaque(a, zero)),
    "scale": Access(lambda a, b, zero: 3 * _opaque(a, zero)),
    "add": Access(lambda a, b, zero: _opaque(a, zero) + b, 3),
    "triad": Access(lambda a, b, zero: b + 3 * _opaque(a, zero), 3),
}
PATTERNS = {
    "stride 2": Access(functools.partial(_strided, stride=2)),
    "stride 32": Access(functools.partial(_strided, stride=32)),
    "transposed": Access(_transposed),
    "random rows of 1 KiB": Access(functools.partial(_random, width=_ROW, share=1)),
    "random words": Access(functools.partial(_random, width=1, share=32)),
}


def measure_memory(device: Any, plan: ProbePlan, sheet: Card | None) -> list[Bandwidth]:
    return [
        measure(device, name, size, plan, sheet) for size in plan.array_bytes for name in STREAM
    ]


def measure_patterns(device: Any, plan: ProbePlan, sheet: Card | None) -> list[Bandwidth]:
    """Counting the bytes that are wanted, not the whole lines that the memory moves for them."""
    return [measure(device, name, plan.array_bytes[-1], plan, sheet) for name in PATTERNS]


def measure(device: Any, name: str, size: int, plan: ProbePlan, sheet: Card | None) -> Bandwidth:
    operation = (STREAM | PATTERNS)[name]
    a, b = (random_array(device, (size // 4,), np.float32, seed) for seed in (1, 2))
    zero = jax.device_put(np.uint32(0), device)
    shape = jax.eval_shape(operation.function, a, b, zero).shape
    budget = _BYTES_A_PROGRAM if device.platform == "gpu" else 0
    repeats = min(max(budget // size, plan.array_bytes[-1] // size, 4), plan.repeats)
    run = Repeated(
        lambda out: repeat(out, a, b, zero, operation.function, repeats),
        zeros(device, shape, np.float32),
    )
    timing = run.time(plan.round_seconds)
    rate = repeats * operation.arrays * run.result.nbytes / timing.median_ms / 1e6
    peak = sheet.memory_gb_per_second if sheet and size == plan.array_bytes[-1] else None
    return Bandwidth(name, size, rate, timing.spread, peak)


@functools.partial(jax.jit, static_argnums=(4, 5), donate_argnums=0)
def repeat(
    out: Array, a: Array, b: Array, zero: Array, function: Callable[..., Array], repeats: int
) -> Array:
    return lax.fori_loop(0, repeats, lambda i, _: function(a, b, zero * i.astype(np.uint32)), out)
