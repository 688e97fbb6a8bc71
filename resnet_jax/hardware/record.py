"""What `hardware` found, as a record."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from resnet_jax.errors import InputError
from resnet_jax.gpu.cards import HPL_THRESHOLD, Card
from resnet_jax.gpu.sensors import Reading
from resnet_jax.records import Count, Rate, Record, Spread, convert, damaged, read_fields

PARTS = ("products", "linpack", "memory", "transfers", "launch", "collectives", "nccl-search")
"""What may be skipped."""

Verdict = Literal["pass", "warn", "fail", "not checked"]

# A matmul's relative error: several times what rounding gives.
_TOLERANCES = {"fp64": 1e-12, "fp32": 5e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class Check:
    name: str
    status: Verdict
    reason: str
    device: str | None = None

    def __str__(self) -> str:
        return f"{self.name}{f', {self.device}' if self.device else ''}: {self.reason}"


@dataclass(frozen=True)
class Matmul:
    precision: str
    size: Count
    tflops: Rate
    spread: Spread
    error: float | None
    """Against float64 on the host, relative to the result's norm. None if it is not finite."""
    computed_as: str
    """`fp32` where the error shows that the device has no TF32."""
    data_sheet_tflops: float | None = None

    @property
    def is_right(self) -> bool:
        return self.error is not None and self.error <= _TOLERANCES.get(self.precision, 0)


@dataclass(frozen=True)
class Solve:
    size: Count
    seconds: float
    tflops: Rate
    spread: Spread
    residual: float | None
    """HPL's scaled residual. None if it is not finite."""
    data_sheet_tflops: float | None = None

    @property
    def is_right(self) -> bool:
        return self.residual is not None and self.residual < HPL_THRESHOLD


@dataclass(frozen=True)
class Bandwidth:
    operation: str
    bytes: Count
    """Of one array."""
    gb_per_second: Rate
    spread: Spread
    data_sheet_gb_per_second: float | None = None
    """None for arrays that a cache can help."""


@dataclass(frozen=True)
class Launch:
    round_trip_us: Rate
    """To start an empty program and hear that it is done."""
    queued_us: Rate
    """For each of many that are not waited for."""
    spread: Spread | None = None
    """The greater of the two's."""


@dataclass(frozen=True)
class Collective:
    operation: str
    bytes: Count
    latency_us: Rate
    algorithm_gb_per_second: float
    bus_gb_per_second: Rate
    spread: Spread
    wrong_values: int


@dataclass(frozen=True)
class NcclTrial:
    """All-reduce under one choice of NCCL's variables."""

    settings: dict[str, str]
    results: list[Collective] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Load:
    """One device, while all were held busy."""

    process: int
    device: int
    name: str
    bus_id: str | None = None
    tflops: Rate | None = None
    gb_per_second: Rate | None = None
    products: int = 0
    wrong_products: int = 0
    pattern_bytes: int = 0
    wrong_words: int = 0
    reading: Reading = Reading()
    """The worst of its sensors' readings."""
    sensor_problem: str | None = None
    error: str | None = None
    out_of_memory: bool = False

    @property
    def label(self) -> str:
        place = f" ({self.bus_id})" if self.bus_id else ""
        return f"device {self.device} of process {self.process}{place}"


@dataclass
class Measurements:
    """Up to `launch`, of the first device alone."""

    products: list[Matmul] = field(default_factory=list)
    linpack: list[Solve] = field(default_factory=list)
    memory: list[Bandwidth] = field(default_factory=list)
    patterns: list[Bandwidth] = field(default_factory=list)
    transfers: list[Bandwidth] = field(default_factory=list)
    launch: Launch | None = None
    collectives: list[Collective] = field(default_factory=list)
    nccl_search: list[NcclTrial] = field(default_factory=list)
    devices: list[Load] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """A part, and why."""
    errors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Hardware(Record):
    kind: str = "hardware"
    verdict: Verdict
    checks: list[Check]
    processes: Count
    burn_seconds: int
    seconds: float
    data_sheet: Card | None
    ceilings: Card | None
    """The best measured rates."""
    nccl_settings: dict[str, str] | None
    """The search's winner; empty if that is NCCL's own choice."""
    measurements: Measurements


def read_ceilings(path: Path) -> Card:
    advice = "Make one with: resnet-jax hardware --out FILE"
    kind, fields = read_fields(path)
    if kind != Hardware.kind:
        raise InputError(f"{path} is not a record of the hardware command. {advice}")
    if fields.get("ceilings") is None:
        raise InputError(f"{path} lacks the matmuls or the memory. {advice}")
    card = convert(fields["ceilings"], Card, path)
    if not all(1e-9 < x < 1e9 for x in (card.memory_gb_per_second, *card.tflops.values())):
        raise damaged(path, "a rate is out of range")
    return card
