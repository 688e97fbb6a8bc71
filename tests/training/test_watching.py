import json
import logging
import math
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from resnet_jax.config import override
from resnet_jax.errors import InputError, Interrupted
from resnet_jax.training import run_files, tracker
from resnet_jax.training.events import Scalars
from resnet_jax.training.logs import Logs
from resnet_jax.training.tracker import Tracker
from resnet_jax.training.train import train
from tests.training.small import small_config


def scalars(workdir, tag):
    """As TensorBoard itself reads them."""
    events = EventAccumulator(str(Path(workdir, "tensorboard"))).Reload()
    return {event.step: event.value for event in events.Scalars(tag)}


def step(number, loss=None):
    return Scalars(1e9, number, {"step/loss": loss or number, "step/images_per_sec": 1})


def test_the_logged_steps_add_up_to_the_epochs(copy):
    result = train(override(copy, {"epochs": 4, "log.every_steps": 1}))
    losses, rates = (scalars(result.workdir, f"step/{tag}") for tag in ("loss", "lr"))
    last = result.history[-1]
    assert list(losses) == [16, 17, 18, 19, 20]
    assert sum(losses.values()) / 5 == pytest.approx(last.train_loss, rel=1e-5)
    assert rates[20] == pytest.approx(last.lr, rel=1e-5)
    assert all(0 < x < math.inf for x in scalars(result.workdir, "step/images_per_sec").values())
    assert list(scalars(result.workdir, "val/loss")) == [1, 2, 3, 4]


def test_a_restart_keeps_the_steps_up_to_its_checkpoint_wherever_a_kill_cut_the_file(tmp_path):
    logs = Logs(tmp_path, ())
    for number in (2, 4, 6):
        logs.add_step(step(number))
    (path,) = (tmp_path / "tensorboard").iterdir()
    whole = path.read_bytes()
    header, record = 40, (len(whole) - 40) // 3
    for cut in range(0, len(whole) + 1, 7):
        for old in path.parent.iterdir():
            old.unlink()
        path.write_bytes(whole[:cut])
        assert run_files.is_events(path)
        Logs(tmp_path, (), steps_done=5).add_step(step(6, loss=0.5))
        kept = {n: n for n in (2, 4)[: max(0, cut - header) // record]}
        assert scalars(tmp_path, "step/loss") == kept | {6: 0.5}
        assert len(list(path.parent.iterdir())) == 1


def two_starts(config, workdir, history):
    """The first is stopped after step 6, and the second goes on from step 4."""

    def start(done, steps, epochs):
        with Tracker(config, workdir) as sending:
            logs = Logs(workdir, (), done, sending.add)
            for number in steps:
                logs.add_step(step(number))
            if not epochs:
                raise Interrupted("asked to")
            logs.add_latest(history[:epochs])

    with pytest.raises(Interrupted):
        start(0, (2, 4, 6), 0)
    start(4, (6, 8), 1)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "LAST_SECONDS", 300)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_mlflow_gets_one_run_with_each_row_once(offline, finished, tmp_path):
    mlflow, history = pytest.importorskip("mlflow"), finished[1].history
    two_starts(small_config(log__to="mlflow"), tmp_path, history)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("resnet-jax").experiment_id])
    assert (run.info.status, run.data.params["batch_size"]) == ("FINISHED", "8")
    assert "workdir" not in run.data.params
    losses = client.get_metric_history(run.info.run_id, "step/loss")
    assert sorted((row.step, row.value) for row in losses) == [(n, n) for n in (2, 4, 6, 8)]
    (epoch,) = client.get_metric_history(run.info.run_id, "val/loss")
    assert (epoch.step, epoch.value) == (5, history[0].val_loss)


def test_wandb_gets_one_run_with_each_row_once(offline, finished, tmp_path):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    two_starts(small_config(log__to="wandb"), tmp_path, finished[1].history)
    stores = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(stores) == 2
    assert len({store.name for store in stores}) == 1
    rows = []
    for store in stores:  # a log in LevelDB's format, of which these fit one block
        data, at = store.read_bytes(), 7
        while at < len(data):
            length = int.from_bytes(data[at + 4 : at + 6], "little")
            items = Record.FromString(data[at + 7 : (at := at + 7 + length)]).history.item
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    losses = [(row["global_step"], row["step/loss"]) for row in rows if "step/loss" in row]
    assert losses == [(n, n) for n in (2, 4, 6, 8)]
    assert [row["epoch"] for row in rows if "val/loss" in row] == [1]


@pytest.mark.parametrize("fault", ["raise OSError('no route')", "os.abort()", "time.sleep(60)"])
def test_a_tracker_that_fails_crashes_or_hangs_costs_a_warning(
    fault, tmp_path, monkeypatch, caplog
):
    (tmp_path / "wandb.py").write_text(f"import os, time\n{fault}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tracker, "LAST_SECONDS", 0.2 if "sleep" in fault else 60)
    with caplog.at_level(logging.WARNING), Tracker(small_config(log__to="wandb"), tmp_path) as t:
        t.add(step(1))
    assert "Cannot log to wandb" in caplog.text


def test_a_missing_client_gives_the_line_that_installs_it(copy, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="make install EXTRAS=wandb"):
        train(override(copy, {"log.to": "wandb"}))


def test_report_marks_a_run_that_is_unfinished(copy, cli):
    def report():
        return cli("report", copy.workdir)[1]

    assert "nfinished" not in report()
    path = Path(copy.workdir, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"epochs": 9}))
    records = list(Path(copy.workdir).glob("checkpoints/*/run/metadata"))
    for patience, marked in ((0, True), (1, False)):  # no epoch can gain 100 points
        for record in records:
            fields = json.loads(record.read_text())
            stopping = {"early_stopping.patience": patience, "early_stopping.min_delta": 100}
            fields["settings"] |= {"epochs": 9} | stopping
            record.write_text(json.dumps(fields))
        assert ("Unfinished: 3 of 9 epochs" in report()) == marked
