"""Notice a GPU that JAX is not using, and work out why."""

import importlib.metadata
import logging
import os
import re
from pathlib import Path

from resnet_jax.cluster import slurm
from resnet_jax.errors import InputError
from resnet_jax.gpu import wheels
from resnet_jax.jax_internals import BACKEND_LOGGER

log = logging.getLogger(__name__)

_DEVICES = Path("/dev")
_AMD_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_CUDA_LIBRARIES = ("libcudart.so*", "libcudnn.so*", "libcublas.so*", "libcusparse.so*")


def check_cpu_is_meant() -> None:
    """JAX is on the CPU: warn if there is a GPU, and refuse to waste one that SLURM has given."""
    if slurm.job_has_gpu() and not _cpu_was_chosen():
        raise InputError(
            f"This SLURM job was given a GPU, but JAX is on the CPU.\n{cause_and_fix()}\n"
            "To train on the CPU all the same, set JAX_PLATFORMS=cpu."
        )
    if _vendor() or slurm.job_has_gpu():
        log.warning(
            "THIS MACHINE HAS A GPU, BUT JAX IS ON THE CPU, which is hundreds of times slower.\n"
            + cause_and_fix()
        )


def hide_missing_driver() -> None:
    """With the CUDA plugin and no card, as on a login node, JAX logs a traceback and goes on."""
    logging.getLogger(BACKEND_LOGGER).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    no_driver = record.exc_info and "cuInit" in str(record.exc_info[1])
    return not no_driver or bool(_vendor()) or "cuda" in os.environ.get("JAX_PLATFORMS", "")


def gpu_is_expected() -> bool:
    """Before JAX has started."""
    return bool(_vendor()) and not _cpu_was_chosen()


def why_gpu_is_unused() -> str | None:
    """JAX is on the CPU. None if there is no GPU, or if the user chose so."""
    return _diagnose()[0] if gpu_is_expected() else None


def cause_and_fix() -> str:
    cause, fix = _diagnose()
    return f"  Cause: {cause}\n  Fix: {fix}"


def _diagnose() -> tuple[str, str]:
    if _cpu_was_chosen():
        return "JAX_PLATFORMS is set to cpu.", "unset JAX_PLATFORMS"
    for name in ("CUDA_VISIBLE_DEVICES", *(_AMD_VARIABLES if _vendor() == "amd" else ())):
        if os.environ.get(name) in ("", "-1"):
            return f"{name} hides every card.", f"unset {name}"
    plugin = _installed_plugin()
    if plugin is None:
        return (
            "JAX's GPU support is not installed.",
            'make install ACCELERATOR=rocm, or pip install "jax[rocm7-local]"'
            if _vendor() == "amd"
            else 'make install on this machine, or pip install "jax[cuda13]" ("jax[cuda12]" for a '
            "V100, or a driver before 580)",
        )
    if "rocm" in plugin:
        return (
            f"{plugin} is installed but found no card that it can use.",
            "check that ROCm 7 is installed, that amd-smi shows the card, and that you may open "
            "/dev/kfd (the render group). JAX_PLATFORMS=rocm makes JAX print its own reason.",
        )
    if mixture := wheels.mixture():
        return mixture
    if shadow := _shadowing_folder():
        return (
            f"{shadow} is on LD_LIBRARY_PATH, and its CUDA libraries shadow the ones from pip.",
            "unload the CUDA module (module unload cuda cudnn), or unset LD_LIBRARY_PATH",
        )
    return (
        f"{plugin} is installed but found no card that it can use; the driver may be too old.",
        "check that nvidia-smi shows the card, with driver 525 or newer (580 for cuda13); "
        "make install on this machine then takes the CUDA that suits it. "
        "JAX_PLATFORMS=cuda makes JAX print its own reason.",
    )


def _cpu_was_chosen() -> bool:
    return os.environ.get("JAX_PLATFORMS", "").strip().lower() == "cpu"


def _vendor() -> str | None:
    # Device files, not NVML, which a broken library path can break too.
    if any(_DEVICES.glob("nvidia[0-9]*")):
        return "nvidia"
    return "amd" if (_DEVICES / "kfd").exists() else None


def _installed_plugin() -> str | None:
    names = (package.name or "" for package in importlib.metadata.distributions())
    return next((n for n in names if re.fullmatch(r"jax.(cuda|rocm)\d*.plugin", n)), None)


def _shadowing_folder() -> str | None:
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        if "site-packages" not in folder and any(
            any(Path(folder).glob(pattern)) for pattern in _CUDA_LIBRARIES
        ):
            return folder
    return None
