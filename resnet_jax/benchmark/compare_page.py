"""A comparison as tables and charts."""

import statistics
from collections.abc import Sequence
from typing import Any

from resnet_jax.bench_record import unfinished
from resnet_jax.benchmark.compare import Comparison, Entry, Row
from resnet_jax.benchmark.scores import IMAGES, Score
from resnet_jax.report.document import COLOURS, Document, Figure, Point, Series, Table

_RATIO = {"Ratio": ".2f", "Noise": ""}
_NOTE = (
    "A ratio is to the first line of its group, and above 1 is faster. "
    "~ marks a difference within the larger spread."
)
_MOST_BARS = 200


def comparison_document(comparison: Comparison) -> Document:
    names = [source.name for source in comparison.sources]
    rate = {"Rate": _format(comparison), "Unit": "", "Spread": ".1%"}
    tables = [
        _machines(comparison),
        Table(
            "same-code",
            "Same code",
            {"Task": "", "Setup": "", "File": "", **rate, **_RATIO},
            [_line(entry) for row in comparison.same_code for entry in row],
            f"The same work, implementation, kernels and effective precision. {_NOTE}",
        ),
        Table(
            "best",
            "Each file's best",
            {"Task": "", "Setup": "", "File": "", **rate, **_RATIO},
            [_line(entry) for row in comparison.best for entry in row],
            f"The fastest precision, batch, devices and implementation in each file. {_NOTE}",
        ),
        Table(
            "unmatched",
            "Without a counterpart" if len(names) > 1 else "All results",
            {"Task": "", "Setup": "", "File": "", **rate, "Kernels": "", "Status": ""},
            [
                [*_line(e)[:-2], e.score.kernels, None if e.score.rate else e.score.status]
                for e in comparison.unmatched
            ],
        ),
    ]
    lines = [f"{_title(e)} in {e.source}: {_loss(e)}" for e in comparison.regressions]
    points = [Point(f"Failed in {s.name}", s.failed_checks) for s in comparison.sources]
    return Document(
        "Benchmarks side by side",
        _verdicts(comparison),
        points=[point for point in (*points, Point("Regressions", lines)) if point.lines],
        figures=_figures(comparison, names),
        tables=[table.without_empty_columns() for table in tables if table.rows],
    )


def _format(comparison: Comparison) -> str:
    """A CPU's Linpack is a few hundredths of a TFLOP/s."""
    rates = [e.score.rate for row in (*comparison.same_code, comparison.unmatched) for e in row]
    return ",.3f" if any(rate and rate < 1 for rate in rates) else ",.1f"


def _verdicts(comparison: Comparison) -> list[str]:
    first, *later = (source.name for source in comparison.sources)
    verdicts = [f"{s.name} failed its checks." for s in comparison.sources if s.failed_checks]
    verdicts += [
        f"{sentence} Its best is the best so far."
        for source in comparison.sources
        for sentence in unfinished(source.not_measured, source.name)
    ]
    verdicts += [_same_code(comparison, name, first) for name in later]
    if (percent := comparison.threshold_percent) is not None:
        missing = f" Not measured again: {count}." if (count := comparison.not_checked) else ""
        verdicts.append(
            f"Regressions of more than {percent:g}%: {len(comparison.regressions)} of "
            f"{comparison.checked} checked.{missing}"
        )
    return verdicts


