"""How much of a card JAX's allocator may use, and keeping a full pool from fragmenting.

JAX takes its limit as a share of the card, and only before it starts. So the card's size has to
come from the driver, which also knows which cards are visible and how large a MIG slice is.
"""

import contextlib
import ctypes
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.gpu.devices import PREALLOCATE, data_mesh

GIB = 2**30

_SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_DRIVERS = {
    "libcuda.so.1": ("cuInit", "cuDeviceGet", "cuDeviceTotalMem_v2"),
    "libamdhip64.so": ("hipInit", "hipDeviceGet", "hipDeviceTotalMem"),
}
# The libraries' code, CUDA graphs and NCCL's buffers lie outside the allocator.
_LEFT_FOR_LIBRARIES = 4 * GIB
_SHARES = (0.75, 0.9)  # JAX's default, and the most that we take unasked

log = logging.getLogger(__name__)


def limited_mesh(config: Config, max_devices: int | None = None) -> Mesh:
    """`data_mesh`, with an allocator that refuses to go past `memory.limit_gib`."""
    with _share_of_the_card(_wanted_share(config), at_once=bool(config.memory.limit_gib)):
        mesh = data_mesh(config.batch_size, max_devices)
    pool, limit = pool_bytes(mesh.local_devices), config.memory.limit_gib * GIB
    if limit and mesh.devices.flat[0].platform != "cpu" and not 0 < pool <= 1.01 * limit:
        log.warning(
            "The step is planned for memory.limit_gib, but the allocator does not enforce it: "
            "JAX had started already, or the driver did not give the card's size."
        )
    return mesh


def limit_bytes(config: Config, mesh: Mesh) -> int | None:
    """What a step may use on each device. A CPU has no limit unless one is set."""
    limits = int(config.memory.limit_gib * GIB), pool_bytes(mesh.local_devices)
    return min(filter(None, limits), default=None)


def card_bytes() -> int | None:
    """The memory of the first visible GPU. It makes no context on it."""
    if os.environ.get("JAX_PLATFORMS", "").strip().lower() == "cpu":
        return None
    for library, names in _DRIVERS.items():
        with contextlib.suppress(OSError, AttributeError):
            driver, device, size = ctypes.CDLL(library), ctypes.c_int(), ctypes.c_size_t()
            start, find, measure = (getattr(driver, name) for name in names)
            if not (
                start(0) or find(ctypes.byref(device), 0) or measure(ctypes.byref(size), device)
            ):
                return size.value
    return None


def _wanted_share(config: Config) -> float | None:
    """None leaves it to JAX, and to the user's own variable."""
    limit = config.memory.limit_gib * GIB
    if (not limit and any(map(os.environ.get, _SHARE_VARIABLES))) or not (card := card_bytes()):
        return None
    if limit > card:
        raise InputError(
            f"memory.limit_gib is {config.memory.limit_gib:g}, but the card has {card / GIB:.1f} "
            "GiB. Lower it, or set it to 0 for the card's own limit."
        )
    return limit / card or min(max(1 - _LEFT_FOR_LIBRARIES / card, _SHARES[0]), _SHARES[1])


@contextlib.contextmanager
def _share_of_the_card(share: float | None, *, at_once: bool) -> Iterator[None]:
    """Only while JAX starts: the processes that this one starts must not inherit it.

    A pool that is not taken `at_once` grows in pieces that are never joined or given back. Those
    that autotuning took then leave no room for a step's scratch memory, which is one block.
    """
    if share is None:
        yield
        return
    overruled = (*_SHARE_VARIABLES, PREALLOCATE) if at_once else _SHARE_VARIABLES
    before = {name: os.environ.pop(name) for name in overruled if name in os.environ}
    os.environ[_SHARE_VARIABLES[0]] = str(share)
    try:
        yield
    finally:
        del os.environ[_SHARE_VARIABLES[0]]
        os.environ.update(before)


def pool_bytes(devices: Iterable[Any]) -> int:
    """Of the smallest. A CPU has none, and gives 0."""
    return min((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices)


_PIECES = 64


def keep_room(device: Any, scratch_bytes: int, other_bytes: int) -> Any:
    """Keep room in a nearly full pool for a step's scratch memory.

    That is one block, which each call allocates and frees, while another thread places batches.
    If one lands behind the block and the next in its place, no free piece is large enough any more.
    The allocator fills gaps first, so we leave it one for all else, fenced off from the rest.

    `other_bytes` is the most that short-lived arrays take at once. Returns the fence, which must be
    kept; or None if there is room for a second block anyway.
    """
    stats = device.memory_stats() or {}
    spare = stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0) - scratch_bytes
    gap = min(spare, 2 * other_bytes)  # arrays of mixed sizes do not pack tightly
    if gap <= 0 or spare - gap >= scratch_bytes:
        return None
    # In pieces, so that the gaps that exist count, and the last piece lies behind them all.
    piece = np.zeros(gap // _PIECES, np.uint8)
    *pieces, fence = (jax.device_put(piece, device).block_until_ready() for _ in range(_PIECES))
    for placed in pieces:
        placed.delete()
    return fence
