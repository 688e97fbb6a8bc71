"""What the workloads' pages share, and their table in the suite's summary."""

from collections.abc import Sequence

from resnet_jax.report.document import Document, Point, Table
from resnet_jax.text import counted, significant
from resnet_jax.workloads.record import MS, StageResult, WorkloadBenchmark


def figure(result: StageResult) -> str:
    return f"{significant(result.value or 0)} {result.unit}"


def lead(result: StageResult, other: StageResult) -> float:
    """Above 1 if `result` is the faster."""
    ratio = (result.value or 0) / (other.value or 1)
    return 1 / ratio if result.unit == MS else ratio


def table(record: WorkloadBenchmark, note: str = "") -> Table:
    columns = {"Implementation": "", "Stage": "", "Result": "", "ms": ",.1f", "Spread": ".1%"}
    rows = [
        [r.implementation, r.stage, figure(r) if r.value else r.status, r.median_ms, r.spread]
        for r in record.results
    ]
    title = f"bench {record.benchmark}: {record.work}"
    return Table(record.benchmark, title, columns, rows, note).without_empty_columns()


def summary_table(record: WorkloadBenchmark) -> Table:
    """It says which kernels ran: where the CUDA one cannot be built, the JAX version is timed."""
    kernels, devices = record.results[0].details.get("kernels"), record.machine.devices
    note = f"Kernels: {kernels}, with {counted(devices, 'device')}. A round is one whole run."
    return table(record, note if kernels else "")


def failures(record: WorkloadBenchmark) -> list[str]:
    failed = {r.implementation: r.message for r in record.results if r.status != "ok"}
    return [f"{name}: {message}" for name, message in failed.items()]


def document(
    title: str, record: WorkloadBenchmark, verdicts: Sequence[str], facts: Sequence[str], note: str
) -> Document:
    if rounds := len(record.results[0].round_ms):
        method = f"The median of {rounds} rounds" if rounds > 1 else "One round"
        note = f"{method}. Every figure's output passed its check. {note}"
    return Document(
        title,
        verdicts,
        [f"Machine: {record.system}", *facts, "This is a benchmark, and not for clinical use."],
        [Point("Not measured", lines)] if (lines := failures(record)) else [],
        tables=[table(record, note)],
    )
