"""What each task gets, for the ways in which people ask SLURM. Python is a stand-in."""

import re

import pytest

from tests.training.small import ROOT

REPORTS = 'echo "<$SLURM_NTASKS tasks see $CUDA_VISIBLE_DEVICES with $SLURM_CPUS_PER_TASK cores>"'
FOUR, EIGHT = "0,1,2,3", "0,1,2,3,4,5,6,7"


def tasks_in(log):
    found = re.findall(r"<(\d+) tasks see (\S*) with (\d+) cores>", log)
    return [(int(tasks), gpus, int(cores)) for tasks, gpus, cores in found]


@pytest.mark.parametrize(
    ("script", "options", "each"),
    [
        ("train", "", (1, "0", 16)),
        ("train", "--cpus-per-task=8", (1, "0", 8)),
        ("train_multinode", "--exclusive", (16, EIGHT, 8)),
        ("train_multinode", "--cpus-per-task=16", (8, FOUR, 8)),
        ("train_multinode", "--ntasks-per-node=4 --gpus-per-task=1 -c12", (8, FOUR, 12)),
        ("health", "--exclusive", (1, EIGHT, 64)),
    ],
)
def test_each_task_sees_the_nodes_gpus_and_has_its_cores(jobs, script, options, each):
    jobs.pretend(REPORTS)
    jobs.submit(f"{script}.sbatch", options=options.split())
    assert jobs.ending() == ("COMPLETED", 0, 0), jobs.log
    assert tasks_in(jobs.log) == [each] * each[0]


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ("--exclusive", (1, EIGHT, 64)),
        ("--gres=none --ntasks=2 --gpus-per-task=1 --cpus-per-task=3", (2, "0,1", 3)),
    ],
)
def test_a_successor_gets_the_same(jobs, options, each):
    jobs.pretend(f"{REPORTS}; ((RESNET_JAX_RESTARTS)) || exit 75")
    jobs.submit("train.sbatch", options=["--no-requeue", *options.split()])
    jobs.wait_for()
    assert tasks_in(jobs.log) == [each] * 2 * each[0], jobs.log


def test_every_script_is_accepted_as_it_is_and_with_either_count_of_cores(jobs):
    for script in (ROOT / "slurm").glob("*.sbatch"):
        for option in ("--quiet", "--exclusive", "--cpus-per-task=4", "--cpus-per-gpu=4"):
            jobs.call("sbatch", "--test-only", "--nodes=1", option, script)


def test_the_sites_examples_leave_a_job_its_gpus(jobs):
    jobs.pretend(REPORTS)
    examples = re.findall(
        r"^# export (SBATCH_\w+)=(\S+)", (ROOT / "slurm/site.sh").read_text(), re.M
    )
    jobs.env |= dict(examples)
    assert examples
    jobs.submit("train_multinode.sbatch")
    assert jobs.ending() == ("COMPLETED", 0, 0), jobs.log
    assert tasks_in(jobs.log) == [(8, FOUR, 8)] * 8
