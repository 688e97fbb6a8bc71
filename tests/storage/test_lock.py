import os
import socket
import subprocess
import sys
import threading

import filelock
import pytest

from resnet_jax.errors import InputError, RunError
from resnet_jax.storage import lock
from resnet_jax.storage.lock import FolderLock
from tests.training.small import ROOT


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)


@pytest.fixture
def never_expires(monkeypatch):
    """Whoever would have to wait for a lease to end is refused."""
    acquire = filelock.SoftFileLease.acquire
    monkeypatch.setattr(filelock.SoftFileLease, "acquire", lambda lease, **_: acquire(lease, 2))


def held_on_another_host(folder, *, beating=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "node2")
        if not beating:
            patch.setattr(threading.Thread, "start", lambda _: None)
        return FolderLock(folder).__enter__()


def test_a_living_process_is_named_and_a_killed_one_never_blocks(tmp_path, request):
    code = "import sys, pathlib; from resnet_jax.storage.lock import FolderLock as L; "
    code += "held = L(pathlib.Path(sys.argv[1])).__enter__(); print(flush=True); input()"
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match=f"process {other.pid} on {socket.gethostname()}. "):
            FolderLock(tmp_path).__enter__()
        other.kill()
    request.getfixturevalue("never_expires")
    with FolderLock(tmp_path) as held:
        held.require_held()
    assert not list(tmp_path.iterdir())


def test_a_holder_whose_heart_stops_loses_its_lease_and_stops(tmp_path, quick):
    first = held_on_another_host(tmp_path, beating=False)
    first.require_held()
    with FolderLock(tmp_path) as second:
        with pytest.raises(RunError, match="taken over"):
            first.require_held()
        first.release()
        second.require_held()
        assert len(list(tmp_path.iterdir())) == 2


def test_a_holder_whose_folder_is_moved_stops(tmp_path):
    (folder := tmp_path / "run").mkdir()
    with FolderLock(folder) as held:
        os.link(folder / ".lock-lease", tmp_path / "backup")  # as `cp -al` does
        held.require_held()
        folder.rename(tmp_path / "moved")
        with pytest.raises(RunError, match="moved or removed"):
            held.require_held()


def test_a_requeued_job_takes_over_at_once(tmp_path, monkeypatch, never_expires):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = held_on_another_host(tmp_path)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with FolderLock(tmp_path), pytest.raises(RunError, match="taken over"):
        first.require_held()
    first.release()


@pytest.mark.parametrize(("job", "restarts"), [("7", "0"), ("8", "1")])
def test_another_step_or_job_is_refused_by_name(tmp_path, monkeypatch, quick, job, restarts):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = held_on_another_host(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    with pytest.raises(InputError, match="on node2, SLURM job 7"):
        FolderLock(tmp_path).__enter__()
    first.require_held()
    first.release()


def test_files_that_were_cut_short_or_left_by_an_earlier_release_never_block(tmp_path, quick):
    for name in (".lock-lease", ".lock-job", ".lock-" + 16 * "0a"):
        (tmp_path / name).write_bytes(b"\0" * 9)
    with FolderLock(tmp_path) as held:
        held.require_held()
    assert not list(tmp_path.iterdir())


def test_of_many_that_arrive_together_one_gets_in(tmp_path, quick):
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
    assert len(inside) == 1
    for held in inside:
        held.release()
