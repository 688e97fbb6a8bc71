"""A benchmark that is ended at any moment leaves what it had measured, and says what it had not."""

import errno
import json
import os
import signal

import pytest

from resnet_jax import bench_record
from resnet_jax.cluster import child
from resnet_jax.errors import RunError

PEERS = "--config imagenet --against torch --torch-modes eager"
# Each makes three measurements: the command, and what it lacks after one and after two.
RUNS = {
    "train": (f"train {PEERS},compile", [["torch-eager", "torch-compile"], ["torch-compile"]]),
    "infer": (
        f"infer {PEERS},compile --back-ends ours --batch-sizes 8",
        [["torch-eager", "torch-compile"], ["torch-compile"]],
    ),
    "scan": (
        "train --config imagenet --batch-sizes 8,16,32",
        [["resnet-jax from batch 16"], ["resnet-jax from batch 32"]],
    ),
}


class Killed(BaseException):
    """Like SIGKILL, it lets nothing more be saved."""


@pytest.fixture
def bench(cli, card, monkeypatch):
    """Runs one of `RUNS` on the card, and calls `fault` in the measurement numbered `at`."""

    def run(kind, fault=None, at=None):
        card.asked, card.faults["resnet50"] = [], lambda: len(card.asked) == at and fault()
        return cli("bench", *RUNS[kind][0].split(), "--json")

    return run


def saved(folder):
    (path,) = folder.glob("checkpoints/*-bench/*")
    return path, json.loads(path.read_text())


def throw(error):
    def fault(*_):
        raise error

    return fault


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("done", [1, 2])
def test_a_killed_run_leaves_a_record_that_says_what_it_lacks(bench, cli, tmp_path, kind, done):
    with pytest.raises(Killed):
        bench(kind, throw(Killed), at=done + 1)
    (path, record), missing = saved(tmp_path), RUNS[kind][1][done - 1]
    assert (len(record["results"]), record["not_measured"]) == (done, missing)
    assert not any(map(record.get, ("fastest_peer", "ratio_to_fastest_peer", "leads")))
    status, out, _ = cli("compare", path)
    assert status == 0
    assert f"is unfinished. Not measured: {', '.join(missing)}." in " ".join(out.split())


@pytest.mark.parametrize("kind", RUNS)
def test_sigterm_prints_what_was_done(bench, tmp_path, kind):
    status, out, err = bench(kind, terminate, at=3)
    assert (status, json.loads(out)) == (75, saved(tmp_path)[1])
    assert ("is unfinished" in err, "fastest baseline" in err) == (True, False)
    assert ("so far" in " ".join(err.split())) == (kind == "scan")


@pytest.mark.parametrize("kind", RUNS)
def test_a_finished_run_lacks_nothing(bench, tmp_path, kind):
    status, out, err = bench(kind)
    _, record = saved(tmp_path)
    assert (status, json.loads(out), record["not_measured"]) == (0, record, [])
    assert ("unfinished" in err, "fastest baseline" in err) == (False, kind != "scan")


def test_a_signal_before_any_result_saves_nothing(bench, tmp_path):
    status, _, err = bench("train", terminate, at=1)
    assert (status, "Nothing had been measured" in err) == (75, True)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("kind", ["train", "infer"])
def test_a_failed_peer_is_not_unfinished_but_qualifies_the_ratio(bench, kind):
    status, out, err = bench(kind, throw(RunError("no /home/ada/cc")), at=3)
    assert (status, json.loads(out)["not_measured"], "/ada" in out) == (1, [], False)
    assert "fastest baseline that ran" in " ".join(err.split())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_process_that_is_ended_just_before_us_has_not_failed(
    bench, tmp_path, monkeypatch, number
):
    def ended():
        with child.Child() as process:
            process.call(signal.raise_signal, number)

    monkeypatch.setattr(child.time, "sleep", lambda seconds: seconds == 1 and terminate())
    assert bench("scan", ended, at=2)[0] == 75
    assert [result["status"] for result in saved(tmp_path)[1]["results"]] == ["ok"]


def test_a_disk_that_fills_keeps_the_last_whole_record(bench, tmp_path, monkeypatch):
    def fill():
        monkeypatch.setattr(os, "fsync", throw(OSError(errno.ENOSPC, "No space left on device")))

    status, out, err = bench("train", fill, at=2)
    assert (status, len(json.loads(out)["results"])) == (0, 3)
    assert ("No space left" in err, "Saved as" in err) == (True, False)
    assert saved(tmp_path)[1]["not_measured"] == RUNS["train"][1][0]


def test_runs_of_the_same_second_keep_a_file_each(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(bench_record, "now", lambda: "2026-01-02T03:04:05+00:00")
    bench("train"), bench("train")
    names = {path.name for path in tmp_path.rglob("*.json")}
    assert names == {"train-2026-01-02T030405.json", "train-2026-01-02T030405-2.json"}
