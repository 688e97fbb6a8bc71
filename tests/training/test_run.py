import csv
import dataclasses
import json
import re
import shutil
import threading

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resnet_jax
from resnet_jax.config import EarlyStoppingConfig, override
from resnet_jax.errors import InputError, RunError
from resnet_jax.models.kernels import plan_kernels
from resnet_jax.runtime.devices import data_mesh
from resnet_jax.training import display
from resnet_jax.training.checkpoint import Checkpoints, RunRecord, latest_record
from resnet_jax.training.evaluation import Scores
from resnet_jax.training.history import Epoch, should_stop_early
from resnet_jax.training.logs import Logs
from resnet_jax.training.step import TrainStep
from tests.datasets import snapshot, write, write_class_folders
from tests.models.torchvision_weights import load_into
from tests.training.small import small_config


@pytest.fixture(scope="module")
def finished(small_set, tmp_path_factory):
    """A run of three epochs, inside a profiler trace."""
    folder, before = tmp_path_factory.mktemp("finished"), snapshot(small_set)
    config = small_config(data__path=str(small_set), workdir=str(folder / "run"), precision="fp32")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    with jax.profiler.trace(folder / "trace", profiler_options=options):
        result = resnet_jax.train(config)
    assert snapshot(small_set) == before
    return config, result, folder


@pytest.fixture
def copy(finished, tmp_path):
    """A config for a private copy of the finished run."""
    config, result, _ = finished
    shutil.copytree(result.workdir, tmp_path / "run")
    return override(config, {"workdir": str(tmp_path / "run")})


def weights_of(config, workdir):
    with Checkpoints(workdir) as checkpoints:
        like = TrainStep(config, 3, data_mesh(8)).initial_state()
        return checkpoints.restore(latest_record(workdir).history[-1].step, like)


def rows_of(workdir):
    with open(workdir / "training_log.csv") as file:
        return list(csv.DictReader(file))


