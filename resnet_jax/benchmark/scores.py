"""Every kind of result as one list of scores, which is what `compare` works on.

The shapes here ask only for the fields that are used, all of which the first release wrote.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resnet_jax.benchmark.faults import Status
from resnet_jax.benchmark.hardware_scores import Measurements, hardware_scores, load_scores
from resnet_jax.benchmark.records import SUITE_FILE, convert, damaged, read_record
from resnet_jax.benchmark.score import Count, Rate, Score, Spread
from resnet_jax.config import Config, settings
from resnet_jax.hardware.checks import Check
from resnet_jax.networks import NETWORKS

# Other settings that change the work, by task. They are named where they are not the default.
_NETWORK = ("model.stem", "model.width")
_WORK = {
    "infer": _NETWORK,
    "input": ("data.crop",),
    "train": (
        *_NETWORK,
        *("model.sync_norm", "optimizer.name", "optimizer.accumulate", "deterministic"),
        *("augment.trivial", "augment.erase", "augment.mixup", "augment.cutmix"),
        *("model.freeze_backbone", "resizing.end"),
    ),
}


@dataclass(frozen=True)
class Host:
    """Of a `Machine`."""

    device: str
    devices: Count
    cpu: str
    cores: Count
    versions: dict[str, str]
    commit: str | None = None
    driver: str | None = None
    power_limit_w: float | None = None
    distribution: str | None = None
    kernel: str | None = None
    toolkit: str | None = None
    cudnn: str | None = None
    nccl: str | None = None
    mig: str | None = None
    memory_mib: float | None = None


@dataclass(frozen=True)
class Scores:
    path: Path
    date: str
    host: Host
    scores: list[Score]
    not_measured: list[str] = field(default_factory=list)
    """What an unfinished run lacks."""
    verdict: str | None = None
    failed_checks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Details:
    kernels: str = ""
    effective_precision: str = ""
    memory_plan: str = "plain"
    torch: str | None = None
    first_epoch_images_per_second: float | None = None


@dataclass(frozen=True)
class _Row:
    implementation: str
    images_per_second: Rate | None
    spread: Spread | None
    status: Status = "ok"
    cuda_graph: bool = False
    details: _Details = _Details()
    # Where a row has none of these, the record's settings do.
    model: str | None = None
    image_size: Count | None = None
    precision: str | None = None
    batch_size: Count | None = None
    devices: Count | None = None
    variables: str | None = None


@dataclass(frozen=True)
class _Benchmark:
    date: str
    machine: Host
    settings: dict[str, str | int | float | bool | None]
    results: list[_Row]
    num_classes: Count | None = None
    effective_precision: str = ""
    layout: str = ""
    images: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    not_measured: list[str] = field(default_factory=list)
    interrupted: bool = False


@dataclass(frozen=True)
class _Hardware:
    date: str
    machine: Host
    measurements: Measurements
    processes: Count = 1
    burn_seconds: int = 0
    verdict: str | None = None
    checks: list[Check] = field(default_factory=list)


def read_scores(path: Path) -> Scores:
    """A folder stands for the suite in it."""
    path = path / SUITE_FILE if (path / SUITE_FILE).is_file() else path
    kind, fields = read_record(path)
    if kind == "hardware":
        return _of_hardware(convert(fields, _Hardware, path), path)
    record = convert(fields, _Benchmark, path)
    rows = record.results + [_Row(name, None, None, "failed") for name in record.failed]
    if any((row.status == "ok") != (row.images_per_second is not None) for row in rows):
        raise damaged(path, "a result's rate does not go with its status")
    try:
        scores = _each_once([_score(kind, record, row) for row in rows], path)
    except KeyError as error:
        raise damaged(path, f"it lacks the setting {error}") from None
    torch = next(({"torch": row.details.torch} for row in rows if row.details.torch), {})
    host = dataclasses.replace(record.machine, versions=record.machine.versions | torch)
    # The first release's scans say only that they were interrupted.
    missing = record.not_measured or ["the rest of the scan"] * record.interrupted
    return Scores(path, record.date, host, _with_peers_precision(scores), missing)


def _of_hardware(survey: _Hardware, path: Path) -> Scores:
    scores = [
        *hardware_scores(survey.measurements, survey.machine.devices, survey.processes),
        *load_scores(survey.measurements.devices, survey.burn_seconds),
    ]
    failed = [str(check) for check in survey.checks if check.status == "fail"]
    scores = _each_once(scores, path)
    return Scores(path, survey.date, survey.machine, scores, [], survey.verdict, failed)


def _each_once(scores: list[Score], path: Path) -> list[Score]:
    if len({score.key for score in scores}) < len(scores):
        raise damaged(path, "it has the same case twice")
    return scores


def _score(kind: str, record: _Benchmark, row: _Row) -> Score:
    task, given, usual = kind if kind in _WORK else "train", record.settings, settings(Config())
    what: list[Any] = [f"{row.image_size or given['data.image_size']} px"]
    setup: list[Any] = [f"batch {row.batch_size or given['batch_size']}"]
    kernels = row.details.kernels
    if task == "input":
        what.insert(0, f"load {record.images:,} images ({record.layout})")
        kernels = "from memory" if row.details.first_epoch_images_per_second else ""
    else:
        model = str(row.model or given["model.name"])
        what.insert(0, f"{task} {model}")
        classes = (
            record.num_classes
            or given.get("model.num_classes")
            or given.get("data.synthetic_classes")
        )
        if classes and (model not in NETWORKS or classes != NETWORKS[model].classes):
            what.append(f"{classes} classes")
        setup.insert(0, row.precision or given["precision"])
        if (devices := row.devices or record.machine.devices) > 1:
            setup += [f"{devices} devices", row.variables or given.get("variables", "replicated")]
    what += [
        f"{key}={given[key]}" for key in _WORK[task] if given.get(key, usual[key]) != usual[key]
    ]
    graph = row.cuda_graph and not row.implementation.startswith("torch")
    plan = row.details.memory_plan
    return Score(
        ", ".join(what),
        ", ".join(map(str, setup)),
        row.implementation + " + graph" * graph,
        row.images_per_second,
        row.spread or 0.0,
        status=row.status,
        kernels=kernels + f", {plan}" * (plan != "plain"),
        effective_precision=row.details.effective_precision or record.effective_precision,
    )


def _with_peers_precision(scores: list[Score]) -> list[Score]:
    """PyTorch computes in what we do on the same card, at any batch size."""

    def asked(score: Score) -> str:
        return score.setup.partition(",")[0]

    known = {
        asked(score): score.effective_precision for score in scores if score.effective_precision
    }
    return [
        dataclasses.replace(s, effective_precision=s.effective_precision or known.get(asked(s), ""))
        for s in scores
    ]
