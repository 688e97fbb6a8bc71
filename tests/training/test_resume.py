import dataclasses
import itertools
import re
import shlex
import shutil
import signal
import threading

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resnet_jax
from input_pipeline.fingerprint import fingerprint
from input_pipeline.layouts import open_dataset
from resnet_jax import cli
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import override, settings
from resnet_jax.errors import InputError, Interrupted
from resnet_jax.main import build_parser, main
from resnet_jax.models.kernel_plan import plan_kernels
from resnet_jax.training import resume
from resnet_jax.training.compile import CompiledStep
from tests.datasets import snapshot, write_class_folders
from tests.training.small import assert_same_run, changes_of, rows_of


def interrupt(config, steps, error, action, **options):
    """Train, and do `action` once `steps` more have been dispatched."""
    call, counter = CompiledStep.__call__, itertools.count(1)

    def counted(*arguments):
        if next(counter) == steps:
            action()
        return call(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledStep, "__call__", counted)
        with pytest.raises(error) as caught:
            resnet_jax.train(config, **options)
    return str(caught.value)


def train_and_watch(config):
    """The history, and each step's batches on the devices and its loss. Nothing waits for them."""
    call, steps = CompiledStep.__call__, []

    def watched(step, state, hyper, window):
        state = call(step, state, hyper, window)
        steps.append(jax.tree.map(jax.numpy.copy, (step._placed or window, state.latest.loss)))
        return state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledStep, "__call__", watched)
        history = resnet_jax.train(config).history
    return history, *zip(*jax.device_get(steps), strict=True)


def send(number):
    return lambda: signal.raise_signal(number)


def tensorboard_epochs(workdir):
    events = EventAccumulator(str(workdir / "tensorboard"), purge_orphaned_data=False).Reload()
    return [event.step for event in events.Scalars("train/loss")]


@pytest.mark.cpu
def test_a_run_that_is_stopped_anywhere_and_moved_ends_with_the_same_bits(
    finished, small_set, tmp_path, monkeypatch, capsys
):
    config, _, folder = finished
    config = override(
        config, {"workdir": str(tmp_path / "first"), "checkpoint.every_seconds": 1e-6}
    )
    handler = signal.getsignal(signal.SIGTERM)
    assert "SIGTERM. Saved at step 2." in interrupt(config, 2, Interrupted, send(signal.SIGTERM))
    assert "Saved at step 5." in interrupt(config, 3, KeyboardInterrupt, send(signal.SIGINT))
    assert (rows_of(tmp_path / "first"), signal.getsignal(signal.SIGTERM)) == ([], handler)

    windowed = shutil.copytree(tmp_path / "first", tmp_path / "windowed")
    workdir = (tmp_path / "first").rename(tmp_path / "moved")
    data = shutil.copytree(small_set, tmp_path / "data")
    changes = {"workdir": str(workdir), "data.path": str(data), "data.workers": 5}
    _, batches, expected = train_and_watch(override(config, changes | {"data.cache": "off"}))
    assert_same_run(config, workdir, folder / "run")
    assert tensorboard_epochs(workdir) == [1, 2, 3]
    assert "Continuing at step 2 of 5 in epoch 1" in capsys.readouterr().err

    # Go on as a small step on a GPU does: from the middle of a window, at fixed addresses.
    plan = dataclasses.replace(
        plan_kernels(config, "cpu", 2), launch_bound=True, window=4, steps_in_flight=2
    )
    monkeypatch.setattr("resnet_jax.training.mesh_step.plan_kernels", lambda *_: plan)
    history, windows, losses = train_and_watch(override(config, {"workdir": str(windowed)}))
    for number, window, batch in zip(range(5, 15), windows, batches, strict=True):
        np.testing.assert_equal([x[number % 4] for x in window], [x[0] for x in batch])
    # That is another program, which may round otherwise. With norms over four values, each step
    # makes a last bit's difference 30 times larger, so only the first losses can be compared.
    np.testing.assert_allclose(losses[:2], expected[:2], rtol=1e-3)
    means = [float(rows_of(workdir)[0]["train_loss"]), np.mean(losses[:5]), np.mean(losses[5:])]
    assert [row.train_loss for row in history] == pytest.approx(means, rel=1e-4)
    assert not [t for t in threading.enumerate() if t.name.startswith(("prefetch", "save"))]


