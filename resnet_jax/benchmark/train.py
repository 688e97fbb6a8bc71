"""`bench train`: the trainer's step beside its peers', on one machine in one run."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.baselines.workload import (
    CPU_TORCH_MODES,
    DEFAULT_TORCH_MODES,
    FLAX,
    OURS,
    Workload,
    require_torch,
)
from resnet_jax.benchmark import conditions
from resnet_jax.benchmark.cases import require_sound
from resnet_jax.benchmark.faults import public
from resnet_jax.benchmark.isolated import measure_alone
from resnet_jax.benchmark.progress import Records, Save, save_each
from resnet_jax.config import override, public_settings
from resnet_jax.errors import RunError
from resnet_jax.timing import Measurement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainBenchmark:
    date: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    num_classes: int
    results: list[Measurement]
    """Ours first."""
    fastest_peer: str | None
    ratio_to_fastest_peer: float | None
    skipped: dict[str, str]
    """Modes that this device does not have, each with the reason."""
    failed: dict[str, str]
    benchmark: str = "train"
    format_version: int = conditions.FORMAT_VERSION
    not_measured: list[str] = field(default_factory=list)
    """The peers that an unfinished run lacks. With any, there is no fastest peer and no ratio."""


def bench_train(
    workload: Workload,
    against: Sequence[str],
    torch_modes: Sequence[str] = DEFAULT_TORCH_MODES,
    save: Save[TrainBenchmark] = None,
) -> TrainBenchmark:
    return save_each(_records(workload, against, torch_modes), save)


def _records(
    workload: Workload, against: Sequence[str], torch_modes: Sequence[str]
) -> Records[TrainBenchmark]:
    peers: dict[str, Workload] = {}
    if "torch" in against:
        require_torch(workload.config)
        workload = dataclasses.replace(workload, max_devices=1)  # all that the peer can use
        peers |= {f"torch-{mode}": workload for mode in torch_modes}
    if FLAX in against:
        stock = override(workload.config, {"model.kernels": "reference"})
        peers[FLAX] = dataclasses.replace(workload, config=stock)

    log.info(f"Timing {OURS}...")
    ours, machine = measure_alone(OURS, workload)
    require_sound(ours, ours.parameters)
    assert machine is not None
    on_cpu = machine["device"] == "cpu"

    skipped = {
        name: "CUDA graphs need a GPU"
        for name in peers
        if on_cpu and name != FLAX and name.removeprefix("torch-") not in CPU_TORCH_MODES
    }
    record = TrainBenchmark(
        date=conditions.now(),
        machine=machine,
        settings=public_settings(workload.config),
        num_classes=workload.num_classes,
        results=[ours],
        fastest_peer=None,
        ratio_to_fastest_peer=None,
        skipped=skipped,
        failed={},
        not_measured=[name for name in peers if name not in skipped],
    )
    while record.not_measured:
        yield record
        name, *rest = record.not_measured
        log.info(f"Timing {name}...")
        try:
            measurement, _ = measure_alone(name, peers[name], on_cpu=on_cpu)
            require_sound(measurement, ours.parameters)
        except RunError as error:
            log.info(f"  failed: {error}")
            failed = record.failed | {name: public(str(error))}
            record = dataclasses.replace(record, failed=failed, not_measured=rest)
        else:
            results = [*record.results, measurement]
            record = dataclasses.replace(record, results=results, not_measured=rest)
    yield _with_ratio(record)


def _with_ratio(record: TrainBenchmark) -> TrainBenchmark:
    ours, *peers = record.results
    if not peers:
        return record
    fastest = max(peers, key=lambda result: result.images_per_second)
    return dataclasses.replace(
        record,
        fastest_peer=fastest.implementation,
        ratio_to_fastest_peer=ours.images_per_second / fastest.images_per_second,
    )
