import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resnet_jax
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.errors import InputError
from resnet_jax.sweep import folder
from resnet_jax.sweep.members import Member, Options
from resnet_jax.training import run_files
from resnet_jax.training.checkpoint import Checkpoints
from resnet_jax.training.logs import Logs
from resnet_jax.training.record import RunRecord
from resnet_jax.training.run_files import IMAGE_RUN, IMAGE_SWEEP, TABLE_RUN, TABLE_SWEEP
from resnet_jax.training.workfolder import WorkFolder
from tests.datasets import snapshot, write
from tests.training.small import history_of, rows_of, small_config

KINDS = (IMAGE_RUN, TABLE_RUN, IMAGE_SWEEP, TABLE_SWEEP)
UNRELATED = (
    "slurm-7.out",
    ".thesis.partial",
    ".lock-notes",
    "skipped_files.txt",
    "checkpoints/big.partial/x",
    "checkpoints/7.orbax-checkpoint-tmp/x",
    "tensorboard/.partial",
    "tensorboard/events.out.tfevents.1700000000",
    "tensorboard/events.out.tfevents.1700000000000000000",
    "traces/mine.json",
    "damaged/photo.jpg",
    "parts/list.txt",
    "members/list.txt",
)


def enter(workdir, kind, *, fresh=False):
    config = small_config()
    if kind == IMAGE_RUN:
        with WorkFolder(workdir, config, PreemptionHandler()) as opened:
            opened.write_config(RunRecord({}, (), 1, ""))
        return
    plan = folder.make_plan([Member(0, config)], [("", ())], tables=kind != IMAGE_SWEEP)
    with folder.claimed(workdir, plan, Options(fresh), PreemptionHandler(), kind):
        pass


@pytest.mark.parametrize("first", KINDS)
def test_a_folder_holds_one_kind_of_run(tmp_path, first):
    enter(tmp_path, first)
    enter(tmp_path, first)
    before = snapshot(tmp_path)
    for second in set(KINDS) - {first}:
        with pytest.raises(InputError, match=f"holds {first}, and this is {second}"):
            enter(tmp_path, second)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (IMAGE_RUN, "config.json"),
        (IMAGE_RUN, "training_log.csv"),
        (IMAGE_RUN, "system_log.csv"),
        (IMAGE_RUN, "checkpoints/100/state/weights"),
        (IMAGE_RUN, "checkpoints/5.partial/model.pt"),
        (IMAGE_RUN, "traces/step-100/profile.json"),
        (TABLE_RUN, "config.json"),
        (TABLE_RUN, "training_log.csv"),
        (TABLE_SWEEP, "sweep.json"),
        (TABLE_SWEEP, "results.csv"),
        (TABLE_SWEEP, "parts/1-of-1/big.partial/x"),
        (IMAGE_SWEEP, "members/3/config.json"),
    ],
)
@pytest.mark.parametrize("begun", [False, True])
def test_a_strangers_file_under_one_of_our_names_is_refused(tmp_path, kind, name, begun):
    if begun:
        enter(tmp_path, kind)
    write(tmp_path / name, '{"format_version": 1, "epoch": 3}')
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="was not written by resnet-jax"):
        enter(tmp_path, kind, fresh=True)
    assert snapshot(tmp_path) == before


def test_unrelated_files_stay_where_they_are(copy, finished, tmp_path):
    workdir = tmp_path / "run"
    for name in UNRELATED:
        write(workdir / name, "precious")
    resnet_jax.train(copy)
    with WorkFolder(workdir, copy, PreemptionHandler()) as opened:
        opened.archive()
    files = {path for path in workdir.rglob("*") if path.is_file()}
    stayed = {path for path in files if not path.is_relative_to(workdir / "earlier")}
    assert stayed == {workdir / name for name in UNRELATED}
    assert {path.read_text() for path in stayed} == {"precious"}
    assert rows_of(workdir / "earlier/1") == rows_of(Path(finished[1].workdir))
    assert Checkpoints(workdir / "earlier/1").newest_first()[0].name == "15"

    enter(workdir, TABLE_RUN)
    enter(workdir, TABLE_SWEEP, fresh=True)
    assert {(workdir / name).read_text() for name in UNRELATED} == {"precious"}
    assert json.loads((workdir / "earlier/2/sweep.json").read_text())["kind"] == TABLE_RUN


def test_our_own_files_are_known_however_they_are_cut(copy, tmp_path):
    workdir = tmp_path / "run"
    (events,) = workdir.glob("tensorboard/*")
    logs = [workdir / name for name in ("config.json", "training_log.csv", "system_log.csv")]
    whole = {path: path.read_bytes() for path in (events, *logs)}
    for length in range(0, 500, 7):
        for path, data in whole.items():
            path.write_bytes(data[:length])
        run_files.require_usable(workdir, IMAGE_RUN)
        assert run_files.is_events(events)


def test_a_checkpoint_that_somebody_has_added_to_is_not_pruned(copy, tmp_path):
    checkpoints, newest = Checkpoints(tmp_path / "run"), tmp_path / "run/checkpoints/15"
    for step in ("1", "2"):
        shutil.copytree(newest, newest.with_name(step))
    write(newest.with_name("2") / "notes.txt", "precious")
    checkpoints.prune(checkpoints.read_record(newest))
    assert [newest.with_name(step).exists() for step in ("1", "2")] == [False, True]


def test_logs_that_cannot_be_written_warn_once_and_catch_up(tmp_path, caplog):
    history = history_of([10.0, 20.0, 30.0])
    logs = Logs(tmp_path, history[:1])
    (events,) = tmp_path.glob("tensorboard/*")
    for path in (events, tmp_path / "training_log.csv", tmp_path / "skipped_files.txt"):
        path.unlink(missing_ok=True)
        path.mkdir()
    logs.add_latest(history[:2])
    for _ in range(2):
        assert logs.add_skipped(["Cannot read a.png"]) is None
    assert caplog.text.count("The run goes on") == 3
    events.rmdir()
    (tmp_path / "training_log.csv").rmdir()
    logs.add_latest(history)
    assert [float(row["val_acc"]) for row in rows_of(tmp_path)] == [10, 20, 30]
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val/accuracy")
    assert [event.value for event in scalars] == [10, 20, 30]
