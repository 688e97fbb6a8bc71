"""A record of `hardware` as scores. Each task starts with its part: `memory, triad`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from resnet_jax.baselines.workload import OURS
from resnet_jax.benchmark.score import Count, Rate, Score, Spread
from resnet_jax.gpu.cards import HPL_THRESHOLD
from resnet_jax.hardware.checks import product_is_right


@dataclass(frozen=True)
class _Product:
    precision: str
    size: Count
    tflops: Rate
    spread: Spread
    computed_as: str
    error: float | None = 0.0


@dataclass(frozen=True)
class _Solve:
    size: Count
    tflops: Rate
    spread: Spread
    residual: float | None


@dataclass(frozen=True)
class _Bandwidth:
    operation: str
    bytes: Count
    gb_per_second: Rate
    spread: Spread


@dataclass(frozen=True)
class _Launch:
    round_trip_us: Rate
    queued_us: Rate
    spread: Spread | None = None


@dataclass(frozen=True)
class _Collective:
    operation: str
    bytes: Count
    latency_us: Rate
    bus_gb_per_second: Rate
    spread: Spread
    wrong_values: int


@dataclass(frozen=True)
class _Load:
    tflops: Rate | None = None
    gb_per_second: Rate | None = None
    wrong_products: int = 0


@dataclass(frozen=True)
class Measurements:
    products: list[_Product]
    memory: list[_Bandwidth]
    patterns: list[_Bandwidth] = field(default_factory=list)
    linpack: list[_Solve] = field(default_factory=list)
    transfers: list[_Bandwidth] = field(default_factory=list)
    launch: _Launch | None = None
    collectives: list[_Collective] = field(default_factory=list)
    devices: list[_Load] = field(default_factory=list)


def hardware_scores(found: Measurements, devices: int, processes: int) -> Iterator[Score]:
    for p in {p.precision: p for p in sorted(found.products, key=lambda p: p.tflops)}.values():
        task, size = f"matrix product, {p.precision}", f"size {p.size:,}"
        score = Score(task, size, OURS, p.tflops, p.spread, "TFLOP/s", "ok", "", p.computed_as)
        yield score if product_is_right(p.precision, p.error) else _wrong(score)
    # Every size, since two cards need not reach the same ones. The best of them is Rmax.
    for s in found.linpack:
        score = Score("Linpack, fp64", f"size {s.size:,}", OURS, s.tflops, s.spread, "TFLOP/s")
        yield score if s.residual is not None and s.residual < HPL_THRESHOLD else _wrong(score)
    yield from _largest("memory", found.memory + found.patterns)
    yield from _largest("transfer", found.transfers)
    if launch := found.launch:
        yield _latency("launch, waited for", "one element", launch.round_trip_us, launch.spread)
        yield _latency("launch, queued", "one element", launch.queued_us, launch.spread)
    among = f"{devices} devices" + f" of {processes} processes" * (processes > 1)
    yield from _collectives(found.collectives, among)


def load_scores(loads: list[_Load], burn_seconds: int) -> Iterator[Score]:
    """Of the slowest device, which a job waits for. A longer load is a warmer card."""
    setup = f"slowest of {len(loads)} devices" if len(loads) > 1 else "one device"
    setup += f", burn of {burn_seconds:,} s" * bool(burn_seconds)
    if rates := [load.tflops for load in loads if load.tflops]:
        score = Score("products under load", setup, OURS, min(rates), None, "TFLOP/s")
        yield _wrong(score) if any(load.wrong_products for load in loads) else score
    if len(rates := [load.gb_per_second for load in loads if load.gb_per_second]) > 1:
        yield Score("memory, triad on each device", setup, OURS, min(rates), None, "GB/s")


def _largest(part: str, found: list[_Bandwidth]) -> Iterator[Score]:
    """Smaller arrays measure a cache or a launch."""
    for b in {b.operation: b for b in sorted(found, key=lambda b: b.bytes)}.values():
        yield Score(
            f"{part}, {b.operation}", _size(b.bytes), OURS, b.gb_per_second, b.spread, "GB/s"
        )


def _collectives(found: list[_Collective], among: str) -> Iterator[Score]:
    """The smallest message's latency, and each other's bandwidth: a slow network stops early."""
    smallest = min((c.bytes for c in found), default=0)
    for c in found:
        setup = f"{_size(c.bytes)}, {among}"
        if c.bytes == smallest:
            score = _latency(f"collective latency, {c.operation}", setup, c.latency_us, c.spread)
        else:
            task = f"bus bandwidth, {c.operation}"
            score = Score(task, setup, OURS, c.bus_gb_per_second, c.spread, "GB/s")
        yield _wrong(score) if c.wrong_values else score


def _latency(task: str, setup: str, microseconds: float, spread: float | None) -> Score:
    return Score(task, setup, OURS, microseconds, spread, "us", lower_is_better=True)


def _wrong(score: Score) -> Score:
    """A wrong answer has no speed."""
    return dataclasses.replace(score, rate=None, status="failed")


def _size(count: int) -> str:
    """A message that was rounded down to divide over the devices keeps its name."""
    return f"{count / 2**20:,.0f} MiB" if count > 2**19 else f"{count / 2**10:,.0f} KiB"
