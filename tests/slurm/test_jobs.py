"""The batch scripts, on a real SLURM. Where only the script is on trial, Python is a stand-in."""

import json
import os
import sys
from pathlib import Path

import pytest

from resnet_jax.config import override
from resnet_jax.main import main
from tests.datasets import write
from tests.profiling.traces import write_export
from tests.training.small import ROOT, arguments_for, assert_same_run

WAITS_FOR_A_SIGNAL = f"""exec {sys.executable} -uc '
import os, signal, time
for number in (signal.SIGUSR1, signal.SIGTERM): signal.signal(number, lambda *_: os._exit(75))
print("ready")
time.sleep(100)'"""


@pytest.mark.cpu
def test_a_warned_job_saves_requeues_and_ends_with_the_same_bits(jobs, finished, small_set):
    packed, workdir = jobs.folder / "packed set", jobs.folder / "the run"
    assert main(["data", "pack", str(small_set), str(packed)]) == 0
    jobs.env["RESNET_JAX_LOCAL_DISK"] = str(disk := jobs.folder / "local disk")
    arguments = arguments_for(finished[0], jobs.folder, "'SLURM_RESTART_COUNT' not in os.environ")
    arguments += ["--data", packed, "--workdir", workdir]
    jobs.submit("train.sbatch", "--stage", "--fresh", *arguments)
    jobs.wait_for("Paused")
    jobs.call("scancel", "--batch", "--signal=USR1", jobs.id)
    assert jobs.ending() == ("COMPLETED", 0, 1), jobs.log
    for text in ("Start 1", "Saved at step 7", "Start 2", "Continuing at step", f"{disk}/resnet"):
        assert text in jobs.log
    assert_same_run(finished[0], workdir, finished[2] / "run")
    assert not [*disk.iterdir(), *jobs.folder.glob(".*")]


@pytest.mark.cpu
def test_two_nodes_train_as_two_devices_do(jobs, finished):
    jobs.env["JAX_NUM_CPU_DEVICES"] = "1"
    config = override(finished[0], {"workdir": str(jobs.folder / "run")})
    jobs.submit(
        "train_multinode.sbatch", *arguments_for(config, jobs.folder), options=["--gres=gpu:1"]
    )
    assert jobs.ending() == ("COMPLETED", 0, 0), jobs.log
    assert (jobs.log.count("2 x CPU"), jobs.log.count("Best top-1")) == (1, 1)
    assert_same_run(config, jobs.folder / "run", finished[2] / "run")


def test_scaling_is_measured_on_one_node_and_on_two(jobs, finished):
    jobs.env["JAX_NUM_CPU_DEVICES"] = "1"
    arguments = [*arguments_for(finished[0], jobs.folder), "--steps=2"]
    jobs.submit("scaling.sbatch", *arguments, options=["--nodes=2", "--gres=gpu:1"])
    assert jobs.ending() == ("COMPLETED", 0, 0), jobs.log
    records = map(json.loads, (jobs.folder / f"scaling-{jobs.id}.jsonl").read_text().splitlines())
    assert [(r["processes"], r["settings"]["batch_size"]) for r in records] == [(1, 8), (2, 16)]


def test_a_crash_is_not_requeued_and_arguments_arrive_whole(jobs):
    jobs.pretend('printf "<%s>" "$@" "$SLURM_PROCID/$SLURM_NTASKS"; echo; exit 1')
    jobs.env["SLURM_NTASKS"] = "1"  # as inside an interactive job
    jobs.submit("train_multinode.sbatch", "--data", "a b/$c *", "", options=["--gres=gpu:2"])
    assert jobs.ending() == ("FAILED", 1, 0)
    assert all(f"<train><--data><a b/$c *><><{rank}/4>" in jobs.log for rank in range(4))


def test_a_cancelled_job_stays_cancelled(jobs):
    jobs.pretend(WAITS_FOR_A_SIGNAL)
    write(jobs.folder / "set" / "resnet-jax-packed.json", "{}")
    write(jobs.folder / "set" / "train.array_record", "")
    jobs.env["RESNET_JAX_LOCAL_DISK"] = str(disk := jobs.folder / "disk")
    jobs.submit("train.sbatch", "--stage", "--data=set")
    jobs.wait_for("ready")
    assert len(list(disk.glob("*/*"))) == 2
    jobs.call("scancel", jobs.id)
    assert jobs.ending()[::2] == ("CANCELLED", 0)
    assert "Queueing again" not in jobs.log
    assert not [*disk.iterdir(), *jobs.folder.glob(".*")]


