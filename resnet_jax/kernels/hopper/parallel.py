"""Tracing a step's kernels on many cores.

Pallas takes a third of a second of Python for each, and a ResNet has over fifty. Processes that
never touch the card do that side by side while the step is traced, which calls their exports.
Starting them sooner than the step's own tracing is slower: they then hold up the run's set-up.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from input_pipeline.resources import usable_cpus
from resnet_jax.cluster.child import Child
from resnet_jax.errors import RunError
from resnet_jax.gpu import mosaic, traced
from resnet_jax.kernels.hopper.tiles import Shape, Tiles

_MOST_PROCESSES = 14
_FEWEST_PROCESSES = 3  # each takes as long to start as ten kernels take to trace


def export_kernels(
    kernels: Mapping[Shape, Tiles], multiprocessors: int
) -> Callable[[Shape], bytes | None] | None:
    """It returns at once, with a function that waits for a kernel, or None if the cores are few.

    A kernel that is missing is then traced in its place, which also reports its faults.
    """
    count = min(usable_cpus(), _MOST_PROCESSES, len(kernels))
    if count < _FEWEST_PROCESSES:
        return None
    pool = ThreadPoolExecutor(1, "export")
    exported = pool.submit(_in_processes, kernels, multiprocessors, count)
    pool.shutdown(wait=False)
    return lambda shape: exported.result().get(shape)


def _in_processes(
    kernels: Mapping[Shape, Tiles], multiprocessors: int, count: int
) -> dict[Shape, bytes]:
    by_cost = sorted(kernels.items(), key=lambda kernel: kernel[1].rows * kernel[1].columns)
    exported: dict[Shape, bytes] = {}
    with contextlib.suppress(RunError, OSError), contextlib.ExitStack() as stack:
        start = functools.partial(Child, {"JAX_PLATFORMS": "cpu"}, on_signal="ignore")
        children = [stack.enter_context(start()) for _ in range(count)]
        for index, child in enumerate(children):
            child.submit(_export, dict(by_cost[index::count]), multiprocessors, traced.SOURCE)
        for child in children:
            exported |= child.result()
    mosaic.start_compiling(exported.values())
    return exported


def _export(kernels: dict[Shape, Tiles], multiprocessors: int, source: str) -> dict[Shape, bytes]:
    if source != traced.SOURCE:
        return {}
    gc.disable()  # the process is about to end
    from resnet_jax.kernels.hopper.kernel import kernel_inputs, mosaic_call

    def export(shape: Shape, tiles: Tiles) -> bytes:
        inputs = jax.eval_shape(functools.partial(kernel_inputs, shape), shape.operands())
        call = jax.jit(functools.partial(mosaic_call, shape, tiles, multiprocessors))
        return traced.serialised(call, [inputs], "cuda")

    return {s: export(s, tiles) for s, tiles in kernels.items()}
