"""Every kind of record as one list of scores, which is what `compare` works on."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from resnet_jax import records
from resnet_jax.baselines.workload import OURS
from resnet_jax.bench_record import Benchmark
from resnet_jax.benchmark.cases import Result
from resnet_jax.benchmark.forward import Inference
from resnet_jax.benchmark.infer import InferBenchmark
from resnet_jax.benchmark.input import InputBenchmark
from resnet_jax.benchmark.scan import Scan
from resnet_jax.benchmark.suite import SUITE_FILE, Suite
from resnet_jax.benchmark.train import TrainBenchmark
from resnet_jax.config import Config, settings
from resnet_jax.errors import InputError
from resnet_jax.hardware.record import Bandwidth, Collective, Hardware
from resnet_jax.networks import NETWORKS
from resnet_jax.text import counted
from resnet_jax.timing import Measurement
from resnet_jax.workloads.align.benchmark import PARASAIL
from resnet_jax.workloads.command import WORKLOADS
from resnet_jax.workloads.record import MS, WorkloadBenchmark

IMAGES = "images/s"

_BENCHMARKS = (TrainBenchmark, Scan, Suite, InferBenchmark, InputBenchmark)
_KINDS: dict[str | None, type[Benchmark | Hardware]] = {
    Hardware.kind: Hardware,
    **{kind.benchmark: kind for kind in _BENCHMARKS},
    **dict.fromkeys(WORKLOADS, WorkloadBenchmark),
}
# Other settings that change the work, by task. They are named where they are not the default.
_NETWORK = ("model.stem", "model.width")
_WORK = {
    "infer": _NETWORK,
    "input": ("data.crop",),
    "train": (
        *_NETWORK,
        *("model.sync_norm", "optimizer.name", "optimizer.accumulate", "deterministic"),
        *("augment.trivial", "augment.erase", "augment.mixup", "augment.cutmix"),
        *("model.freeze_backbone", "resizing.end", "optimizer.clip_norm", "optimizer.ema"),
    ),
}


@dataclass(frozen=True)
class Score:
    task: str
    """What is done, however fast: `train resnet50, 224 px`, or `memory, triad`."""
    setup: str
    """What a user may choose in order to do it faster: `bf16, batch 256`."""
    implementation: str
    rate: float | None
    """In `unit`. With `lower_is_better` it is a time."""
    spread: float | None = 0.0
    """None if the record has none."""
    unit: str = IMAGES
    status: records.Status = "ok"
    kernels: str = ""
    effective_precision: str = ""
    lower_is_better: bool = False

    @property
    def key(self) -> tuple[str, str, str]:
        return self.task, self.setup, self.implementation

    @property
    def speed(self) -> float:
        """Higher is better, whatever the unit. Zero without a rate."""
        return 1 / self.rate if self.rate and self.lower_is_better else self.rate or 0.0


def read_scores(path: Path) -> tuple[Benchmark | Hardware, list[Score]]:
    """A folder stands for the suite in it."""
    path = path / SUITE_FILE if (path / SUITE_FILE).is_file() else path
    kind, fields = records.read_fields(path)
    if kind not in _KINDS:
        raise InputError(f"{path} is not a result of resnet-jax bench or resnet-jax hardware.")
    if fields.get("interrupted"):  # all that the first release's scans say
        fields.setdefault("not_measured", ["the rest of the scan"])
    record = records.convert(fields, _KINDS[kind], path)
    try:
        scores = list(_hardware(record) if isinstance(record, Hardware) else _benchmark(record))
    except KeyError as error:
        raise records.damaged(path, f"it lacks the setting {error}") from None
    if any((score.status == "ok") != (score.rate is not None) for score in scores):
        raise records.damaged(path, "a result's rate does not go with its status")
    if len({score.key for score in scores}) < len(scores):
        raise records.damaged(path, "it has the same case twice")
    return record, scores


def _benchmark(record: Benchmark) -> Iterator[Score]:
    given = record.settings
    if isinstance(record, WorkloadBenchmark):
        yield from _workload(record)
        return
    if isinstance(record, InputBenchmark):
        what = f"load {record.images:,} images ({record.layout}), {given['data.image_size']} px"
        task = ", ".join([what, *_unusual(record, "input")])
        for row in record.results:
            kernels = "from memory" if row.details.get("first_epoch_images_per_second") else ""
            figures = (row.implementation, row.images_per_second, row.spread)
            yield Score(task, f"batch {given['batch_size']}", *figures, kernels=kernels)
        return
    rows = list(record.results)
    if isinstance(record, TrainBenchmark):
        size, batch = given["data.image_size"], given["batch_size"]
        work = (given["model.name"], size, given["precision"], batch, record.machine.devices)
        variables = given.get("variables", "replicated")
        rows += [Result(name, *work, variables, status="failed") for name in record.failed]
    # PyTorch computes in what we do on the same card, at any batch size.
    effective = {
        _precision(record, row): row.details["effective_precision"]
        for row in rows
        if "effective_precision" in row.details
    }
    for row in rows:
        known = getattr(record, "effective_precision", effective.get(_precision(record, row), ""))
        yield _step(record, row, str(row.details.get("effective_precision", known)))
    for workload in record.workloads if isinstance(record, Suite) else ():
        yield from _workload(workload)


def _workload(record: WorkloadBenchmark) -> Iterator[Score]:
    for row in record.results:
        setup = counted(record.machine.devices, "device")
        if row.implementation == PARASAIL:
            setup = "one core"
        elif row.implementation == OURS and (limit := record.settings.get("limit_gib")):
            setup += f", {limit} GiB"
        yield Score(
            f"{record.benchmark} ({row.stage}), {record.work}",
            setup,
            row.implementation,
            row.value,
            row.spread,
            row.unit,
            row.status,
            str(row.details.get("kernels", "")),
            lower_is_better=row.unit == MS,
        )


def _precision(record: Benchmark, row: object) -> str:
    return str(row.precision if isinstance(row, Result) else record.settings["precision"])


def _step(record: Benchmark, row: Measurement | Result | Inference, effective: str) -> Score:
    given = record.settings | {"devices": record.machine.devices}
    if isinstance(row, Result):
        given |= vars(row.case) | {"model.name": row.model, "data.image_size": row.image_size}
    name = row.implementation
    if isinstance(row, Inference):
        given["batch_size"], name = row.batch_size, row.label
    task, model = (
        "infer" if isinstance(record, InferBenchmark) else "train",
        str(given["model.name"]),
    )
    what = [f"{task} {model}", f"{given['data.image_size']} px"]
    classes = getattr(record, "num_classes", None) or given.get("model.num_classes")
    classes = classes or given.get("data.synthetic_classes")
    if classes and (model not in NETWORKS or classes != NETWORKS[model].classes):
        what.append(f"{classes} classes")
    if record.custom_parts:
        what.append(f"{' and '.join(record.custom_parts)} of {given['name']}")
    setup = f"{given['precision']}, batch {given['batch_size']}"
    if given["devices"] > 1:
        setup += f", {given['devices']} devices, {given.get('variables', 'replicated')}"
    kernels, plan = str(row.details.get("kernels", "")), row.details.get("memory_plan", "plain")
    return Score(
        ", ".join(what + _unusual(record, task)),
        setup,
        name,
        row.images_per_second,
        row.spread or 0.0,
        status=getattr(row, "status", "ok"),
        kernels=kernels if plan == "plain" else f"{kernels}, {plan}",
        effective_precision=effective,
    )


def _unusual(record: Benchmark, task: str) -> list[str]:
    given, usual = record.settings, settings(Config())
    return [f"{k}={given[k]}" for k in _WORK[task] if given.get(k, usual[k]) != usual[k]]


def _hardware(record: Hardware) -> Iterator[Score]:
    found = record.measurements
    for p in {p.precision: p for p in sorted(found.products, key=lambda p: p.tflops)}.values():
        task, size = f"matrix product, {p.precision}", f"size {p.size:,}"
        score = Score(task, size, OURS, p.tflops, p.spread, "TFLOP/s", "ok", "", p.computed_as)
        yield _if_right(score, p.is_right)
    # Every size, since two cards need not reach the same ones. The best of them is Rmax.
    for s in found.linpack:
        score = Score("Linpack, fp64", f"size {s.size:,}", OURS, s.tflops, s.spread, "TFLOP/s")
        yield _if_right(score, s.is_right)
    yield from _largest("memory", found.memory + found.patterns)
    yield from _largest("transfer", found.transfers)
    if launch := found.launch:
        yield _latency("launch, waited for", "one element", launch.round_trip_us, launch.spread)
        yield _latency("launch, queued", "one element", launch.queued_us, launch.spread)
    processes = f" of {record.processes} processes" if record.processes > 1 else ""
    yield from _collectives(found.collectives, f"{record.machine.devices} devices{processes}")

    # Of the slowest device, which a job waits for. A longer load is a warmer card.
    loads = found.devices
    setup = f"slowest of {len(loads)} devices" if len(loads) > 1 else "one device"
    if record.burn_seconds:
        setup += f", burn of {record.burn_seconds:,} s"
    if rates := [load.tflops for load in loads if load.tflops]:
        score = Score("products under load", setup, OURS, min(rates), None, "TFLOP/s")
        yield _if_right(score, not any(load.wrong_products for load in loads))
    if len(rates := [load.gb_per_second for load in loads if load.gb_per_second]) > 1:
        yield Score("memory, triad on each device", setup, OURS, min(rates), None, "GB/s")


def _largest(part: str, found: list[Bandwidth]) -> Iterator[Score]:
    """Smaller arrays measure a cache or a launch."""
    for b in {b.operation: b for b in sorted(found, key=lambda b: b.bytes)}.values():
        task = f"{part}, {b.operation}"
        yield Score(task, _size(b.bytes), OURS, b.gb_per_second, b.spread, "GB/s")


def _collectives(found: list[Collective], among: str) -> Iterator[Score]:
    """The smallest message's latency, and each other's bandwidth: a slow network stops early."""
    smallest = min((c.bytes for c in found), default=0)
    for c in found:
        setup = f"{_size(c.bytes)}, {among}"
        if c.bytes == smallest:
            score = _latency(f"collective latency, {c.operation}", setup, c.latency_us, c.spread)
        else:
            task = f"bus bandwidth, {c.operation}"
            score = Score(task, setup, OURS, c.bus_gb_per_second, c.spread, "GB/s")
        yield _if_right(score, not c.wrong_values)


def _latency(task: str, setup: str, microseconds: float, spread: float | None) -> Score:
    return Score(task, setup, OURS, microseconds, spread, "us", lower_is_better=True)


def _if_right(score: Score, is_right: bool) -> Score:
    """A wrong answer has no speed."""
    return score if is_right else dataclasses.replace(score, rate=None, status="failed")


def _size(count: int) -> str:
    """A message that was rounded down to divide over the devices keeps its name."""
    return f"{count / 2**20:,.0f} MiB" if count > 2**19 else f"{count / 2**10:,.0f} KiB"
