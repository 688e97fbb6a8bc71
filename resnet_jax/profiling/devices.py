"""Where each device's time went, and the host's API calls."""

from dataclasses import dataclass

import numpy as np

from resnet_jax.profiling import idle, kinds
from resnet_jax.profiling.intervals import union
from resnet_jax.profiling.timeline import Events, Timeline

TOP_KERNELS = 40
SMALL_KERNEL_NS = 15_000
"""Too short to fill a large card: starting and draining take much of it."""
_NAME_LENGTH = 400


@dataclass(frozen=True)
class Total:
    name: str
    count: int
    total_ms: float
    longest_ms: float


@dataclass(frozen=True)
class KernelTotal(Total):
    kind: str


@dataclass(frozen=True)
class Device:
    """`kernel_span_ms` is `compute_ms` and all of `idle_ms`."""

    id: int
    name: str
    kernels: int
    kernel_sum_ms: float
    kernel_busy_ms: float
    """The union of the kernels' intervals."""
    kernel_span_ms: float
    """From the first kernel's start to the last one's end."""
    compute_ms: float
    """The union of all kernels but collectives."""
    kinds_ms: dict[str, float]
    """Sums of kernel time."""
    memcpy_ms: float
    """Copies and memsets that are not kernels."""
    idle_ms: dict[str, float]
    tensor_core_share: float
    """Of the kernels' sum, like the next two."""
    plain_fp32_share: float
    small_kernel_share: float
    median_kernel_us: float
    collective_overlap_share: float | None
    """Of the time in collectives, that in which another kernel ran too."""
    top_kernels: list[KernelTotal]
    own_kernel_share: float
    """Of the kernels' sum, that in our Hopper kernels."""

    @property
    def untraced_ms(self) -> float:
        """The span, less what the profiler is known to have added."""
        return max(self.kernel_span_ms - self.idle_ms[idle.PROFILER], 1e-9)

    @property
    def busy_share(self) -> float:
        return self.kernel_busy_ms / self.untraced_ms


def totals(timeline: Timeline, events: Events) -> list[Total]:
    """By name, the longest total first."""
    counts, sums = np.bincount(events.name), np.bincount(events.name, events.duration) / 1e6
    np.maximum.at(longest := np.zeros(len(counts)), events.name, events.duration / 1e6)
    return [
        Total(timeline.names[n], int(counts[n]), float(sums[n]), float(longest[n]))
        for n in np.argsort(-sums, kind="stable").tolist()
        if counts[n]
    ]


def kernel_kinds(timeline: Timeline) -> np.ndarray:
    """Each kernel's position in `KINDS`."""
    return timeline.classify(timeline.kernels, lambda name: kinds.KINDS.index(kinds.kind_of(name)))


def analyze_devices(
    timeline: Timeline, host: idle.Host, untraced_ms: float | None, since: float | None = None
) -> list[Device]:
    """`untraced_ms` is what the same steps take with no profiler, if that is known.

    Given `since`, the span begins then, and not with the first kernel.
    """
    all_kinds = kernel_kinds(timeline)
    on_tensor_cores = timeline.classify(timeline.kernels, kinds.uses_tensor_cores) == 1
    devices = []
    in_fp32 = timeline.classify(timeline.kernels, kinds.is_plain_fp32) == 1
    ours = timeline.classify(timeline.kernels, kinds.is_ours) == 1
    counted = timeline.kernels.start >= (since or 0)
    for number in np.unique(timeline.kernels.owner[counted]).tolist():
        own = counted & (timeline.kernels.owner == number)
        kernels, kind = timeline.kernels[own], all_kinds[own]
        copies = timeline.copies[timeline.copies.owner == number]
        is_collective = kind == kinds.KINDS.index(kinds.COLLECTIVE)
        collectives, others = kernels[is_collective], kernels[~is_collective]
        busy, compute, exchanging = (
            union((e.start, e.end)) for e in (kernels, others, collectives)
        )
        first = busy.start[0] if since is None else since
        last, duration = busy.end[-1], kernels.duration
        parts = host.explain(number, compute.gaps(first, last), collectives, copies)
        if untraced_ms is not None:
            _blame_the_profiler(parts, last - first - 1e6 * untraced_ms)
        total = max(float(duration.sum()), 1e-9)
        by_kind = np.bincount(kind, duration, len(kinds.KINDS)) / 1e6
        devices.append(
            Device(
                id=number,
                name=timeline.cards.get(number, "")[:_NAME_LENGTH],
                kernels=len(kernels),
                kernel_sum_ms=float(duration.sum()) / 1e6,
                kernel_busy_ms=busy.length / 1e6,
                kernel_span_ms=float(last - first) / 1e6,
                compute_ms=compute.length / 1e6,
                kinds_ms=dict(zip(kinds.KINDS, by_kind.tolist(), strict=True)),
                memcpy_ms=float(copies.duration.sum()) / 1e6,
                idle_ms={cause: float(part) / 1e6 for cause, part in parts.items()},
                tensor_core_share=float(duration[on_tensor_cores[own]].sum()) / total,
                plain_fp32_share=float(duration[in_fp32[own]].sum()) / total,
                small_kernel_share=float(duration[duration < SMALL_KERNEL_NS].sum()) / total,
                median_kernel_us=float(np.median(duration)) / 1e3,
                collective_overlap_share=(
                    compute.overlap(exchanging) / exchanging.length if exchanging.length else None
                ),
                top_kernels=list(map(_with_kind, totals(timeline, kernels)[:TOP_KERNELS])),
                own_kernel_share=float(duration[ours[own]].sum()) / total,
            )
        )
    return devices


def _with_kind(total: Total) -> KernelTotal:
    """The kind is that of the whole name, which is then cut."""
    figures = (total.count, total.total_ms, total.longest_ms)
    return KernelTotal(total.name[:_NAME_LENGTH], *figures, kinds.kind_of(total.name))


def _blame_the_profiler(parts: dict[str, float], excess: float) -> None:
    """Tracing makes each launch slower, so that is where the time that it added shows."""
    for cause in (idle.LAUNCH, idle.UNEXPLAINED):
        moved = min(parts[cause], max(excess - parts[idle.PROFILER], 0))
        parts[cause] -= moved
        parts[idle.PROFILER] += moved
