"""`bench infer` as tables."""

from resnet_jax.baselines.workload import OURS
from resnet_jax.benchmark.forward import TOLERANCES
from resnet_jax.benchmark.infer import InferBenchmark, label
from resnet_jax.benchmark.system import system_line, unfinished
from resnet_jax.report.document import Document, Point, Table

_NAME = {"Back end": "", "Batch": ",d"}
_STATISTICS = ("mean", "median", "min", "max", "deviation", "p99")


def infer_document(record: InferBenchmark) -> Document:
    settings, precision = record.settings, record.settings["precision"]
    results = sorted(record.results, key=lambda result: result.batch_size)
    sound = [result for result in results if result.status == "ok"]
    failed = {
        r.batch_size for r in results if r not in sound and not r.implementation.startswith(OURS)
    }
    verdicts = [
        f"At batch {lead.batch_size}, {lead.ours} has {lead.throughput_ratio:.2f}x the throughput "
        f"of the fastest peer{' that ran' * (lead.batch_size in failed)}, {lead.peer}. "
        f"By median latency: {lead.latency_ratio:.2f}x."
        for lead in record.leads
    ]
    if record.not_measured:
        verdicts.append(unfinished(record.not_measured))
    problems = [
        f"{label(r)} at batch {r.batch_size}, {r.status}: {r.message}"
        for r in results
        if r.status != "ok"
    ]
    problems += [f"{name} was skipped: {reason}." for name, reason in record.skipped.items()]
    throughput = Table(
        "throughput",
        "Throughput, and the split of the median latency",
        _NAME
        | {"Images/s": ",.1f", "Spread": ".1%", "Busy ms": ".3f", "Gaps ms": ".3f"}
        | {"Kernels": ",.0f", "Error": ".1e"},
        [
            [
                *(label(r), r.batch_size, r.images_per_second, r.spread),
                *(r.kernel_ms, r.gap_ms, r.kernels_per_call, r.error),
            ]
            for r in sound
        ],
        f"Error is the distance from stock Flax's float32 logits; {TOLERANCES[precision]:g} is "
        "allowed. Only a GPU's latency is split.",
    )
    latency = Table(
        "latency",
        "Latency, ms",
        _NAME | {name.capitalize(): ",.3f" for name in _STATISTICS},
        [[label(r), r.batch_size, *(getattr(r.latency_ms, n) for n in _STATISTICS)] for r in sound],
    )
    computed = f" (computed as {record.effective_precision})"
    facts = [
        f"{settings['model.name']}, {settings['data.image_size']} px, "
        f"{record.num_classes} classes, {precision}"
        f"{computed * (record.effective_precision != precision)}",
        system_line(record.machine, (result.details for result in results)),
    ]
    return Document(
        "Inference",
        verdicts,
        facts,
        points=[Point("Not measured", problems)] if problems else [],
        tables=[throughput.without_empty_columns(), latency] if sound else [],
    )
