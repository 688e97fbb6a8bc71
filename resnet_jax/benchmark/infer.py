"""`bench infer`: latency and throughput by batch size, for each back end and peer."""

import dataclasses
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resnet_jax.baselines.workload import CPU_TORCH_MODES, FLAX, OURS, Workload, require_torch
from resnet_jax.benchmark import conditions
from resnet_jax.benchmark.faults import public, status_of
from resnet_jax.benchmark.forward import BACK_ENDS, Inference
from resnet_jax.benchmark.isolated import (
    measure_inference_alone,
    prepare_inference_alone,
)
from resnet_jax.benchmark.progress import Records, Save, save_each
from resnet_jax.config import public_settings
from resnet_jax.errors import InputError, RunError
from resnet_jax.networks import NETWORKS, is_resnet

BATCH_SIZES = (1, 8, 256)
CPU_BATCH_SIZES = (1, 8)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lead:
    """Our best back end against the best peer, by each measure. Above 1, ours is faster."""

    batch_size: int
    throughput_ratio: float
    latency_ratio: float
    """Of the medians."""
    ours: str
    """The one with the highest throughput, like `peer`."""
    peer: str


@dataclass(frozen=True)
class InferBenchmark:
    date: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    num_classes: int
    effective_precision: str
    results: list[Inference]
    leads: list[Lead]
    skipped: dict[str, str]
    benchmark: str = "infer"
    format_version: int = conditions.FORMAT_VERSION
    not_measured: list[str] = field(default_factory=list)
    """The back ends and peers that an unfinished run lacks. With any, there are no leads."""


def bench_infer(
    workload: Workload,
    batch_sizes: Sequence[int],
    back_ends: Sequence[str],
    against: Sequence[str],
    torch_modes: Sequence[str],
    save: Save[InferBenchmark] = None,
) -> InferBenchmark:
    return save_each(_records(workload, batch_sizes, back_ends, against, torch_modes), save)


def _records(
    workload: Workload,
    batch_sizes: Sequence[int],
    back_ends: Sequence[str],
    against: Sequence[str],
    torch_modes: Sequence[str],
) -> Records[InferBenchmark]:
    config = workload.config
    if NETWORKS[config.model.name].detects:
        raise InputError(f"bench infer is for classifiers, and {config.model.name} is a detector.")
    names = [BACK_ENDS[name] for name in back_ends] + [FLAX] * (FLAX in against)
    if "torch" in against:
        require_torch(config)
        names += [f"torch-{mode}" for mode in torch_modes]
    workload = dataclasses.replace(workload, config=dataclasses.replace(config, batch_size=1))

    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        log.info("Computing the true answer...")
        found = prepare_inference_alone(workload, Path(folder))
        on_cpu = found["machine"]["device"] == "cpu"
        batches = sorted(batch_sizes) or (CPU_BATCH_SIZES if on_cpu else BATCH_SIZES)
        skipped = {n: why for n in names if (why := _why_not(n, config.model.name, found))}
        if not (due := [name for name in names if name not in skipped]):
            reasons = "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
            raise InputError(
                f"Nothing that was asked for runs here ({reasons}). Use --back-ends ours."
            )
        date = conditions.now()
        results: list[Inference] = []
        while due:
            name, *due = due
            results = results + _measure(name, workload, batches, Path(folder), on_cpu=on_cpu)
            yield InferBenchmark(
                date=date,
                machine=found["machine"],
                settings=public_settings(config),
                num_classes=workload.num_classes,
                effective_precision=found["effective_precision"],
                results=results,
                leads=[] if due else leads(results),
                skipped=skipped,
                not_measured=due,
            )


def _measure(
    name: str, workload: Workload, batches: Sequence[int], folder: Path, *, on_cpu: bool
) -> list[Inference]:
    log.info(f"Timing {name}...")
    try:
        results = measure_inference_alone(name, workload, batches, folder, on_cpu=on_cpu)
    except RunError as error:
        status = status_of(str(error))
        results = [Inference(name, b, False, status, public(str(error))) for b in batches]
    for result in results:
        rate = f"{result.images_per_second or 0:,.1f} images/s"
        log.info(f"  batch {result.batch_size}, {label(result)}: {result.message or rate}")
    return results


def label(result: Inference) -> str:
    """A PyTorch mode's name says whether it has a graph."""
    silent = result.cuda_graph and not result.implementation.startswith("torch")
    return result.implementation + " + graph" * silent


def leads(results: Sequence[Inference]) -> list[Lead]:
    def best(side: list[Inference]) -> tuple[float, float, str]:
        rate, name = max((r.images_per_second or 0, label(r)) for r in side)
        return rate, min(r.latency_ms.median for r in side if r.latency_ms), name

    found = []
    for batch in sorted({result.batch_size for result in results}):
        sound = [r for r in results if r.batch_size == batch and r.status == "ok"]
        ours = [result for result in sound if result.implementation.startswith(OURS)]
        if ours and (peers := [result for result in sound if result not in ours]):
            (rate, ms, name), (peer_rate, peer_ms, peer) = best(ours), best(peers)
            found.append(Lead(batch, rate / peer_rate, peer_ms / ms, name, peer))
    return found


def _why_not(name: str, model: str, found: dict[str, Any]) -> str | None:
    if name == BACK_ENDS["hopper"]:
        return found["why_not_hopper"]
    mode, machine = name.removeprefix("torch-"), found["machine"]
    if mode != name and machine["device"] == "cpu" and mode not in CPU_TORCH_MODES:
        return "CUDA graphs need a GPU"
    if mode == "cudnn-graph" and "ROCm" in (machine["toolkit"] or ""):
        return "it needs cuDNN"
    return "it is for the ResNets" if mode == "cudnn-graph" and not is_resnet(model) else None
