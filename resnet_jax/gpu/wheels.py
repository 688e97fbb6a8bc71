"""NVIDIA's wheels under JAX: use their compiler, and notice those of another CUDA among them.

This runs at every start, so it imports no JAX and reads only the names of folders.
"""

import contextlib
import logging
import os
import re
import shlex
import sys
from pathlib import Path

from resnet_jax import jax_internals
from resnet_jax.cluster import tasks

log = logging.getLogger(__name__)

_COMPILER_FOLDERS = {"12": "nvidia/cuda_nvcc", "13": "nvidia/cu13"}
_NVRTC_FOLDERS = {"12": "nvidia/cuda_nvrtc/lib", "13": "nvidia/cu13/lib"}
_SHARED_PATHS = re.compile(r"nvidia-(cudnn|nccl|nvshmem)-cu\d+")
"""Each CUDA's wheel of these writes the same files."""
_UNNUMBERED = re.compile(r"nvidia-(cu|nvjitlink|nvtx|nvvm)[a-z-]*")
"""From CUDA 13 on, most wheels have no `-cu13` in their names."""


def use_their_compiler() -> None:
    """Mosaic GPU takes the first `ptxas` on PATH, and XLA that of CUDA_ROOT.

    A cluster's CUDA module sets both, and an old `ptxas` aborts the process or miscompiles.
    """
    folder = _COMPILER_FOLDERS.get(_cuda_of_jax(_installed()) or "")
    roots = [Path(entry, folder).absolute() for entry in sys.path] if folder else []
    root = next((root for root in roots if os.access(root / "bin/ptxas", os.X_OK)), None)
    if root is None:  # JAX is on the CPU, or was installed for the system's own CUDA
        return
    others = [entry for entry in os.get_exec_path() if entry != str(root / "bin")]
    os.environ["PATH"] = os.pathsep.join([str(root / "bin"), *others])
    os.environ["CUDA_ROOT"] = os.environ["MOSAIC_GPU_CUDA_ROOT"] = str(root)
    jax_internals.set_cuda_root(str(root))


def nvrtc_libraries() -> list[str]:
    """Where to look for NVRTC, in order: the wheel for JAX's CUDA, and then the system's."""
    own = _cuda_of_jax(_installed())
    return [
        str(Path(folder, f"libnvrtc.so.{cuda}"))
        for cuda in ([own] if own else _NVRTC_FOLDERS)
        for folder in [
            *(Path(entry, _NVRTC_FOLDERS[cuda]).absolute() for entry in sys.path),
            Path(),
        ]
    ]


def warn_if_mixed() -> None:
    if tasks.is_leader() and (found := mixture()):
        log.warning("This environment mixes two versions of CUDA.\n  Cause: %s\n  Fix: %s", *found)


def mixture() -> tuple[str, str] | None:
    """Which wheels of another CUDA lie over JAX's, and the command that mends it."""
    versions = _installed()
    if (cuda := _cuda_of_jax(versions)) is None:
        return None
    foreign = [name for name in sorted(versions) if _cuda_of(name) not in (None, cuda)]
    clashing = [name for name in foreign if _SHARED_PATHS.fullmatch(name) or "plugin" in name]
    if not clashing:
        return None
    cause = f"JAX is for CUDA {cuda}, but {', '.join(clashing)} can take its libraries' place."
    pytorch = [name for name in ("torch", "torchvision", "timm") if name in versions]
    pip = f"{shlex.quote(sys.executable)} -m pip"
    fix = f"{pip} uninstall --yes {' '.join(pytorch + foreign)}"
    # Uninstalling also removes the files that JAX's own wheels had written.
    own = [name for name in sorted(versions) if name not in foreign]
    if shared := [f"{name}=={versions[name]}" for name in own if _SHARED_PATHS.fullmatch(name)]:
        fix += f" && {pip} install --force-reinstall --no-deps {' '.join(shared)}"
    if pytorch:
        cause += " PyTorch brings such wheels; make install EXTRAS=torch keeps them apart."
    return cause, fix


def nvidia_versions() -> dict[str, str]:
    return {name: version for name, version in sorted(_installed().items()) if "nvidia" in name}


def _installed() -> dict[str, str]:
    """Versions by name. `importlib.metadata` would open a file for each package."""
    versions: dict[str, str] = {}
    for folder in reversed(sys.path):
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    versions[name.lower().replace("_", "-")] = version
    return versions


def _cuda_of_jax(versions: dict[str, str]) -> str | None:
    """Of two plugins, the older, which runs with every driver and card that the newer does."""
    return next((cuda for cuda in _COMPILER_FOLDERS if f"jax-cuda{cuda}-plugin" in versions), None)


def _cuda_of(package: str) -> str | None:
    if found := re.fullmatch(r"nvidia-.+-cu(\d+)|jax-cuda(\d+)-\w+", package):
        return found[1] or found[2]
    return "13" if _UNNUMBERED.fullmatch(package) else None
