"""Choosing the cheapest way to run a step that fits in memory, by the compiler's own analysis.

No plan changes the mathematics. Each that is tried costs a compilation, and the plain one is first.
"""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from resnet_jax.config import Config
from resnet_jax.errors import RunError
from resnet_jax.models.registry import count_blocks
from resnet_jax.models.remat import Remat
from resnet_jax.networks import NETWORKS
from resnet_jax.text import format_bytes

_RECOMPUTED_SHARES = (0.25, 0.5, 0.75, 1.0)
_MOST_MICROBATCHES_ON_CPU = 16  # where each is compiled anew

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryPlan:
    microbatches: int = 1
    """Within each of those that `optimizer.accumulate` asks for."""
    remat: Remat = Remat()

    def __str__(self) -> str:
        blocks, measures = self.remat.blocks, []
        if self.microbatches > 1:
            measures.append(f"{self.microbatches} microbatches")
        if blocks:
            measures.append(
                f"the first {blocks} blocks recomputed" if blocks > 1 else "activations recomputed"
            )
        if self.remat.offload:
            measures.append("their inputs offloaded to the host")
        return ", ".join(measures) or "plain"


class MemoryEstimate(NamedTuple):
    """Bytes on each device. `scratch` is infinite if the compiler itself ran out of memory."""

    state: float
    inputs: float
    scratch: float

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True)
class MemoryUse:
    plan: MemoryPlan
    needed_bytes: int
    limit_bytes: int | None

    def __str__(self) -> str:
        limit = f" of the {_amount(self.limit_bytes)} allowed" if self.limit_bytes else ""
        saving = "" if self.plan == MemoryPlan() else f", with {self.plan}"
        return f"a step needs {_amount(self.needed_bytes)}{limit}{saving}"


Measure = Callable[[Config, MemoryPlan], MemoryEstimate]


def choose_plan(
    config: Config, platform: str, devices: int, limit: int | None, measure: Measure
) -> MemoryUse:
    """The first plan that fits, which is also the last that was measured.

    If there is none, the `RunError` names a batch that was measured to fit.
    """
    plans_for = partial(_plans, platform=platform, devices=devices)
    plans, tried = plans_for(config), None
    for plan in plans:
        if limit and tried and plan != plans[-1] and _at_best(plan, *tried) > limit:
            continue
        need = measure(config, plan)
        if need.total <= (limit or math.inf) and math.isfinite(need.total):
            return MemoryUse(plan, int(need.total), limit)
        tried = plan, need
        if limit and need.state >= limit:
            break
        log.info(f"Too large ({plan}): {_amount(need.total)}.")

    allowed = f"the {_amount(limit)} allowed" if limit else "there is"
    message = (
        f"Out of memory for {config.model.name} at batch {config.batch_size}, "
        f"{config.data.image_size} px, {config.precision}: "
    )
    if limit and need.state >= limit:
        raise RunError(
            f"{message}its state alone needs {_amount(need.state)}, more than {allowed}. "
            "No batch would fit."
        )
    message += f"the last plan tried ({plan}) needs {_amount(need.total)}, more than {allowed}. "
    batch = _batch_that_fits(
        config, devices, limit or math.inf, need, lambda c: measure(c, plans_for(c)[-1])
    )
    raise RunError(
        message + (f"--batch-size {batch} would fit." if batch else "No batch would fit.")
    )


def first_plan(config: Config, platform: str, devices: int) -> MemoryPlan:
    return _plans(config, platform, devices)[0]


def _plans(config: Config, platform: str, devices: int) -> list[MemoryPlan]:
    """From the cheapest to the leanest."""
    blocks, choice = count_blocks(config.model.name), config.memory.plan
    if choice != "auto":
        return [MemoryPlan(1, Remat(0 if choice == "plain" else blocks, choice == "offload"))]
    rows = config.batch_size // (devices * config.optimizer.accumulate)
    most = _MOST_MICROBATCHES_ON_CPU if platform == "cpu" else rows
    if NETWORKS[config.model.name].batch_norm:  # its statistics would be those of each microbatch
        most = 1
    plans = [MemoryPlan(count) for count in range(1, most + 1) if rows % count == 0]
    counts = sorted({math.ceil(share * blocks) for share in _RECOMPUTED_SHARES})
    recomputes = [Remat(count) for count in counts]
    if platform != "cpu" and not config.model.build:
        recomputes.append(Remat(blocks, offload=True))
    return plans + [MemoryPlan(plans[-1].microbatches, recompute) for recompute in recomputes]


def _at_best(plan: MemoryPlan, tried: MemoryPlan, need: MemoryEstimate) -> float:
    """A bound on what `plan` needs, from another's need, that spares hopeless compilations."""
    comparable = plan.remat == tried.remat and math.isfinite(need.scratch)
    return (
        need.state
        + need.inputs
        + (need.scratch * tried.microbatches / plan.microbatches if comparable else 0)
    )


def _batch_that_fits(
    config: Config,
    devices: int,
    limit: float,
    need: MemoryEstimate,
    leanest: Callable[[Config], MemoryEstimate],
) -> int | None:
    unit = devices * config.optimizer.accumulate
    units, caution = config.batch_size // unit, 1.0
    while units > 1:
        # Part of the scratch memory does not shrink with the batch, so each miss aims lower.
        share = (limit - need.state) / (need.total - need.state)
        units = max(1, int(units * caution * share) if math.isfinite(need.total) else units // 2)
        units -= units % 8 if units > 32 else 0
        smaller, caution = dataclasses.replace(config, batch_size=units * unit), 0.8 * caution
        need = leanest(smaller)
        if need.total <= limit and math.isfinite(need.total):
            return smaller.batch_size
    return None


def _amount(size: float) -> str:
    if not math.isfinite(size):
        return "too much even to compile"
    return format_bytes(size)
