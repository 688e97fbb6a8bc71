"""What SLURM says about this process's job, and what the scripts in `slurm/` want to hear."""

import contextlib
import os
import re
import subprocess
import time


def in_job() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def job_has_gpu() -> bool:
    ids = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")  # "0" is a GPU
    count = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_GPUS") or "0"
    return in_job() and (bool(ids) or count != "0")


def submission() -> str | None:
    """Names one `sbatch`: a job keeps this through its requeues, and hands it to its successors."""
    job = os.environ.get("RESNET_JAX_FIRST_JOB") or os.environ.get("SLURM_JOB_ID")
    return f"{os.environ.get('SLURM_CLUSTER_NAME', '')}:{job}" if job else None


def restarts() -> int:
    """How many times the submission has started before."""
    count = os.environ.get("RESNET_JAX_RESTARTS") or os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def report_progress() -> None:
    """The batch script counts restarts in a file, and gives up unless a save removes it."""
    if path := os.environ.get("RESNET_JAX_PROGRESS_FILE"):
        with contextlib.suppress(OSError):
            os.unlink(path)


def seconds_left() -> float | None:
    """Until the job's time limit. An end that is past is a variable left over from another job."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")  # since SLURM 23.02
    if end.isdecimal():
        return left if (left := int(end) - time.time()) > 0 else None
    if not (in_job() and os.environ.get("SLURMD_NODENAME")):
        return None
    command = ["squeue", "--noheader", "--format=%L", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return parse_duration(answer.stdout)


def parse_duration(text: str) -> int | None:
    """`[[days-]hours:]minutes:seconds`. Anything else, such as `UNLIMITED`, is None."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text.strip())
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
