import subprocess
import sys
import threading

import pytest

from resnet_jax.errors import InputError, RunError
from resnet_jax.storage import lock
from resnet_jax.storage.lock import FolderLock
from tests.training.small import ROOT


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock, "STALE_SECONDS", 1)


@pytest.fixture
def never_stale(monkeypatch):
    monkeypatch.setattr(lock, "STALE_SECONDS", None)  # waiting for a heartbeat would be an error


def on_another_host(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock.socket, "gethostname", lambda: "node2")
        return FolderLock(folder)


def freeze(held):
    held._released.set()  # its file stays, and its heart stops


def test_a_living_process_is_named_and_a_killed_one_never_blocks(tmp_path, never_stale):
    code = "import sys, pathlib; from resnet_jax.storage.lock import FolderLock as L; "
    code += "L(pathlib.Path(sys.argv[1])).__enter__(); print(flush=True); input()"
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match=f"in use by process {other.pid}"):
            FolderLock(tmp_path).__enter__()
        other.kill()
    with FolderLock(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1
    assert not list(tmp_path.iterdir())


def test_another_host_is_refused_until_its_heart_stops(tmp_path, quick):
    with on_another_host(tmp_path) as first:
        with pytest.raises(InputError, match="on node2"):
            FolderLock(tmp_path).__enter__()
        first.require_held()
        freeze(first)
        with FolderLock(tmp_path), pytest.raises(RunError, match="taken over"):
            first.require_held()


def test_a_requeued_job_reclaims_its_own(tmp_path, monkeypatch, never_stale):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    freeze(on_another_host(tmp_path).__enter__())
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with FolderLock(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1


def test_a_second_step_of_the_same_job_is_refused(tmp_path, monkeypatch, quick):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with on_another_host(tmp_path), pytest.raises(InputError, match="SLURM job 7"):
        FolderLock(tmp_path).__enter__()


@pytest.mark.parametrize("content", [b"", b"\0" * 9, b"[]"])
def test_a_claim_that_was_cut_short_never_blocks(tmp_path, quick, content):
    (tmp_path / ".lock-0").write_bytes(content)
    with FolderLock(tmp_path):
        assert not (tmp_path / ".lock-0").exists()


def test_of_many_that_arrive_together_no_two_get_in(tmp_path, quick):
    gate, inside = threading.Barrier(6), []

    def claim():
        gate.wait()
        try:
            inside.append(FolderLock(tmp_path).__enter__())
        except InputError:
            return

    threads = [threading.Thread(target=claim) for _ in range(gate.parties)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(inside) <= 1
    for held in inside:
        held.release()
