"""What the sweep's benchmark concludes from its rates."""

import msgspec
import pytest

from resnet_jax.tabular.benchmark import EpochTiming, SweepBenchmark
from resnet_jax.tabular.benchmark_page import benchmark_document
from tests.training.small import ROOT


def rate(name, members, epoch_seconds, compile_seconds):
    return EpochTiming(name, members, epoch_seconds, 0.0, compile_seconds, 1.0)


def test_a_baseline_that_does_not_compile_is_not_hidden_by_one_with_a_shorter_epoch():
    record = SweepBenchmark({"epochs": 100}, 8, whole_seconds=20.0, whole_val_loss=0.1)
    record.scaling = [rate("ours", 1, 0.05, 2), rate("ours", 8, 0.1, 2)]
    record.peers = [rate("compiled", 8, 0.2, 60), rate("plain", 8, 0.3, 0)]
    _, solo, compiled, plain = benchmark_document(record).verdicts
    assert solo.startswith("Against one after another: 4.00x in an epoch.")
    assert compiled.endswith("80 s: 4.00x our whole command.")
    assert plain.endswith("30 s: 1.50x our whole command.")


@pytest.mark.parametrize(
    ("name", "tables"),
    [("h200", ["rates"]), ("h200-sizes", ["rates"]), ("h200-images", ["rates", "strategies"])],
)
def test_the_kept_records_open(name, tables):
    text = (ROOT / "docs" / "results" / "sweep" / f"{name}.json").read_bytes()
    document = benchmark_document(msgspec.json.decode(text, type=SweepBenchmark))
    assert [table.key for table in document.tables] == tables
