"""`analyze`: everything that is known of one trace, as a record."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from resnet_jax.errors import InputError
from resnet_jax.gpu.cards import Card
from resnet_jax.gpu.profile_metadata import ProfileMetadata
from resnet_jax.gpu.sensors import Usage
from resnet_jax.profiling.devices import Device, Total, analyze_devices, totals
from resnet_jax.profiling.diagnosis import Finding, diagnose
from resnet_jax.profiling.idle import Host
from resnet_jax.profiling.layers import LayerTimes, analyze_layers
from resnet_jax.profiling.ranks import Origin, Rank, beside, named_alike, rank_in_name, slowest
from resnet_jax.profiling.timeline import Timeline
from resnet_jax.profiling.traces import locate, read_trace

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProfiledRun:
    """Of a trace that we made."""

    implementation: str
    step_ms: float | None
    """With no profiler."""
    traced_step_ms: float | None
    usage: Usage
    settings: dict[str, Any]
    machine: dict[str, Any]


@dataclass(frozen=True)
class Analysis:
    trace: str
    format: str
    verdict: str
    findings: list[Finding]
    devices: list[Device]
    api_calls: list[Total]
    steps: int
    """0 if the trace marks none."""
    over_steps: Device | None
    """The diagnosed device, from the start of the first step."""
    run: ProfiledRun | None
    layers: LayerTimes | None
    left_out: dict[str, int]
    """Counts of events, by reason, in all the ranks."""
    ranks: list[Rank] = field(default_factory=list)
    """If a folder held several. All else is then about the slowest, whose file is `trace`."""
    other_traces: list[str] = field(default_factory=list)
    """In the same folder, and left out: older, of another run, or unreadable."""
    format_version: int = FORMAT_VERSION

    @property
    def main_device(self) -> Device | None:
        return _least_busy(self.devices)


def analyze(path: Path, ceilings: Card | None = None) -> tuple[Analysis, Timeline]:
    trace, metadata, folder = locate(path)
    if path.is_dir() and not metadata:
        analysis, timeline = _analyze_ranks(trace, beside(trace, path))
    else:
        timeline = read_trace(trace)
        layers = _layers(metadata, folder, ceilings)
        analysis = analyze_timeline(str(trace), timeline, metadata, layers)
    if ceilings and not analysis.layers:
        log.warning("--ceilings is not used: a roofline needs times by layer, which profile gives.")
    return analysis, timeline


def _layers(
    metadata: ProfileMetadata | None, folder: Path, ceilings: Card | None
) -> LayerTimes | None:
    if metadata and metadata.layer_trace and (folder / metadata.layer_trace).exists():
        try:
            return analyze_layers(
                read_trace(folder / metadata.layer_trace, by_operation=True), metadata, ceilings
            )
        except InputError as error:
            log.warning(f"There are no times by layer: {error}")
    return None


def _analyze_ranks(newest: Path, others: list[Path]) -> tuple[Analysis, Timeline]:
    """The newest trace of each process of the newest run."""
    found: dict[Origin, Analysis] = {}
    left: list[str] = []
    faults: list[InputError] = []
    for path in (newest, *others):
        try:
            timeline = read_trace(path)
        except InputError as error:
            is_rank = rank_in_name(path) is not None
            if path == newest and not is_rank:
                raise
            if is_rank or named_alike(path, newest):  # any other may be no trace at all
                faults.append(error)
                left.append(str(path))
            continue
        origin = Origin.of(path, timeline)
        is_older = any(map(origin.is_of_the_process_of, found))
        if is_older or (found and not origin.is_of_the_run_of(next(iter(found)))):
            left.append(str(path))
        else:
            found[origin] = analyze_timeline(str(path), timeline)
    if not found:
        raise faults[0]
    for fault in faults:
        log.warning(f"A trace is left out: {fault}")

    distinct = len({origin.name for origin in found}) == len(found)
    analyses = {
        origin.name if distinct else str(origin.path): found[origin]
        for origin in sorted(found, key=lambda origin: (origin.rank or 0, origin.path))
    }
    ranks = [Rank(name, a.trace, a.steps, a.main_device) for name, a in analyses.items()]
    worst = slowest(ranks)
    analysis = replace(analyses[worst.name], other_traces=left)
    if len(ranks) > 1:
        verdict = f"The slowest of {len(ranks):,} ranks is {worst.name}. {analysis.verdict}"
        left_out = sum((Counter(one.left_out) for one in analyses.values()), Counter[str]())
        analysis = replace(analysis, verdict=verdict, ranks=ranks, left_out=dict(left_out))
    # Reading one again spares holding them all.
    return analysis, read_trace(Path(worst.trace)) if others else timeline


def analyze_timeline(
    name: str,
    timeline: Timeline,
    metadata: ProfileMetadata | None = None,
    layers: LayerTimes | None = None,
) -> Analysis:
    host, steps = Host(timeline), timeline.steps
    untraced_ms = steps * metadata.step_ms if metadata and metadata.step_ms and steps else None
    devices = analyze_devices(timeline, host, untraced_ms)
    main, over_steps, run = _least_busy(devices), None, None
    verdict, findings = diagnose(timeline, host, main, metadata, several=len(devices) > 1)
    if main and steps:
        marked = analyze_devices(timeline, host, untraced_ms, _start_of_the_steps(timeline))
        over_steps = next((device for device in marked if device.id == main.id), None)
    if metadata:
        # The host's clock also counts the profiler's own start.
        traced_ms = over_steps.kernel_span_ms / steps if over_steps else metadata.traced_step_ms
        times = (metadata.step_ms, traced_ms)
        run = ProfiledRun(
            metadata.implementation, *times, metadata.usage, metadata.settings, metadata.machine
        )
    calls = totals(timeline, timeline.calls)
    return Analysis(
        *(name, timeline.format, verdict, findings, devices, calls, steps, over_steps, run, layers),
        timeline.left_out,
    )


def _start_of_the_steps(timeline: Timeline) -> float:
    """Our loop waits for a batch just before it marks the step."""
    first, ranges = float(timeline.step_marks.start[0]), timeline.ranges
    waits = ranges.start[timeline.classify(ranges, "input".__eq__) == 1]
    return float(max(waits[waits <= first], default=first))


def _least_busy(devices: list[Device]) -> Device | None:
    """The one that the diagnosis is about: the others wait for it. Bystanders do not count."""
    most = max((device.compute_ms for device in devices), default=0)
    working = [device for device in devices if device.compute_ms >= 0.05 * most]
    return min(working, key=lambda device: device.busy_share, default=None)
