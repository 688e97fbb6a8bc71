"""One train step at one size, measured alone, as a row that also says how it ended."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.baselines.workload import CPU_TORCH_MODES, FLAX, OURS, Workload
from resnet_jax.benchmark.faults import Status, public, status_of
from resnet_jax.benchmark.isolated import measure_alone
from resnet_jax.config import override
from resnet_jax.errors import RunError
from resnet_jax.timing import Measurement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    implementation: str
    model: str
    image_size: int
    precision: str
    batch_size: int
    """Over all devices."""
    devices: int
    variables: str

    def __str__(self) -> str:
        several = f" on {self.devices} devices, {self.variables}" * (self.devices > 1)
        return (
            f"{self.implementation}: {self.model}, {self.precision}, "
            f"batch {self.batch_size}{several}"
        )


@dataclass(frozen=True)
class Result(Case):
    """The figures are those of `Measurement`, and are None unless `status` is `ok`."""

    status: Status = "ok"
    images_per_second: float | None = None
    spread: float | None = None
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


def implementations(
    against: Sequence[str], torch_modes: Sequence[str], *, on_cpu: bool
) -> list[str]:
    """Ours first. A CPU has no CUDA graphs."""
    modes = torch_modes if "torch" in against else ()
    if skipped := [mode for mode in modes if on_cpu and mode not in CPU_TORCH_MODES]:
        log.info(f"Skipping PyTorch's {', '.join(skipped)}: CUDA graphs need a GPU.")
    peers = [f"torch-{mode}" for mode in modes if mode not in skipped]
    return [OURS, *peers, *[FLAX] * (FLAX in against)]


def require_sound(result: Measurement, parameters: int) -> None:
    if not math.isfinite(result.final_loss):
        raise RunError(f"{result.implementation}'s loss is not finite, so its time does not count.")
    if result.parameters != parameters:
        raise RunError(f"It has {result.parameters:,} parameters, and ours has {parameters:,}.")


def run_case(
    case: Case, workload: Workload, machine: dict[str, Any], parameters: int | None
) -> Result:
    """`workload` is the case's, and `parameters` the count that its network must have."""
    if case.implementation == FLAX:
        stock = override(workload.config, {"model.kernels": "reference"})
        workload = dataclasses.replace(workload, config=stock)
    try:
        found, _ = measure_alone(case.implementation, workload, on_cpu=machine["device"] == "cpu")
        require_sound(found, parameters or found.parameters)
    except RunError as error:
        status = status_of(str(error))
        log.info(f"  {status}: {error}")
        return Result(**vars(case), status=status, message=public(str(error)))
    log.info(f"  {found.images_per_second:,.1f} images/s")
    watts = None if machine.get("mig") else found.watts  # the sensor is the whole card's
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
