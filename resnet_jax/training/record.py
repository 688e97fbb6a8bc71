"""What a checkpoint knows beside its arrays."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from input_pipeline.depth import SIXTEEN_BITS, PixelRange
from input_pipeline.fingerprint import Seen
from input_pipeline.index import LabelKind
from input_pipeline.targets import TargetScale
from resnet_jax.config import Config, override, settings
from resnet_jax.training.history import CRITERIA, Epoch, best_epoch, should_stop_early

MEMORY_PLAN = "memory plan"
"""A key of `RunRecord.conditions`."""
_RENAMED = {"starved_seconds": "data_wait_seconds"}  # in format 3


@dataclass(frozen=True)
class RunRecord:
    """The default of each field after `history` is what a format without it means."""

    settings: Mapping[str, Any]
    classes: tuple[str, ...]
    train_images: int
    kernels: str
    history: tuple[Epoch, ...] = ()
    data: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints of both splits."""
    conditions: Mapping[str, str] = field(default_factory=dict)
    """What the last bits of a step depend on, beside the kernels: devices and versions."""
    train_seconds: float = 0.0
    """Of the epoch under way, like `data_wait_seconds`."""
    data_wait_seconds: float = 0.0
    patience_from: int = 0
    """The epoch at which an early-stopped run was extended."""
    step_offset: int = 0
    """The steps done, less the position in the data. Another batch size moves that position."""
    notes: tuple[str, ...] = ()
    """Every change that the run has been continued with."""
    pixel_range: PixelRange | None = SIXTEEN_BITS
    seen: Seen | None = None
    held_out: bool = False
    """Whether its validation images were taken out of the training split."""
    best_from: int = 0
    """The epochs that were scored on other validation images or labels, and do not compete."""
    task: LabelKind = "classes"
    target_scale: TargetScale | None = None
    """Of a regression, whose network gives standardised values."""
    best_by: str = "top1"
    """What the setting came to when the run began."""
    joins_identical: bool = False
    """See `Dataset.joins_identical`."""
    data_root: str | None = None
    """The absolute folder of its images, which a table's path does not tell."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "RunRecord":
        fields = {_RENAMED.get(name, name): value for name, value in fields.items()}
        tuples: dict[str, Any] = {
            "classes": tuple(fields["classes"]),
            "history": tuple(Epoch(**row) for row in fields["history"]),
            "notes": tuple(fields.get("notes", ())),
        }
        if fields.get("pixel_range"):
            tuples["pixel_range"] = tuple(fields["pixel_range"])
        if fields.get("seen"):
            tuples["seen"] = msgspec.convert(fields["seen"], Seen)
        if fields.get("target_scale"):
            tuples["target_scale"] = msgspec.convert(fields["target_scale"], TargetScale)
        return cls(**{**fields, **tuples})

    def config(self) -> Config:
        """The run's settings. One that is newer than the record had, in effect, its default."""
        known = settings(Config())
        return override(Config(), {k: v for k, v in self.settings.items() if k in known})

    @property
    def best(self) -> Epoch | None:
        return best_epoch(rows, self.best_by) if (rows := self.history[self.best_from :]) else None

    def describe(self, row: Epoch) -> str:
        """The figure that the best epoch is chosen by, as `top-1: 91.20%`."""
        return CRITERIA[self.best_by].describe(vars(row))

    def is_out_of_patience(self, config: Config) -> bool:
        rivals = self.history[self.best_from :]
        return should_stop_early(rivals, config.early_stopping, self.patience_from, self.best_by)

    def with_memory_plan(self, plan: str, step: int) -> "RunRecord":
        """With a note if the run had another, since that may add in another order."""
        before, notes = self.conditions.get(MEMORY_PLAN, "plain" if step else plan), self.notes
        if before != plan:
            change = f"{MEMORY_PLAN} {before} -> {plan}"
            notes += (f"Step {step}: The run is no longer bit-exact: {change}.",)
        conditions = {**self.conditions, MEMORY_PLAN: plan}
        return dataclasses.replace(self, conditions=conditions, notes=notes)

    @property
    def steps_per_epoch(self) -> int:
        return self.train_images // self.settings["batch_size"]

    @property
    def validated(self) -> bool:
        """Whether the latest finished epoch, if any, had a finite validation loss."""
        return not self.history or math.isfinite(self.history[-1].val_loss)

    def is_over(self, config: Config) -> bool:
        return len(self.history) >= config.epochs or (
            self.validated and self.is_out_of_patience(config)
        )
