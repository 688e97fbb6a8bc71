"""Time by layer in a run of ours, and how near each layer comes to the card's ceilings."""

import logging
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from resnet_jax.gpu.cards import Card, Ceilings, ceilings
from resnet_jax.gpu.profile_metadata import ProfileMetadata
from resnet_jax.profiling.devices import totals
from resnet_jax.profiling.timeline import Timeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayerTime:
    """For one step on one device. All but the time are estimates, from the shapes."""

    layer: str
    phase: str
    ms: float
    flops: float
    bytes: float
    flops_per_second: float
    bytes_per_second: float
    bound_by: str | None
    """`memory` or `compute`: the ceiling that allows less. None on an unknown card."""
    share_of_ceiling: float | None


@dataclass(frozen=True)
class LayerTimes:
    rows: list[LayerTime]
    phases_ms: dict[str, float]
    attributed_share: float
    """Of the kernels' time."""
    ceilings: Ceilings | None
    model_flops_utilisation: float | None
    """The network's own arithmetic, in the untraced step's time, against the maker's peak."""
    data_sheet: Ceilings | None = None
    measured: bool = False
    """Whether `ceilings` are those that `hardware` measured, in place of the data sheet's."""

    def by_stage(self) -> dict[str, tuple[float, float]]:
        """The milliseconds and bytes of each outermost part of the network, the slowest first."""
        sums: dict[str, tuple[float, float]] = {}
        for row in self.rows:
            ms, size = sums.get(stage := row.layer.partition("/")[0], (0, 0))
            sums[stage] = (ms + row.ms, size + row.bytes)
        return dict(sorted(sums.items(), key=lambda item: -item[1][0]))


def analyze_layers(
    timeline: Timeline, metadata: ProfileMetadata, measured: Card | None = None
) -> LayerTimes:
    """`timeline` was read by operation."""
    devices = max(int(metadata.machine.get("devices", 1)), 1)
    runs = max(timeline.steps, 1) * devices
    microbatches = int(
        metadata.settings.get("parts", metadata.settings.get("optimizer.accumulate", 1))
    )
    sheet = ceilings(str(metadata.machine.get("device")), metadata.effective_precision)
    own = _measured_ceilings(measured, metadata) if measured else None
    peak = own or sheet
    work = totals(timeline, timeline.kernels)
    if not work:  # on a CPU
        work = [t for t in totals(timeline, timeline.ranges) if t.name in metadata.operations]

    sums: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(3))
    phases: dict[str, float] = defaultdict(float)
    for total in work:
        if operation := metadata.operations.get(total.name):
            # An operation may launch several kernels, and in a loop it runs once a microbatch.
            in_loop = (
                operation.phase in ("forward", "backward") and total.count >= microbatches * runs
            )
            repeats = microbatches if in_loop else 1
            counts = (total.total_ms / runs, repeats * operation.flops, repeats * operation.bytes)
            sums[operation.layer, operation.phase] += counts
            phases[operation.phase] += counts[0]
    rows = [_layer(*key, *values.tolist(), peak=peak) for key, values in sums.items() if values[0]]

    utilisation = None
    if sheet and metadata.flops_per_image and metadata.step_ms:
        flops = metadata.flops_per_image * metadata.settings.get("batch_size", 0) / devices
        utilisation = flops / (metadata.step_ms / 1000) / sheet.flops_per_second
    share = runs * sum(phases.values()) / max(sum(total.total_ms for total in work), 1e-9)
    rows.sort(key=lambda row: -row.ms)
    return LayerTimes(rows, dict(phases), share, peak, utilisation, sheet, own is not None)


def _measured_ceilings(measured: Card, metadata: ProfileMetadata) -> Ceilings | None:
    device, precision = metadata.machine.get("device"), metadata.effective_precision
    found = measured.ceilings(precision) if measured.name == device else None
    if not found:
        log.warning(
            f"--ceilings is not used: the trace is of {device} in {precision}, and the record of "
            f"{measured.name} in {', '.join(measured.tflops)}."
        )
    return found


def _layer(
    layer: str, phase: str, ms: float, flops: float, size: float, *, peak: Ceilings | None
) -> LayerTime:
    rates, bound_by, share = (1000 * flops / ms, 1000 * size / ms), None, None
    if peak:
        share, bound_by = max(
            (rates[0] / peak.flops_per_second, "compute"),
            (rates[1] / peak.bytes_per_second, "memory"),
        )
    return LayerTime(layer, phase, ms, flops, size, *rates, bound_by, share)
