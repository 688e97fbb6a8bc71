"""Compiling a program: XLA's options, and the cache that keeps the result between runs."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.resources import usable_memory_bytes
from resnet_jax import jax_internals
from resnet_jax.gpu import host_heap
from resnet_jax.gpu.custom_calls import compiling_kernels
from resnet_jax.gpu.devices import is_cuda
from resnet_jax.storage import paths

CACHE_BYTES = 2 * 2**30

# XLA's default kinds, and convolutions, each of which would otherwise end a graph.
_GRAPH_KINDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONVOLUTION"


def compile_program(
    lowered: jax.stages.Lowered,
    mesh: Mesh,
    *,
    library_matmuls: bool,
    one_graph: bool = False,
    overlap: bool = True,
    tune_fusions: bool = True,
    deterministic: bool = False,
    graphs: bool = True,
    low_memory: bool = False,
    convolutions: bool = True,
) -> jax.stages.Compiled:
    """Compile for the mesh's devices. The first two choices matter on NVIDIA cards only.

    `library_matmuls` leaves matmuls to cuBLASLt, which adds the bias and the residual and
    applies the ReLU in the same kernel; XLA's own Triton kernels do not.

    `one_graph` launches the whole program as a CUDA graph, whose independent kernels may `overlap`.
    That halves a small step, and slows one that fills the card, most of all in persistent kernels.

    `tune_fusions` has XLA compile and time several forms of each elementwise kernel and reduction.

    `deterministic` rules out atomic sums, and the autotuning that may choose anew in each process.
    Without `graphs`, a trace can tell which operation each kernel belongs to.

    `low_memory` has a CPU order the operations for little memory, as a GPU always does.
    A program without `convolutions` is spared the start of cuDNN.
    """
    options: dict[str, Any] = {}
    if deterministic and mesh.devices.flat[0].platform == "gpu":
        options["xla_gpu_deterministic_ops"] = True
    if low_memory and mesh.devices.flat[0].platform == "cpu":
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"  # it would drop the barriers
    if is_cuda(mesh.devices.flat[0]):
        if library_matmuls:
            options["xla_gpu_enable_triton_gemm"] = False
        if not tune_fusions:
            options["xla_gpu_experimental_enable_fusion_autotuner"] = False
        if not graphs:
            options["xla_gpu_enable_command_buffer"] = ""
        elif one_graph:
            options["xla_gpu_enable_command_buffer"] = _GRAPH_KINDS
            options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT" if overlap else "LHS"
            for device in mesh.local_devices if convolutions else ():
                _start_cudnn(device)
        with compiling_kernels(lowered, mesh.local_devices[0]):
            return lowered.compile(options)
    compiled = lowered.compile(options)
    if mesh.devices.flat[0].platform == "cpu" and (sizes := compiled.memory_analysis()):
        host_heap.allow_for(
            sizes.temp_size_in_bytes * len(mesh.local_devices) / usable_memory_bytes()
        )
    return compiled


@functools.cache
def _start_cudnn(device: Any) -> None:
    """Run one convolution. cuDNN's first call fails if it comes while a graph is being recorded.

    Autotuning usually makes that call, but a program from the cache has had none in this process.
    """
    operands = jax.device_put(
        (np.ones((2, 8, 8, 64), np.float32), np.ones((3, 3, 64, 64), np.float32)), device
    )
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    jax.jit(convolve, compiler_options={"xla_gpu_autotune_level": 0})(*operands).block_until_ready()


def enable_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has chosen a folder of their own in JAX."""
    jax_internals.wrap_cache_reads(_read_or_drop)
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    folder = paths.cache_folder("compiled")
    if folder is None:
        return
    _mend_access_times(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    if jax.default_backend() == "gpu":  # where the smallest program takes longer than a read
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # XLA's own caches have no bound, and a failed write to them fails the compilation.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _read_or_drop(read: Callable[..., Any], cache_key: str, *arguments: Any, **options: Any) -> Any:
    """JAX writes an entry in place and never again, so one that a kill cut off would stay."""
    try:
        return read(cache_key, *arguments, **options)
    except OSError:  # a fault of the disk, and not of the entry
        raise
    except Exception:  # each decompressor has an error of its own, and so has XLA
        folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
        Path(folder, f"{cache_key}-cache").unlink(missing_ok=True)
        return None, None


def _mend_access_times(folder: Path) -> None:
    """One entry without its file of the last access makes JAX fail to write any other."""
    names = set(os.listdir(folder))
    wanted = {f"{name.removesuffix('-cache')}-atime" for name in names if name.endswith("-cache")}
    for name in wanted - names:
        with contextlib.suppress(OSError):
            (folder / name).touch()
