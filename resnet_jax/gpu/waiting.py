"""Waiting for an array on an NVIDIA card as PyTorch waits: by asking the driver.

`block_until_ready` sleeps until a chain of threads has passed the news on. On a virtual machine
that took as long again as ResNet-50 takes for one image.
"""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

from jax import Array

from resnet_jax.gpu.devices import is_cuda

_NON_BLOCKING = 1
_NOT_READY = 600


def waiter(device: Any) -> Callable[[Array], Any]:
    """A function that returns once its array, which is on `device`, has been computed."""
    if is_cuda(device):
        with contextlib.suppress(OSError):
            return _Stream(ctypes.CDLL("libcuda.so.1"), device.local_hardware_id).wait
    return lambda array: array.block_until_ready()


class _Stream:
    """One of our own, which does nothing but follow arrays."""

    def __init__(self, driver: Any, ordinal: int) -> None:
        device, context, self._handle = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
        if (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or driver.cuCtxSetCurrent(context)
            or driver.cuStreamCreate(ctypes.byref(self._handle), _NON_BLOCKING)
        ):
            raise OSError("The driver gave no stream.")
        self._query = driver.cuStreamQuery

    def wait(self, array: Any) -> None:
        array.__dlpack__(stream=self._handle.value)  # that makes the stream wait for it
        while (status := self._query(self._handle)) == _NOT_READY:
            pass
        if status:
            array.block_until_ready()  # which explains the fault