def test_the_csv_and_tensorboard_hold_the_history(finished):
    _, result, folder = finished
    rows = rows_of(folder / "run")
    contract = "epoch,lr,train_loss,train_acc,val_loss,val_acc,epoch_time_s,images_per_sec"
    assert list(rows[0])[:8] == contract.split(",")
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    losses = pytest.approx([row.train_loss for row in result.history], rel=1e-6)
    assert [float(row["train_loss"]) for row in rows] == losses
    events = EventAccumulator(str(folder / "run" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == losses
    assert [event.step for event in events.Scalars("speed/data_wait_percent")] == [1, 2, 3]
    assert json.loads((folder / "run" / "config.json").read_text())["resolved"]["num_classes"] == 3


def test_the_trace_marks_each_phase(finished):
    (path,) = finished[2].rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    counts = [names.count(name) for name in ("step", "input", "evaluation", "saving")]
    assert counts == [15, 15, 3, 3]


def test_validation_equals_pytorchs_on_every_image_once(finished, small_set, torch):
    from resnet_jax.measure import torch_model

    config, result, folder = finished
    state, model = weights_of(config, folder / "run"), torch_model.build_model(config.model, 3)
    load_into(model.eval(), state.params, state.batch_stats)
    files = sorted(small_set.glob("val/*/*.png"))  # 15: not a whole number of batches
    images = np.stack([Image.open(file) for file in files]) / 255
    images = (images - torch_model.MEAN_RGB) / torch_model.STD_RGB
    logits = model(torch.tensor(images).float().permute(0, 3, 1, 2))
    labels = torch.arange(15) // 5
    row = result.history[-1]
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert row.val_loss == pytest.approx(loss, rel=1e-4)
    assert row.val_acc == pytest.approx(100 * (logits.argmax(1) == labels).sum().item() / 15)
    assert row.val_top5 == 100


def test_an_interrupted_run_continues_to_the_same_weights(finished, tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("a GPU's sums are not reproducible")
    config, unbroken, folder = finished
    config = override(config, {"workdir": str(tmp_path)})

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Logs, "add_latest", interrupt)  # after the first save, before its row
        with pytest.raises(KeyboardInterrupt):
            resnet_jax.train(config)
    # Continue as a small step on a GPU does: from the middle of a window, at fixed addresses.
    plan = dataclasses.replace(plan_kernels(config, "cpu", 2), launch_bound=True, window=4)
    monkeypatch.setattr("resnet_jax.training.step.plan_kernels", lambda *_: plan)
    resumed = resnet_jax.train(override(config, {"data.workers": 5, "data.cache": "off"}))
    assert [row.val_loss for row in resumed.history] == [row.val_loss for row in unbroken.history]
    assert [row["epoch"] for row in rows_of(tmp_path)] == ["1", "2", "3"]
    states = weights_of(config, tmp_path), weights_of(config, folder / "run")
    jax.tree.map(np.testing.assert_array_equal, *states)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("feed")]


def test_a_finished_run_does_no_steps(finished, copy, tmp_path, capsys):
    before = snapshot(tmp_path / "run" / "checkpoints")
    assert resnet_jax.train(copy).history == finished[1].history
    assert "nothing to do" in capsys.readouterr().err
    assert snapshot(tmp_path / "run" / "checkpoints") == before


def test_a_run_moves_to_other_kernels_and_stops_early(copy, monkeypatch, capsys):
    monkeypatch.setattr(display, "LOG_LINE_SECONDS", 0)
    changes = {"epochs": 9, "model.kernels": "reference"}
    changes |= {"early_stopping.patience": 4, "early_stopping.min_delta": 100}
    result = resnet_jax.train(override(copy, changes))
    assert (len(result.history), result.stopped_early) == (5, True)
    assert result.kernels.startswith("reference")
    log = capsys.readouterr().err
    assert re.search(r"epoch 4/9  [1-4]/5 .* images/s .* left", log)
    assert all(len(line) <= 80 for line in log.splitlines() if line.count("%") == 4)
    assert "\x1b" not in log


def test_another_experiment_is_refused_with_the_difference(copy, tmp_path):
    before = snapshot(tmp_path / "run")
    other = write_class_folders(tmp_path / "other", ("ant", "bee", "dog"), train=14, val=1)
    with pytest.raises(InputError, match=r"(?s)optimizer.lr: 0.02 -> 0.5.*cat, dog.*--workdir"):
        resnet_jax.train(override(copy, {"optimizer.lr": 0.5, "data.path": str(other)}))
    assert snapshot(tmp_path / "run") == before


def test_a_checkpoint_from_a_newer_release_or_a_damaged_one_is_named(copy, tmp_path):
    latest = tmp_path / "run" / "checkpoints" / "15"
    shutil.rmtree(latest / "state")
    with pytest.raises(InputError, match=r"checkpoints/15 cannot be read"):
        resnet_jax.train(override(copy, {"epochs": 4}))
    write(latest / "run" / "metadata", '{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        resnet_jax.train(copy)


def test_a_loss_that_stays_nan_stops_the_run_and_keeps_the_checkpoint(copy, tmp_path, monkeypatch):
    before, load = snapshot(tmp_path / "run" / "checkpoints"), TrainStep.load

    def load_poisoned(self, state):
        state.params["head"]["bias"] = np.full(3, np.nan, np.float32)
        return load(self, state)

    monkeypatch.setattr(TrainStep, "load", load_poisoned)
    with pytest.raises(RunError, match="since step 16"):
        resnet_jax.train(override(copy, {"epochs": 4}))
    assert snapshot(tmp_path / "run" / "checkpoints") == before


@pytest.mark.parametrize("bad_epochs", [{4}, {4, 5}, {6}])
def test_weights_that_validate_to_nan_are_never_saved(copy, tmp_path, monkeypatch, bad_epochs):
    epochs = iter(range(4, 7))
    monkeypatch.setattr(
        "resnet_jax.training.loop.Evaluator.__call__",
        lambda *_: Scores(15, np.nan, 1, 1) if next(epochs) in bad_epochs else Scores(15, 1, 0, 0),
    )
    config = override(copy, {"epochs": 6})
    if bad_epochs == {4}:
        assert resnet_jax.train(config).best.epoch != 4
    else:
        with pytest.raises(RunError, match=f"validation loss .* step {5 * min(bad_epochs)}"):
            resnet_jax.train(config)
    saved = {int(path.name) // 5 for path in (tmp_path / "run" / "checkpoints").iterdir()}
    assert not saved & bad_epochs


def test_a_broken_image_is_named_or_listed(finished, small_set, tmp_path):
    data = shutil.copytree(small_set, tmp_path / "data")
    broken = data / "val" / "bee" / "3.png"
    broken.write_bytes(broken.read_bytes()[:100])
    config = override(finished[0], {"data.path": str(data), "workdir": f"{data}-run"})
    with pytest.raises(RunError, match=r"val/bee/3\.png"):
        resnet_jax.train(config)
    resnet_jax.train(override(config, {"data.skip_unreadable": True}))
    (line,) = (tmp_path / "data-run" / "skipped_files.txt").read_text().splitlines()
    assert "val/bee/3.png" in line


def history_of(accuracies):
    blank = Epoch(*[0] * len(dataclasses.fields(Epoch)))
    return tuple(
        dataclasses.replace(blank, epoch=n, step=n, val_acc=accuracy)
        for n, accuracy in enumerate(accuracies, start=1)
    )


@pytest.mark.parametrize("name", ["run", "run [1] *?", "é %20 {a}#:"])
def test_the_latest_and_the_best_checkpoint_stay_and_open(tmp_path, name):
    workdir = tmp_path / name
    state = TrainStep(small_config(), 3, data_mesh(8)).initial_state()
    history = history_of([10.0, 50.0, 30.0, 20.0])
    for epochs in range(1, 5):
        with Checkpoints(workdir) as checkpoints:  # reopened, as by a restart
            checkpoints.save(state, RunRecord({}, (), 0, "", history[:epochs]))
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["2", "4"]
    for place in (workdir, tmp_path / "moved [2]", tmp_path / "plain"):
        workdir = workdir.rename(place)
        jax.tree.map(np.testing.assert_array_equal, weights_of(small_config(), workdir), state)


@pytest.mark.parametrize(
    ("accuracies", "patience", "min_delta", "stops"),
    [
        ([5, 4, 3], 2, 0, True),
        ([5, 4, 6], 2, 0, False),
        ([5, 5, 5], 2, 0, True),
        ([5, 5.4, 5.8], 2, 1, True),
        ([5, 5.6, 6.2], 2, 1, False),
        ([5, 4, 3], 0, 0, False),
    ],
)
def test_early_stopping(accuracies, patience, min_delta, stops):
    config = EarlyStoppingConfig(patience, min_delta)
    assert should_stop_early(history_of(accuracies), config) == stops
