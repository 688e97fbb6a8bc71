"""A machine's measurements and checks, as a document."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from resnet_jax.hardware.nccl_search import MIN_GAIN, describe
from resnet_jax.hardware.record import Bandwidth, Hardware, Load, Measurements
from resnet_jax.report.document import COLOURS, Document, Figure, Point, Series, Table
from resnet_jax.text import format_bytes

_RATE, _SHARE, _SPREAD = ",.1f", ".0%", ".1%"


def hardware_document(record: Hardware) -> Document:
    machine, found = record.machine, record.measurements
    title = f"Hardware: {machine.devices} x {machine.device}"
    document = Document(title, [_verdict(record)], _facts(record), _points(record))
    _add_arithmetic(document, found)
    _add_memory(document, found)
    _add_collectives(document, found)
    _add_devices(document, found.devices)
    return document


def _verdict(record: Hardware) -> str:
    """A pass is said of named checks on named devices, and never of the machine."""
    counts = Counter(check.status for check in record.checks)
    tally = (
        f"Checks: {counts['fail']} failed, {counts['warn']} warned, {counts['pass']} passed, "
        f"{counts['not checked']} not checked."
    )
    if record.verdict != "pass":
        cause = next(
            (f"{check}. " for check in record.checks if check.status == record.verdict), ""
        )
        return f"{record.verdict.upper()}. {cause[:1].upper()}{cause[1:]}{tally}"
    passed, left = (
        ", ".join(name for names in _names(record, status).values() for name in names)
        for status in ("pass", "not checked")
    )
    if record.machine.is_cpu:
        return f"No GPU was checked. On the CPU, for {passed}: PASS. {tally}"
    gaps = f"Not checked: {left}. " if left else ""
    return f"On {record.machine.name}, for {passed}: PASS. {gaps}{tally}"


def _names(record: Hardware, status: str) -> dict[str, list[str]]:
    """Of the checks with that status, by reason. Those that passed need none."""
    devices: dict[tuple[str, str], list[str | None]] = defaultdict(list)
    for check in record.checks:
        if check.status == status:
            devices[check.reason if status != "pass" else "", check.name].append(check.device)
    names, count = defaultdict(list), len(record.measurements.devices)
    for (reason, name), some in devices.items():
        everywhere = some == [None] or len(some) == count
        names[reason].append(name if everywhere else f"{name} (on {len(some)} of {count})")
    return names


def _points(record: Hardware) -> list[Point]:
    points = []
    for status, title in (("fail", "Failed"), ("warn", "Warnings")):
        if lines := [str(check) for check in record.checks if check.status == status]:
            points.append(Point(title, lines))
    for status, title in (("not checked", "Not checked"), ("pass", "Passed")):
        if names := _names(record, status):
            lines = [", ".join(these) + (why and f": {why}") for why, these in names.items()]
            points.append(Point(title, lines))
    if record.nccl_settings:
        lines = [f"export {describe(record.nccl_settings)}"]
        lines.append("This is for large all-reduces. It needs NCCL 2.24 or later.")
        points.append(Point("The best NCCL settings", lines))
    elif record.nccl_settings is not None:
        line = f"Set nothing: no choice beats NCCL's own by {MIN_GAIN:.0%} and by the spread."
        points.append(Point("The best NCCL settings", [line]))
    return points


def _facts(record: Hardware) -> list[str]:
    facts = []
    if launch := record.measurements.launch:
        facts.append(
            f"A launch takes {launch.round_trip_us:,.1f} us if it is waited for, and "
            f"{launch.queued_us:,.1f} us in a queue."
        )
    facts.append(f"Machine: {record.machine}.")
    facts.append(f"It took {record.seconds:,.0f} s. A rate is that of the median round.")
    return facts


def _add_arithmetic(document: Document, found: Measurements) -> None:
    rows: list[tuple[Any, ...]] = []
    for p in found.products:
        name = p.precision
        if p.computed_as != name:
            name += f" (computed as {p.computed_as})"
        rows.append((name, p.size, *_beside(p.tflops, p.data_sheet_tflops), p.spread, p.error))
    digits = ",.1f" if any(one.tflops > 10 for one in found.products) else ".3f"
    rates = {"TFLOP/s": digits, "data sheet": _RATE, "share": _SHARE, "spread": _SPREAD}
    columns = {"precision": "", "size": ","} | rates | {"error": ".0e"}
    _add(document, Table("products", "Matmuls", columns, rows))

    rows = [
        (s.size, s.seconds, *_beside(s.tflops, s.data_sheet_tflops), s.spread, s.residual)
        for s in found.linpack
    ]
    best = max(found.linpack, key=lambda solve: solve.tflops, default=None)
    note = f"Rmax is {best.tflops:{digits}} TFLOP/s, at size {best.size:,}." if best else ""
    columns = {"size": ",", "seconds": ".3f"} | rates | {"residual": ".4f"}
    _add(document, Table("linpack", "Linpack", columns, rows, note))


def _add_memory(document: Document, found: Measurements) -> None:
    note = "Arrays that fit in a cache can beat the memory; the smallest are bound by launches."
    _add_by_size(document, "memory", "Memory bandwidth", found.memory, note)
    largest = [one for one in found.memory if one.bytes == found.memory[-1].bytes]
    rows = [
        (one.operation, *_beside(one.gb_per_second, one.data_sheet_gb_per_second), one.spread)
        for one in (*largest, *found.patterns)
    ]
    columns = {
        "access": "",
        "GB/s": _RATE,
        "data sheet": ",.0f",
        "share": _SHARE,
        "spread": _SPREAD,
    }
    title = (
        f"Memory by access pattern, in arrays of {format_bytes(largest[0].bytes)}"
        if largest
        else ""
    )
    _add(document, Table("patterns", title, columns, rows))
    peak = found.transfers[0].data_sheet_gb_per_second if found.transfers else None
    note = f"The data sheet gives {peak:,.0f} GB/s each way." if peak else ""
    _add_by_size(document, "transfers", "Host transfers", found.transfers, note)


def _add_by_size(
    document: Document, key: str, title: str, results: Sequence[Bandwidth], note: str
) -> None:
    if not results:
        return
    rates: dict[str, list[float]] = defaultdict(list)
    for one in results:
        rates[one.operation].append(one.gb_per_second)
    sizes = list(dict.fromkeys(one.bytes for one in results))
    columns = {"operation": ""} | {format_bytes(size): _RATE for size in sizes}
    rows = [(name, *values) for name, values in rates.items()]
    document.tables.append(Table(key, f"{title}, in GB/s by size", columns, rows, note))
    curves = {name: (sizes, values) for name, values in rates.items()}
    _add_figure(document, key, title, curves, results[-1].data_sheet_gb_per_second)


def _add_figure(
    document: Document,
    key: str,
    title: str,
    curves: dict[str, tuple[list[int], list[float]]],
    peak: float | None = None,
) -> None:
    series = [
        Series(name, "line", colour, [size / 2**20 for size in sizes], rates)
        for (name, (sizes, rates)), colour in zip(curves.items(), COLOURS, strict=False)
    ]
    if peak:
        series.append(
            Series("data sheet", "dashes", "#444444", series[0].x, [peak] * len(series[0].x))
        )
    document.figures.append(Figure(key, title, "MiB", "GB/s", series, logarithmic=True))


def _add_collectives(document: Document, found: Measurements) -> None:
    curves = {}
    for operation in dict.fromkeys(one.operation for one in found.collectives):
        own = [one for one in found.collectives if one.operation == operation]
        rows = [
            (
                format_bytes(c.bytes),
                c.latency_us,
                c.algorithm_gb_per_second,
                c.bus_gb_per_second,
                c.spread,
            )
            for c in own
        ]
        columns = {"message": "", "latency us": _RATE, "algorithm GB/s": ",.2f"}
        columns |= {"bus GB/s": ",.2f", "spread": _SPREAD}
        document.tables.append(Table(operation, operation.capitalize(), columns, rows))
        curves[operation] = ([c.bytes for c in own], [c.bus_gb_per_second for c in own])
    if curves:
        _add_figure(document, "collectives", "Bus bandwidth", curves)

    sizes = sorted({one.bytes for trial in found.nccl_search for one in trial.results})
    tried = []
    for trial in found.nccl_search:
        times = {one.bytes: one.latency_us for one in trial.results}
        bus = trial.results[-1].bus_gb_per_second if trial.results else None
        wrong = "wrong values" if any(one.wrong_values for one in trial.results) else None
        name = ", ".join(trial.settings.values()) or "NCCL's own"
        tried.append((name, *map(times.get, sizes), bus, trial.error or wrong))
    columns = {"choice": ""} | {f"{format_bytes(size)}, us": _RATE for size in sizes}
    columns |= {"bus GB/s": _RATE, "fault": ""}
    _add(document, Table("nccl", "All-reduce by NCCL's algorithm and protocol", columns, tried))


def _add_devices(document: Document, devices: Sequence[Load]) -> None:
    columns = {"process": "d", "device": "d", "TFLOP/s": ",.2f", "GB/s": ",.0f", "products": ","}
    columns |= {"wrong": ",", "most C": ".0f", "most W": ".0f", "least MHz": ",.0f"}
    rows = [
        (
            *(one.process, one.device, one.tflops, one.gb_per_second),
            *(one.products, one.wrong_products),
            *(one.reading.temperature_c, one.reading.power_w, one.reading.clock_mhz),
        )
        for one in sorted(devices, key=lambda one: one.tflops or 0)
    ]
    _add(document, Table("devices", "Each device under load, slowest first", columns, rows))


def _add(document: Document, table: Table) -> None:
    if table.rows:
        document.tables.append(table)


def _beside(rate: float, peak: float | None) -> tuple[float, float | None, float | None]:
    return rate, peak, rate / peak if peak else None
