"""The conditions that a measurement carries. No user or host names: records get posted."""

import contextlib
import importlib.metadata
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml
from jax.sharding import Mesh

from input_pipeline.resources import usable_cpus
from resnet_jax.runtime.devices import is_cuda

_PACKAGES = ("resnet-jax", "jax", "jaxlib", "flax", "optax")
_INPUT_PACKAGES = ("resnet-jax", "grain", "pillow", "simplejpeg", "cykooz-resizer")
_CUDA_PACKAGES = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


@dataclass(frozen=True)
class Machine:
    device: str
    devices: int
    cpu: str
    cores: int
    versions: dict[str, str]
    commit: str | None
    """Of the checkout that ran, if it was one; `-dirty` marks uncommitted changes."""
    driver: str | None = None
    power_limit_w: float | None = None


def describe_machine(mesh: Mesh | None) -> Machine:
    """Without a mesh, the host alone."""
    device = mesh.devices.flat[0] if mesh else None
    kind, cuda = device.device_kind if device else "cpu", device is not None and is_cuda(device)
    versions = {"python": platform.python_version()}
    for package in (_PACKAGES + _CUDA_PACKAGES * cuda) if mesh else _INPUT_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return Machine(
        device=kind,
        devices=mesh.size if mesh else 1,
        cpu=_cpu_name(),
        cores=usable_cpus(),
        versions=versions,
        commit=_commit(),
        **(_nvidia_facts(kind) if cuda else {}),
    )


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _nvidia_facts(name: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        facts["driver"] = pynvml.nvmlSystemGetDriverVersion()
        # NVML numbers the cards its own way, so give a limit only if all of this kind share it.
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        limits = {
            pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000
            for card in cards
            if pynvml.nvmlDeviceGetName(card) == name
        }
        facts["power_limit_w"] = limits.pop() if len(limits) == 1 else None
    return facts
