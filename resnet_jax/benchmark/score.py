"""One figure of any result, in the form in which `compare` takes it."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from resnet_jax.benchmark.faults import Status

# What a file's numbers may be.
Rate = Annotated[float, Meta(gt=1e-12)]
Spread = Annotated[float, Meta(ge=0)]
Count = Annotated[int, Meta(gt=0)]

IMAGES = "images/s"


@dataclass(frozen=True)
class Score:
    task: str
    """What is done, however fast: `train resnet50, 224 px`."""
    setup: str
    """What a user may choose in order to do it faster: `bf16, batch 256`."""
    implementation: str
    rate: float | None
    """In `unit`. With `lower_is_better` it is a time."""
    spread: float | None = 0.0
    """None if the record has none."""
    unit: str = IMAGES
    status: Status = "ok"
    kernels: str = ""
    effective_precision: str = ""
    lower_is_better: bool = False

    @property
    def key(self) -> tuple[str, str, str]:
        return self.task, self.setup, self.implementation

    @property
    def speed(self) -> float:
        """Higher is better, whatever the unit. Zero without a rate."""
        return 1 / self.rate if self.rate and self.lower_is_better else self.rate or 0.0
