"""A sweep's benchmark, as a document."""

from collections.abc import Iterator

from resnet_jax.report.document import COLOURS, Document, Figure, Series, Table
from resnet_jax.sweep.page import strategies_table
from resnet_jax.tabular.benchmark import EpochTiming, SweepBenchmark


def benchmark_document(record: SweepBenchmark) -> Document:
    machine = record.machine
    where = machine.get("device", "an unknown device")
    where = f"{machine['cores']} CPU cores" if where == "cpu" else where
    facts = [f"Measured on {where}, {record.date}.", *record.problems]
    document = Document("Sweep benchmark", list(_verdicts(record)), facts)
    columns = {"implementation": "", "members": ",", "epoch ms": ",.1f", "spread": ".0%"}
    columns |= {"rows/s": ",.0f", "compile s": ".1f", "MiB": ",.1f"}
    rows = [
        (
            *(rate.implementation, rate.members, 1000 * rate.epoch_seconds, rate.spread),
            *(rate.rows_per_second, rate.compile_seconds),
            rate.memory_bytes and rate.memory_bytes / 2**20,
        )
        for rate in (*record.scaling, *record.peers)
    ]
    note = (
        "The median of three rounds, on one device. Ours includes validation; PyTorch's does not."
    )
    document.tables.append(Table("rates", "An epoch", columns, rows, note))
    if record.images:
        document.tables.append(strategies_table([record.images]))
    if record.scaling:
        x, y = (
            [vars(rate)[key] for rate in record.scaling] for key in ("members", "rows_per_second")
        )
        series = [
            Series("sweep", "line", COLOURS[0], x, [rows / 1e6 for rows in y]),
            Series("one after another", "dashes", COLOURS[6], x, [y[0] / 1e6] * len(x)),
        ]
        if baseline := _best_baseline(record):
            point = [baseline.members], [baseline.rows_per_second / 1e6]
            series.append(Series(baseline.implementation, "points", COLOURS[1], *point))
        title, unit = f"Total throughput on {where}", "million rows/s"
        document.figures.append(
            Figure("throughput", title, "members", unit, series, logarithmic=max(y) > 10 * min(y))
        )
    return document


def _best_baseline(record: SweepBenchmark) -> EpochTiming | None:
    return min(record.peers, key=lambda rate: rate.epoch_seconds, default=None)


def _verdicts(record: SweepBenchmark) -> Iterator[str]:
    count, epochs, whole = record.members, record.settings["epochs"], record.whole_seconds
    if whole:
        yield (
            f"{count:,} members, {epochs:,} epochs: {whole:,.1f} s from start to exit, with "
            f"compilation. Their mean validation loss is {record.whole_val_loss:.4g}."
        )
    if record.scaling:
        solo, largest = record.scaling[0], record.scaling[-1]
        ours = next(rate for rate in record.scaling if rate.members == count)
        baselines = [("one after another", count * solo.epoch_seconds, solo.compile_seconds)]
        # The baseline with the shortest epoch may compile for so long that another is done first.
        baselines += [(p.implementation, p.epoch_seconds, p.compile_seconds) for p in record.peers]
        for name, seconds, compiling in baselines:
            text = f"Against {name}: {seconds / ours.epoch_seconds:,.2f}x in an epoch. "
            total = epochs * seconds + compiling
            text += f"Scaled from a few epochs, with one compilation, that takes {total:,.0f} s"
            yield text + (f": {total / whole:,.2f}x our whole command." if whole else ".")
        if largest != ours and largest.memory_bytes and ours.memory_bytes:
            yield (
                f"{largest.members / count:,.1f}x the members take "
                f"{largest.epoch_seconds / ours.epoch_seconds:,.1f}x the time and "
                f"{largest.memory_bytes / ours.memory_bytes:,.1f}x the memory."
            )
    if images := record.images:
        gain = (images.chosen.images_per_second or 0) / (images.trials[0].images_per_second or 1)
        yield f"For images the choice is {images.chosen.strategy}, at {gain:.2f}x the loop's rate."
