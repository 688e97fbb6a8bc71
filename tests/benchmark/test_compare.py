import csv
import json
import random

import pytest

from resnet_jax.benchmark.compare import compare
from resnet_jax.benchmark.compare_page import comparison_document
from resnet_jax.errors import InputError
from resnet_jax.report.markdown import render_markdown
from resnet_jax.text import printable
from tests.training.small import ROOT

RESULTS = ROOT / "docs" / "results"
BASE = RESULTS / "pytorch-modes" / "h200-imagenet-tf32.json"


@pytest.fixture
def variant(tmp_path):
    """Writes `BASE` again with our rate scaled, and with other fields in our result."""

    def write(name, factor=1.0, machine=(), **fields):
        record = json.loads(BASE.read_text())
        record["machine"].update(machine)
        ours = record["results"][0]
        ours["images_per_second"] *= factor
        ours["details"].update(fields.pop("details", {}))
        ours.update(fields)
        (tmp_path / f"{name}.json").write_text(json.dumps(record))
        return tmp_path / f"{name}.json"

    return write


def test_every_kept_record_opens(cli):
    files = sorted(path for path in RESULTS.rglob("*.json") if path.parent.name != "sweep")
    status, out, _ = cli("compare", *files, "--json")
    assert (status, len(json.loads(out)["sources"])) == (0, len(files))


@pytest.mark.parametrize("details", [{"kernels": "hopper"}, {"effective_precision": "fp32"}])
def test_other_code_is_compared_only_as_a_best(variant, details):
    comparison = compare([BASE, variant("other", 2, details=details)])
    assert "resnet-jax" not in {row[0].score.implementation for row in comparison.same_code}
    assert [entry.ratio for entry in comparison.best[0]] == [None, 2]


@pytest.mark.parametrize(
    ("factor", "fields", "status"),
    [
        (0.96, {}, 0),
        (0.94, {}, 1),
        (0.94, {"spread": 0.07}, 0),
        (0.94, {"details": {"kernels": "hopper"}}, 1),
        (1.5, {}, 0),
    ],
)
def test_the_threshold(cli, variant, factor, fields, status):
    new = variant("new", factor, **fields)
    assert cli("compare", BASE, new, "--threshold", "5%")[0] == status
    assert cli("compare", BASE, new)[0] == 0


def test_a_case_that_no_longer_runs_is_a_regression(tmp_path):
    record = json.loads((scan := RESULTS / "h100-scan.json").read_text())
    record["results"][0] |= {"status": "out of memory", "images_per_second": None}
    (tmp_path / "new.json").write_text(json.dumps(record))
    (entry,) = compare([scan, tmp_path / "new.json"], 5).regressions
    assert (entry.score.setup, entry.score.status) == ("bf16, batch 32", "out of memory")


def test_a_threshold_that_checks_nothing_is_refused(cli):
    status, _, err = cli("compare", BASE, RESULTS / "h200-tiny.json", "--threshold", "5")
    assert (status, "none in common" in err) == (2, True)


def test_noise_is_marked(variant):
    near, far = variant("near", 1.02, spread=0.03), variant("far", 1.02)
    table = comparison_document(compare([BASE, near, far])).tables[1]
    assert [table.cells(row)[-2:] for row in table.rows[:3]] == [
        ["", ""],
        ["1.02", "~"],
        ["1.02", ""],
    ]


def test_a_hardware_record_gives_its_best_rates(tmp_path):
    products = [
        {"precision": "tf32", "size": size, "tflops": rate, "spread": 0}
        | {"error": 0, "computed_as": "fp32"}
        for size, rate in ((8192, 12), (4096, 14))
    ]
    memory = [
        {"operation": "copy", "bytes": size, "gb_per_second": rate, "spread": 0}
        for size, rate in ((2**30, 800), (2**20, 2000))
    ]
    record = json.loads((RESULTS / "h100-hardware.json").read_text())
    record["measurements"] = {"products": products, "memory": memory}
    (tmp_path / "v100.json").write_text(json.dumps(record), "utf-16")
    best = compare([tmp_path / "v100.json"]).best
    assert [(row[0].score.rate, row[0].score.unit) for row in best] == [
        (14, "TFLOP/s"),
        (800, "GB/s"),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:900], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: "[1]", "is not a result"),
        (lambda text: '{"traceEvents": []}', "is not a result"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "newer format"),
        (lambda text: text.replace('second": ', 'second": -'), "images_per_second"),
        (lambda text: text.replace("700.0", "NaN"), "out of range"),
        (lambda text: text.replace('"batch_size"', '"batch"'), "lacks the setting"),
    ],
)
def test_a_bad_file(cli, tmp_path, change, message):
    (tmp_path / "bad.json").write_text(change(BASE.read_text()))
    status, _, err = cli("compare", BASE, "bad.json", "--markdown", "out.md")
    assert (status, "bad.json" in err, message in err) == (2, True, True)
    assert not (tmp_path / "out.md").exists()


def test_any_damaged_field_is_refused_or_harmless(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        node = record = json.loads(BASE.read_text())
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
                break
            node = node[key]
        node[key] = rng.choice([None, 0, -1, 1e300, 10**25, "", "\ud800", True, [], {}, [{}]])
        (tmp_path / "a.json").write_text(json.dumps(record))
        try:
            render_markdown(comparison_document(compare([tmp_path / "a.json", BASE]))).encode()
        except InputError:
            refused += 1
    assert 0 < refused < 300


def test_names_stay_text_in_every_form(cli, variant, tmp_path):
    name = "=1+1 | <b>[x](y)</b></script>\n# z"
    path = variant("odd", machine={"cpu": name}, implementation=name)
    assert (
        cli("compare", path, BASE, "--markdown", "a.md", "--html", "a.html", "--export", ".")[0]
        == 0
    )
    assert "<b>[x]" not in (tmp_path / "a.html").read_text() + (tmp_path / "a.md").read_text()
    with (tmp_path / "machines.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file))[1][:2] == ["CPU", f"'{printable(name)}"]
