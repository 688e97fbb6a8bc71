"""Compiling a Mosaic GPU kernel on its own. The process keeps it for the program that calls it."""

import concurrent.futures
import importlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from input_pipeline.resources import usable_cpus

TARGET = "mosaic_gpu_v2"
MOST_THREADS = 16


def find_runtime() -> None:
    """The import tells XLA where it is. A kernel that was traced elsewhere has not."""
    importlib.import_module("jax.experimental.mosaic.gpu")


def start_compiling(exported: Iterable[bytes]) -> None:
    """Kernels that `jax.export` has serialised, while the program around them is still traced."""

    def compile_one(data: bytes) -> None:
        kernel = jax.export.deserialize(bytearray(data))
        arguments, _ = jax.tree.unflatten(kernel.in_tree, kernel.in_avals)
        jax.jit(kernel.call).lower(*arguments).compile()

    pool = concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), MOST_THREADS))
    find_runtime()
    for data in exported:
        pool.submit(compile_one, data)
    pool.shutdown(wait=False)


def distinct_kernels(calls: Iterable[Any]) -> list[dict[str, Any]]:
    """From the attributes of their calls to each one's settings, which hold its code."""
    found = {}
    for call in calls:
        config = call["mhlo.backend_config"]
        named = (config[index] for index in range(len(config)))
        values = {entry.name: _value(entry.attr) for entry in named}
        found[values["kernel_hash"]] = values
    return list(found.values())


def _value(attribute: Any) -> Any:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


def compile_kernel(settings: dict[str, Any], device: Any) -> None:
    """The program is never run, so any operand will do."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    like = jax.ShapeDtypeStruct((), np.float32, sharding=sharding)
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(like.shape, like.dtype))
    jax.jit(lambda x: call(x, **settings)).lower(like).compile()
