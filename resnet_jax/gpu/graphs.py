"""Keeping a CUDA graph's buffers where they are.

A graph holds addresses, and XLA rebuilds it whenever one changes. On an H200 that makes a 2.5 ms
step take 3 to 8 ms. Donated state stays put by itself; this module sees to everything else.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_INPUTS_ALIVE = 8  # prefetched, or held by programs that are still queued
_SPARE_BYTES = 2**25


class FixedInputs:
    """One home on the devices for each input in turn."""

    def __init__(self, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> None:
        self._slots = tuple(jnp.zeros(s.shape, s.dtype, device=s.sharding) for s in shapes)
        # A program's scratch memory is allocated anew for each call, at the start of the free
        # space, which short-lived arrays keep shifting. The allocator prefers the smallest gap
        # that fits, so leave it one for them: allocate two blocks, and free the first.
        shards = [slot.addressable_shards for slot in self._slots]
        size = _SPARE_BYTES + _INPUTS_ALIVE * sum(shard[0].data.nbytes for shard in shards)
        self._fences = []
        for shard in shards[0]:
            gap, fence = (
                jax.device_put(np.zeros(size, np.uint8), shard.device).block_until_ready()
                for _ in range(2)
            )
            gap.delete()
            self._fences.append(fence)

    def holding(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        """A copy of `inputs`, valid until the next call."""
        self._slots = overwrite(self._slots, inputs)
        return self._slots


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def overwrite(old: Any, values: Any) -> Any:
    """`values`, at the addresses of `old`, which is consumed."""
    return jax.tree.map(jnp.copy, values)


@jax.jit
def copy(tree: Any) -> Any:
    """Results that outlive a donation. As outputs of the graph itself they would move each call."""
    return jax.tree.map(jnp.copy, tree)
