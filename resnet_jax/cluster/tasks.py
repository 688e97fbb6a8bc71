"""Whether this process is one of several, and which GPUs are its own, from the environment."""

import contextlib
import glob
import os
import re
from dataclasses import dataclass

from resnet_jax.errors import InputError

_SRUN_SETS = (
    "SLURM_JOB_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
)
_DEVICE_FILES = "/dev/nvidia[0-9]*"


@dataclass(frozen=True)
class JobTask:
    rank: int = 0
    size: int = 1
    neighbours: int = 1
    """The tasks on this host, with this one."""
    by_slurm: bool = False
    gpus: tuple[int, ...] | None = None
    """Its own, among those that it can see. None leaves the choice to JAX."""


def this_task() -> JobTask:
    env = os.environ
    if env.get("JAX_COORDINATOR_ADDRESS") and env.get("JAX_NUM_PROCESSES"):
        size = _number("JAX_NUM_PROCESSES")
        return JobTask(_number("JAX_PROCESS_ID", below=size), size)
    # A batch script's shell has most of these, and that of `srun --pty` all. Neither has peers.
    if not all(map(env.get, _SRUN_SETS)) or os.isatty(0):
        return JobTask()
    size = _number("SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS")
    if size <= 1:
        return JobTask()
    counts = tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node, place = _number("SLURM_NODEID", default=0), _number("SLURM_LOCALID")
    neighbours = counts[node] if node < len(counts) else size
    rank = _number("SLURM_PROCID", below=size)
    return JobTask(rank, size, neighbours, by_slurm=True, gpus=_own_gpus(place, neighbours))


def is_leader() -> bool:
    """Whether this process speaks for the run."""
    with contextlib.suppress(InputError):
        return this_task().rank == 0
    return True


def tasks_per_node(text: str) -> list[int]:
    """SLURM's `2(x3),1` is `[2, 2, 2, 1]`."""
    groups = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", text)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]


def _own_gpus(place: int, neighbours: int) -> tuple[int, ...] | None:
    """JAX would take the one GPU numbered `SLURM_LOCALID`, however many the task has."""
    env = os.environ
    listed = env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES")
    reachable = sum(os.access(path, os.R_OK) for path in glob.glob(_DEVICE_FILES))
    visible = len(listed.split(",")) if listed else reachable
    if not visible or env.get("JAX_LOCAL_DEVICE_IDS") or env.get("JAX_PLATFORMS") == "cpu":
        return None
    on_node = _number("SLURM_GPUS_ON_NODE", default=visible)
    dealt_out = visible == _number("SLURM_GPUS_PER_TASK", default=0) or visible < on_node
    if dealt_out and neighbours > 1 and reachable == visible:  # by a cgroup
        raise InputError(
            "SLURM hides the other tasks' GPUs from this one, so NCCL cannot reach them. In place "
            f"of --gpus-per-task or --gpu-bind, give srun --gpus-per-node={visible * neighbours}: "
            "each task then takes its own share."
        )
    if dealt_out or visible == 1:
        return tuple(range(visible))
    if visible % neighbours:
        raise InputError(
            f"This node's {visible} GPUs do not divide among its {neighbours} tasks. "
            f"Use --ntasks-per-node={visible} or --ntasks-per-node=1."
        )
    each = visible // neighbours
    return tuple(range(place * each, (place + 1) * each))


def _number(name: str, *, default: int | None = None, below: int | None = None) -> int:
    text = os.environ.get(name, "").rpartition(":")[2]  # a count of GPUs may follow their type
    if text.isdecimal() and (below is None or int(text) < below):
        return int(text)
    if default is not None:
        return default
    limit = "" if below is None else f" below {below}"
    raise InputError(f"The variable {name} is {text!r}, but must be a whole number{limit}.")
