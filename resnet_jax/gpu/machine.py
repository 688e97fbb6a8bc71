"""The conditions that a measurement carries. No user or host names: records get posted."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from input_pipeline.resources import usable_cpus
from resnet_jax.gpu.devices import is_cuda
from resnet_jax.gpu.monitor import open_sensors
from resnet_jax.records import Machine

_PACKAGES = ("resnet-jax", "jax", "jaxlib", "flax", "optax")
_INPUT_PACKAGES = ("resnet-jax", "grain", "pillow", "simplejpeg", "cykooz-resizer")
_CUDA_PACKAGES = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def describe_machine(mesh: Mesh | None) -> Machine:
    """Without a mesh, the host alone."""
    device = mesh.devices.flat[0] if mesh else None
    kind, cuda = device.device_kind if device else "cpu", device is not None and is_cuda(device)
    versions = {"python": platform.python_version()}
    packages = _PACKAGES if mesh else _INPUT_PACKAGES
    for package in (*packages, *_CUDA_PACKAGES) if cuda else packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    gpus = [one for one in mesh.local_devices if one.platform == "gpu"] if mesh else []
    return Machine(
        device=kind,
        devices=mesh.size if mesh else 1,
        cpu=_cpu_name(),
        cores=usable_cpus(),
        versions=versions,
        commit=_commit(),
        distribution=_distribution(),
        kernel=platform.release(),
        **(_gpu_conditions(gpus) if gpus else {}),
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


def _distribution() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return platform.system()


def _gpu_conditions(devices: Sequence[Any]) -> dict[str, Any]:
    fields = ("driver", "power_limit_w", "memory_total_mib", "partition")
    cards = [open_sensors(device).read(*fields) for device in devices]
    named = re.search(r"\bMIG (\S+)", devices[0].device_kind)
    limits = [card.power_limit_w for card in cards if card.power_limit_w]
    return {
        "driver": cards[0].driver,
        "power_limit_w": min(limits, default=None),
        "mig": named[1] if named else cards[0].partition,
        "memory_mib": None if named else cards[0].memory_total_mib,
        **_gpu_libraries(devices[0].client.platform_version),
    }


def _gpu_libraries(platform_version: str) -> dict[str, str | None]:
    """`platform_version` is the back end's, and ends like `cuda 12090` or `rocm 70002`."""
    if not (found := re.search(r"(cuda|rocm) (\d+)", platform_version.lower())):
        return {}
    number = int(found[2])
    if found[1] == "rocm":
        return {"toolkit": f"ROCm {_dotted(number)}", "nccl": _nccl("librccl.so.1")}
    major = number // 1000
    return {
        "toolkit": f"CUDA {major}.{number % 1000 // 10}",
        "cudnn": _cudnn() or _package(f"nvidia-cudnn-cu{major}"),
        "nccl": _nccl("libnccl.so.2") or _package(f"nvidia-nccl-cu{major}"),
    }


def _loaded(name: str) -> ctypes.CDLL:
    """Loading one ourselves could put the system's copy in the place of JAX's."""
    return ctypes.CDLL(name, os.RTLD_NOLOAD)


def _cudnn() -> str | None:
    with contextlib.suppress(OSError, AttributeError):
        return _dotted(_loaded("libcudnn.so.9").cudnnGetVersion())
    return None


def _nccl(name: str) -> str | None:
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        _loaded(name).ncclGetVersion(ctypes.byref(version))
    return _dotted(version.value) if version.value else None


def _package(name: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def _dotted(number: int) -> str:
    return f"{number // 10_000}.{number // 100 % 100}.{number % 100}"
