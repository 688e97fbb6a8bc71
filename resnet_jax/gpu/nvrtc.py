"""CUDA C kernels as JAX operations, for the work that Mosaic GPU cannot express: gathers, atomics.

NVRTC comes with JAX's CUDA wheels, so nothing is compiled at install, and any NVIDIA card will do.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.buffer_callback import buffer_callback

from resnet_jax.errors import RunError
from resnet_jax.gpu import traced, wheels

_JIT_LOG_VERBOSE = 12

Constants = Mapping[str, int | str]
"""The source's macros."""


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int, int]
    threads: int


def kernels(source: Path, constants: Constants, device: Any) -> Callable[..., Any]:
    """Compile a file's kernels, which all have the same parameters, and those all pointers.

    In `call(launches, updated, *inputs)` each in turn gets the arrays of the tuple `updated`, which
    it changes in place and which are returned, and then the `inputs`.
    """
    find = _load(source, tuple(constants.items()), device)

    def call(launches: Sequence[Launch], updated: tuple[jax.Array, ...], *inputs: Any) -> Any:
        found = [(find(name), *grid, threads) for name, grid, threads in launches]

        def launch(context: Any, outputs: tuple[Any, ...], *operands: Any) -> None:
            buffers = (*outputs, *operands[len(outputs) :])
            addresses = [ctypes.c_void_p(_address(buffer)) for buffer in buffers]
            parameters = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
            stream = ctypes.c_void_p(_stream(context))
            for each in found:
                _call("cuLaunchKernel", *each, 1, 1, 0, stream, parameters, None)

        aliases = {index: index for index in range(len(updated))}
        return buffer_callback(launch, updated, input_output_aliases=aliases)(*updated, *inputs)

    return call


def compile_cubin(source: Path, constants: Constants, compute_capability: str) -> bytes:
    """It needs no card."""
    return _compile(source, constants, f"sm_{compute_capability}", "CUBIN")


def compile_ptx(source: Path, constants: Constants, compute_capability: str) -> str:
    return _compile(source, constants, f"compute_{compute_capability}", "PTX")[:-1].decode()


def preload(ptx: str, device: Any) -> None:
    """Have the driver compile it into its own cache, with the option that XLA will give.

    The driver loads a module lazily, so this one takes none of the card's memory.
    """
    context, module = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device.local_hardware_id)
    _call("cuCtxSetCurrent", context)
    option, value = ctypes.byref(ctypes.c_int(_JIT_LOG_VERBOSE)), ctypes.byref(ctypes.c_void_p(1))
    _call("cuModuleLoadDataEx", ctypes.byref(module), ptx.encode(), 1, option, value)


def _compile(source: Path, constants: Constants, architecture: str, result: str) -> bytes:
    nvrtc, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()

    def read(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    words = [f"--gpu-architecture={architecture.replace('.', '')}", f"-I{source.parent}"]
    words += [f"-D{name}={value}" for name, value in constants.items()]
    options = (ctypes.c_char_p * len(words))(*(word.encode() for word in words))
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(words), options):
            reason = read("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise RunError(f"NVRTC cannot compile {source.name}: {reason}")
        return read(result)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _load(
    source: Path, constants: tuple[tuple[str, Any], ...], device: Any
) -> Callable[[str], Any]:
    """A library's kernel belongs to no context: it runs in that of its stream."""
    capability, library = device.compute_capability, ctypes.c_void_p()
    texts = [path.read_text() for path in (source, *sorted(source.parent.glob("*.cuh")))]
    cubin = traced.value(
        bytes,
        lambda: compile_cubin(source, dict(constants), capability),
        *(
            "cubin",
            texts,
            constants,
            capability,
            wheels.nvidia_versions(),
            device.client.platform_version,
        ),
    )
    _call("cuLibraryLoadData", ctypes.byref(library), cubin, None, None, 0, None, None, 0)

    def find(name: str) -> ctypes.c_void_p:
        _call(
            "cuLibraryGetKernel",
            ctypes.byref(function := ctypes.c_void_p()),
            library,
            name.encode(),
        )
        return function

    return find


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
