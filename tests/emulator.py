"""Running a CUDA C kernel on a CPU: g++ compiles it with a stand-in for the driver's launch."""

import ctypes
import functools
import re
import shutil
import subprocess
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from resnet_jax.gpu import nvrtc, ptx

_HEADER = Path(__file__).with_suffix(".h")
_COMPILER = (
    *("g++", "-std=c++17", "-O1", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"),
    "-fno-gnu-unique",  # or all libraries share a template's `__shared__`, at its first size
)


class Driver:
    def cuLaunchKernel(self, found, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        assert (by, bz, shared, stream.value, extra) == (1, 1, 0, 7, None)
        assert max(gy, gz) < 2**16
        library, name = found
        return library.launch(library[name], gx, gy, gz, bx, parameters)


def emulate(monkeypatch, folder):
    """`nvrtc.kernels`, with its own code for the arguments, and `ptx.call` then work on a CPU."""
    if jax.default_backend() != "cpu":
        pytest.skip("a GPU runs the kernel itself")
    if not shutil.which("g++"):
        pytest.skip("needs g++, to run a CUDA kernel on the CPU")
    lock = threading.Lock()  # each device's thread asks for the same library

    def load(source, macros, device):
        with lock:
            library = _build(source, macros, source.read_text().count("* __restrict__"), folder)
        return lambda name: (library, name)

    def call(kernel, outputs, *inputs):
        library = _build(kernel.source, kernel.macros, len(inputs) + len(outputs), folder)
        like = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs)
        return jax.pure_callback(functools.partial(_run, library, kernel, like), like, *inputs)

    monkeypatch.setattr(ptx, "call", call)
    monkeypatch.setattr(nvrtc, "_load", load)
    monkeypatch.setattr(nvrtc, "_driver", Driver)
    monkeypatch.setattr(nvrtc, "_stream", lambda context: 7)
    monkeypatch.setattr(nvrtc, "_address", lambda buffer: np.asarray(buffer).ctypes.data)


def _run(library, kernel, outputs, *inputs):
    """The outputs begin as ones in every bit, which is NaN, so that a gap in them shows."""
    results = [np.full(x.size * x.dtype.itemsize, 255, np.uint8) for x in outputs]
    arrays = [*map(np.ascontiguousarray, inputs), *results]
    addresses = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    parameters = (ctypes.c_void_p * len(arrays))(*map(ctypes.addressof, addresses))
    stuck = library.launch(library[kernel.name], kernel.blocks, 1, 1, kernel.threads, parameters)
    assert not stuck
    return [r.view(x.dtype).reshape(x.shape) for r, x in zip(results, outputs, strict=True)]


@functools.cache
def _build(source, macros, count, folder):
    macros = (*macros, ("ARGUMENTS", ",".join(f"*p[{index}]" for index in range(count))))
    library = folder / f"{abs(hash((source, macros)))}.so"
    command = [*_COMPILER, "-include", _standard_headers(folder), "-shared"]
    command += [f"-D{name}={value}" for name, value in macros]
    subprocess.run([*command, "-include", _HEADER, "-xc++", source, "-o", library], check=True)
    return ctypes.CDLL(library)


@functools.cache
def _standard_headers(folder):
    """Compiled once, since they are half of a kernel's time."""
    path = folder / "standard.h"
    path.write_text("".join(re.findall(r"#include <.*\n", _HEADER.read_text())))
    subprocess.run([*_COMPILER, "-xc++-header", path], check=True)
    return path
