"""What a card's sensors say, whoever made it, and the usage that is logged. It needs no JAX."""

import contextlib
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Self

POWER_CAP = "power cap"
CLOCK_SETTING = "clock setting"
HEAT = "heat"
HARDWARE_SLOWDOWN = "hardware slowdown"
OVERHEATING = "overheating"
POWER_BRAKE = "power brake"

SYSTEM_LOG = "system_log.csv"
SYSTEM_LOG_VERSION = 1
_POWER_SAMPLE_SECONDS = 0.1

Readers = Mapping[str, Callable[[], Any]]
"""A function for each field of a `Reading`."""


@dataclass(frozen=True)
class Reading:
    """None is what could not be read."""

    driver: str | None = None
    partition: str | None = None
    """AMD's mode, if it divides the card."""
    memory_total_mib: float | None = None
    memory_used_mib: float | None = None
    util_percent: float | None = None
    clock_mhz: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    temperature_c: float | None = None
    slowdown_temperature_c: float | None = None
    throttles: tuple[str, ...] | None = None
    """What holds the clocks down, by the names above."""
    ecc_corrected: int | None = None
    """Since the driver was loaded, like `ecc_uncorrected`."""
    ecc_uncorrected: int | None = None
    remapped: int | None = None
    """Rows of memory replaced by spares; on older cards and AMD's, pages retired."""
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    pcie_generation: int | None = None
    pcie_max_generation: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    processes: int | None = None
    """With this one. A count, since a container's process ids are not the driver's."""


@dataclass(frozen=True)
class Sensors:
    readers: Readers = field(default_factory=dict)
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


class PowerMeter:
    """Samples from a thread. It reads one sensor, so as not to hold up the launches."""

    def __init__(self, cards: Sequence[Readers]) -> None:
        self._cards, self._done = cards, threading.Event()
        self._samples: list[float] = []
        self._thread = threading.Thread(target=self._watch, name="power", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    @property
    def watts(self) -> float | None:
        """Over the second half of the time, since a card reports the mean of its last second."""
        late = self._samples[len(self._samples) // 2 :]
        return statistics.fmean(late) if late else None

    def sample(self) -> bool:
        """False if any card cannot be read: part of the sum would pass for all of it."""
        try:
            self._samples.append(sum(float(card["power_w"]()) for card in self._cards))
        except Exception:  # how a refusal is raised varies by card, driver and container
            self._samples.clear()
            return False
        return True

    def _watch(self) -> None:
        while self._cards and not self._done.wait(_POWER_SAMPLE_SECONDS) and self.sample():
            pass


@dataclass(frozen=True)
class Usage:
    """Of one process and its workers. GPU figures are means over its cards, from their sensors."""

    cpu_cores_used: float | None = None
    cpu_cores: float | None = None
    """What the process may use, by its affinity, its cgroup and SLURM."""
    gpu_util_percent: float | None = None
    gpu_memory_mib: float | None = None
    gpu_power_w: float | None = None
    gpu_clock_mhz: float | None = None


def mean_usage(
    samples: Sequence[Usage], mean: Callable[[list[float]], float] = statistics.fmean
) -> Usage:
    columns = zip(*map(astuple, samples), strict=True)
    known = ([value for value in column if value is not None] for column in columns)
    return Usage(*(mean(values) if values else None for values in known))
