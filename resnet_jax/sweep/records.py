"""What a sweep's folder holds, and reading it. Nothing here locks it or needs JAX."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from resnet_jax.errors import InputError, refuse_newer
from resnet_jax.storage.paths import SWEEP_PLAN

FORMAT_VERSION = 1
PLAN, RESULTS, PARTS, MEMBERS = SWEEP_PLAN, "results.csv", "parts", "members"
SCORES, ARRAYS, STRATEGIES = "scores.json", "arrays.safetensors", "strategies.json"
STATES = "state-*[0-9]"
"""In a part's folder: a checkpoint of one chunk of members on tables."""

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class PlannedMember:
    settings: dict[str, Any]
    """The seed, and whatever differs between the members."""
    data: str
    """A fingerprint."""
    columns: tuple[str, ...] = ()
    """Of a table: the inputs, and then the target."""
    custom_parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class SweepPlan:
    tables: bool
    shared: dict[str, Any]
    members: list[PlannedMember]
    job: str | None = None
    """The SLURM submission that wrote it."""
    format_version: int = FORMAT_VERSION

    def settings(self, number: int) -> dict[str, Any]:
        return self.shared | self.members[number].settings


@dataclass
class MemberHistory:
    """How far one member has come."""

    member: int
    best_epoch: int = 0
    ended: Literal["", "stopped early", "diverged"] = ""
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    """A value for each epoch, under the names of the columns of `training_log.csv`."""
    best_by: str = "top1"
    """A member on a table has no top-1, and goes by its loss."""

    @property
    def epochs(self) -> int:
        return len(self.curves.get("val_loss", ()))

    def is_over(self, planned_epochs: int) -> bool:
        return bool(self.ended) or self.epochs >= planned_epochs


@dataclass(frozen=True)
class Histories:
    scores: list[MemberHistory]
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class MemberCheckpoint:
    score: MemberHistory
    folder: Path
    row: int
    """Of the folder's arrays."""


@dataclass(frozen=True)
class Trial:
    """One way to run a group of image members, timed on synthetic batches."""

    strategy: str
    at_once: int
    images_per_second: float | None = None
    """Of all members together."""
    problem: str | None = None


@dataclass(frozen=True)
class Choice:
    members: list[int]
    chosen: Trial
    trials: list[Trial]


@dataclass(frozen=True)
class Choices:
    choices: list[Choice]
    format_version: int = FORMAT_VERSION


def is_sweep(workdir: Path) -> bool:
    """A plain run on a table is a sweep of one member."""
    return (workdir / PLAN).is_file()


def member_folder(workdir: Path, number: int) -> Path:
    """An image member's own work folder."""
    return workdir / MEMBERS / str(number)


def encode(record: Any) -> str:
    return msgspec.json.encode(record).decode()


def read_plan(workdir: Path) -> SweepPlan:
    try:
        return _decode(workdir / PLAN, SweepPlan)
    except OSError as error:
        raise InputError(f"Cannot read {workdir / PLAN}: {error.strerror}.") from None
    except msgspec.MsgspecError as error:
        raise InputError(f"{workdir / PLAN} is damaged: {error}.") from None


def read_choices(folders: Sequence[Path]) -> list[Choice]:
    found = []
    for folder in folders:
        with contextlib.suppress(OSError, msgspec.MsgspecError):  # they can be measured again
            found += _decode(folder / STRATEGIES, Choices).choices
    return found


def read_saved(workdir: Path) -> dict[int, MemberCheckpoint]:
    """Each member's furthest save, from whichever part made it. Garbled ones are passed over."""
    while True:
        found: dict[int, MemberCheckpoint] = {}
        folders = _saves(workdir)
        for folder in folders:
            with contextlib.suppress(FileNotFoundError, msgspec.MsgspecError):
                for row, score in enumerate(_decode(folder / SCORES, Histories).scores):
                    old = found[score.member].score if score.member in found else None
                    if not old or (score.epochs, score.ended) > (old.epochs, old.ended):
                        found[score.member] = MemberCheckpoint(score, folder, row)
        if _saves(workdir) == folders:  # or a running part has replaced one
            return found


def _saves(workdir: Path) -> list[Path]:
    return sorted([*workdir.glob(f"{PARTS}/*/{STATES}"), *workdir.glob(f"{MEMBERS}/*/")])


@dataclass(frozen=True)
class _Versioned:
    format_version: int


def _decode(path: Path, kind: type[_Record]) -> _Record:
    data = path.read_bytes()
    refuse_newer(path, msgspec.json.decode(data, type=_Versioned).format_version, FORMAT_VERSION)
    return msgspec.json.decode(data, type=kind)
