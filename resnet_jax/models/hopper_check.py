"""Whether our kernels give XLA's step on a card and a stack that we have not run them on.

Mosaic GPU is experimental, and a wrong `ptxas` miscompiles in silence or aborts. So the comparison
runs in a process of its own, once, and its verdict is kept in the cache.
"""

import dataclasses
import functools
import logging
import math
import signal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from resnet_jax.cluster.child import Child, ChildDied
from resnet_jax.errors import RunError, card_seems_taken, lacks_memory, summarise
from resnet_jax.gpu import traced, wheels
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import PREALLOCATE, PRECISIONS, data_mesh
from resnet_jax.kernels.hopper import fusions
from resnet_jax.kernels.hopper.cuda import pool, split, sums
from resnet_jax.kernels.hopper.fusions import Operands
from resnet_jax.kernels.hopper.table import TileTable
from resnet_jax.kernels.max_pool import Window, max_pool
from resnet_jax.models.fast_layers import FastLayers
from resnet_jax.models.fused_resnet import FusedResNet
from resnet_jax.models.hopper_plan import HopperPlan
from resnet_jax.models.initializers import init_variables
from resnet_jax.models.pieces import Average
from resnet_jax.models.registry import variable_shapes
from resnet_jax.models.resnet import Bottleneck

CHECKED = {
    ("NVIDIA H200", "0.11.2", 13),
    ("NVIDIA H100 80GB HBM3", "0.11.2", 13),
}
"""The card, JAX and CUDA on which we have tested the kernels, and trained with them.

Those in CUDA C have run only on the H200, whose chip is this H100's.
"""

TOLERANCE = {"loss": 0.01, "batch_stats": 0.02, "gradient": 0.35, "kernel": 0.02}
"""Of each array's norm. Roundings tip some ReLUs, which moves a gradient much more than a value."""

_DEPTHS, _BATCH, _CLASSES = (2, 2, 2), 16, 8
_TIMEOUT_SECONDS = 900
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGFPE)

log = logging.getLogger(__name__)


