"""What `tune` found."""

from typing import TYPE_CHECKING

from resnet_jax.gpu.cards import ceilings
from resnet_jax.report.document import Document, Table

if TYPE_CHECKING:
    from resnet_jax.tuning.tune import Tuning


def tuning_document(record: "Tuning") -> Document:
    hopper, xla = record.hopper.step_ms, record.xla.step_ms
    verdict = f"A step takes {hopper:.2f} ms with our kernels and {xla:.2f} ms without, so "
    verdict += f"model.kernels=auto now picks {'hopper' if hopper < xla else 'xla'} for it."
    peak = ceilings(str(record.machine.get("device")), "bf16")
    rows = []
    for measured in record.passes:
        share = (
            1000 * measured.shape.bytes / measured.best_ms / peak.bytes_per_second if peak else None
        )
        rows.append((str(measured.shape), measured.kernel_ms, measured.other_ms, share))
    rows.sort(key=lambda row: -row[2])
    columns = {"pass": "", "ours, ms": ".3f", "other, ms": ".3f", "of bandwidth": ".0%"}
    note = "The other is XLA or, for a pass with `outer` or `then`, its parts one after another."
    won = sum(measured.winner is not None for measured in record.passes)
    facts = [f"Our kernels won {won} of {len(rows)} passes."] * bool(rows)
    facts.append(f"The tiles and the verdict are in {record.table}")
    tables = [Table("passes", "Passes", columns, rows, note)] * bool(rows)
    return Document("Tuning", [verdict], facts, tables=tables)
