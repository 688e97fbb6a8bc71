"""Tracing some steps in the middle of a long run."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax

from resnet_jax.config import Config, public_settings
from resnet_jax.gpu.monitor import monitor
from resnet_jax.gpu.profile_metadata import ProfileMetadata
from resnet_jax.gpu.sensors import Usage, mean_usage
from resnet_jax.gpu.tracing import jax_trace, newest_trace

log = logging.getLogger(__name__)


class TraceWindow:
    """Writes to `traces/step-<n>/`. A run that begins within the window traces the rest of it."""

    def __init__(self, config: Config, workdir: Path) -> None:
        self._config, self._workdir = config, workdir
        self._steps = range(config.trace.first_step, config.trace.first_step + config.trace.steps)
        self._stack = contextlib.ExitStack()
        self._folder: Path | None = None
        self._usage: list[Usage] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if folder := self._folder:
            self._folder = None
            try:
                self._stack.close()
                trace = str(newest_trace(folder).relative_to(folder))
                machine = {
                    "device": jax.local_devices()[0].device_kind,
                    "devices": jax.device_count(),
                }
                usage = mean_usage(self._usage)
                ProfileMetadata(
                    "resnet-jax", trace, public_settings(self._config), machine, usage=usage
                ).save(folder)
                log.info(f"Traced. Read it with: resnet-jax analyze {folder}")
            except (OSError, RuntimeError, ValueError) as error:  # the run matters more
                log.warning(f"Cannot save the trace in {folder}: {error}")

    def before_step(self, number: int, drain: Callable[[], object]) -> None:
        if (number in self._steps) == bool(self._folder):
            return
        drain()
        if self._folder:
            self.__exit__()
        else:
            self._folder = self._workdir / "traces" / f"step-{number}"
            self._stack.enter_context(jax_trace(self._folder))
            self._stack.enter_context(monitor(0.5, self._usage.append))
