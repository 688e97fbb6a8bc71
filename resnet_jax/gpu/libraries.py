"""The versions of the GPU libraries that JAX runs on."""

import contextlib
import ctypes
import importlib.metadata
import os
import re


def gpu_libraries(platform_version: str) -> dict[str, str | None]:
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
