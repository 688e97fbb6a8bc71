"""The devices that a run uses, and the precisions that they compute in."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding

from resnet_jax.config import Config
from resnet_jax.errors import InputError, RunError, card_seems_taken, lacks_memory
from resnet_jax.gpu import cpu_fallback, wheels

DATA_AXIS = "data"
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
DEVICE_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
"""JAX raises the second for some failed allocations."""


def data_mesh(batch_size: int, max_devices: int | None = None) -> Mesh:
    """Start JAX's back end, and give a mesh of its devices over which `batch_size` divides."""
    cpu_fallback.hide_missing_driver()
    wheels.use_their_compiler()
    try:
        devices = sorted(jax.devices(), key=lambda device: device.process_index)[:max_devices]
    except (RuntimeError, AssertionError) as error:  # the second: JAX_PLATFORMS found no plugin
        raise InputError(f"JAX could not start. {error}\n{cpu_fallback.cause_and_fix()}") from None
    if devices[0].platform == "cpu":
        cpu_fallback.check_cpu_is_meant()
    if len(jax.devices()) != jax.process_count() * jax.local_device_count():
        raise InputError(
            f"This process has {jax.local_device_count()} of the {len(devices)} devices of "
            f"{jax.process_count()} processes. Give every task the same number of GPUs."
        )
    if batch_size % len(devices):
        below = batch_size // len(devices) * len(devices)
        nearest = " or ".join(str(n) for n in (below, below + len(devices)) if n)
        raise InputError(
            f"batch_size {batch_size} does not divide over {len(devices)} devices; try {nearest}."
        )
    return Mesh(np.array(devices), (DATA_AXIS,))


def own_rows(mesh: Mesh, batch_size: int) -> tuple[int, int]:
    """Where this process's share of a batch starts and stops."""
    first, each = list(mesh.devices.flat).index(mesh.local_devices[0]), batch_size // mesh.size
    return first * each, (first + len(mesh.local_devices)) * each


def put(tree: Any, sharding: Sharding) -> Any:
    """Place NumPy arrays that hold this process's share, which of a replicated one is all of it."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # `device_put` would want whole arrays, and would compare each between the hosts.
    return jax.make_array_from_process_local_data(sharding, jax.tree.map(np.asarray, tree))


def put_whole(tree: Any, sharding: Sharding) -> Any:
    """Place NumPy arrays of which every process has all, however they are to be split."""
    if sharding.is_fully_addressable or sharding.is_fully_replicated:
        return put(tree, sharding)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def is_cuda(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


class HopperCard(NamedTuple):
    name: str
    multiprocessors: int


def hopper_card(device: Any) -> HopperCard | None:
    """`wgmma` exists in compute capability 9.0 alone: an H100, an H200 or their kin."""
    if is_cuda(device) and device.compute_capability.startswith("9.0"):
        return HopperCard(device.device_kind, device.core_count)
    return None


def describe(mesh: Mesh) -> str:
    device = mesh.devices.flat[0]
    return f"{mesh.size} x {'CPU' if device.platform == 'cpu' else device.device_kind}"


def effective_precision(precision: str, mesh: Mesh) -> str:
    """What the device really computes in: a CPU, or a card older than Ampere, has no TF32.

    An MI300X has the units, but XLA asks its BLAS for TF32 only under CUDA. A card older than
    Ampere has no bf16 matmuls either, and XLA widens their operands.
    """
    device = mesh.devices.flat[0]
    has_tf32 = is_cuda(device) and float(device.compute_capability) >= 8
    lacking = () if has_tf32 else ("tf32", "bf16") if is_cuda(device) else ("tf32",)
    return "fp32" if precision in lacking else precision


def peak_memory_bytes(mesh: Mesh) -> int | None:
    """The most that this process has held on one device. A CPU keeps no count."""
    peaks = [(d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in mesh.local_devices]
    return max(peaks) or None


def is_out_of_memory(error: Exception) -> bool:
    """XLA reports it in many ways."""
    by_jax = isinstance(error, DEVICE_ERRORS)
    return isinstance(error, MemoryError) or (by_jax and lacks_memory(str(error)))


@contextlib.contextmanager
def memory_advice(config: Config) -> Iterator[None]:
    """Turn running out of memory, in spite of the step's plan, into advice."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            if isinstance(error, DEVICE_ERRORS) and card_seems_taken(str(error)):
                raise RunError(
                    "cuBLAS could not start: another process has probably taken the card's memory. "
                    "See nvidia-smi, and run the same command again once the card is free."
                ) from None
            raise
        advice = [f"Lower the batch: --batch-size {max(config.batch_size // 2, 1)}"]
        advice.append(
            f"Or use microbatches: --set optimizer.accumulate={2 * config.optimizer.accumulate}"
        )
        if config.precision in ("tf32", "fp32"):
            advice.append("Halve the activations: --set precision=bf16")
        if limit := config.memory.limit_gib:
            advice.append(f"Raise memory.limit_gib, which is {limit:g}")
        elif os.environ.get(PREALLOCATE) in ("false", "False", "0"):
            advice.append(f"Unset {PREALLOCATE}, which leaves the card's memory in pieces")
        advice.append("Look for other programs on the card with nvidia-smi")
        if config.memory.plan != "offload":
            leaner = "offload" if config.memory.plan == "recompute" else "recompute"
            advice.append(f"Or keep fewer activations: --set memory.plan={leaner}")
        raise RunError(
            f"Out of memory for {config.model.name} at batch {config.batch_size}, "
            f"{config.data.image_size} px, {config.precision}.\n"
            + "\n".join(f"  - {line}" for line in advice)
        ) from None


class Precision(NamedTuple):
    """A value of `precision`. Parameters, statistics and the optimizer are float32 under all."""

    dtype: Any
    """The type of the activations."""
    matmul: str
    """How float32 operands are multiplied: a value for `jax.default_matmul_precision`."""
    scales_loss: bool = False


PRECISIONS = {
    "fp32": Precision(jnp.float32, "highest"),
    "tf32": Precision(jnp.float32, "default"),  # TF32 on the cards that have it
    "bf16": Precision(jnp.bfloat16, "default"),
    "fp16": Precision(jnp.float16, "default", scales_loss=True),
}
