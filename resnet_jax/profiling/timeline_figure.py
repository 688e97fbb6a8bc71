"""A timeline as a figure of bounded size."""

from collections.abc import Iterator

import numpy as np

from resnet_jax.profiling import idle, kinds
from resnet_jax.profiling.devices import kernel_kinds
from resnet_jax.profiling.intervals import union
from resnet_jax.profiling.timeline import STEP, Events, Timeline
from resnet_jax.report.document import COLOURS, Figure, Series
from resnet_jax.text import printable

MOST_SPANS = 40_000
_MOST_STREAMS = 12
_MOST_LABELS = 1000
_LABEL_LENGTH = 100
_HOST, _HOST_COLOUR = "host", "#b8c0c8"

_Group = tuple[str, str, Events]
"""A row, a series, and the events that they share."""


def timeline_figure(timeline: Timeline) -> Figure:
    groups = [group for group in (*_on_devices(timeline), *_on_the_host(timeline)) if len(group[2])]
    rows = list(dict.fromkeys(row for row, _, _ in groups))
    labels, merged = {"several, drawn as one": 0, "(not named here)": 1}, False
    columns: dict[str, list[list[float]]] = {}
    allowances = _share_out([len(events) for _, _, events in groups], MOST_SPANS)
    for (row, name, events), allowance in zip(groups, allowances, strict=True):
        if len(events) <= allowance:
            start, end = events.start, events.end
            shown = timeline.classify(events, lambda name: _label(name, labels)).tolist()
        else:
            start, end = _merge(events, allowance)
            shown, merged = [0] * len(start), True
        x, x_end = (np.round(times / 1e6, 4).tolist() for times in (start, end))
        parts = (x, [rows.index(row)] * len(x), x_end, shown)
        for column, values in zip(columns.setdefault(name, [[], [], [], []]), parts, strict=True):
            column.extend(values)
    colours = dict(zip(kinds.KINDS, COLOURS, strict=False)) | {_HOST: _HOST_COLOUR}
    series = [Series(name, "spans", colours[name], *parts) for name, parts in columns.items()]  # type: ignore[arg-type]
    note = "Drag to zoom, and double-click to go back."
    if merged:
        note += " The trace is long, so close events are drawn as one; the tables count each."
    return Figure("timeline", "Timeline", "ms", "", series, rows, list(labels), note=note)


def _on_devices(timeline: Timeline) -> Iterator[_Group]:
    kernels, copies, kind = timeline.kernels, timeline.copies, kernel_kinds(timeline)
    lanes = np.concatenate([kernels.lane, copies.lane])
    owners = np.concatenate([kernels.owner, copies.owner])
    busy = np.bincount(lanes, np.concatenate([kernels.duration, copies.duration]) + 1)
    chosen = [lane for lane in np.argsort(-busy)[:_MOST_STREAMS].tolist() if busy[lane]]
    for device, lane in sorted((int(owners[np.argmax(lanes == lane)]), lane) for lane in chosen):
        row = f"GPU {device}, {printable(timeline.lanes[lane][:30])}"
        for number, name in enumerate(kinds.KINDS):
            yield row, name, kernels[(kernels.lane == lane) & (kind == number)]
        yield row, kinds.COPY, copies[copies.lane == lane]


def _on_the_host(timeline: Timeline) -> Iterator[_Group]:
    calls, ranges = timeline.calls, timeline.ranges
    is_step = timeline.classify(ranges, STEP.__eq__) == 1
    yield "host: steps", _HOST, ranges[is_step]
    if not len(timeline.kernels):
        yield "host: other", _HOST, ranges[~is_step]
    host = idle.Host(timeline)
    for cause in idle.CAUSES[: idle.CAUSES.index(idle.LAUNCH)]:
        for events in host.events(cause, None):
            yield f"host: {cause}", _HOST, events
    yield "host: API calls", _HOST, calls


def _share_out(sizes: list[int], total: int) -> list[int]:
    """Small groups get all that they need, and large ones share the rest."""
    allowances = [0] * len(sizes)
    for place, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        allowances[index] = min(sizes[index], total // (len(sizes) - place))
        total -= allowances[index]
    return allowances


def _merge(events: Events, allowance: int) -> tuple[np.ndarray, np.ndarray]:
    """Close the shortest gaps, until few enough spans are left."""
    spans = union((events.start, events.end))
    gaps = spans.start[1:] - spans.end[:-1]
    among_equals = np.arange(len(gaps)) * 0.618 % 1  # spreads the choice along the trace
    kept = np.sort(np.lexsort((among_equals, -gaps))[: allowance - 1])
    return spans.start[np.append(0, kept + 1)], spans.end[np.append(kept, -1)]


def _label(name: str, labels: dict[str, int]) -> int:
    name = printable(name[:_LABEL_LENGTH])
    return (
        labels.setdefault(name, len(labels)) if len(labels) < _MOST_LABELS else labels.get(name, 1)
    )
