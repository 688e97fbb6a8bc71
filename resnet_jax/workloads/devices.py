"""The devices that a workload spreads over, and whether they run its CUDA kernel."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu.devices import data_mesh, is_cuda

T = TypeVar("T")

log = logging.getLogger(__name__)


def visible_devices() -> list[Any]:
    data_mesh(1, 1)  # it explains a back end that cannot start
    return jax.local_devices()


def with_kernel(kernels: str, device: Any, build: Callable[[], T]) -> T | None:
    """What `build` makes of the CUDA kernel, or None if the JAX version is to be timed."""
    if kernels == "cuda" and not is_cuda(device):
        raise InputError("--kernels cuda needs an NVIDIA GPU, and JAX has none.")
    if kernels == "xla" or not is_cuda(device):
        return None
    try:
        return build()
    except RunError as error:
        if kernels == "cuda":
            raise
        log.warning(f"Timing the JAX version in place of the CUDA kernel. {error}")
        return None
