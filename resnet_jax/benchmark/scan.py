"""`bench train --batch-sizes`: the rate at each batch size, until memory runs out."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.baselines.workload import Workload, require_torch
from resnet_jax.benchmark import conditions
from resnet_jax.benchmark.cases import Case, Result, implementations, run_case
from resnet_jax.benchmark.isolated import describe_alone
from resnet_jax.benchmark.progress import Records, Save, save_each
from resnet_jax.config import Config, override, public_settings
from resnet_jax.errors import InputError

NEAR_THE_BEST = 0.05
LARGEST_BATCH = 2**20

_FIRST_ON_A_GPU = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scan:
    date: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    num_classes: int
    results: list[Result]
    smallest_good_batch: dict[str, int]
    """For each implementation, the smallest whose rate is within `NEAR_THE_BEST` of its best."""
    interrupted: bool
    """Whether `not_measured` has any. An implementation's best is then the best so far."""
    benchmark: str = "scan"
    format_version: int = conditions.FORMAT_VERSION
    not_measured: list[str] = field(default_factory=list)
    """What an unfinished scan lacks, such as `flax from batch 64`."""


def bench_scan(
    workload: Workload,
    batch_sizes: Sequence[int],
    against: Sequence[str],
    torch_modes: Sequence[str],
    save: Save[Scan] = None,
) -> Scan:
    """Without `batch_sizes` it doubles the batch. Ctrl-C ends it with what has been measured."""
    return save_each(_records(workload, batch_sizes, against, torch_modes), save)


def _records(
    workload: Workload,
    batch_sizes: Sequence[int],
    against: Sequence[str],
    torch_modes: Sequence[str],
) -> Records[Scan]:
    config = workload.config
    if config.memory.plan == "auto":  # which would go on past the card's memory, at another speed
        config = override(config, {"memory.plan": "plain"})
    if "torch" in against:
        require_torch(config)
    machine, _ = describe_alone(config)
    devices, on_cpu = 1 if "torch" in against else machine["devices"], machine["device"] == "cpu"
    unit = devices * config.optimizer.accumulate
    if uneven := [batch for batch in batch_sizes if batch % unit]:
        raise InputError(
            f"--batch-sizes has {uneven[0]}, but on {devices} devices with optimizer.accumulate="
            f"{config.optimizer.accumulate} each must be a multiple of {unit}."
        )

    batches = sorted(batch_sizes) or _doubling(config, unit, on_cpu=on_cpu)
    due = [
        Case(
            name,
            config.model.name,
            config.train_size,
            config.precision,
            batch,
            devices,
            config.variables,
        )
        for name in implementations(against, torch_modes, on_cpu=on_cpu)
        for batch in batches
    ]
    date = conditions.now()
    results: list[Result] = []
    while due:
        case, *due = due
        log.info(f"Timing {case}...")
        sized = dataclasses.replace(config, batch_size=case.batch_size)
        work = dataclasses.replace(workload, config=sized, max_devices=devices)
        result = run_case(case, work, machine, results[0].parameters if results else None)
        if result.status != "ok":
            due = [later for later in due if later.implementation != case.implementation]
        results = [*results, result]
        yield Scan(
            date,
            machine | {"devices": devices},
            public_settings(config),
            workload.num_classes,
            results,
            smallest_good_batches(results),
            interrupted=bool(due),
            not_measured=[
                f"{name} from batch {next(own).batch_size}"
                for name, own in itertools.groupby(due, lambda later: later.implementation)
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
