import itertools
import os
import random
import time

import pytest

from resnet_jax.cluster import slurm, tasks
from resnet_jax.cluster.tasks import JobTask, tasks_per_node, this_task
from resnet_jax.errors import InputError

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "node[1-2]",
    "SLURM_NTASKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_PROCID": "6",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "2",
    "SLURM_GPUS_ON_NODE": "4",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}


@pytest.fixture
def task_with(monkeypatch, tmp_path):
    monkeypatch.setattr(tasks, "_DEVICE_FILES", f"{tmp_path}/nvidia*")

    def task_with(terminal=False, **changes):
        monkeypatch.setattr(os, "isatty", lambda _: terminal)
        monkeypatch.setattr(os, "environ", {k: v for k, v in (SRUN | changes).items() if v})
        return this_task()

    return task_with


@pytest.mark.parametrize(
    ("changes", "gpus"),
    [
        ({}, (2,)),
        ({"SLURM_PTY_PORT": "40000"}, (2,)),  # submitted from an interactive job
        ({"CUDA_VISIBLE_DEVICES": "2"}, (0,)),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "1"}, (0,)),
        ({"CUDA_VISIBLE_DEVICES": "4,5", "SLURM_GPUS_PER_TASK": "h100:2"}, (0, 1)),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}, (4, 5)),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x8)", "SLURM_LOCALID": "0"}, (0, 1, 2, 3)),
        ({"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_each_task_takes_its_own_gpus(task_with, changes, gpus):
    task = task_with(**changes)
    assert (task.rank, task.size, task.gpus) == (6, 8, gpus)


def test_a_task_that_cannot_reach_its_neighbours_gpus_is_refused(task_with, tmp_path):
    bound = {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}
    (tmp_path / "nvidia0").touch()
    (tmp_path / "nvidia1").symlink_to("denied")
    with pytest.raises(InputError, match="--gpus-per-node=4"):
        task_with(**bound)
    assert task_with(**bound, SLURM_STEP_TASKS_PER_NODE="1(x8)", SLURM_LOCALID="0").gpus == (0,)
    (tmp_path / "denied").touch()
    assert task_with(**bound).gpus == (0,)


def test_gpus_that_do_not_divide_are_refused(task_with):
    with pytest.raises(InputError, match="--ntasks-per-node=4"):
        task_with(SLURM_STEP_TASKS_PER_NODE="5,3")


@pytest.mark.parametrize(
    "changes",
    [
        {"SLURM_STEP_NODELIST": None},
        {"SLURM_JOB_ID": None},
        {"terminal": True},
        {"SLURM_STEP_NUM_TASKS": "1"},
    ],
)
def test_a_shell_or_a_single_task_starts_no_cluster(task_with, changes):
    assert task_with(**changes) == JobTask()


def test_slurms_short_forms_are_read_back():
    rng = random.Random(0)
    for _ in range(200):
        counts = [rng.choice((1, 4, 12)) for _ in range(rng.randint(1, 30))]
        runs = [(count, len(list(group))) for count, group in itertools.groupby(counts)]
        assert (
            tasks_per_node(",".join(f"{c}(x{n})" if n > 1 else f"{c}" for c, n in runs)) == counts
        )
        seconds = rng.randrange(10 ** rng.randint(1, 7))
        text = f"{seconds // 86400}-{time.strftime('%H:%M:%S', time.gmtime(seconds))}"
        assert slurm.parse_duration(text.removeprefix("0-").removeprefix("00:") + "\n") == seconds
    assert slurm.parse_duration("UNLIMITED") is None


@pytest.mark.parametrize(("ahead", "left"), [(100, pytest.approx(100, abs=20)), (-100, None)])
def test_a_jobs_end_counts_unless_it_is_past(monkeypatch, ahead, left):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + ahead))
    assert slurm.seconds_left() == left
