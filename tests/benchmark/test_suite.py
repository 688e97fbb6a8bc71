import csv
import json
import signal

import pytest

from resnet_jax.errors import RunError
from resnet_jax.records import failure

SUITE = ("bench", "suite", "--out", "out", "--precisions", "bf16", "--json")
ONE = (*SUITE, "--devices", "one")


def test_the_whole_suite_in_three_files(cli, card, tmp_path):
    peers = ("--against", "torch", "--torch-modes", "eager,compile")
    models = ("--models", "resnet50,inception4,ssd300")
    status, out, _ = cli("bench", "suite", "--out", "out", "--json", *models, *peers)
    record = json.loads(out)
    assert (status, len(record["results"])) == (0, 3 * 4 * 5)
    assert json.loads((tmp_path / "out/suite.json").read_text()) == record
    assert {config.memory.plan for _, config in card.asked} == {"plain"}
    sizes = {c.model.name: (c.data.image_size, c.data.synthetic_classes) for _, c in card.asked}
    assert (sizes["inception4"], sizes["ssd300"]) == ((299, 1000), (300, 91))

    one, _, _, replicated, sharded = record["results"][:5]
    assert (one["images_per_second"], one["images_per_joule"]) == (6400, 16)
    assert (replicated["batch_size"], replicated["scaling_efficiency"]) == (1024, 0.8)
    assert (sharded["variables"], card.asked[4][1].variables) == ("parameter_server",) * 2
    with (tmp_path / "out/suite.csv").open(newline="") as file:
        rates = [float(row["images_per_second"]) for row in csv.DictReader(file)]
    assert rates == [result["images_per_second"] for result in record["results"]]
    summary = (tmp_path / "out/summary.md").read_text()
    assert "In bf16, resnet-jax trains at 1.50x" in summary
    assert "## tf32, 4 devices, parameter_server" in summary
    assert (
        "| resnet50 | resnet-jax | 1,024 | 20,480.0 | 0.0% | 1.00 | 1,600 | 12.80 | 80% |"
        in summary
    )
    assert cli("compare", "out", "out/suite.json", "--threshold", "0")[0] == 0


def test_the_other_workloads_join_the_summary_on_request(cli, card, tmp_path):
    assert json.loads(cli(*ONE, "--models", "vgg16")[1])["workloads"] == []
    for _ in range(2):
        assert cli(*ONE, "--models", "vgg16", "--workloads", "align,reconstruct")[0] == 0
    assert [name for name, _ in card.asked] == ["resnet-jax", "workload", "workload"]
    summary = (tmp_path / "out/summary.md").read_text()
    assert "496 views of 1,248 x 960 over 200° into 512³" in summary
    assert "| resnet-jax | scan | 1,200 GCUPS | 50.0 |" in summary
    assert "Kernels: cuda" in summary
    comparison = json.loads(cli("compare", "out", "out/suite.json", "--threshold", 0, "--json")[1])
    assert comparison["checked"] == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_suite_continues(cli, card, number, tmp_path):
    card.faults["inception3"] = lambda: signal.raise_signal(number)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    try:
        assert cli(*ONE)[0] == 75
    finally:
        signal.signal(signal.SIGINT, before)
    card.faults, card.asked = {}, []
    assert "out is unfinished" in cli("compare", "out")[1]
    missing = json.loads(cli(*ONE, "--models", "inception3")[1])["not_measured"]
    assert (len(missing), missing[0]) == (4, "resnet-jax: inception4, bf16, batch 128")
    assert "is unfinished" in (tmp_path / "out/summary.md").read_text()
    status, out, _ = cli(*ONE)
    assert (status, len(json.loads(out)["results"])) == (0, 7)
    assert (len(card.asked), card.asked[0][1].model.name) == (5, "inception3")
    assert "unfinished" not in (tmp_path / "out/summary.md").read_text()


def test_a_suite_says_so_if_nothing_fits(cli, card):
    card.largest = 64
    assert "Every case ran out of memory" in cli(*ONE, "--models", "vgg16,alexnet")[2]
    assert "Every case" not in cli(*ONE, "--models", "ssd300")[2]


