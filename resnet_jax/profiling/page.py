"""An analysis, and its comparison with another, as a document."""

import math
from pathlib import Path

from resnet_jax.baselines.workload import OURS
from resnet_jax.profiling import idle, kinds, remedies
from resnet_jax.profiling.analysis import Analysis
from resnet_jax.profiling.comparison import TraceComparison, names
from resnet_jax.profiling.devices import Device
from resnet_jax.profiling.layers import LayerTimes
from resnet_jax.report.document import COLOURS, Document, Figure, Point, Series, Table
from resnet_jax.text import first_few

_MS, _SHARE = ",.3f", ".1%"
_MOST_DEVICES = 16
_MOST_FILES = 4


def analysis_document(analysis: Analysis, comparison: TraceComparison | None = None) -> Document:
    points = [
        Point(
            f"{number}. {finding.title} (could save {'about' if finding.estimated else 'up to'} "
            f"{finding.saves_share:.0%})",
            [f"Evidence: {finding.evidence}", f"Remedy: {finding.remedy}"],
        )
        for number, finding in enumerate(analysis.findings, start=1)
    ]
    verdicts, facts = [analysis.verdict], _facts(analysis)
    if comparison:
        verdicts.insert(0, comparison.verdict)
        for name, one in zip(
            names(analysis, comparison.against), (analysis, comparison.against), strict=True
        ):
            facts.append(f"{name} is {one.trace}")
        other = names(analysis, comparison.against)[1]
        facts += [f"In {other}: {line}" for line in _omissions(comparison.against)]
        facts.append(f"The rest is about {names(analysis, comparison.against)[0]}.")
    document = Document(
        f"Where the time goes: {Path(analysis.trace).name}", verdicts, facts, points
    )
    if comparison and comparison.parts:
        _add_comparison(document, comparison, names(analysis, comparison.against))
    if analysis.ranks:
        document.tables.append(_ranks(analysis))
    if device := analysis.main_device:
        _add_devices(document, analysis.devices[:_MOST_DEVICES], device)
    if analysis.layers:
        document.tables.append(_stages(analysis.layers))
        _add_layers(document, analysis.layers)
    if analysis.api_calls:
        rows = [(c.name, c.count, c.total_ms, c.longest_ms) for c in analysis.api_calls]
        columns = {"call": "", "count": ",", "total ms": _MS, "longest ms": _MS}
        document.tables.append(Table("api-calls", "The host's API calls", columns, rows))
    return document


def _facts(analysis: Analysis) -> list[str]:
    facts = [f"Source: {analysis.trace} ({analysis.format}). Steps marked: {analysis.steps:,}."]
    facts += _omissions(analysis)
    if (run := analysis.run) and run.step_ms and run.traced_step_ms:
        rate = 1000 * run.settings.get("batch_size", 0) / run.step_ms
        facts.append(
            f"A step takes {run.step_ms:,.2f} ms ({rate:,.0f} images/s) with no profiler, and "
            f"{run.traced_step_ms:,.2f} ms traced: an overhead of "
            f"{run.traced_step_ms / run.step_ms - 1:z.0%}. {remedies.cite(run.usage)}".strip()
        )
    if (device := analysis.main_device) and device.own_kernel_share:
        facts.append(f"Our Hopper kernels take {device.own_kernel_share:.0%} of the kernel time.")
    if layers := analysis.layers:
        phases = ", ".join(f"{phase} {ms:,.2f} ms" for phase, ms in layers.phases_ms.items())
        facts.append(f"A step's work: {phases}.")
        if layers.data_sheet and layers.model_flops_utilisation:
            facts[-1] += (
                f" Model FLOP utilisation is {layers.model_flops_utilisation:.1%} of the maker's "
                f"{layers.data_sheet.flops_per_second / 1e12:,.0f} TFLOP/s."
            )
        if layers.ceilings and layers.measured:
            facts[-1] += (
                f" The ceilings are measured: {layers.ceilings.flops_per_second / 1e12:,.4g} "
                f"TFLOP/s and {layers.ceilings.bytes_per_second / 1e9:,.0f} GB/s."
            )
        elif not layers.ceilings:
            facts[-1] += (
                " This device's peak rates are not known, so there is no roofline. To measure "
                "them, run resnet-jax hardware --out FILE, and give that as --ceilings."
            )
    elif run and run.implementation == OURS:
        facts.append("Times by layer and a roofline need profile, on images and without --nsys.")
    return facts


def _omissions(analysis: Analysis) -> list[str]:
    lines = [
        f"{count:,} {'event is' if count == 1 else 'events are'} left out, for {reason}."
        for reason, count in analysis.left_out.items()
    ]
    if files := [Path(path).name for path in analysis.other_traces]:
        counted = "1 other trace is" if len(files) == 1 else f"{len(files):,} other traces are"
        lines.append(
            f"{counted} left out, as older, of another run or unreadable: "
            f"{first_few(files, _MOST_FILES, ', ')}."
        )
    return lines


def _ranks(analysis: Analysis) -> Table:
    rows: list[tuple[object, ...]] = []
    for rank in sorted(analysis.ranks, key=lambda r: (r.trace != analysis.trace, -r.own_ms)):
        if d := rank.device:
            rows.append((rank.name, d.kernels, d.kernel_span_ms, rank.own_ms, d.busy_share))
        else:
            rows.append((rank.name, 0, None, None, None))
    columns = {"rank": "", "kernels": ",", "span ms": _MS, "own ms": _MS, "busy": _SHARE}
    note = "Own time is the span, less waiting in collectives. The rest is about the first row."
    return Table("ranks", "Ranks, the slowest first", columns, rows, note)


