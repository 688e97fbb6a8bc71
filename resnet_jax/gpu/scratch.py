"""Keeping room in a nearly full pool for a step's scratch memory.

That is one block, which each call allocates and frees, while another thread places batches.
If one lands behind the block and the next in its place, no free piece is large enough any more.
The allocator fills gaps first, so we leave it one for everything else, fenced off from the rest.
"""

from typing import Any

import jax
import numpy as np

_PIECES = 64


def keep_room(device: Any, scratch_bytes: int, other_bytes: int) -> Any:
    """Returns the fence, which must be kept; or None if there is room for a second block anyway.

    `other_bytes` is the most that short-lived arrays take at once.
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
