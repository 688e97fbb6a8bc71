"""CUDA C kernels that XLA launches as its own: in a CUDA graph, and kept with a traced program.

NVRTC turns each into PTX while the program is traced, and the driver compiles that as it loads it.
"""

import functools
import json
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from input_pipeline.resources import usable_cpus
from resnet_jax.gpu import nvrtc
from resnet_jax.gpu.deferred import deferred
from resnet_jax.gpu.traced import PTX_TARGET

# The first with `wgmma`. A driver refuses the version of a newer NVRTC, which the wheels may be.
_VERSION = ".version 8.0"
_POOL = ThreadPoolExecutor(min(usable_cpus(), 8), "nvrtc")


class Kernel(NamedTuple):
    """Its parameters are the inputs' addresses, and then the outputs'."""

    source: Path
    name: str
    """Also a macro, in capitals, so that a file of several kernels compiles only this one."""
    constants: nvrtc.Constants
    blocks: int
    threads: int
    shared_bytes: int = 0
    flops: int = 0

    @property
    def macros(self) -> tuple[tuple[str, int | str], ...]:
        sizes = {"BLOCKS": self.blocks, "THREADS": self.threads, "SHARED_BYTES": self.shared_bytes}
        return tuple({**self.constants, **sizes, self.name.upper(): 1}.items())


def call(kernel: Kernel, outputs: tuple[Any, ...], *inputs: Any) -> tuple[jax.Array, ...]:
    """On a Hopper card. `outputs` have the results' shapes and types."""
    settings = {
        "name": kernel.name,
        "kernel_type": "ptx",
        **{"grid_x": kernel.blocks, "grid_y": 1, "grid_z": 1},
        **{"block_x": kernel.threads, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": kernel.shared_bytes,
        "output_indices": tuple(range(len(inputs), len(inputs) + len(outputs))),
    }
    like = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs)
    code = assembly(kernel.source, kernel.macros)

    def launch(*inputs: Any) -> Any:
        text = re.sub(r"^\.version .*", _VERSION, code.result(), flags=re.MULTILINE)
        fields = (f"{k} = {json.dumps(v)}" for k, v in (settings | {"kernel_data": text}).items())
        config = f"{{{', '.join(fields)}}}"
        return jax.ffi.ffi_call(
            PTX_TARGET, like, custom_call_api_version=2, legacy_backend_config=config
        )(*inputs)

    with jax.named_scope(f"flops_{kernel.flops}"):  # for the profile, which cannot look inside
        return deferred(launch, like, *inputs)


def code_of(call: Any) -> str:
    """From the attributes of a lowered `call`."""
    return json.loads(call["backend_config"].value.partition("kernel_data = ")[2][:-1])


@functools.cache
def assembly(source: Path, macros: tuple[tuple[str, int | str], ...]) -> Future[str]:
    """Only lowering waits for it, so a program's kernels compile side by side."""
    return _POOL.submit(nvrtc.compile_ptx, source, dict(macros), "9.0a")
