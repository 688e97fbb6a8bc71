"""How hard a run's GPUs and cores are working, as a record."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

SYSTEM_LOG = "system_log.csv"
SYSTEM_LOG_VERSION = 1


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
