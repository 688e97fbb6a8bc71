"""Reading a device's sensors, through its maker's library."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.gpu import amd_smi, nvml
from resnet_jax.gpu.devices import is_cuda
from resnet_jax.gpu.reading import Reading


@dataclass(frozen=True)
class Sensors:
    readers: dict[str, Callable[[], Any]] = field(default_factory=dict)
    bus_id: str | None = None
    problem: str | None = None
    """Why a GPU has no readers."""

    def read(self, *fields: str) -> Reading:
        """The given fields, or else all."""
        values = {}
        for name in fields or self.readers:
            # What is offered, and how a refusal is raised, varies by card, driver and container.
            with contextlib.suppress(Exception):
                if (value := self.readers[name]()) != "N/A":
                    values[name] = value
        return Reading(**values)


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
