"""The record that both workloads share: a row for each stage of each implementation."""

import importlib.util
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from resnet_jax.bench_record import Benchmark
from resnet_jax.cluster import child
from resnet_jax.errors import InputError, RunError
from resnet_jax.records import Rate, Spread, Status, failure
from resnet_jax.timing import Timing

MS = "ms"
KERNELS = ("auto", "cuda", "xla")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageResult:
    """The figures are None unless `status` is `ok`, which takes an output that passed its check."""

    implementation: str
    stage: str
    unit: str
    """`GUPS`, `GCUPS`, or `ms`, of which fewer are better."""
    status: Status = "ok"
    value: Rate | None = None
    """Of the median round, in `unit`."""
    median_ms: float | None = None
    spread: Spread | None = None
    round_ms: list[float] = field(default_factory=list)
    message: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class WorkloadBenchmark(Benchmark):
    benchmark: Literal["reconstruct", "align"]
    work: str
    """What was computed. Two records with the same can be compared."""
    results: Annotated[list[StageResult], Meta(min_length=1)]

    def result(self, implementation: str, stage: str) -> StageResult | None:
        """If it ran, and passed its check."""
        wanted = (implementation, stage, "ok")
        return next(
            (r for r in self.results if (r.implementation, r.stage, r.status) == wanted), None
        )


class Timed(NamedTuple):
    round_ms: Mapping[str, Sequence[float]]
    """By stage."""
    details: dict[str, Any]
    operations: float = 0
    """In a round, for the stages that have a rate."""
    shown: Any = None
    """For the page, and not for the record."""


def require_installed(baseline: str) -> None:
    if not importlib.util.find_spec(baseline):
        raise InputError(
            f"--against {baseline} needs that package: make install EXTRAS={baseline}, or in a "
            f'clone pip install ".[{baseline}]".'
        )


def measure(
    implementation: str, units: Mapping[str, str], function: Callable[[], Timed]
) -> tuple[list[StageResult], Any]:
    """Call `function` in a subprocess. It raises `RunError` for an output that is wrong.

    `units` has its stages. Also returns what there is to show.
    """
    log.info(f"Timing {implementation}...")
    try:
        timed = child.call(function)
    except RunError as error:
        ending = failure(str(error))
        return [StageResult(implementation, *stage, **ending) for stage in units.items()], None
    results = []
    for stage, unit in units.items():
        timing = Timing(1, list(timed.round_ms[stage]))
        ms = timing.median_ms
        value = ms if unit == MS else timed.operations / ms / 1e6
        spread = timing.spread if len(timing.round_step_ms) > 1 else None
        figures = (value, ms, spread, timing.round_step_ms)
        results.append(
            StageResult(implementation, stage, unit, "ok", *figures, None, timed.details)
        )
    return results, timed.shown
