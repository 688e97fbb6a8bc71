import contextlib
import errno
import gzip
import json
import random
import resource
import shutil
import sqlite3
import subprocess
import sys

import pytest

from resnet_jax.profiling import traces
from tests.datasets import snapshot, write
from tests.profiling.traces import steps, write_export, write_trace
from tests.training.small import ROOT


@pytest.fixture
def files(tmp_path, h200_traces):
    """A whole trace of each format."""
    torch = write_trace(tmp_path / "a.json", steps(3))
    (zipped := tmp_path / "a.json.gz").write_bytes(gzip.compress(torch.read_bytes()))
    jax = shutil.copy(h200_traces / "tiny-batch/trace.xplane.pb", tmp_path)
    return [torch, zipped, write_export(tmp_path / "a ?#%.sqlite"), tmp_path / jax]


def test_formats_compare_with_each_other_and_stay_as_they_are(cli, files, tmp_path):
    before = snapshot(tmp_path)
    status, out, _ = cli("analyze", files[1], "--against", files[2], "--json")
    result = json.loads(out)
    assert (status, result["devices"][0]["kernel_sum_ms"], snapshot(tmp_path)) == (0, 30, before)
    assert (result["comparison"]["a_ms"], result["comparison"]["b_ms"]) == (10, 4)
    (call,) = result["comparison"]["against"]["api_calls"]
    assert (call["name"], call["count"], call["total_ms"]) == ("cudaLaunchKernel", 2, 2)


def test_a_file_that_is_cut_anywhere_is_refused(cli, files):
    rng = random.Random(0)
    for path in files:
        whole = path.read_bytes()
        for size in (0, len(whole) - 1, *(rng.randrange(20, len(whole)) for _ in range(8))):
            path.write_bytes(whole[:size])
            status, _, err = cli("analyze", path)
            assert (status, ("truncated" if size else "empty") in err) == (2, True), err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n1,2\n", "is not a trace"),
        ('{"name": 1}', "not a PyTorch profiler's trace"),
        ('{"traceEvents": [{"ph": "M", "name": null, "args": []}]}', "holds no event"),
        ('{"x":' + "[" * 200_000, "nested over"),
    ],
    ids=range(4),
)
def test_a_foreign_file_is_refused(cli, tmp_path, content, cause):
    write(tmp_path / "file\x1b", content)
    status, _, err = cli("analyze", "file\x1b")
    assert (status, cause in err, "\x1b" in err) == (2, True, False)


def test_what_cannot_be_read_says_what_to_do(cli, files, tmp_path, monkeypatch):
    with contextlib.closing(sqlite3.connect(files[2])) as database:
        database.execute("DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL")
    assert "no kernel table" in cli("analyze", files[2])[2]
    assert "is not replaced" in cli("analyze", files[0], "--html", files[0])[2]
    monkeypatch.setenv("PATH", "")
    write(tmp_path / "a.nsys-rep", "NVIDIA")
    for command in (("analyze", "a.nsys-rep"), ("profile", "--config", "demo", "--nsys")):
        assert "developer.nvidia.com/nsight-systems" in cli(*command)[2]
    monkeypatch.setattr(traces, "MAX_BYTES", files[1].stat().st_size)
    assert "over the limit" in cli("analyze", files[1])[2]


def test_profile_writes_no_page_into_its_data(cli, tmp_path):
    write(tmp_path / "data/cat/a.png", "")
    status, _, said = cli("profile", "--config", "demo", "--data", "data", "--html", "data/a.html")
    assert (status, "inside the data set" in said) == (2, True)


@pytest.mark.parametrize(("flag", "name"), [("--html", "page.html"), ("--export", "paper")])
def test_a_full_disk_is_named_with_what_to_do(cli, files, monkeypatch, flag, name):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("resnet_jax.storage.paths.replacing", full)
    status, _, said = cli("analyze", files[1], flag, name)
    said = " ".join(said.split())
    assert (status, name in said and ": No space left" in said, "Make room" in said) == (
        1,
        True,
        True,
    ), said


@pytest.mark.parametrize("cut", ["*.csv", "*.svg"])
def test_an_export_that_is_cut_short_leaves_the_earlier_one_whole(cli, files, tmp_path, cut):
    folder = tmp_path / "paper"
    assert cli("analyze", files[1], "--export", folder)[0] == 0
    sizes = {path: path.stat().st_size for path in folder.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = min(sizes[path] for path in folder.glob(cut)) // 2
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = cli("analyze", files[1], "--export", folder)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, {path: path.stat().st_size for path in folder.iterdir()}) == (1, sizes)


def test_a_foreign_trace_needs_no_jax(files):
    code = "import sys; from resnet_jax.main import main; "
    code += "sys.exit(main(['analyze', sys.argv[1]]) + ('jax' in sys.modules))"
    subprocess.run([sys.executable, "-c", code, files[0]], cwd=ROOT, check=True)
