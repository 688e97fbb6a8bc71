"""A sweep's speed beside its baselines. Each figure is taken in a process of its own."""

import contextlib
import dataclasses
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from resnet_jax.cluster.child import Child
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import Config, public_settings, settings
from resnet_jax.errors import RunError
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.gpu.machine import describe_machine
from resnet_jax.records import now
from resnet_jax.sweep import strategies
from resnet_jax.sweep.members import expand
from resnet_jax.sweep.records import Choice
from resnet_jax.tabular.data import Rows, find_rows
from resnet_jax.tabular.epoch import TableEpoch
from resnet_jax.tabular.sweep import member_mesh
from resnet_jax.timing import Method, time_steps

IMAGE_MEMBERS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpochTiming:
    """Of a few epochs of so many members at once."""

    implementation: str
    members: int
    epoch_seconds: float
    spread: float
    compile_seconds: float
    rows_per_second: float
    memory_bytes: int | None = None
    """Of the compiled program on each device: arguments, results and scratch."""


@dataclass
class SweepBenchmark:
    settings: dict[str, Any]
    members: int
    machine: dict[str, Any] = field(default_factory=dict)
    whole_seconds: float | None = None
    """The sweep command from start to exit, with an empty compile cache."""
    whole_val_loss: float | None = None
    scaling: list[EpochTiming] = field(default_factory=list)
    peers: list[EpochTiming] = field(default_factory=list)
    images: Choice | None = None
    problems: list[str] = field(default_factory=list)
    date: str = field(default_factory=now)
    format_version: int = 1


def bench_sweep(
    config: Config,
    members: int,
    sizes: Sequence[int],
    torch_modes: Sequence[str],
    image_config: Config,
    skip: Collection[str],
) -> SweepBenchmark:
    record, stop = SweepBenchmark(public_settings(config), members), PreemptionHandler()

    @contextlib.contextmanager
    def part(name: str) -> Iterator[None]:
        log.info(f"Timing {name}...")
        try:
            yield
        except RunError as error:
            record.problems.append(f"{name}: {error}")
            log.warning(record.problems[-1])

    if "whole" not in skip:
        with part(f"the whole sweep of {members:,}"):
            record.whole_seconds, record.whole_val_loss = _whole(config, members)
    with part("our epochs at each size"), Child(log_level=logging.INFO) as child:
        record.scaling, record.machine = child.call(_scaling, config, sorted({1, members, *sizes}))
    for mode in () if "torch" in skip or not record.machine else torch_modes:
        with part(f"torch-{mode}"), Child(log_level=logging.INFO) as child:
            on_cpu = record.machine["device"] == "cpu"
            record.peers.append(child.call(_baseline, config, members, mode, on_cpu))
    if "images" not in skip:
        with part(f"{IMAGE_MEMBERS} members of {image_config.model.name}"):
            classes = image_config.data.synthetic_classes
            trials = strategies.measure(image_config, classes, IMAGE_MEMBERS, None, stop)
            record.images = Choice(list(range(IMAGE_MEMBERS)), strategies.fastest(trials), trials)
    return record


def _whole(config: Config, members: int) -> tuple[float, float]:
    given = [f"--set={key}={value}" for key, value in settings(config).items() if value is not None]
    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        command = [sys.executable, "-m", "resnet_jax", "sweep", *given, "--json"]
        command += [
            f"--config={config.recipe or 'mlp'}",
            f"--seeds={members}",
            f"--workdir={Path(folder, 'sweep')}",
        ]
        env = os.environ | {"RESNET_JAX_CACHE": str(Path(folder, "cache"))}
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        start = time.perf_counter()
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=False)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise RunError(f"The sweep ended with status {done.returncode}.")
    return seconds, json.loads(done.stdout)["ranking"][0]["means"]["val_loss"]


def _runs(config: Config, count: int) -> list[Rows]:
    return find_rows([member.config for member in expand(config, {}, count)][:count])


def _rate(name: str, runs: list[Rows], epoch_seconds: float, **rest: Any) -> EpochTiming:
    rows = sum(run.steps * run.config.batch_size for run in runs)
    rate = EpochTiming(name, len(runs), epoch_seconds, rows_per_second=rows / epoch_seconds, **rest)
    log.info(f"{name}, {len(runs):,} at once: {1e6 * epoch_seconds / runs[0].steps:,.0f} µs a step")
    return rate


def _scaling(config: Config, sizes: list[int]) -> tuple[list[EpochTiming], dict[str, Any]]:
    """On one device, like the baseline."""
    runs = _runs(config, max(sizes))
    mesh = member_mesh(runs[0].config, 1)
    enable_compile_cache()
    rates = [_time_ours(runs[:size], TableEpoch(runs[:size], mesh)) for size in sizes]
    return rates, dataclasses.asdict(describe_machine(mesh))


def _time_ours(runs: list[Rows], epoch: TableEpoch) -> EpochTiming:
    progress, *given = epoch.load(runs, [epoch.first_progress(run) for run in runs])
    start = time.perf_counter()
    program = epoch.compile(progress, *given)
    compile_seconds = time.perf_counter() - start

    def step() -> None:
        nonlocal progress
        progress, _ = program(progress, *given)

    on_cpu = epoch.mesh.devices.flat[0].platform == "cpu"
    method = Method(3, 1 if on_cpu else 3)
    timing = time_steps(step, lambda: jax.block_until_ready(progress), method, on_cpu=on_cpu)
    used: Any = program.memory_analysis()
    memory = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    return _rate(
        "resnet-jax",
        runs,
        timing.median_ms / 1000,
        spread=timing.spread,
        compile_seconds=compile_seconds,
        memory_bytes=memory - used.alias_size_in_bytes,
    )


def _baseline(config: Config, members: int, mode: str, on_cpu: bool) -> EpochTiming:
    from resnet_jax.tabular import torch_ensemble

    runs = _runs(config, members)
    found = torch_ensemble.measure(mode, runs, on_cpu=on_cpu)
    if not found.pop("loss") < 1:  # the variance of the scaled target
        raise RunError("It did not learn, so its time does not count.")
    return _rate(f"torch-{mode}", runs, **found)
