"""`capture` for a run on a table, whose steps are dispatched an epoch at a time."""

import dataclasses
import math
import time
from pathlib import Path

import jax

from resnet_jax.baselines.workload import OURS
from resnet_jax.config import Config, public_settings
from resnet_jax.gpu import allocator, devices, tracing
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.gpu.machine import describe_machine
from resnet_jax.gpu.monitor import monitor
from resnet_jax.gpu.profile_metadata import ProfileMetadata
from resnet_jax.gpu.sensors import Usage, mean_usage
from resnet_jax.gpu.tracing import annotate
from resnet_jax.tabular.data import find_rows
from resnet_jax.tabular.epoch import TableEpoch

TIMED_SECONDS = 2.0
_MOST_STEPS = 1000
"""A longer epoch is cut to this, to keep the trace small."""


def capture_table(config: Config, folder: Path, steps: int, nsys_report: str | None) -> None:
    """Traces whole epochs, with their shuffle and validation, that hold at least `steps` steps."""
    (run,) = find_rows([config])
    run = dataclasses.replace(run, train=run.train[: _MOST_STEPS * config.batch_size])
    mesh = allocator.limited_mesh(config, max_devices=1)
    enable_compile_cache()
    epoch = TableEpoch([run], mesh)
    progress, *given = epoch.load([run], [epoch.first_progress(run)])
    program = epoch.compile(progress, *given)

    def step_ms(epochs: int) -> float:
        nonlocal progress
        start = time.perf_counter()
        with annotate("epoch"):
            for number in range(epochs * epoch.steps):
                with annotate("step", step=number):  # a trace's readers count these
                    if number % epoch.steps == 0:
                        progress, _ = program(progress, *given)
            jax.block_until_ready(progress)
        return 1000 * (time.perf_counter() - start) / (epochs * epoch.steps)

    step_ms(1)
    usage: list[Usage] = []
    with monitor(TIMED_SECONDS / 4, usage.append):
        untraced_ms = step_ms(math.ceil(1000 * TIMED_SECONDS / (step_ms(1) * epoch.steps)))
    folder.mkdir(parents=True, exist_ok=True)
    with tracing.nsys_range() if nsys_report else tracing.jax_trace(folder):
        traced_ms = step_ms(math.ceil(steps / epoch.steps))
    ProfileMetadata(
        OURS,
        nsys_report or str(tracing.newest_trace(folder).relative_to(folder)),
        public_settings(config),
        machine=dataclasses.asdict(describe_machine(mesh)),
        step_ms=untraced_ms,
        traced_step_ms=traced_ms,
        usage=mean_usage(usage[:-1] or usage),
        effective_precision=devices.effective_precision(config.precision, mesh),
    ).save(folder)
