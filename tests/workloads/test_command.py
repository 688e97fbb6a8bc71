import csv
import json
from types import SimpleNamespace

import pytest

from resnet_jax.cluster import child
from resnet_jax.errors import RunError
from resnet_jax.workloads.align import rules, timed
from resnet_jax.workloads.align.benchmark import Options, bench_align
from tests.workloads.test_align import LET_7, complement

SMALL_SCAN = ("--views", 32, "--size", 19, "--binning", 16, "--rounds", 2)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "q.fa").write_text(f">=let-7 a formula\n{LET_7}\n>polyC\n{'C' * 20}\n")
    (tmp_path / "t.fa").write_text(f">none\nAAAA\n>a,b\nAAA{complement(LET_7).lower()}\n")
    return "--queries", "q.fa", "--targets", "t.fa"


def test_align_writes_the_sites_of_a_users_files(cli, files, tmp_path):
    status, out, _ = cli("bench", "align", *files, "--out", "sites.csv", "--json")
    record = json.loads(out)
    assert status == 0
    with (tmp_path / "sites.csv").open() as file:
        assert list(csv.reader(file)) == [
            ["query", "target", *rules.Site._fields],
            ["'=let-7", "a,b", "200", "6", "24", "2", "20"],
        ]
    scan, whole = record["results"]
    assert scan["value"] == pytest.approx(42 * 29 / scan["median_ms"] / 1e6)
    assert scan["median_ms"] < whole["median_ms"]
    assert scan["spread"] is None or len(scan["round_ms"]) > 1
    assert "let-7" not in out
    assert str(tmp_path) not in out
    (saved,) = (tmp_path / "checkpoints/align-bench").iterdir()
    assert json.loads(saved.read_text()) == record


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("align --queries q.fa", "Give both"),
        ("align --queries t.fa --targets none.fa", "Cannot read none.fa"),
        ("align --queries q.fa --targets .", "is not a file"),
        ("align --queries q.fa --targets t.fa --out t.fa --overwrite", "is an input"),
        ("align --out q.fa", "no report of ours"),
        ("align --out a --html a", "same name"),
        pytest.param("align --kernels cuda", "needs an NVIDIA GPU", marks=pytest.mark.cpu),
        ("reconstruct --size 5000", "--size is from 8"),
        ("reconstruct --size 4096 --views 10000 --binning 1", "of the host's memory"),
        ("reconstruct --stream 0.01", "more than 600 s"),
        ("reconstruct --stream nan", "not a number above 0"),
        ("reconstruct --limit-gib 1e-12", "Even one slice"),
    ],
)
@pytest.mark.usefixtures("in_this_process", "files")
def test_bad_input_is_refused_and_nothing_is_written(cli, tmp_path, arguments, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, _ = cli("bench", *arguments.split(), "--json")
    assert (status, message in json.loads(out)["error"]) == (2, True), out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.usefixtures("in_this_process")
def test_reconstruct_has_a_page_and_compare_pairs_its_stages(cli, tmp_path):
    command = ("bench", "reconstruct", *SMALL_SCAN, "--stream", 2000, "--html", "ct.html", "--json")
    status, out, _ = cli(*command)
    record = json.loads(out)
    assert status == 0
    kernel, whole, wait = record["results"]
    assert kernel["value"] == pytest.approx(32 * 19**3 / kernel["median_ms"] / 1e6)
    assert [len(row["round_ms"]) for row in record["results"]] == [2, 2, 2]
    assert (tmp_path / "ct.html").read_text().count("data:image/jpeg") == 6

    for row in record["results"]:
        row["spread"] = 0
    (tmp_path / "before.json").write_text(json.dumps(record))
    kernel["value"], whole["value"], wait["value"] = (2 * row["value"] for row in record["results"])
    (tmp_path / "after.json").write_text(json.dumps(record))
    status, out, _ = cli("compare", "before.json", "after.json", "--threshold", 5, "--json")
    slower = [entry["score"]["task"].partition(",")[0] for entry in json.loads(out)["regressions"]]
    assert status == 1
    assert slower == [f"reconstruct ({row['stage']})" for row in (whole, wait)]


@pytest.mark.usefixtures("in_this_process")
def test_a_failed_check_is_recorded_without_a_rate(cli, files, tmp_path, monkeypatch):
    def fail(*_):
        raise RunError("The sites are wrong.")

    command = ("bench", "align", *files, "--out", "sites.csv", "--json")
    (tmp_path / "good.json").write_text(cli(*command)[1])
    sites = (tmp_path / "sites.csv").read_text()
    monkeypatch.setattr(timed, "check_sites", fail)
    status, out, err = cli(*command)
    assert (status, (tmp_path / "sites.csv").read_text()) == (1, sites)
    assert "The sites are wrong." in err
    assert {(row["status"], row["value"]) for row in json.loads(out)["results"]} == {
        ("failed", None)
    }
    (tmp_path / "bad.json").write_text(out)
    assert cli("compare", "good.json", "bad.json", "--threshold", 50)[0] == 1
    (tmp_path / "empty.json").write_text(json.dumps(json.loads(out) | {"results": []}))
    assert "is damaged" in cli("compare", "good.json", "empty.json")[2]


def test_a_stop_leaves_the_earlier_sites_and_nothing_else(monkeypatch, tmp_path):
    def killed(function):  # as a subprocess is, with no time to tidy up
        function.args[1].out.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(child, "call", killed)
    (out := tmp_path / "sites.csv").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        bench_align(Options(out=out), SimpleNamespace(is_cpu=True))
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {out: "earlier"}


@pytest.mark.usefixtures("in_this_process")
def test_parasail_is_timed_on_the_same_sequences(cli, files, tmp_path):
    pytest.importorskip("parasail", reason="needs parasail, which has no wheel for Arm")
    status, out, err = cli("bench", "align", *files, "--against", "parasail", "--json")
    theirs = json.loads(out)["results"][-1]
    assert (status, theirs["implementation"]) == (0, "parasail")
    assert theirs["value"] == pytest.approx(42 * 29 / theirs["median_ms"] / 1e6)
    assert "the rate of parasail" in " ".join(err.split())
    (tmp_path / "both.json").write_text(out)
    assert "parasail, one core" in cli("compare", "both.json")[1]
