"""Stopping a run whose loss stays NaN or infinite, without leaving the device idle."""

import math
from collections import deque
from collections.abc import Sequence

import jax
import numpy as np

from resnet_jax.errors import RunError
from resnet_jax.training.history import Epoch
from resnet_jax.training.state import StepReport, TrainState

PATIENCE_STEPS = 25
"""In fp16 a step that overflows is skipped, and a few of those in a row are normal."""


class Diverged(RunError):
    """A sweep marks that member, and goes on."""


class StepWatch:
    """Follows the device from behind: a step's report is read once it has arrived.

    The host waits only when it is more than `in_flight` reports ahead.
    """

    def __init__(self, in_flight: float = math.inf) -> None:
        self._in_flight = in_flight
        self.steps_done = 0
        """By the device, as far as is known. The host has dispatched more."""
        self.loss: float | None = None
        self._pending: deque[tuple[int, StepReport]] = deque()

    def observe(self, steps_done: int, report: StepReport) -> None:
        for value in report:
            value.copy_to_host_async()
        self._pending.append((steps_done, report))
        while len(self._pending) > self._in_flight:
            self.read_next()
        while self._pending and self._pending[0][1].loss.is_ready():
            self.read_next()

    def read_next(self) -> bool:
        """Read the oldest report, waiting for it if need be. False if there is none."""
        if not self._pending:
            return False
        self.steps_done, report = self._pending.popleft()
        self.loss = float(report.loss)
        if (streak := int(report.nonfinite_steps)) >= PATIENCE_STEPS:
            raise diverged(self.steps_done, streak)
        return True


def require_finite(on_host: TrainState) -> None:
    """An optimizer may hold an infinity on purpose, such as the best loss before any step."""
    finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(on_host.variables))
    if not finite or any(np.isnan(leaf).any() for leaf in jax.tree.leaves(on_host.opt_state)):
        raise diverged(int(on_host.step), int(on_host.latest.nonfinite_steps))


def diverged(steps_done: int, nonfinite_steps: int) -> RunError:
    if nonfinite_steps:
        first = steps_done - nonfinite_steps + 1
        return _error(f"The loss has been NaN or infinite since step {first}.")
    return _error(f"The weights are no longer finite at step {steps_done}.")


def require_validation(history: Sequence[Epoch], last_epoch: int) -> None:
    """Early in a run the running statistics lag, which can overflow fp16's validation loss once.

    Twice in a row, or at the end, is an error.
    """
    failed = [row for row in history[-2:] if not math.isfinite(row.val_loss)]
    if len(failed) == 2 or (failed and failed[-1].epoch == last_epoch):
        raise _error(f"The validation loss has been NaN or infinite since step {failed[0].step}.")


def _error(what: str) -> RunError:
    return Diverged(
        f"{what} Earlier checkpoints are as they were. With --fresh or --accept-changes, try a "
        "lower --lr, a longer optimizer.warmup_epochs, or bf16 in place of fp16."
    )
