"""Records as the first release wrote them on a CPU. Never make these files again."""

import json
import shutil

import pytest

from resnet_jax.records import Machine
from tests.training.small import ROOT

STORED = ROOT / "tests" / "fixtures" / "records-1"


def compared(cli, name):
    """The stored record, and the scores that `compare` finds the same in two copies of it."""
    path = STORED / f"{name}.json"
    status, out, _ = cli("compare", path, path, "--threshold", "0", "--markdown", "a.md", "--json")
    comparison = json.loads(out)
    assert (status, comparison["unmatched"]) == (0, [])
    assert [source["not_measured"] for source in comparison["sources"]] == [[], []]
    return json.loads(path.read_text()), [row[0]["score"] for row in comparison["same_code"]]


@pytest.mark.parametrize(("name", "cases"), [("suite", 2), ("infer", 4), ("scan", 2)])
def test_a_benchmark_opens_whole(cli, name, cases):
    record, scores = compared(cli, name)
    assert len(scores) == cases
    assert [(s["implementation"], s["rate"], s["spread"]) for s in scores] == [
        (r["implementation"], r["images_per_second"], r["spread"]) for r in record["results"]
    ]


def test_a_suite_is_continued(cli, card, tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(STORED / "suite.json", tmp_path / "out")
    stored = json.loads((STORED / "suite.json").read_text())
    card.machine = Machine(**stored["machine"])
    arguments = "bench suite --out out --models alexnet,vgg16 --set model.width=8 --json"
    status, out, _ = cli(*arguments.split())
    *kept, new = json.loads(out)["results"]
    assert (status, kept, new["model"]) == (0, stored["results"], "vgg16")


def test_an_interrupted_scan_is_unfinished(cli, tmp_path):
    record = json.loads((STORED / "scan.json").read_text()) | {"interrupted": True}
    (tmp_path / "old.json").write_text(json.dumps(record))
    assert "old is unfinished" in cli("compare", "old.json")[1]


def test_hardware_opens_whole(cli):
    record, scores = compared(cli, "hardware")
    found = record["measurements"]
    largest = found["memory"][-4:] + found["patterns"] + found["transfers"][-4:]
    expected = {
        "TFLOP/s": [one["tflops"] for one in found["products"] + found["linpack"]]
        + [min(one["tflops"] for one in found["devices"])],
        "GB/s": [one["gb_per_second"] for one in largest]
        + [one["bus_gb_per_second"] for one in found["collectives"][1::2]]
        + [min(one["gb_per_second"] for one in found["devices"])],
        "us": [
            *found["launch"].values(),
            *(one["latency_us"] for one in found["collectives"][::2]),
        ],
    }
    assert len(scores) == 5 + 2 + 4 + 5 + 4 + 2 + 6 + 2
    for unit, figures in expected.items():
        assert sorted(s["rate"] for s in scores if s["unit"] == unit) == sorted(figures)
