"""Compiling a program's own kernels side by side, while XLA compiles the rest.

XLA gets to them one after another: to Mosaic's last, at about a second each, and to the PTX in the
first step. Mosaic and the driver both keep what they have compiled, so threads can spare it that.
"""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.mlir import ir

from input_pipeline.resources import usable_cpus
from resnet_jax.gpu import mosaic, nvrtc, ptx
from resnet_jax.gpu.traced import PTX_TARGET

# A program from the cache is ready by then, and the threads would only slow it.
_CACHE_SECONDS = 1.5


@contextlib.contextmanager
def compiling_kernels(lowered: jax.stages.Lowered, device: Any) -> Iterator[None]:
    """Compile `lowered` inside. That reports any fault, and may come from the cache at once."""
    calls = custom_calls(lowered)
    if kernels := mosaic.distinct_kernels(calls[mosaic.TARGET]):
        mosaic.find_runtime()
    # From the back, since XLA starts from the front.
    jobs = [functools.partial(mosaic.compile_kernel, each, device) for each in reversed(kernels)]
    codes = {ptx.code_of(call) for call in calls[PTX_TARGET]}
    jobs += [functools.partial(nvrtc.preload, code, device) for code in codes]
    pool = ThreadPoolExecutor(min(usable_cpus(), mosaic.MOST_THREADS))
    done, start = threading.Event(), time.monotonic() + _CACHE_SECONDS

    def run_if_needed(job: Callable[[], None]) -> None:
        if not done.wait(start - time.monotonic()):
            job()

    try:
        for job in jobs:
            pool.submit(run_if_needed, job)
        yield
    finally:
        done.set()
        pool.shutdown(cancel_futures=True)


def custom_calls(lowered: jax.stages.Lowered) -> dict[str, list[Any]]:
    """The attributes of each, by its target."""
    found = collections.defaultdict(list)

    def visit(operation: Any) -> Any:
        if "call_target_name" in (attributes := operation.attributes):
            found[attributes["call_target_name"].value].append(attributes)
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return found
