import json
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resnet_jax
from resnet_jax.config import EarlyStoppingConfig, override
from resnet_jax.errors import RunError
from resnet_jax.training import display
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.evaluate import EvalMetrics
from resnet_jax.training.history import should_stop_early
from tests.datasets import snapshot
from tests.models.torchvision_weights import load_into
from tests.training.small import history_of, rows_of, weights_of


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
    counts = [names.count(name) for name in ("epoch", "step", "input", "evaluation", "saving")]
    assert (counts, "transfer" in names) == ([3, 15, 15, 3, 3], True)


def test_validation_equals_pytorchs_on_every_image_once(finished, small_set, torch):
    from resnet_jax.baselines import torch_model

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
    assert row.val_top5 is None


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
    assert "no longer bit-exact: kernels xla" in log
    assert re.search(r"ends at epoch 9, not 3, so the rate jumps from 0 to 0\.01\d ", log)

    assert resnet_jax.train(override(copy, changes)).history == result.history
    extended = resnet_jax.train(override(copy, changes | {"epochs": 20}))
    assert (len(extended.history), extended.stopped_early) == (9, True)  # a whole patience more


def test_a_loss_that_stays_nan_stops_the_run_and_keeps_the_checkpoint(copy, tmp_path, monkeypatch):
    before, load = snapshot(tmp_path / "run" / "checkpoints"), TrainStep.shard

    def load_poisoned(self, state):
        state.params["head"]["bias"] = np.full(3, np.nan, np.float32)
        return load(self, state)

    monkeypatch.setattr(TrainStep, "shard", load_poisoned)
    with pytest.raises(RunError, match="since step 16"):
        resnet_jax.train(override(copy, {"epochs": 4}))
    assert snapshot(tmp_path / "run" / "checkpoints") == before


@pytest.mark.parametrize("bad_epochs", [{4}, {4, 5}, {6}])
def test_weights_that_validate_to_nan_are_never_saved(copy, tmp_path, monkeypatch, bad_epochs):
    epochs = iter(range(4, 7))
    monkeypatch.setattr(
        "resnet_jax.training.evaluate.Evaluator.__call__",
        lambda *_: (
            EvalMetrics(15, np.nan, {"top1": 1})
            if next(epochs) in bad_epochs
            else EvalMetrics(15, 1, {"top1": 0})
        ),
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