def _add_comparison(document: Document, comparison: TraceComparison, both: tuple[str, str]) -> None:
    unit, parts = "ms a step" if comparison.per_step else "ms", comparison.parts
    rows = [(p.where, p.name, p.a_ms, p.b_ms, p.difference_ms) for p in parts]
    columns = {"in": "", "part": "", both[0]: _MS, both[1]: _MS, "difference": "+,.3f"}
    document.tables.append(Table("comparison", f"The difference, in {unit}", columns, rows))
    series = [
        Series(name, "bars", COLOURS[side], [row[2 + side] for row in rows], list(range(len(rows))))
        for side, name in enumerate(both)
    ]
    labels = [f"{part.where}: {part.name}" for part in parts]
    document.figures.append(Figure("comparison", "The difference", unit, "", series, labels))


def _add_devices(document: Document, devices: list[Device], main: Device) -> None:
    columns = {"GPU": "", "kernels": ",", "sum ms": _MS, "busy ms": _MS, "span ms": _MS}
    rows = [
        (
            f"{d.id} {d.name}".strip(),
            d.kernels,
            d.kernel_sum_ms,
            d.kernel_busy_ms,
            d.kernel_span_ms,
            d.tensor_core_share,
        )
        for d in devices
    ]
    document.tables.append(Table("devices", "Devices", columns | {"tensor cores": _SHARE}, rows))

    work = {kind: [d.kinds_ms[kind] for d in devices] for kind in kinds.KINDS}
    gaps = {cause: [d.idle_ms[cause] for d in devices] for cause in idle.CAUSES}
    work, gaps = ({k: ms for k, ms in group.items() if any(ms)} for group in (work, gaps))
    columns = {f"GPU {device.id}, ms": _MS for device in devices}
    rows_of = [(name, *ms) for name, ms in work.items()]
    rows_of.append(("(memcpy and memset, not kernels)", *(device.memcpy_ms for device in devices)))
    document.tables.append(Table("kinds", "Kernel time by kind", {"kind": ""} | columns, rows_of))
    rows_of = [("computing", *(device.compute_ms for device in devices))]
    rows_of += [(name, *gaps[name]) for name in sorted(gaps, key=lambda name: -sum(gaps[name]))]
    title = "The span: computing, and idle time by cause"
    document.tables.append(Table("idle", title, {"part": ""} | columns, rows_of))

    bars = {f"kernels: {k}": ms for k, ms in work.items()} | {
        f"idle: {k}": ms for k, ms in gaps.items()
    }
    series = [
        Series(
            f"GPU {d.id}", "bars", colour, [ms[n] for ms in bars.values()], list(range(len(bars)))
        )
        for n, (d, colour) in enumerate(zip(devices, COLOURS, strict=False))
    ]
    document.figures.append(Figure("breakdown", "Time breakdown", "ms", "", series, list(bars)))

    top = [(k.name, k.kind, k.count, k.total_ms) for k in main.top_kernels]
    columns = {"kernel": "", "kind": "", "count": ",", "total ms": _MS}
    document.tables.append(Table("kernels", f"Top kernels of GPU {main.id}", columns, top))


def _stages(layers: LayerTimes) -> Table:
    peak = layers.ceilings and layers.ceilings.bytes_per_second
    rows = [
        (stage, ms, size / 1e9, 1000 * size / ms / peak if peak else None)
        for stage, (ms, size) in layers.by_stage().items()
    ]
    columns = {"stage": "", "ms": _MS, "GB moved*": ",.2f", "of bandwidth*": ".0%"}
    return Table("stages", "Time by stage, in one step", columns, rows)


def _add_layers(document: Document, layers: LayerTimes) -> None:
    columns = {"layer": "", "phase": "", "ms": _MS, "TFLOP/s*": ",.1f", "GB/s*": ",.0f"}
    columns |= {"bound by*": "", "of ceiling*": ".0%"}
    rows = [
        (
            *(row.layer, row.phase, row.ms),
            *(row.flops_per_second / 1e12, row.bytes_per_second / 1e9),
            *(row.bound_by, row.share_of_ceiling),
        )
        for row in layers.rows
    ]
    note = "* Estimated from each operation's shapes; a cache can lift a rate past the ceiling."
    if layers.ceilings:
        note = f"These hold {layers.attributed_share:.1%} of the kernel time. {note}"
    document.tables.append(Table("layers", "Time by layer, in one step", columns, rows, note))

    shown = [row for row in layers.rows if row.flops and row.bytes]
    if not (layers.ceilings and shown):
        return
    intensity = [row.flops / row.bytes for row in shown]
    peak, bandwidth = layers.ceilings.flops_per_second, layers.ceilings.bytes_per_second
    x = [
        min(*intensity, peak / bandwidth) / 2,
        peak / bandwidth,
        2 * max(*intensity, peak / bandwidth),
    ]
    roof = [min(peak, bandwidth * value) / 1e12 for value in x]
    name = "the measured ceilings" if layers.measured else "the card's ceilings"
    series = [Series(name, "line", "#444444", x, roof)]
    for phase, colour in zip(("forward", "backward"), COLOURS, strict=False):
        own = [n for n, row in enumerate(shown) if row.phase == phase]
        rates = [shown[n].flops_per_second / 1e12 for n in own]
        series.append(
            Series(phase, "points", colour, [intensity[n] for n in own], rates, labels=own)
        )
    note = (
        f"Under {math.ceil(peak / bandwidth)} FLOP a byte, a layer is bound by memory. Norms "
        "and the optimizer have no matmuls, so they are in the table alone."
    )
    labels = [f"{row.layer}, {row.ms:.3f} ms" for row in shown]
    titles = ("Roofline", "FLOP a byte (estimated)", "TFLOP/s (estimated)")
    document.figures.append(Figure("roofline", *titles, series, (), labels, True, note))
