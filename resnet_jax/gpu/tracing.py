"""Turning a profiler on and off, and naming ranges in its trace."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import jax
import nvtx
from jax.profiler import StepTraceAnnotation, TraceAnnotation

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


_DOMAIN = nvtx.get_domain("resnet-jax")


class annotate:
    """A range for JAX's profiler and Nsight Systems. Without them, it costs microseconds."""

    __slots__ = ("_attributes", "_jax")

    def __init__(self, name: str, *, step: int | None = None) -> None:
        self._jax = (
            TraceAnnotation(name) if step is None else StepTraceAnnotation(name, step_num=step)
        )
        self._attributes = _DOMAIN.get_event_attributes(message=name)

    def __enter__(self) -> None:
        _DOMAIN.push_range(self._attributes)
        self._jax.__enter__()

    def __exit__(self, *_: object) -> None:
        self._jax.__exit__(None, None, None)
        _DOMAIN.pop_range()
