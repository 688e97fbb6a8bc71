"""CUDA C kernels as JAX operations, for the work that Mosaic GPU cannot express: gathers, atomics.

NVRTC comes with JAX's CUDA wheels, so nothing is compiled at install, and any NVIDIA card will do.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from resnet_jax.errors import RunError
from resnet_jax.gpu import wheels

Constants = Mapping[str, int | str]
"""The source's macros."""


def kernel(source: Path, constants: Constants, device: Any, threads: int) -> Callable[..., Any]:
    """Compile the function that is named like its file, and whose parameters are all pointers.

    In `call(grid, updated, *inputs)` it gets the arrays of the tuple `updated`, which it changes in
    place and which are returned, and then the `inputs`.
    """
    function = _load(source, tuple(constants.items()), device)

    def call(grid: tuple[int, int, int], updated: tuple[jax.Array, ...], *inputs: Any) -> Any:
        def launch(context: Any, outputs: tuple[Any, ...], *operands: Any) -> None:
            buffers = (*outputs, *operands[len(outputs) :])
            addresses = [ctypes.c_void_p(_address(buffer)) for buffer in buffers]
            parameters = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
            stream = ctypes.c_void_p(_stream(context))
            _call("cuLaunchKernel", function, *grid, threads, 1, 1, 0, stream, parameters, None)

        aliases = {index: index for index in range(len(updated))}
        return buffer_callback(launch, updated, input_output_aliases=aliases)(*updated, *inputs)

    return call


def compile_cubin(source: Path, constants: Constants, compute_capability: str) -> bytes:
    """It needs no card."""
    nvrtc, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()

    def read(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    words = [f"--gpu-architecture=sm_{compute_capability.replace('.', '')}"]
    words += [f"-D{name}={value}" for name, value in constants.items()]
    options = (ctypes.c_char_p * len(words))(*(word.encode() for word in words))
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(words), options):
            reason = read("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise RunError(f"NVRTC cannot compile {source.name}: {reason}")
        return read("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _load(source: Path, constants: tuple[tuple[str, Any], ...], device: Any) -> ctypes.c_void_p:
    """A library's kernel belongs to no context: it runs in that of its stream."""
    library, function = ctypes.c_void_p(), ctypes.c_void_p()
    cubin = compile_cubin(source, dict(constants), device.compute_capability)
    _call("cuLibraryLoadData", ctypes.byref(library), cubin, None, None, 0, None, None, 0)
    _call("cuLibraryGetKernel", ctypes.byref(function), library, source.stem.encode())
    return function


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    for name in wheels.nvrtc_libraries():
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(name)
            # It asks for these by name alone, which finds a wheel's only once they are loaded.
            for builtins in Path(name).parent.glob("libnvrtc-builtins.so.*") if "/" in name else ():
                ctypes.CDLL(str(builtins))
            return library
    raise RunError("NVRTC is not installed. It comes with JAX's CUDA wheels: make install.")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RunError(f"{name} failed with CUDA error {status}.")


def _address(buffer: Any) -> int:
    return buffer.__cuda_array_interface__["data"][0]


def _stream(context: Any) -> int:
    return context.stream
