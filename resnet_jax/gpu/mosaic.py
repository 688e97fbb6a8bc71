"""Compiling a program's Mosaic GPU kernels side by side.

XLA compiles them last, one after another, at about a second each. Mosaic keeps every kernel that a
process has compiled, so a program of that kernel alone, compiled in a thread, spares XLA the work.
"""

import concurrent.futures
import contextlib
import importlib
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from input_pipeline.resources import usable_cpus

_TARGET = "mosaic_gpu_v2"
# Importing it tells XLA where Mosaic's runtime is. A kernel that was traced elsewhere has not.
_RUNTIME = "jax.experimental.mosaic.gpu"
_MOST_THREADS = 16
_CACHE_SECONDS = (
    1.5  # a program from the cache is ready by then, and the threads would only slow it
)


@contextlib.contextmanager
def compiling_kernels(lowered: jax.stages.Lowered, device: Any) -> Iterator[None]:
    """Compile `lowered` inside. That reports any fault, and may come from the cache at once."""
    if kernels := distinct_kernels(lowered):
        importlib.import_module(_RUNTIME)
    pool = concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS))
    done, start = threading.Event(), time.monotonic() + _CACHE_SECONDS

    def compile_if_needed(attributes: dict[str, Any]) -> None:
        if not done.wait(start - time.monotonic()):
            _compile_kernel(attributes, device)

    try:
        for attributes in reversed(kernels):  # XLA starts from the front
            pool.submit(compile_if_needed, attributes)
        yield
    finally:
        done.set()
        pool.shutdown(cancel_futures=True)


def start_compiling(exported: Iterable[bytes]) -> None:
    """Kernels that `jax.export` has serialised, while the program around them is still traced."""

    def compile_one(data: bytes) -> None:
        kernel = jax.export.deserialize(bytearray(data))
        arguments, _ = jax.tree.unflatten(kernel.in_tree, kernel.in_avals)
        jax.jit(kernel.call).lower(*arguments).compile()

    pool = concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS))
    importlib.import_module(_RUNTIME)
    for data in exported:
        pool.submit(compile_one, data)
    pool.shutdown(wait=False)


def distinct_kernels(lowered: jax.stages.Lowered) -> list[dict[str, Any]]:
    """The attributes of each one's call, which hold its code."""
    found = {}

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        if "call_target_name" in attributes and attributes["call_target_name"].value == _TARGET:
            config = attributes["mhlo.backend_config"]
            named = (config[index] for index in range(len(config)))
            values = {entry.name: _value(entry.attr) for entry in named}
            found[values["kernel_hash"]] = values
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return list(found.values())


def _value(attribute: Any) -> Any:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


def _compile_kernel(attributes: dict[str, Any], device: Any) -> None:
    """The program is never run, so any operand will do."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    like = jax.ShapeDtypeStruct((), np.float32, sharding=sharding)
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct(like.shape, like.dtype))
    jax.jit(lambda x: call(x, **attributes)).lower(like).compile()