@pytest.mark.cpu
def test_a_damaged_checkpoint_is_set_aside_and_its_epoch_done_again(finished, copy, tmp_path):
    workdir = tmp_path / "run"
    files = [path for path in (workdir / "checkpoints/15/state").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    resnet_jax.train(copy)
    assert "Checkpoint 15 is damaged" in changes_of(workdir)
    assert (workdir / "damaged" / "15" / "run").is_dir()
    assert_same_run(copy, workdir, finished[2] / "run")
    assert tensorboard_epochs(workdir) == [1, 2, 3]

    for path in workdir.glob("checkpoints/*/state"):
        shutil.rmtree(path)
    with pytest.raises(InputError, match=r"(?s)Every checkpoint.*15: .* is missing.*--fresh"):
        resnet_jax.train(copy)


def test_another_experiment_is_refused_with_the_difference(copy, small_set, tmp_path):
    before = snapshot(tmp_path / "run")
    other = write_class_folders(tmp_path / "other", ("ant", "bee", "dog"), train=14, val=1)
    changed = override(copy, {"optimizer.lr": 0.5, "data.path": str(other)})
    with pytest.raises(InputError, match=r"(?s)lr: 0.02 -> 0.5.*cat, dog.*not fit a change of cl"):
        resnet_jax.train(changed, accept_changes=True)
    data = shutil.copytree(small_set, tmp_path / "data")
    shutil.copy(data / "train/ant/0.png", data / "train/bee/0.png")
    with pytest.raises(InputError, match=r"data: other training contents\n--accept-changes"):
        resnet_jax.train(override(copy, {"data.path": str(data)}))
    assert snapshot(tmp_path / "run") == before


def test_a_run_under_a_retuned_recipe_is_told_the_flags_that_continue_it(copy):
    retuned = {"optimizer.name": "muon", "optimizer.lr": 0.5, "epochs": 9, "data.flip": False}
    changed = override(copy, retuned | {"model.kernels": "reference", "augment.mixup": 0.2})
    with pytest.raises(InputError) as refusal:
        resnet_jax.train(changed)
    flags = re.search("as it began, add (.*) to this command", str(refusal.value))[1]
    args = build_parser("train").parse_args(["train", "--config=x", "--lr=7", *shlex.split(flags)])
    assert override(changed, cli.changes(args)) == copy
    # No text stands for an unset name, and no flag brings back a user's code or data.
    was = settings(copy)
    for key, value in (("data.group", "site"), ("optimizer.name", "custom"), ("data", "other")):
        assert not resume.way_back([key], was, was | {key: value})


def test_packing_keeps_the_fingerprint_unless_it_resizes(small_set, tmp_path):
    for name, options in (("same", []), ("smaller", ["--short-side", "8"])):
        assert main(["data", "pack", str(small_set), str(tmp_path / name), *options]) == 0
    source, same, smaller = (
        fingerprint(open_dataset(path).train)
        for path in (small_set, tmp_path / "same", tmp_path / "smaller")
    )
    assert same == source
    assert [part for part in source if smaller[part] != source[part]] == ["contents"]


def test_an_accepted_batch_size_goes_on_from_the_same_share_of_the_epoch(copy, tmp_path):
    smaller = override(copy, {"epochs": 5, "batch_size": 4})
    message = interrupt(smaller, 6, Interrupted, send(signal.SIGUSR1), accept_changes=True)
    assert "Saved at step 21." in message  # 6 of 10, which is 3 of 5
    with pytest.raises(InputError, match="epochs: 5 -> 4"):
        resnet_jax.train(override(smaller, {"epochs": 4}))
    result = resnet_jax.train(override(copy, {"epochs": 5}), accept_changes=True)
    assert [row.step for row in result.history] == [5, 10, 15, 23, 28]
    assert "Step 21: Accepted a change of batch_size: 4 -> 8." in changes_of(tmp_path / "run")


def test_a_fresh_start_keeps_the_old_run_and_is_not_repeated_by_a_requeue(
    copy, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    before, other = snapshot(tmp_path / "run"), override(copy, {"optimizer.lr": 0.5})
    assert "without --fresh" in interrupt(other, 1, Interrupted, send(signal.SIGUSR1), fresh=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")

    def run_out_of_time():
        monkeypatch.setattr(PreemptionHandler, "reason", lambda _: "the time limit")

    assert "limit. Saved at step 2." in interrupt(
        other, 1, Interrupted, run_out_of_time, fresh=True
    )
    assert [path.name for path in (tmp_path / "run" / "earlier").iterdir()] == ["1"]
    (tmp_path / "run" / "earlier" / "1").rename(tmp_path / "old")
    shutil.rmtree(tmp_path / "run")
    assert snapshot((tmp_path / "old").rename(tmp_path / "run")) == before


def test_the_logs_of_a_run_whose_checkpoints_were_purged_are_kept(copy, tmp_path):
    rows = rows_of(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    interrupt(copy, 1, Interrupted, send(signal.SIGUSR1))
    assert rows_of(tmp_path / "run" / "earlier" / "1") == rows
