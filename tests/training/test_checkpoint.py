import errno
import random
import resource
import shutil
import signal

import jax
import ml_dtypes
import numpy as np
import pytest

from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.storage import store
from resnet_jax.training import checkpoint_manager
from resnet_jax.training.checkpoint import Checkpoints, DamagedError
from resnet_jax.training.checkpoint_manager import WriterProcess
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.record import RunRecord
from tests.datasets import snapshot, write
from tests.training.small import history_of, small_config


@pytest.fixture(scope="module")
def state():
    return TrainStep(small_config(), 3, data_mesh(8)).initial_state()


def save(workdir, state, step, accuracies, *writer):
    """Of a run with one step an epoch."""
    workdir.mkdir(exist_ok=True)
    record = RunRecord({"batch_size": 1}, (), 1, "", history_of(accuracies))
    return Checkpoints(workdir, *writer).save(state._replace(step=np.int32(step)), record)


ODD = {
    **{key: np.int32(n) for n, key in enumerate(["", "%", "%2E", "..", "a.b", "a/b", "0", "é '"])},
    "a": {"b": np.arange(3).astype(ml_dtypes.bfloat16), "none": {}, "": np.array([True, False])},
    "empty": np.zeros((0, 2), ml_dtypes.bfloat16),
    "strided": np.arange(6.0).reshape(2, 3).T,
}


def assert_is_odd(tree):
    def contents(array):
        return array.shape, array.dtype, array.tobytes()

    assert jax.tree.map(contents, tree) == jax.tree.map(contents, ODD)


def names(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


@pytest.mark.parametrize("name", ["run", "run [1] *?", "é %20 {a}#:"])
def test_the_latest_two_and_the_best_stay_and_open(tmp_path, state, name):
    workdir, accuracies = tmp_path / name, [50.0, 10.0, 30.0, 20.0]
    for epochs in range(1, 5):
        save(workdir, state, epochs, accuracies[:epochs])
    assert names(workdir) == ["1", "3", "4"]
    for place in (workdir, tmp_path / "moved [2]", tmp_path / "plain"):
        checkpoints = Checkpoints(workdir := workdir.rename(place))
        restored = checkpoints.restore(checkpoints.newest_first()[0], state)
        jax.tree.map(np.testing.assert_array_equal, restored, state._replace(step=4))


@pytest.mark.parametrize("name", ["run", "run [1]"])
def test_any_keys_and_any_arrays_come_back(tmp_path, name):
    checkpoint_manager.write(tmp_path / name / "1", ODD, {}, None)
    assert_is_odd(checkpoint_manager.read(tmp_path / name / "1"))


def test_nothing_is_pruned_until_the_new_checkpoint_has_its_name(tmp_path, monkeypatch):
    def write_step(step):
        checkpoint_manager.write(tmp_path / "checkpoints" / step, {"x": np.ones(1)}, {}, None)

    def full_disk(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_step("1")
    write_step("2")
    with monkeypatch.context() as patch:
        patch.setattr(store, "_sync", full_disk)
        with pytest.raises(RunError, match="No space left"):
            write_step("3")
    assert names(tmp_path) == ["1", "2"]
    monkeypatch.setattr(store, "remove_partials", lambda *_: None)  # as if killed before that
    write_step("3")
    assert names(tmp_path) == ["1.partial", "2", "3"]

    write(notes := tmp_path / "checkpoints/4.partial/notes.txt", "precious")
    with pytest.raises(RunError, match="in the way"):
        write_step("4")
    assert notes.exists()


def test_the_newest_whole_record_is_found_and_verified_once(tmp_path, state, monkeypatch):
    assert Checkpoints(tmp_path).newest_record() is None
    save(tmp_path, state, 1, [5.0])
    save(tmp_path, state, 2, [5.0, 6.0])
    assert len(Checkpoints(tmp_path).newest_record().history) == 2
    with monkeypatch.context() as patch:
        patch.delattr(store, "_checksum")
        assert len(Checkpoints(tmp_path).newest_record().history) == 2
    write(tmp_path / "checkpoints/2/state/_METADATA", "changed")
    assert len(Checkpoints(tmp_path).newest_record().history) == 1


def test_an_epoch_is_saved_before_and_after_its_validation_and_only_once(tmp_path, state):
    assert [save(tmp_path, state, 1, done) for done in ([], [], [5.0])] == [True, False, True]
    assert [path.name for path in Checkpoints(tmp_path).newest_first()] == ["1", "1-unvalidated"]


def test_any_damage_to_any_file_shows(tmp_path, state):
    save(tmp_path, state, 1, [5.0])
    checkpoints, folder, rng = Checkpoints(tmp_path), tmp_path / "checkpoints/1", random.Random(0)
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) > 4
    for path in files:
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[rng.randrange(len(whole))] ^= 1
        for content in (flipped, whole[: len(whole) // 2], b"", None):
            path.unlink() if content is None else path.write_bytes(content)
            with pytest.raises(DamagedError):
                checkpoints.read_record(folder)
        path.write_bytes(whole)
    assert checkpoints.read_record(folder).history[0].val_acc == 5


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    folder = tmp_path / "checkpoints" / "1"
    write(folder / "run" / "metadata", '{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        Checkpoints(tmp_path).read_record(folder)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_write_leaves_the_earlier_checkpoint_alone(tmp_path, state):
    save(tmp_path, state, 1, [5.0])
    before, limits = snapshot(tmp_path / "checkpoints/1"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Cannot save .* File too large.* is whole"):
            save(tmp_path, state, 2, [5.0, 6.0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    # Writes still in flight may leave scrap behind, which is no checkpoint and goes with the next.
    assert Checkpoints(tmp_path).newest_first() == [tmp_path / "checkpoints/1"]
    assert snapshot(tmp_path / "checkpoints/1") == before


def test_what_a_kill_left_of_a_save_is_ignored_and_removed(tmp_path, state):
    save(tmp_path, state, 1, [5.0])
    for scrap in ("2.partial", "2.partial.orbax-checkpoint-tmp"):
        shutil.copytree(tmp_path / "checkpoints/1", tmp_path / "checkpoints" / scrap)
    assert len(Checkpoints(tmp_path).newest_first()) == 1
    save(tmp_path, state, 2, [5.0, 6.0])
    assert names(tmp_path) == ["1", "2"]


def test_the_writer_of_a_gpu_run_outlasts_signals_and_is_not_missed(tmp_path, state, caplog):
    with WriterProcess() as writer:
        writer._child._process.send_signal(signal.SIGTERM)
        save(tmp_path, state, 1, [5.0], writer)
        writer(tmp_path / "odd" / "1", ODD, {}, None)
        resource.prlimit(writer._child._process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(RunError, match="File too large"):
            save(tmp_path, state, 2, [5.0, 6.0], writer)
        assert "slower" not in caplog.text
        writer._child._process.kill()
        writer._child._process.wait()
        save(tmp_path, state, 2, [5.0, 6.0], writer)
    for step in (1, 2):
        restored = Checkpoints(tmp_path).restore(tmp_path / "checkpoints" / str(step), state)
        jax.tree.map(np.testing.assert_array_equal, restored, state._replace(step=step))
    assert_is_odd(checkpoint_manager.read(tmp_path / "odd" / "1"))
