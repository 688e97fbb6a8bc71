"""`bench infer`: latency and throughput by batch size, for each back end and baseline."""

import dataclasses
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from resnet_jax.baselines.workload import OURS, Workload
from resnet_jax.bench_record import Benchmark, Progress, conditions
from resnet_jax.benchmark import cases
from resnet_jax.benchmark.forward import BACK_ENDS, UNTRACED, Inference, measure_all
from resnet_jax.cluster import child
from resnet_jax.errors import InputError, RunError
from resnet_jax.networks import CUSTOM, FROM_TIMM, NETWORKS, is_resnet
from resnet_jax.records import Count, Machine, failure

BATCH_SIZES = (1, 8, 256)
CPU_BATCH_SIZES = (1, 8)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lead:
    """Our best back end against the best baseline, by each measure. Above 1, ours is faster."""

    batch_size: int
    throughput_ratio: float
    latency_ratio: float
    """Of the medians."""
    ours: str
    """The one with the highest throughput, like `peer`."""
    peer: str


@dataclass(frozen=True, kw_only=True)
class InferBenchmark(Benchmark):
    benchmark: str = "infer"
    results: list[Inference]
    num_classes: Count
    effective_precision: str
    leads: list[Lead]
    skipped: dict[str, str]


def bench_infer(
    workload: Workload,
    batch_sizes: Sequence[int],
    back_ends: Sequence[str],
    baselines: Sequence[str],
) -> Progress[InferBenchmark]:
    config, model = workload.config, workload.config.model.name
    if NETWORKS[model].detects:
        raise InputError(f"bench infer is for classifiers, and {model} is a detector.")
    names = [*(BACK_ENDS[name] for name in back_ends), *baselines]
    workload = dataclasses.replace(workload, config=dataclasses.replace(config, batch_size=1))

    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        log.info("Computing the true answer...")
        machine, effective, why_not_hopper = child.call(_prepare, workload, Path(folder))
        batches = sorted(batch_sizes) or (CPU_BATCH_SIZES if machine.is_cpu else BATCH_SIZES)
        skipped = {n: why for n in names if (why := _why_not(n, model, machine, why_not_hopper))}
        if not (due := [name for name in names if name not in skipped]):
            reasons = "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
            raise InputError(
                f"Nothing that was asked for runs here ({reasons}). Use --back-ends ours."
            )
        measured_with = conditions(config, machine)
        measured_with["custom_parts"] = ["model.build"] if model == CUSTOM else []
        results: list[Inference] = []
        while due:
            name, *due = due
            results = results + measure(name, workload, batches, Path(folder), machine.is_cpu)
            yield InferBenchmark(
                **measured_with,
                num_classes=workload.num_classes,
                effective_precision=effective,
                results=results,
                leads=[] if due else leads(results),
                skipped=skipped,
                not_measured=due,
            )


def measure(
    name: str, workload: Workload, batches: Sequence[int], folder: Path, on_cpu: bool
) -> list[Inference]:
    """One back end or baseline at every batch size, on what was prepared in `folder`."""
    log.info(f"Timing {name}...")
    workload = workload.without_code() if cases.any_torch([name]) else workload
    (untraced := folder / UNTRACED).unlink(missing_ok=True)
    try:
        results = child.call(_time, name, workload, batches, folder, on_cpu)
    except RunError as error:
        results = [Inference(name, batch, False, **failure(str(error))) for batch in batches]
        if untraced.exists():
            log.warning(f"No kernel time for {name}. {error}")
            results = msgspec.json.decode(untraced.read_bytes(), type=list[Inference])
    for result in results:
        rate = f"{result.images_per_second or 0:,.1f} images/s"
        log.info(f"  batch {result.batch_size}, {result.label}: {result.message or rate}")
    return results


def _prepare(workload: Workload, folder: Path) -> tuple[Machine, str, str | None]:
    from resnet_jax.benchmark import jax_infer

    return jax_infer.prepare(workload, folder)


def _time(
    name: str, workload: Workload, batches: Sequence[int], folder: Path, on_cpu: bool
) -> list[Inference]:
    """In a subprocess, which imports JAX or PyTorch but never both."""
    if not cases.any_torch([name]):
        from resnet_jax.benchmark import jax_infer

        return jax_infer.measure(name, workload, batches, folder)
    import torch

    from resnet_jax.baselines import torch_infer, torch_step

    mode = name.removeprefix("torch-")
    build, graph = torch_infer.prepare(mode, workload, len(batches), folder, on_cpu=on_cpu)
    due = [(Inference(name, b, graph, details=torch_step.versions()), build) for b in batches]
    with torch.no_grad():
        return measure_all(due, workload, folder, None if on_cpu else torch_infer.trace)


def leads(results: Sequence[Inference]) -> list[Lead]:
    def best(side: list[Inference]) -> tuple[float, float, str]:
        rate, name = max((r.images_per_second or 0, r.label) for r in side)
        return rate, min(r.latency_ms.median for r in side if r.latency_ms), name

    found = []
    for batch in sorted({result.batch_size for result in results}):
        sound = [r for r in results if r.batch_size == batch and r.status == "ok"]
        ours = [result for result in sound if result.implementation.startswith(OURS)]
        if ours and (others := [result for result in sound if result not in ours]):
            (rate, ms, name), (their_rate, their_ms, other) = best(ours), best(others)
            found.append(Lead(batch, rate / their_rate, their_ms / ms, name, other))
    return found


def _why_not(name: str, model: str, machine: Machine, why_not_hopper: str | None) -> str | None:
    if model == CUSTOM and name != OURS:
        return "it is for our own networks"
    if name in (BACK_ENDS["cudnn"], BACK_ENDS["xla"]) and not NETWORKS[model].fused:
        return f"{model} has only stock layers"
    if name == BACK_ENDS["hopper"]:
        return why_not_hopper
    if name == "torch-cudnn-graph" and "ROCm" in (machine.toolkit or ""):
        return "it needs cuDNN"
    is_plain = is_resnet(model) and model not in FROM_TIMM
    if name == "torch-cudnn-graph" and not (machine.is_cpu or is_plain):
        return "it is for the plain ResNets"
    return cases.skipped([name], machine).get(name)
