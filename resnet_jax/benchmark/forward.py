"""Timing a forward pass, and checking its answer, in the same way for every back end."""

import dataclasses
import json
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from resnet_jax.baselines.workload import OURS, Forward, Workload
from resnet_jax.errors import summarise
from resnet_jax.profiling.intervals import union
from resnet_jax.profiling.traces import read_trace
from resnet_jax.records import Count, Rate, Spread, Status, failure
from resnet_jax.timing import WARMUP_STEPS, time_rounds, time_steps

BACK_ENDS = {
    "ours": OURS,
    "hopper": f"{OURS}-hopper",
    "cudnn": f"{OURS}-cudnn",
    "xla": f"{OURS}-xla",
}
"""Each with the name of its implementation."""
TORCH_MODES = ("eager", "compile", "cuda-graph", "cudnn-graph", "max-autotune")
DEFAULT_TORCH_MODES = ("eager", "cuda-graph", "cudnn-graph")

SAMPLE = "sample.npz"
"""`images` and their true `logits`."""
UNTRACED = "untraced.json"
"""The results before any tracing, in case a profiler takes the process down."""
TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}

_LEAST_CALLS = 100  # on a GPU, so that p99 means something
_LATENCY_MS = 1000
_TRACED_CALLS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Latency:
    """Milliseconds from a call on an idle device until its result is ready there."""

    calls: int
    mean: float
    median: float
    min: float
    max: float
    deviation: float
    p99: float

    @classmethod
    def of(cls, times: Sequence[float]) -> "Latency":
        ordered = sorted(times)
        return cls(
            calls=len(times),
            mean=statistics.fmean(times),
            median=statistics.median(times),
            min=ordered[0],
            max=ordered[-1],
            deviation=statistics.pstdev(times),
            p99=ordered[math.ceil(0.99 * len(times)) - 1],
        )


@dataclass(frozen=True)
class Inference:
    implementation: str
    batch_size: Count
    cuda_graph: bool
    status: Status = "ok"
    message: str | None = None
    images_per_second: Rate | None = None
    """With calls queued back to back."""
    spread: Spread | None = None
    latency_ms: Latency | None = None
    kernel_ms: float | None = None
    """How long the device is busy in a call. The rest of the median latency is `gap_ms`."""
    gap_ms: float | None = None
    kernels_per_call: float | None = None
    error: float | None = None
    """The worst image's distance from the true logits, as a fraction of their norm."""
    compile_seconds: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """A PyTorch mode's name says whether it has a graph."""
        silent = self.cuda_graph and not self.implementation.startswith("torch")
        return f"{self.implementation} + graph" if silent else self.implementation


Build = Callable[[np.ndarray], Forward]
Trace = Callable[[Path], AbstractContextManager[Path]]
"""Given a folder, it names the file there that holds the trace in the end."""


def measure_all(
    cases: Sequence[tuple[Inference, Build]], workload: Workload, folder: Path, trace: Trace | None
) -> list[Inference]:
    """Fill in each case. Without `trace` the device is a CPU.

    All are timed before any is traced: a profiler slows launches even after it has stopped.
    """
    with np.load(folder / SAMPLE) as sample:
        images, truth = sample["images"], sample["logits"]
    timed: list[tuple[Inference, Forward | None]] = []
    for case, build in cases:
        rows = np.arange(case.batch_size) % len(images)
        try:
            start = time.perf_counter()
            forward = build(images[rows])
            time_rounds(forward.call, forward.wait, WARMUP_STEPS)
            case = dataclasses.replace(case, compile_seconds=time.perf_counter() - start)
            timed.append((_time(case, forward, truth[rows], workload, on_cpu=not trace), forward))
        except Exception as error:  # one batch size or mode must not take the others along
            timed.append((dataclasses.replace(case, **failure(summarise(error))), None))
    (folder / UNTRACED).write_text(json.dumps([dataclasses.asdict(case) for case, _ in timed]))
    return [_split(case, run, trace) if run and trace else case for case, run in timed]


def _time(
    case: Inference, forward: Forward, truth: np.ndarray, workload: Workload, *, on_cpu: bool
) -> Inference:
    method = workload.method
    timing = time_steps(forward.call, forward.wait, method, on_cpu=on_cpu)
    calls = max(method.rounds if on_cpu else _LEAST_CALLS, int(_LATENCY_MS / timing.median_ms))
    calls = method.rounds * method.steps if method.steps else calls
    times = time_rounds(forward.call, forward.wait, calls).round_step_ms
    distances = np.linalg.norm(forward.logits() - truth, axis=1) / np.linalg.norm(truth, axis=1)
    error, allowed = float(distances.max()), TOLERANCES[workload.config.precision]
    if not error <= allowed:
        message = f"Its logits are off by {error:.3g} of their norm, and {allowed:g} is allowed."
        return dataclasses.replace(case, status="failed", message=message, error=error)
    return dataclasses.replace(
        case,
        images_per_second=1000 * case.batch_size / timing.median_ms,
        spread=timing.spread,
        latency_ms=Latency.of(times),
        error=error,
    )


def _split(case: Inference, forward: Forward, trace: Trace) -> Inference:
    if not case.latency_ms:
        return case
    try:
        with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
            with trace(Path(folder)) as path:
                time_rounds(forward.call, forward.wait, _TRACED_CALLS)
            timeline = read_trace(path)
    except Exception as error:  # some clusters forbid tracing
        log.warning(f"No kernel time for {case.implementation}. {summarise(error)}")
        return case
    if not len(timeline.kernels):
        return case
    busy = union(*((work.start, work.end) for work in (timeline.kernels, timeline.copies)))
    kernel_ms = busy.length / 1e6 / _TRACED_CALLS
    return dataclasses.replace(
        case,
        kernel_ms=kernel_ms,
        gap_ms=max(case.latency_ms.median - kernel_ms, 0.0),
        kernels_per_call=len(timeline.kernels) / _TRACED_CALLS,
    )