def kernels_are_sound(plan: HopperPlan, precision: str, device: Any) -> bool:
    """If they are not, it says why."""
    version = device.client.platform_version
    if (device.device_kind, jax.__version__, int(version.split()[-1]) // 1000) in CHECKED:
        return True
    trial = dataclasses.replace(plan, table=TileTable())  # any table's tiles run the same code
    stack = (device.device_kind, version, wheels.nvidia_versions(), precision, plan.small)
    try:
        fault = traced.value(str, functools.partial(_verdict, trial, precision, device), *stack)
    except _Undecided as error:
        fault = f"they could not be compared with XLA's: {error}"
    if fault:
        log.warning(
            f"Going on without our Hopper kernels, which is slower. On this {device.device_kind} "
            f"under JAX {jax.__version__}, {fault}"
        )
    return not fault


class _Undecided(Exception):
    """For a reason that may be gone at the next start, so nothing is remembered."""


def _verdict(plan: HopperPlan, precision: str, device: Any) -> str:
    """The fault, or an empty string."""
    log.info("Comparing our kernels with XLA's on this card and JAX. That is done once...")
    own_card = {PREALLOCATE: "false", "JAX_CUDA_VISIBLE_DEVICES": str(device.local_hardware_id)}
    try:
        with Child(own_card | {"JAX_PLATFORMS": "cuda"}) as child:
            try:
                child.call(_start)
            except RunError:  # in exclusive mode, the card takes no second process
                return _compare_here(plan, precision, device)
            child.submit(compare, plan, precision)
            return child.result(_TIMEOUT_SECONDS)
    except TimeoutError:
        return f"a step with them did not end within {_TIMEOUT_SECONDS} s."
    except RunError as error:
        stopped = isinstance(error, ChildDied) and -error.status not in _CRASHES
        if stopped or lacks_memory(str(error)) or card_seems_taken(str(error)):
            raise _Undecided(error) from None
        return f"a step with them failed: {error}"


def _start() -> None:
    jnp.zeros(1).block_until_ready()


def _compare_here(plan: HopperPlan, precision: str, device: Any) -> str:
    try:
        return compare(plan, precision, device)
    except Exception as error:
        raise RunError(summarise(error)) from None


def compare(plan: HopperPlan, precision: str, device: Any = None) -> str:
    """How a short ResNet's step in the kernels differs from XLA's, or an empty string."""
    found = distances(plan, precision, device) | _distances_beside(precision, device)
    name, part = max(found, key=lambda key: found[key] / TOLERANCE[key[1]])
    if found[name, part] <= TOLERANCE[part]:
        return ""
    return f"a step with them differs from XLA's, by {found[name, part]:.0%} in {part} {name}."


def distances(plan: HopperPlan, precision: str, device: Any = None) -> dict[tuple[str, str], float]:
    """For each array, under its path and its kind."""
    mesh = jax.sharding.Mesh([device], "data") if device else data_mesh(1, 1)
    dtype, size = PRECISIONS[precision].dtype, 64 if plan.small else 128

    def network(layers: FastLayers) -> FusedResNet:
        return FusedResNet(layers, Bottleneck, _DEPTHS, _CLASSES, dtype=dtype)

    def folds(rows: int, channels: int) -> bool:
        return not plan.small

    rng = np.random.default_rng(0)
    images = rng.standard_normal((_BATCH, size // 8, size // 8, 3), np.float32)
    batch = images.repeat(8, 1).repeat(8, 2), rng.integers(0, _CLASSES, _BATCH, np.int32)
    variables = init_variables(variable_shapes(network(FastLayers(folds))), 0)
    # Quiet blocks keep the network from amplifying what rounding does.
    variables = jax.tree.map_with_path(
        lambda path, x: x * np.float32(0.1) if path[-2].key == "norm3" else x, variables
    )
    arguments = jax.device_put((variables, *batch), mesh.devices.flat[0])

    def step(layers: FastLayers) -> Any:
        lowered = jax.jit(functools.partial(_gradient, network(layers))).lower(*arguments)
        return jax.device_get(compile_program(lowered, mesh, library_matmuls=True)(*arguments))

    both = jax.tree.map(_distance, step(plan.layers(folds, None)), step(FastLayers(folds)))
    return {
        (jax.tree_util.keystr(path[1:], simple=True, separator="/"), path[0].key): distance
        for path, distance in jax.tree.leaves_with_path(both)
    }


def _distances_beside(precision: str, device: Any) -> dict[tuple[str, str], float]:
    """Of the kernels that such a step lacks: the other networks' pools and sums, and `split`."""

    def pools(x: Array) -> Array:
        return pool.average_pool(max_pool(x, Window(3, 2), pool.unpool), False)

    def plain_pools(x: Array) -> Array:
        return Average(False)(max_pool(x, Window(3, 2)).astype(np.float32)).astype(x.dtype)

    def pairs(x: Array) -> dict[str, tuple[Array, Array]]:
        (y, back), (wanted, plain_back) = jax.vjp(pools, x), jax.vjp(plain_pools, x)
        flat = x.ravel().astype(np.float32)
        vectors = jnp.concatenate(split.split(flat, [(0, 64), (64, flat.size - 64)]))
        found = {"pool": (back(y)[0], plain_back(wanted)[0]), "split": (vectors, flat)}
        rows = x.reshape(-1, x.shape[-1])
        for fusion, operands in (
            (fusions.MOMENTS, Operands(addend=rows)),
            (fusions.NORM_SUMS, Operands(addend=rows, other=rows, vectors=(flat[:16],) * 3)),
            (fusions.RELU_BACK, Operands(addend=rows, other=jnp.maximum(rows, 0))),
        ):
            both = sums.run(2, fusion, operands), fusions.reference(fusion, operands)
            found[fusion.name] = ravel_pytree(both[0])[0], ravel_pytree(both[1])[0]
        return found

    x = np.random.default_rng(0).standard_normal((2, 9, 9, 16)).astype(PRECISIONS[precision].dtype)
    found = jax.jit(pairs)(jax.device_put(x, device))
    return {(name, "kernel"): _distance(*np.array(pair, "f")) for name, pair in found.items()}


def _gradient(model: FusedResNet, variables: Any, images: Array, labels: Array) -> Any:
    def loss(params: Any) -> tuple[Array, Any]:
        logits, after = model.apply(variables | {"params": params}, images, mutable=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.sum(), after["batch_stats"]

    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
    return {"loss": value, "batch_stats": stats, "gradient": grads}


def _distance(ours: np.ndarray, wanted: np.ndarray) -> float:
    distance = float(np.linalg.norm(ours - wanted) / np.linalg.norm(wanted))
    return distance if math.isfinite(distance) else math.inf
