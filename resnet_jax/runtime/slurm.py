"""What SLURM says about this process."""

import os


def in_job() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def job_has_gpu() -> bool:
    ids = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")  # "0" is a GPU
    count = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_GPUS") or "0"
    return in_job() and (bool(ids) or count != "0")
