"""Run the trainer's own loop: warm it up, time it, and only then trace it."""

import contextlib
import dataclasses
import tempfile
import time
from pathlib import Path

import jax

from resnet_jax.baselines.workload import OURS
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import Config, public_settings
from resnet_jax.errors import InputError
from resnet_jax.gpu import devices, tracing
from resnet_jax.gpu.machine import describe_machine
from resnet_jax.gpu.monitor import monitor
from resnet_jax.gpu.profile_metadata import ProfileMetadata
from resnet_jax.gpu.sensors import Usage, mean_usage
from resnet_jax.gpu.tracing import annotate
from resnet_jax.models.cost import train_flops_per_image
from resnet_jax.profiling import hlo
from resnet_jax.training import train as run
from resnet_jax.training.data import find_dataset
from resnet_jax.training.display import Display
from resnet_jax.training.loop import Loop
from resnet_jax.training.record import RunRecord
from resnet_jax.training.workfolder import Keeper

WARM_SECONDS = 3.0
"""To use up the batches that were made while the step compiled."""
TIMED_SECONDS = 3.0
LAYER_STEPS = 3
LAYER_TRACE = "layers.pb"
"""Not `.xplane.pb`: a viewer should not offer it as the run."""


def capture(
    config: Config, folder: Path, steps: int, nsys_report: str | None = None, *, layers: bool = True
) -> None:
    """Leave a trace and its facts in `folder`. Given a report's name, `nsys` does the tracing."""
    run.require_classifier(config)
    alone = Cluster(stop := PreemptionHandler(), config.cluster.timeout_seconds)
    if alone.size > 1:
        raise InputError("profile runs as one task. For several, use train with trace.steps.")
    dataset = find_dataset(config)
    step, loader = run.prepare(config, dataset, alone)
    record = RunRecord(public_settings(config), dataset.classes, len(dataset.train), str(step.plan))
    loop = Loop(step, loader, Display(), Keeper(), alone, stop)
    usage: list[Usage] = []
    with devices.memory_advice(config), loader, loop.begun(step.initial_state(), record, 2**31 - 1):
        if not nsys_report:
            _start_the_profiler_once()
        _run_for(loop, 1, 0)
        _run_for(loop, step.plan.window, WARM_SECONDS)
        waited = loop.starved_seconds
        with monitor(TIMED_SECONDS / 6, usage.append):
            count, seconds = _run_for(loop, steps, TIMED_SECONDS)
        waited = loop.starved_seconds - waited

        folder.mkdir(parents=True, exist_ok=True)
        with tracing.nsys_range() if nsys_report else tracing.jax_trace(folder):
            _, traced_seconds = _run_for(loop, steps, 0)
        facts = ProfileMetadata(
            OURS,
            nsys_report or str(tracing.newest_trace(folder).relative_to(folder)),
            {
                **record.settings,
                "kernels": record.kernels,
                "model.num_classes": step.num_classes,
                "memory_plan": str(step.memory_plan),
                "parts": step.parts,
            },
            machine=dataclasses.asdict(describe_machine(step.mesh)),
            step_ms=1000 * seconds / count,
            traced_step_ms=1000 * traced_seconds / steps,
            waiting_share=waited / seconds,
            usage=mean_usage(usage[:-1] or usage),
            workers=loader.workers,
            effective_precision=devices.effective_precision(config.precision, step.mesh),
            flops_per_image=train_flops_per_image(config, step.num_classes),
        )
        if layers and not nsys_report:
            operations = hlo.operations(_trace_layers(loop, folder / LAYER_TRACE))
            facts = dataclasses.replace(facts, layer_trace=LAYER_TRACE, operations=operations)
    facts.save(folder)


def _run_for(loop: Loop, steps: int, seconds: float) -> tuple[int, float]:
    """At least so many steps and seconds, from an idle device to an idle device."""
    start, count = time.perf_counter(), 0
    with annotate("epoch"):
        while count < steps or time.perf_counter() - start < seconds:
            loop.advance()
            count += 1
        loop.drain()
    return count, time.perf_counter() - start


def _start_the_profiler_once() -> None:
    """Its first start is slow, and the loader would meanwhile get ahead by a whole trace."""
    with tempfile.TemporaryDirectory() as scratch, tracing.jax_trace(Path(scratch)):
        pass


def _trace_layers(loop: Loop, path: Path) -> str:
    """Returns the program that ran."""
    with contextlib.ExitStack() as stack:
        # Or the cache could return this program with the names that an earlier release gave it.
        name = "jax_compilation_cache_include_metadata_in_key"
        stack.callback(jax.config.update, name, getattr(jax.config, name))
        jax.config.update(name, True)
        program = loop.without_graphs()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _run_for(loop, 2, 0)
        with tracing.jax_trace(scratch):
            _run_for(loop, LAYER_STEPS, 0)
        path.write_bytes(tracing.newest_trace(scratch).read_bytes())
    return program
