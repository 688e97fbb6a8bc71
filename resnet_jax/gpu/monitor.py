"""The sensors of JAX's devices, and sampling them and the CPU in the background."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import psutil

from input_pipeline.resources import usable_cpus
from resnet_jax.gpu import amd_smi, nvml
from resnet_jax.gpu.devices import is_cuda
from resnet_jax.gpu.sensors import Sensors, Usage, mean_usage


def open_sensors(device: Any) -> Sensors:
    """Never fails: a CPU, or a card whose library is missing, reads as nothing."""
    if device.platform != "gpu":
        return Sensors()
    maker, library = (nvml, "NVML") if is_cuda(device) else (amd_smi, "AMD's SMI (amdsmi)")
    try:
        place = maker.bus_id(device.local_hardware_id)
        return Sensors(maker.readers(place), place.lower())
    except Exception as error:  # importing amdsmi without its library raises KeyError
        return Sensors(problem=f"{library} did not start: {type(error).__name__}: {error}")


@contextlib.contextmanager
def monitor(interval_seconds: float, report: Callable[[Usage], object]) -> Iterator[None]:
    """Call `report` from a thread after each interval, and once more at the end."""
    done, cores = threading.Event(), usable_cpus()
    cards = [open_sensors(device) for device in jax.local_devices()]

    def sample(cpu: float, when: float) -> None:
        last = False
        while not last:
            last = done.wait(interval_seconds)
            (before, then), cpu, when = (cpu, when), _cpu_seconds(), time.monotonic()
            used = max(cpu - before, 0) / (when - then)
            gpus = mean_usage([_read(card) for card in cards])
            report(dataclasses.replace(gpus, cpu_cores_used=used, cpu_cores=cores))

    start = (_cpu_seconds(), time.monotonic())
    thread = threading.Thread(target=sample, args=start, name="monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _cpu_seconds() -> float:
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children()):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def _read(card: Sensors) -> Usage:
    now = card.read("util_percent", "memory_used_mib", "power_w", "clock_mhz")
    return Usage(
        gpu_util_percent=now.util_percent,
        gpu_memory_mib=now.memory_used_mib,
        gpu_power_w=now.power_w,
        gpu_clock_mhz=now.clock_mhz,
    )
