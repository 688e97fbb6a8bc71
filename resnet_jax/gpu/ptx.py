"""CUDA C kernels that XLA launches as its own: in a CUDA graph, and kept with a traced program.

NVRTC turns each into PTX while the program is traced, and the driver compiles that as it loads it.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax

from resnet_jax.gpu import nvrtc
from resnet_jax.gpu.traced import PTX_TARGET

# The first with `wgmma`. A driver refuses the version of a newer NVRTC, which the wheels may be.
_VERSION = ".version 8.0"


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
        "kernel_data": assembly(kernel.source, kernel.macros),
        **dict(zip(("grid_x", "grid_y", "grid_z"), (kernel.blocks, 1, 1), strict=True)),
        **dict(zip(("block_x", "block_y", "block_z"), (kernel.threads, 1, 1), strict=True)),
        "shared_mem_bytes": kernel.shared_bytes,
        "output_indices": list(range(len(inputs), len(inputs) + len(outputs))),
    }
    config = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
    launch = jax.ffi.ffi_call(
        PTX_TARGET, outputs, custom_call_api_version=2, legacy_backend_config=f"{{{config}}}"
    )
    with jax.named_scope(f"flops_{kernel.flops}"):  # for the profile, which cannot look inside
        return tuple(launch(*inputs))


@functools.cache
def assembly(source: Path, macros: tuple[tuple[str, int | str], ...]) -> str:
    text = nvrtc.compile_ptx(source, dict(macros), "9.0a")
    return re.sub(r"^\.version .*", _VERSION, text, flags=re.MULTILINE)
