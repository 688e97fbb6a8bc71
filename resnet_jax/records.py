"""What every measurement's record carries, and reading one back.

Records get posted, so they hold no user or host names. One that is read may be damaged, someone
else's, or from another release.
"""

import datetime
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from resnet_jax.errors import InputError, lacks_memory, refuse_newer

FORMAT_VERSION = 1
MAX_BYTES = 2**24

# What a file's numbers may be.
Rate = Annotated[float, Meta(gt=1e-12)]
Spread = Annotated[float, Meta(ge=0)]
"""The slowest round less the fastest, as a fraction of the median."""
Count = Annotated[int, Meta(gt=0)]
Settings = dict[str, Any]
Status = Literal["ok", "out of memory", "failed"]

_LARGEST = 1e30
_FOLDERS = re.compile(r"(?<![\w/])(/[^\s/'\"]+)+/")

T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    device: str
    devices: Count
    cpu: str
    cores: Count
    versions: dict[str, str]
    commit: str | None = None
    """Of the checkout that ran, if it was one; `-dirty` marks uncommitted changes."""
    driver: str | None = None
    power_limit_w: float | None = None
    """The lowest among this process's cards."""
    distribution: str | None = None
    kernel: str | None = None
    toolkit: str | None = None
    """Such as `CUDA 13.0` or `ROCm 7.0.2`."""
    cudnn: str | None = None
    nccl: str | None = None
    """On an AMD card, RCCL's version."""
    mig: str | None = None
    """The slice, such as `3g.40gb`, or the mode of a divided AMD card. None for a whole card."""
    memory_mib: float | None = None

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def name(self) -> str:
        return (
            f"{self.cores} cores of {self.cpu}"
            if self.is_cpu
            else f"{self.devices} x {self.device}"
        )

    def facts(self) -> dict[str, str]:
        """By heading. Those that are not known are empty."""
        wheel = next((number for name, number in self.versions.items() if "cudnn" in name), None)
        release = (self.versions.get("resnet-jax"), self.commit and f"commit {self.commit}")
        facts = {
            "CPU": self.cpu,
            "Cores": self.cores,
            "Distribution": self.distribution,
            "Kernel": self.kernel,
            "GPU": "none" if self.is_cpu else self.name,
            "GPU memory": self.memory_mib and f"{self.memory_mib / 1024:.0f} GiB",
            "MIG slice": self.mig,
            "Power limit": self.power_limit_w and f"{self.power_limit_w:.0f} W",
            "Driver": self.driver,
            "Toolkit": self.toolkit,
            "cuDNN": self.cudnn or wheel,
            "NCCL": self.nccl,
            "Python": self.versions.get("python"),
            "JAX": self.versions.get("jax"),
            "PyTorch": self.versions.get("torch"),
            "resnet-jax": ", ".join(filter(None, release)),
        }
        return {name: str(value or "") for name, value in facts.items()}

    def __str__(self) -> str:
        facts = self.facts()
        parts = [self.name] if self.is_cpu else [self.name, f"{self.cores} cores of {self.cpu}"]
        shown = ("MIG slice", "Power limit", "Driver", "Toolkit", "cuDNN", "NCCL", "JAX", "PyTorch")
        return ", ".join([*parts, *(f"{name} {facts[name]}" for name in shown if facts[name])])


@dataclass(frozen=True, kw_only=True)
class Record:
    date: str
    machine: Machine
    format_version: int = FORMAT_VERSION


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def failure(message: str) -> dict[str, Any]:
    """A failed case's `status` and `message`: on one line, and without folders."""
    status = "out of memory" if lacks_memory(message) else "failed"
    return {"status": status, "message": _FOLDERS.sub("", " ".join(message.split()))}


def read_fields(path: Path) -> tuple[str | None, Any]:
    """A record's kind, or None for other JSON, and its fields, in which every number is finite."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file. Give a result's JSON file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than a result can be ({MAX_BYTES // 2**20} MiB).")
    try:  # from bytes, this takes a BOM and UTF-16 too
        fields = json.loads(data, parse_constant=_number, parse_float=_number, parse_int=_whole)
    except (ValueError, RecursionError) as error:
        reason = str(error)[:100] if data.strip() else "it is empty"
        raise InputError(f"{path} is damaged, or is not JSON ({reason}). Copy it again.") from None
    kind = fields.get("benchmark", fields.get("kind")) if isinstance(fields, dict) else None
    version = fields.get("format_version") if isinstance(kind, str) else None
    if type(version) is not int or version < 1:
        return None, fields
    refuse_newer(path, version, FORMAT_VERSION)
    return kind, fields


def convert(fields: Any, shape: type[T], path: Path) -> T:
    try:
        return msgspec.convert(fields, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, str(error)) from None


def damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged ({reason[:200]}). Copy it again, or measure again.")


def _number(text: str) -> float:
    value = float(text)
    if not math.isfinite(value) or abs(value) > _LARGEST:
        raise ValueError(f"{text[:20]} is out of range")
    return value


def _whole(text: str) -> int:
    _number(text)
    return int(text)
