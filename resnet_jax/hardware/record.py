"""What `hardware` found, as a record. A `spread` is that of `measure.timing`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from resnet_jax.errors import InputError, refuse_newer
from resnet_jax.gpu.cards import Card
from resnet_jax.gpu.sensors import Reading
from resnet_jax.hardware.checks import Check, Status

FORMAT_VERSION = 1
KIND = "hardware"
PARTS = ("products", "linpack", "memory", "transfers", "launch", "collectives", "nccl-search")
"""What may be skipped."""

_MAX_BYTES = 2**26


@dataclass(frozen=True)
class Product:
    precision: str
    size: int
    tflops: float
    spread: float
    error: float | None
    """Against float64 on the host, relative to the result's norm. None if it is not finite."""
    computed_as: str
    """`fp32` where the error shows that the device has no TF32."""
    data_sheet_tflops: float | None = None


@dataclass(frozen=True)
class Solve:
    size: int
    seconds: float
    tflops: float
    spread: float
    residual: float | None
    """HPL's scaled residual. None if it is not finite."""
    data_sheet_tflops: float | None = None


@dataclass(frozen=True)
class Bandwidth:
    operation: str
    bytes: int
    """Of one array."""
    gb_per_second: float
    spread: float
    data_sheet_gb_per_second: float | None = None
    """None for arrays that a cache can help."""


@dataclass(frozen=True)
class Launch:
    round_trip_us: float
    """To start an empty program and hear that it is done."""
    queued_us: float
    """For each of many that are not waited for."""
    spread: float | None = None
    """The greater of the two's."""


@dataclass(frozen=True)
class Collective:
    operation: str
    bytes: int
    latency_us: float
    algorithm_gb_per_second: float
    bus_gb_per_second: float
    spread: float
    wrong_values: int


@dataclass(frozen=True)
class Trial:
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
    tflops: float | None = None
    gb_per_second: float | None = None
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

    products: list[Product] = field(default_factory=list)
    linpack: list[Solve] = field(default_factory=list)
    memory: list[Bandwidth] = field(default_factory=list)
    patterns: list[Bandwidth] = field(default_factory=list)
    transfers: list[Bandwidth] = field(default_factory=list)
    launch: Launch | None = None
    collectives: list[Collective] = field(default_factory=list)
    nccl_search: list[Trial] = field(default_factory=list)
    devices: list[Load] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """A part, and why."""
    errors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Hardware:
    verdict: Status
    checks: list[Check]
    date: str
    machine: dict[str, Any]
    processes: int
    burn_seconds: int
    seconds: float
    data_sheet: Card | None
    ceilings: Card | None
    """The best measured rates."""
    nccl_settings: dict[str, str] | None
    """The search's winner; empty if that is NCCL's own choice."""
    measurements: Measurements
    kind: str = KIND
    format_version: int = FORMAT_VERSION


def read_ceilings(path: Path) -> Card:
    advice = "Make one with: resnet-jax hardware --out FILE"
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_BYTES))  # takes a BOM and UTF-16 too
        if not isinstance(fields, dict) or fields.get("kind") != KIND:
            raise InputError(f"{path} is not a record of the hardware command. {advice}")
        refuse_newer(path, fields["format_version"], FORMAT_VERSION)
        if fields["ceilings"] is None:
            raise InputError(f"{path} lacks the products or the memory. {advice}")
        card = msgspec.convert(fields["ceilings"], Card)
        if not all(1e-9 < x < 1e9 for x in (card.memory_gb_per_second, *card.tflops.values())):
            raise ValueError("a rate is out of range")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {advice}") from None
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{path} is damaged ({error}). {advice}") from None
    return card
