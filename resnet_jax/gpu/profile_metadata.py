"""`profile.json`: what we know of a run that we traced, and its trace does not say."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from resnet_jax.errors import InputError, refuse_newer
from resnet_jax.gpu.sensors import Usage
from resnet_jax.storage import paths

FILE = "profile.json"
FORMAT_VERSION = 1
_MAX_BYTES = 2**26


@dataclass(frozen=True)
class Operation:
    """One instruction of the compiled step. Both counts are estimates from its shapes."""

    layer: str
    phase: str
    flops: float
    bytes: float


@dataclass(frozen=True)
class ProfileMetadata:
    implementation: str
    trace: str
    """Relative to this file, like `layer_trace`."""
    settings: dict[str, Any]
    machine: dict[str, Any] = field(default_factory=dict)
    step_ms: float | None = None
    """With no profiler running, like `waiting_share` and `usage`."""
    traced_step_ms: float | None = None
    waiting_share: float | None = None
    usage: Usage = Usage()
    workers: int | None = None
    effective_precision: str = ""
    flops_per_image: float | None = None
    layer_trace: str | None = None
    """Of a few steps without CUDA graphs, inside which a kernel does not name its operation."""
    operations: dict[str, Operation] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    def save(self, folder: Path) -> None:
        paths.write_text(folder / FILE, msgspec.json.encode(self).decode())


def read_metadata(path: Path) -> ProfileMetadata:
    try:
        with path.open("rb") as file:
            fields = msgspec.json.decode(file.read(_MAX_BYTES), type=dict[str, Any])
        refuse_newer(path, fields["format_version"], FORMAT_VERSION)
        facts = msgspec.convert(fields, ProfileMetadata)
        counts = [
            facts.settings.get(key, 1)
            for key in ("batch_size", "optimizer.accumulate", "data.workers")
        ]
        msgspec.convert([*counts, facts.machine.get("devices", 1)], list[int])
        return facts
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RecursionError,
        msgspec.MsgspecError,
    ) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Move it away to go on without it."
        ) from None
