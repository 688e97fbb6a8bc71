"""`bench train --batch-sizes`: the rate at each batch size, until memory runs out."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from resnet_jax.baselines.workload import Workload
from resnet_jax.bench_record import Benchmark, Progress, conditions, whole_machine
from resnet_jax.benchmark import cases
from resnet_jax.benchmark.cases import Case, Result
from resnet_jax.cluster import child
from resnet_jax.config import Config, override
from resnet_jax.errors import InputError
from resnet_jax.records import Count

NEAR_THE_BEST = 0.05
LARGEST_BATCH = 2**20

_FIRST_ON_A_GPU = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Scan(Benchmark):
    benchmark: str = "scan"
    results: list[Result]
    num_classes: Count
    smallest_good_batch: dict[str, int]
    """For each implementation, the smallest within `NEAR_THE_BEST` of its best rate so far."""


def bench_scan(
    workload: Workload, batch_sizes: Sequence[int], baselines: Sequence[str]
) -> Progress[Scan]:
    """Without `batch_sizes` it doubles the batch."""
    config = workload.config
    if config.memory.plan == "auto":  # which would go on past the card's memory, at another speed
        config = override(config, {"memory.plan": "plain"})
    machine = child.call(whole_machine)
    devices = 1 if cases.any_torch(baselines) else machine.devices
    unit = devices * config.optimizer.accumulate
    if uneven := [batch for batch in batch_sizes if batch % unit]:
        raise InputError(
            f"--batch-sizes has {uneven[0]}, but on {devices} devices with optimizer.accumulate="
            f"{config.optimizer.accumulate} each must be a multiple of {unit}."
        )

    batches = sorted(batch_sizes) or _doubling(config, unit, on_cpu=machine.is_cpu)
    work = (config.model.name, config.train_size, config.precision)
    due = [
        Case(name, *work, batch, devices, config.variables)
        for name in cases.implementations(baselines, machine)
        for batch in batches
    ]
    measured_with = conditions(config, dataclasses.replace(machine, devices=devices))
    results: list[Result] = []
    while due:
        case, *due = due
        log.info(f"Timing {case}...")
        sized = dataclasses.replace(config, batch_size=case.batch_size)
        own = dataclasses.replace(workload, config=sized, max_devices=devices)
        result = cases.run_case(case, own, machine, results[0].parameters if results else None)
        if result.status != "ok":
            due = [later for later in due if later.implementation != case.implementation]
        results = [*results, result]
        yield Scan(
            **measured_with,
            num_classes=workload.num_classes,
            results=results,
            smallest_good_batch=smallest_good_batches(results),
            not_measured=[
                f"{name} from batch {next(rest).batch_size}"
                for name, rest in itertools.groupby(due, lambda later: later.implementation)
            ],
        )


def smallest_good_batches(results: Sequence[Result]) -> dict[str, int]:
    rates: dict[str, dict[int, float]] = {}
    for result in results:
        if result.images_per_second:
            rates.setdefault(result.implementation, {})[result.batch_size] = (
                result.images_per_second
            )
    return {
        name: min(b for b, rate in own.items() if rate >= (1 - NEAR_THE_BEST) * max(own.values()))
        for name, own in rates.items()
    }


def _doubling(config: Config, unit: int, *, on_cpu: bool) -> list[int]:
    """A CPU without a limit stops at the config's batch: its memory is the whole machine's."""
    first = unit if on_cpu else unit * _FIRST_ON_A_GPU
    last = (
        max(config.batch_size, first) if on_cpu and not config.memory.limit_gib else LARGEST_BATCH
    )
    return [first << doublings for doublings in range((last // first).bit_length())]