def _same_code(comparison: Comparison, name: str, first: str) -> str:
    """The parts of the hardware get a mean each: one over products and launches means nothing."""
    rows = (row for row in comparison.same_code if row[0].source == first)
    entries = [entry for row in rows for entry in row if entry.source == name]
    if not entries:
        return f"{name} has no case that ran the same code as in {first}."
    parts: dict[str, list[float]] = {}
    for entry in entries:
        parts.setdefault(_part(entry.score), []).append(entry.ratio or 1)
    means = {part: f"{statistics.geometric_mean(ratios):.2f}x" for part, ratios in parts.items()}
    cases = f"the geometric mean of {len(entries)} cases" if len(entries) > 1 else "one case"
    if list(means) == [""]:
        speed = f"runs at {means['']} the rate of {first}"
    else:
        listed = ", ".join(f"{part or 'networks'} {mean}" for part, mean in means.items())
        speed = f"against {first}: {listed}"
        cases = f"geometric means over {len(entries)} cases" if len(means) > 1 else cases
    everything = (e for row in (*comparison.same_code, comparison.unmatched) for e in row)
    others = sum(entry.source == name for entry in everything) - len(entries)
    notes = [cases, f"{sum(entry.within_noise for entry in entries)} within the noise"]
    if others:
        notes.append(f"{others} more cannot be compared")
    return f"On the same code, {name} {speed} ({'; '.join(notes)})."


def _part(score: Score) -> str:
    """Of the hardware, or a workload's stage. A network has none."""
    return "" if score.unit == IMAGES else score.task.partition(",")[0]


def _machines(comparison: Comparison) -> Table:
    facts = [
        source.machine.facts() | {"Date": source.date[:10], "Verdict": source.verdict}
        for source in comparison.sources
    ]
    rows = [[part, *(one[part] for one in facts)] for part in facts[0]]
    # A file may have any name, and headings must differ.
    columns = {"": ""} | {source.name or "/": "" for source in comparison.sources}
    return Table("machines", "Machines", columns, [row for row in rows if any(row[1:])])


def _setup(entry: Entry) -> str:
    score = entry.score
    effective = score.effective_precision
    other = "" if effective in score.task + score.setup else f" (computed as {effective})"
    return f"{score.implementation}, {score.setup}{other}"


def _title(entry: Entry) -> str:
    return f"{entry.score.task}: {_setup(entry)}"


def _line(entry: Entry) -> list[Any]:
    score = entry.score
    figures = [score.rate, score.unit, score.spread] if score.rate else [None] * 3
    noise = "~" if entry.within_noise else ""
    return [score.task, _setup(entry), entry.source, *figures, entry.ratio, noise]


def _loss(entry: Entry) -> str:
    if entry.loss is None:
        return entry.score.status
    return f"{entry.loss:.1%} {'longer' if entry.score.lower_is_better else 'slower'}"


def _figures(comparison: Comparison, names: list[str]) -> list[Figure]:
    same = comparison.same_code[:_MOST_BARS]
    figures = []
    if same:
        series = _bars(same, names, [[e.ratio or 1 for e in row] for row in same])
        titles = [_title(row[0]) for row in same]
        axis = "Speed, relative to the first file that has the case"
        figures.append(Figure("same-code", "Same code", axis, "", series, titles))
    charts: dict[tuple[str, str], list[Row]] = {}
    for row in comparison.best:
        charts.setdefault(_chart(row[0].score), []).append(row)
    for number, ((title, axis), rows) in enumerate(charts.items(), start=1):
        best = rows[:_MOST_BARS]
        series = _bars(best, names, [[e.score.rate or 0 for e in row] for row in best])
        tasks = [row[0].score.task for row in best]
        figures.append(Figure(f"best-{number}", title, axis, "", series, tasks))
    return figures


def _chart(score: Score) -> tuple[str, str]:
    """Its title and axis. Each part of the hardware has its own: memory would dwarf a link."""
    title = ": ".join(filter(None, ("Each file's best", _part(score))))
    return title, f"{score.unit} (lower is better)" if score.lower_is_better else score.unit


def _bars(rows: Sequence[Row], names: list[str], lengths: list[list[float]]) -> list[Series]:
    series = []
    for index, name in enumerate(names):
        own = [
            (length, place)
            for place, row in enumerate(rows)
            for entry, length in zip(row, lengths[place], strict=True)
            if entry.source == name
        ]
        if own:
            x, y = zip(*own, strict=True)
            series.append(Series(name, "bars", COLOURS[index % len(COLOURS)], x, y))
    return series
