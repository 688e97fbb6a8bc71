"""What `hardware` checks a machine by. `compare` holds its records to the same rules."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "warn", "fail", "not checked"]

# A product's relative error: several times what rounding gives.
_TOLERANCES = {"fp64": 1e-12, "fp32": 5e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    reason: str
    device: str | None = None

    def __str__(self) -> str:
        return f"{self.name}{f', {self.device}' if self.device else ''}: {self.reason}"


def product_is_right(precision: str, error: float | None) -> bool:
    """`error` is None if it was not finite."""
    return error is not None and error <= _TOLERANCES.get(precision, 0)