def test_without_requeueing_a_successor_goes_on_until_nothing_is_saved(jobs):
    first_saves = '((RESNET_JAX_RESTARTS)) && exit 75; rm "$RESNET_JAX_PROGRESS_FILE"'
    facts = 'echo "<${PWD##*/} $4 $SLURM_GPUS_ON_NODE $SLURM_CPUS_ON_NODE '
    facts += '$(squeue -hj "$SLURM_JOB_ID" -o %l)>"'
    jobs.pretend(f"{facts}; {first_saves}; {WAITS_FOR_A_SIGNAL}")
    jobs.env["RESNET_JAX_MAX_RESTARTS"] = "2"
    resources = ["--gres=gpu:3", "--cpus-per-gpu=2", "--time=7"]
    jobs.submit(
        "train.sbatch",
        "a b",
        options=[*resources, "--no-requeue", "--chdir=bin", "--output=../%j.log"],
    )
    jobs.wait_for("ready")
    jobs.call("scancel", "--batch", "--signal=USR1", jobs.id)
    jobs.wait_for()
    assert len(list(jobs.folder.glob("*.log"))) == 1
    assert jobs.log.count("<bin a b 3 6 7:00>") == 3, jobs.log
    assert "Giving up: 2 starts in a row" in jobs.log


def test_a_missing_environment_gives_the_command_that_makes_it(jobs):
    jobs.env["RESNET_JAX_VENV"] = "/no/such/venv"
    jobs.submit("train.sbatch")
    assert jobs.ending() == ("FAILED", 2, 0)
    assert f"make -C {ROOT} install VENV=/no/such/venv" in jobs.log.replace("\\", "")


def test_the_trainer_reads_the_jobs_time_limit(jobs):
    code = "from resnet_jax.cluster import slurm; print(slurm.seconds_left())"
    left = jobs.call("srun", "--time=10", f"--chdir={ROOT}", Path(sys.executable), "-c", code)
    assert 500 < float(left) <= 600


def test_a_profile_job_leaves_layers_a_peers_trace_and_a_page(jobs, finished, torch):
    config = override(finished[0], {"workdir": str(jobs.folder / "run")})
    jobs.submit(
        "profile.sbatch", *arguments_for(config, jobs.folder), "--steps=3", "--against=torch"
    )
    assert jobs.ending() == ("COMPLETED", 0, 0), jobs.log
    for text in ("Steps marked: 3", "with no profiler", "stage", "backward", "torch-eager is"):
        assert text in jobs.log
    assert "Time by layer" in (jobs.folder / f"resnet-jax-profile-{jobs.id}.html").read_text()
    (folder,) = jobs.folder.glob("run-profile/*")
    assert len(list(folder.glob("plugins/profile/*/*.trace.json.gz"))) == 1  # for Perfetto
    assert not (jobs.folder / "run").exists()


def test_a_profile_job_under_nsys_starts_no_second_profiler(jobs, finished):
    # A stand-in, since Nsight Systems records nothing without a GPU.
    nsys = f"""#!/usr/bin/env bash
        shift; while [[ $1 == --* ]]; do echo "$1"; out=${{1#--output=}}; shift; done
        [[ $1 == *.nsys-rep ]] && exec cp "{write_export(jobs.folder / "export")}" "$out"
        "$@" && echo report >"$out"
    """
    write(jobs.folder / "nsys", nsys)
    (jobs.folder / "nsys").chmod(0o755)
    jobs.env["PATH"] = f"{jobs.folder}:{os.environ['PATH']}"
    config = override(finished[0], {"workdir": str(jobs.folder / "run")})
    jobs.submit("profile.sbatch", "--nsys", *arguments_for(config, jobs.folder))
    assert jobs.ending() == ("COMPLETED", 0, 0), jobs.log
    assert "--cuda-graph-trace=node" in jobs.log
    assert "(Nsight Systems" in jobs.log
    left = {path.name for path in jobs.folder.glob("run-profile/*/*")}
    assert left == {"profile.json", "trace.nsys-rep"}
