"""What it costs the host to reach a device: transfers, and launches."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from resnet_jax.gpu.cards import Card
from resnet_jax.gpu.graphs import copy
from resnet_jax.hardware.plan import ProbePlan
from resnet_jax.hardware.probe import Repeated
from resnet_jax.hardware.record import Bandwidth, Launch


def measure_transfers(device: Any, plan: ProbePlan, sheet: Card | None) -> list[Bandwidth]:
    """One at a time, each waited for, as a program's `device_put` and `np.asarray` get them."""
    found, peak = [], sheet.host_gb_per_second if sheet else None
    for size in plan.transfer_bytes:
        for name, transfer in transfers(device, size).items():
            timing = _waited(transfer).time(plan.round_seconds)
            found.append(Bandwidth(name, size, size / timing.median_ms / 1e6, timing.spread, peak))
    return found


def transfers(device: Any, size: int) -> dict[str, Callable[[], Any]]:
    there, pinned = (SingleDeviceSharding(device, memory_kind=k) for k in ("device", "pinned_host"))
    # One word off the alignment at which a CPU device would share the memory, and copy nothing.
    pageable = np.random.default_rng(0).random(size // 4 + 1, np.float32)[1:]
    on_device = jax.device_put(pageable, there)
    on_host = jax.device_put(on_device, pinned)
    return {
        "to device, pinned": lambda: jax.device_put(on_host, there),
        "to device, pageable": lambda: jax.device_put(pageable, there),
        "to host, pinned": lambda: jax.device_put(on_device, pinned),
        # An array keeps what was fetched from it, so each fetch needs a new one.
        "to host, pageable": lambda: np.asarray(copy(on_device)),
    }


def measure_launch(device: Any, plan: ProbePlan, _: Card | None) -> Launch:
    one = jax.device_put(np.float32(1), device)
    program = jax.jit(lambda x: x + 1).lower(one).compile()
    runs = (_waited(lambda: program(one)), Repeated(program, one))
    waited, queued = (run.time(plan.round_seconds) for run in runs)
    spread = max(waited.spread, queued.spread)
    return Launch(1000 * waited.median_ms, 1000 * queued.median_ms, spread)


def _waited(call: Callable[[], Any]) -> Repeated:
    return Repeated(lambda _: jax.block_until_ready(call()))
