"""Stopping a run whose loss stays NaN or infinite, without ever waiting for the device."""

from resnet_jax.errors import RunError
from resnet_jax.training.state import StepReport

PATIENCE_STEPS = 25
"""In fp16 a step that overflows is skipped, and a few of those in a row are normal."""


class DivergenceWatch:
    """Follows one step's report at a time, and reads it once the device has got that far."""

    def __init__(self) -> None:
        self.loss: float | None = None
        """The latest loss seen."""
        self._watched: tuple[int, StepReport] | None = None

    def observe(self, steps_done: int, report: StepReport) -> None:
        if self._watched is None:
            self._watched = steps_done, report
            for value in report:
                value.copy_to_host_async()
        elif self._watched[1].loss.is_ready():
            (steps_done, report), self._watched = self._watched, None
            self.loss = float(report.loss) or None  # zero before the first step
            if (streak := int(report.nonfinite_steps)) >= PATIENCE_STEPS:
                raise diverged(steps_done, streak)


def diverged(steps_done: int, nonfinite_steps: int) -> RunError:
    what = f"The weights are no longer finite at step {steps_done}."
    if nonfinite_steps:
        what = f"The loss has been NaN or infinite since step {steps_done - nonfinite_steps + 1}."
    return RunError(
        f"{what} Nothing of this epoch was saved, so any earlier checkpoint is as it was. "
        "Try a lower --lr or a longer optimizer.warmup_epochs, or bf16 in place of fp16."
    )