def test_only_a_failure_is_tried_again(cli, card, tmp_path):
    def crash():
        raise RunError("no compiler in /home/ada/bin/cc")

    card.largest, card.faults["vgg16"] = 256, crash
    status, out, _ = cli(*ONE, "--models", "alexnet,vgg16", "ssd300")
    endings = [result["status"] for result in json.loads(out)["results"]]
    assert (status, endings) == (1, ["out of memory", "failed", "ok"])
    assert "ada" not in out + (tmp_path / "out/summary.md").read_text()
    card.faults, card.asked = {}, []
    status, out, _ = cli(*ONE, "--models", "alexnet,vgg16,resnet50")
    assert [config.model.name for _, config in card.asked] == ["vgg16", "resnet50"]
    assert (status, len(json.loads(out)["results"])) == (0, 4)
    cli(*ONE, "--models", "ssd300", "--again")
    assert len(card.asked) == 3


def test_a_folder_takes_one_set_of_conditions(cli, card, tmp_path):
    cli(*ONE, "--models", "vgg16")
    before = (tmp_path / "out/suite.json").read_bytes()
    status, _, err = cli(*ONE, "--set", "model.width=8")
    assert (status, "model.width not set, and now it is 8" in err) == (2, True)
    card.machine.versions["jax"] = "0.12"
    status, _, err = cli(*ONE)
    assert (status, "jax 0.11.2, and now it is 0.12" in err) == (2, True)
    assert (tmp_path / "out/suite.json").read_bytes() == before


@pytest.mark.parametrize("name", ["suite.json", "summary.md"])
def test_someone_elses_file_is_kept(cli, card, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert (cli(*SUITE)[0], card.asked) == (2, [])
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--models lenet", "not one of resnet50"),
        ("--set precision=fp16", "Use --precisions"),
        ("--set data.image_size=64", "needs 75 px"),
        ("--against flax --devices all", "one device"),
    ],
)
def test_bad_input(cli, card, tmp_path, arguments, message):
    status, _, err = cli(*SUITE, *arguments.split())
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.cpu
def test_a_real_case_runs_and_one_past_the_limit_is_recorded(cli, in_this_process):
    small = "--models alexnet --devices one --set model.width=4 --set data.image_size=63 --steps 1"
    record = json.loads(cli("bench", "suite", *small.split(), "--json")[1])
    status, out, _ = cli(*SUITE, *small.split(), "--precisions=fp32", "--set=memory.limit_gib=1e-3")
    (fits,), (too_large,) = record["results"], json.loads(out)["results"]
    assert (status, fits["status"], too_large["status"]) == (0, "ok", "out of memory")
    assert fits["images_per_second"] == pytest.approx(2000 / fits["step_ms"])
    assert record["models"]["alexnet"]["parameter_bytes"] == 4 * fits["parameters"]


def test_a_scan_doubles_until_memory_runs_out(cli, card, tmp_path):
    status, out, err = cli("bench", "train", "--config", "imagenet", "--batch-sizes", "--json")
    record = json.loads(out)
    assert [r["batch_size"] // 4 for r in record["results"]] == [2**n for n in range(3, 14)]
    assert (status, record["results"][-1]["status"]) == (0, "out of memory")
    # The rate goes as n / (n + 64): 98.5% at 4,096, 94.1% at 1,024 and 88.9% at 512.
    assert record["smallest_good_batch"] == {"resnet-jax": 4 * 1024}
    assert {config.memory.plan for _, config in card.asked} == {"plain"}
    assert "batch 4,096 is the smallest within 5%" in err
    assert cli("compare", *tmp_path.rglob("scan-*.json"))[0] == 0


def test_an_interrupted_scan_keeps_its_sizes(cli, card):
    def ctrl_c():
        if len(card.asked) == 3:
            raise KeyboardInterrupt

    card.faults["resnet50"] = ctrl_c
    status, out, _ = cli("bench", "train", "--config", "imagenet", "--batch-sizes", "--json")
    assert (status, len(json.loads(out)["results"])) == (75, 2)


def test_a_scan_takes_sizes_that_divide(cli, card):
    scan = ("bench", "train", "--config", "imagenet", "--batch-sizes")
    status, _, err = cli(*scan, "8,6")
    assert (status, "a multiple of 4" in err, card.asked) == (2, True, [])
    card.largest = 4
    assert cli(*scan, "64,8", "32")[0] == 0
    assert [config.batch_size for _, config in card.asked] == [8, 32]
    assert cli(*scan, "64")[0] == 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request", True),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", True),
        ("RuntimeError: an illegal memory access was encountered", False),
    ],
)
def test_running_out_of_memory_is_told_from_a_fault(message, expected):
    assert (failure(message)["status"] == "out of memory") == expected
