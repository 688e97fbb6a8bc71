"""All-reduce, all-gather and reduce-scatter over all devices, by the definitions of nccl-tests.

A message's size is that of the whole array: an all-gather's result, a reduce-scatter's operand.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet_jax.gpu.devices import DATA_AXIS, put
from resnet_jax.hardware.plan import GIB, ProbePlan
from resnet_jax.hardware.probe import Repeated
from resnet_jax.hardware.record import Collective

ALL_REDUCE = "all-reduce"
OPERATIONS: dict[str, Callable[[Array], Array]] = {
    ALL_REDUCE: lambda x: lax.psum(x, DATA_AXIS),
    "all-gather": lambda x: lax.all_gather(x, DATA_AXIS, tiled=True),
    "reduce-scatter": lambda x: lax.psum_scatter(x, DATA_AXIS, tiled=True),
}
_SLOW_US = 10_000
"""After a message that takes this long, a slow network is spared the larger ones."""


def bus_factor(operation: str, devices: int) -> float:
    """The share of a message that crosses each device's link."""
    return (2 if operation == ALL_REDUCE else 1) * (devices - 1) / devices


def measure_collective(
    mesh: Mesh, operation: str, sizes: Sequence[int], plan: ProbePlan, agree: Callable[[Any], Any]
) -> list[Collective]:
    """Every process must call this. `agree` gives them all the first one's value."""
    found: list[Collective] = []
    zero = put(np.float32(0), NamedSharding(mesh, PartitionSpec()))
    for size in sizes:
        if agree(bool(found) and found[-1].latency_us > _SLOW_US):
            break
        each = max(size // 4 // mesh.size, 1)
        repeats = min(max(GIB // size, 10), plan.repeats)
        found.append(_measure(mesh, operation, each, repeats, zero, plan, agree))
    return found


def _measure(
    mesh: Mesh,
    operation: str,
    each: int,
    repeats: int,
    zero: Array,
    plan: ProbePlan,
    agree: Callable[[Any], Any],
) -> Collective:
    exchange = program(mesh, operation, each, repeats)
    # CPU devices share their threads, and deadlock if many exchanges are queued.
    queue = jax.block_until_ready if mesh.local_devices[0].platform == "cpu" else lambda x: x
    run = Repeated(lambda wrong: queue(exchange(zero, wrong)), zero)
    timing, size = run.time(plan.round_seconds, agree), 4 * each * mesh.size
    latency_us = 1000 * timing.median_ms / repeats
    rate = size / latency_us / 1000
    bus_rate = rate * bus_factor(operation, mesh.size)
    wrong = int(run.result.addressable_data(0))
    return Collective(operation, size, latency_us, rate, bus_rate, timing.spread, wrong)


def program(mesh: Mesh, operation: str, each: int, repeats: int) -> Any:
    """Repeats the operation on `each` values a device, and adds to a count of wrong values."""
    n, gathers = mesh.size, operation == "all-gather"

    def values(rank: Any, places: Array) -> Array:
        """Small whole numbers, whose float32 sums are exact in any order."""
        return (places % 251 + 1 + rank % 2).astype(np.float32)

    def run(zero: Array, wrong: Array) -> Array:
        rank, places = lax.axis_index(DATA_AXIS), lax.iota(np.int32, n * each)
        own = rank * each + lax.iota(np.int32, each)
        if gathers:
            x, wanted = values(rank, own), values(places // each, places)
        else:
            x = values(rank, places)
            wanted = n * values(0, places if operation == ALL_REDUCE else own) + n // 2

        def again(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # Each exchange depends on the last, through one element, so none can be left out.
            x, result = state
            x = lax.dynamic_update_slice(x, x[:1] + zero * result[-1:], (0,))
            return x, OPERATIONS[operation](x)

        _, result = lax.fori_loop(0, repeats, again, (x, jnp.zeros_like(wanted)))
        return wrong + lax.psum(jnp.sum(result != wanted, dtype=np.float32), DATA_AXIS)

    whole = PartitionSpec()
    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))
