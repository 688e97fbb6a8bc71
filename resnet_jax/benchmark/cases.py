"""One train step at one size, measured in a subprocess, as a row that also says how it ended."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.baselines.workload import CPU_TORCH_MODES, FLAX, OURS, Workload, require_torch
from resnet_jax.cluster import child
from resnet_jax.config import Config, override
from resnet_jax.errors import InputError, RunError
from resnet_jax.records import Count, Machine, Rate, Spread, Status, failure
from resnet_jax.timing import Measurement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    implementation: str
    model: str
    image_size: Count
    precision: str
    batch_size: Count
    """Over all devices."""
    devices: Count
    variables: str

    def __str__(self) -> str:
        several = f" on {self.devices} devices, {self.variables}" if self.devices > 1 else ""
        return (
            f"{self.implementation}: {self.model}, {self.precision}, "
            f"batch {self.batch_size}{several}"
        )


@dataclass(frozen=True)
class Result(Case):
    """The figures are those of `Measurement`, and are None unless `status` is `ok`."""

    status: Status = "ok"
    images_per_second: Rate | None = None
    spread: Spread | None = None
    step_ms: float | None = None
    peak_memory_bytes: int | None = None
    watts: float | None = None
    images_per_joule: float | None = None
    scaling_efficiency: float | None = None
    """The rate, over `devices` times that of one device with the same batch each."""
    compile_seconds: float | None = None
    parameters: int | None = None
    message: str | None = None
    round_step_ms: list[float] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return Case(*(getattr(self, spec.name) for spec in dataclasses.fields(Case)))


def baselines(
    config: Config, against: Sequence[str], torch_modes: Sequence[str], *, training: bool = True
) -> list[str]:
    """Their names. Raises `InputError` if one cannot do the same work."""
    names = []
    if "torch" in against:
        require_torch(config, training=training)
        names += [f"torch-{mode}" for mode in torch_modes]
    if FLAX in against and config.model.build:
        raise InputError(
            "The recipe's own model runs as stock Flax already, so --against flax would time the "
            "same program again. Leave it out."
        )
    return [*names, FLAX] if FLAX in against else names


def any_torch(names: Sequence[str]) -> bool:
    return any(name.startswith("torch-") for name in names)


def skipped(names: Sequence[str], machine: Machine) -> dict[str, str]:
    """Those that the machine cannot run, each with the reason."""
    on_a_cpu = [f"torch-{mode}" for mode in CPU_TORCH_MODES]
    graphs = (name for name in names if name.startswith("torch-") and name not in on_a_cpu)
    return dict.fromkeys(graphs, "CUDA graphs need a GPU") if machine.is_cpu else {}


def implementations(names: Sequence[str], machine: Machine) -> list[str]:
    """Ours, and the baselines that the machine can run."""
    for name, reason in (left_out := skipped(names, machine)).items():
        log.info(f"Skipping {name}: {reason}.")
    return [OURS, *(name for name in names if name not in left_out)]


def measure_step(
    name: str, workload: Workload, on_cpu: bool = False, parameters: int | None = None
) -> tuple[Measurement, Machine | None]:
    """And from JAX the machine. `on_cpu` tells PyTorch where JAX ran."""
    if name == FLAX:
        stock = override(workload.config, {"model.kernels": "reference"})
        workload = dataclasses.replace(workload, config=stock)
    workload = workload.without_code() if any_torch([name]) else workload
    found, machine = child.call(time_step, name, workload, on_cpu)
    if not math.isfinite(found.final_loss):
        raise RunError(f"{name}'s loss is not finite, so its time does not count.")
    if parameters and found.parameters != parameters:
        raise RunError(f"It has {found.parameters:,} parameters, and ours has {parameters:,}.")
    return found, machine


def time_step(name: str, workload: Workload, on_cpu: bool) -> tuple[Measurement, Machine | None]:
    """In a subprocess, which imports JAX or PyTorch but never both."""
    if any_torch([name]):
        from resnet_jax.baselines import torch_step

        return torch_step.measure(name.removeprefix("torch-"), workload, on_cpu=on_cpu), None
    from resnet_jax.benchmark import jax_step

    return jax_step.measure(name, workload)


def run_case(case: Case, workload: Workload, machine: Machine, parameters: int | None) -> Result:
    """`workload` is the case's, and `parameters` the count that its network must have."""
    try:
        found, _ = measure_step(case.implementation, workload, machine.is_cpu, parameters)
    except RunError as error:
        result = Result(**vars(case), **failure(str(error)))
        log.info(f"  {result.status}: {error}")
        return result
    log.info(f"  {found.images_per_second:,.1f} images/s")
    watts = None if machine.mig else found.watts  # the sensor is the whole card's
    return Result(
        **vars(case),
        images_per_second=found.images_per_second,
        spread=found.spread,
        step_ms=found.step_ms,
        peak_memory_bytes=found.peak_memory_bytes,
        watts=watts,
        images_per_joule=found.images_per_second / watts if watts else None,
        compile_seconds=found.compile_seconds,
        parameters=found.parameters,
        round_step_ms=found.round_step_ms,
        details=found.details,
    )
