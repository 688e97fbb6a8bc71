"""`system_log.csv`: a row for each start of the run, and then one every few seconds."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from resnet_jax.gpu.monitor import monitor
from resnet_jax.gpu.sensors import SYSTEM_LOG, SYSTEM_LOG_VERSION, Usage
from resnet_jax.training import run_files

INTERVAL_SECONDS = 5.0

_COLUMNS = ("format_version", "time", "event", "step", *(f.name for f in dataclasses.fields(Usage)))


@contextlib.contextmanager
def system_log(workdir: Path, steps_done: Callable[[], int]) -> Iterator[None]:
    def add(usage: Usage, event: str = "") -> None:
        readings = ("" if value is None else f"{value:.6g}" for value in dataclasses.astuple(usage))
        cells = (str(SYSTEM_LOG_VERSION), f"{time.time():.1f}", event, str(steps_done()), *readings)
        with contextlib.suppress(OSError):
            _append(workdir / SYSTEM_LOG, ",".join(cells))

    add(Usage(), "start")
    with monitor(INTERVAL_SECONDS, add):
        yield


def _append(path: Path, row: str) -> None:
    if os.path.lexists(path) and not run_files.is_ours(path, run_files.is_system_log):
        return
    with path.open("a+b") as file:
        lead = ",".join(_COLUMNS) + "\n"
        if file.tell() < len(lead):  # a full disk cut the headings
            file.truncate(0)
        else:
            file.seek(-1, 1)
            lead = "" if file.read(1) == b"\n" else "\n"  # a kill may have cut the last row
        file.write(f"{lead}{row}\n".encode())
