"""Turning a profiler on and off."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import jax

from resnet_jax.gpu.devices import is_cuda


@contextlib.contextmanager
def jax_trace(folder: Path) -> Iterator[None]:
    """Leaves an `.xplane.pb` for xprof and a `.trace.json.gz` for Perfetto: see `newest_trace`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it makes small calls ten times slower
    with jax.profiler.trace(folder, profiler_options=options):
        yield


def newest_trace(folder: Path) -> Path:
    return max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime)


@contextlib.contextmanager
def nsys_range() -> Iterator[None]:
    """What `nsys profile --capture-range=cudaProfilerApi` records."""
    with contextlib.ExitStack() as stack:
        if is_cuda(jax.local_devices()[0]):
            driver = ctypes.CDLL("libcuda.so.1")
            driver.cuProfilerStart()
            stack.callback(driver.cuProfilerStop)
        yield
