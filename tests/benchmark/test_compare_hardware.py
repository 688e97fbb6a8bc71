import json

import pytest

from resnet_jax.benchmark.compare import compare
from resnet_jax.benchmark.compare_page import comparison_document
from tests.benchmark.test_stored_records import STORED


@pytest.fixture
def pair(tmp_path):
    """The stored record with spreads of 2%, and again with one field changed."""

    def write(part, index, key, change):
        record = json.loads((STORED / "hardware.json").read_text())
        found = record["measurements"]
        for one in found["linpack"] + found["transfers"] + found["collectives"]:
            one["spread"] = 0.02
        (tmp_path / "old.json").write_text(json.dumps(record))
        one = record if part is None else found[part] if index is None else found[part][index]
        one[key] = change(one[key])
        (tmp_path / "new.json").write_text(json.dumps(record))
        return [tmp_path / "old.json", tmp_path / "new.json"]

    return write


@pytest.mark.parametrize(
    ("field", "factor", "threshold", "loss"),
    [
        (("launch", None, "round_trip_us"), 2, 5, "100.0% longer"),
        (("launch", None, "queued_us"), 1.051, 5, "5.1% longer"),
        (("launch", None, "queued_us"), 1.05, 5, None),
        (("launch", None, "queued_us"), 0.5, 5, None),
        (("collectives", 0, "latency_us"), 1.1, 1, "10.0% longer"),
        (("collectives", 0, "latency_us"), 1.015, 1, None),
        (("collectives", 1, "bus_gb_per_second"), 0.9, 5, "10.0% slower"),
        (("collectives", 1, "bus_gb_per_second"), 2, 5, None),
        (("transfers", -1, "gb_per_second"), 0.5, 5, "50.0% slower"),
        (("linpack", 0, "tflops"), 0.5, 5, "50.0% slower"),
        (("devices", 1, "tflops"), 0.5, 5, "50.0% slower"),
    ],
)
def test_a_regression_is_a_lower_rate_or_a_longer_time(pair, field, factor, threshold, loss):
    document = comparison_document(compare(pair(*field, lambda x: x * factor), threshold))
    lines = [line.rpartition(": ")[2] for point in document.points for line in point.lines]
    assert lines == [loss] * bool(loss)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (("linpack", 0, "residual"), 16),
        (("linpack", 0, "residual"), None),
        (("collectives", 1, "wrong_values"), 1),
        (("products", 3, "error"), 0.9),
        (("products", 3, "error"), None),
        (("devices", 0, "wrong_products"), 1),
    ],
)
def test_a_wrong_answer_has_no_rate(pair, field, value):
    (entry,) = compare(pair(*field, lambda _: value), 5).regressions
    assert (entry.score.rate, entry.score.status) == (None, "failed")


def test_a_machine_that_failed_its_checks_does_not_pass_at_the_same_speed(cli, pair):
    fault = {
        "name": "ECC errors",
        "status": "fail",
        "reason": "3 uncorrected",
        "device": "device 1",
    }
    old, new = pair(None, None, "checks", lambda checks: [*checks, fault])
    status, out, _ = cli("compare", old, new, "--threshold", "5")
    assert (status, "ECC errors, device 1: 3 uncorrected" in out) == (1, True)
    assert cli("compare", old, new)[0] == cli("compare", new, old, "--threshold", "5")[0] == 0


def test_the_headline_keeps_the_parts_apart(pair):
    comparison = compare(pair("launch", None, "queued_us", lambda us: us / 4))
    (headline,) = comparison_document(comparison).verdicts
    assert all(part in headline for part in ("matrix product 1.00x", "launch 2.00x"))
    wiring = comparison_document(compare(pair(None, None, "processes", lambda _: 2)))
    assert "6 more cannot be compared" in wiring.verdicts[0]


def test_half_the_latency_is_twice_the_speed(pair):
    comparison = compare(pair("launch", None, "queued_us", lambda us: us / 2))
    ((old, new),) = [row for row in comparison.best if row[0].score.task == "launch, queued"]
    assert (new.score.rate, new.ratio) == (old.score.rate / 2, pytest.approx(2))
    axes = {figure.title: figure.x_title for figure in comparison_document(comparison).figures}
    assert axes["Each file's best: launch"] == "us (lower is better)"
    assert axes["Each file's best: transfer"] == "GB/s"


def test_collectives_over_other_wiring_are_not_paired(pair):
    comparison = compare(pair(None, None, "processes", lambda _: 2), 5)
    assert (comparison.not_checked, len(comparison.unmatched)) == (6, 12)


def test_a_latency_of_zero_is_damage(cli, pair):
    status, _, err = cli("compare", *pair("launch", None, "queued_us", lambda _: 0))
    assert (status, "new.json is damaged" in err) == (2, True)
