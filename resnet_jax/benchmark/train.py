"""`bench train`: the trainer's step beside its baselines', on one machine in one run."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from resnet_jax.baselines.workload import OURS, Workload
from resnet_jax.bench_record import Benchmark, Progress, conditions
from resnet_jax.benchmark import cases
from resnet_jax.errors import RunError
from resnet_jax.records import Count, failure
from resnet_jax.timing import Measurement

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainBenchmark(Benchmark):
    benchmark: str = "train"
    results: list[Measurement]
    num_classes: Count
    fastest_peer: str | None = None
    ratio_to_fastest_peer: float | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    """Modes that this device does not have, each with the reason."""
    failed: dict[str, str] = field(default_factory=dict)


def bench_train(workload: Workload, baselines: Sequence[str]) -> Progress[TrainBenchmark]:
    if cases.any_torch(baselines):
        workload = dataclasses.replace(workload, max_devices=1)  # all that PyTorch's step can use
    log.info(f"Timing {OURS}...")
    ours, machine = cases.measure_step(OURS, workload)
    assert machine
    skipped = cases.skipped(baselines, machine)
    record = TrainBenchmark(
        **conditions(workload.config, machine),
        num_classes=workload.num_classes,
        results=[ours],
        skipped=skipped,
        not_measured=[name for name in baselines if name not in skipped],
    )
    while record.not_measured:
        yield record
        name, *rest = record.not_measured
        log.info(f"Timing {name}...")
        try:
            measurement, _ = cases.measure_step(name, workload, machine.is_cpu, ours.parameters)
        except RunError as error:
            log.info(f"  failed: {error}")
            failed = record.failed | {name: failure(str(error))["message"]}
            record = dataclasses.replace(record, failed=failed, not_measured=rest)
        else:
            results = [*record.results, measurement]
            record = dataclasses.replace(record, results=results, not_measured=rest)
    if best := max(record.results[1:], key=lambda result: result.images_per_second, default=None):
        ratio = ours.images_per_second / best.images_per_second
        record = dataclasses.replace(
            record, fastest_peer=best.implementation, ratio_to_fastest_peer=ratio
        )
    yield record
