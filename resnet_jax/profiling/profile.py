"""`profile`: trace our loop, and if asked the PyTorch baseline's step, each in its own process."""

import datetime
import logging
from collections.abc import Callable
from pathlib import Path

from resnet_jax.baselines.workload import Workload, require_torch
from resnet_jax.cluster import child
from resnet_jax.config import Config
from resnet_jax.errors import RunError
from resnet_jax.gpu import profile_metadata
from resnet_jax.profiling.traces import nsys
from resnet_jax.storage import paths
from resnet_jax.timing import Method

BASELINE_FOLDER = "torch"
_REPORT = "trace.nsys-rep"
Capture = Callable[[Config, Path, int, str | None], None]
"""Leaves a trace of so many steps in a folder. Given a report's name, `nsys` does the tracing."""

log = logging.getLogger(__name__)


def profile(
    capture: Capture, config: Config, steps: int, *, use_nsys: bool, torch_mode: str | None
) -> Path:
    """Returns a new folder beside the run's own. `torch_mode` may be `auto`."""
    parent = Path(f"{paths.work_folder(config)}-profile")
    stamp = f"{datetime.datetime.now():%Y-%m-%dT%H%M%S}"
    folder = paths.first_free(parent, lambda n: f"{stamp}-{n}" if n else stamp)
    wrapper = nsys.recording(folder / _REPORT) if use_nsys else []
    if torch_mode:
        require_torch(config)
    if config.data.path:
        paths.require_outside(parent, Path(config.data.path).expanduser(), "--workdir")
    paths.require_writable(parent, "--workdir")

    log.info("Profiling resnet-jax...")
    with child.Child(wrapper=wrapper) as process:
        process.call(capture, config, folder, steps, _REPORT if use_nsys else None)
    if use_nsys and not (folder / _REPORT).exists():
        raise RunError(
            "Nsight Systems left no report. It needs an NVIDIA GPU; see its output above."
        )
    if torch_mode:
        ours = profile_metadata.read_metadata(folder / profile_metadata.FILE)
        on_cpu = ours.machine["device"] == "cpu"
        if ours.machine["devices"] > 1 and not on_cpu:
            log.warning("PyTorch runs on one GPU. To compare, set CUDA_VISIBLE_DEVICES to one.")
        mode = ("eager" if on_cpu else "cuda-graph") if torch_mode == "auto" else torch_mode
        log.info(f"Profiling torch-{mode}, on a synthetic batch...")
        workload = Workload(config, ours.settings["model.num_classes"], Method(3, steps))
        child.call(_trace_torch, mode, workload.without_code(), on_cpu, folder / BASELINE_FOLDER)
    return folder


def capture_images(config: Config, folder: Path, steps: int, nsys_report: str | None) -> None:
    from resnet_jax.profiling.capture import capture

    capture(config, folder, steps, nsys_report)


def _trace_torch(mode: str, workload: Workload, on_cpu: bool, folder: Path) -> None:
    from resnet_jax.baselines import torch_step

    torch_step.measure(mode, workload, on_cpu=on_cpu, trace=folder)
