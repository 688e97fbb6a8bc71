"""A test of a device's memory: random words, then their inverses, so that each bit holds both."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.gpu.devices import DEVICE_ERRORS, is_out_of_memory
from resnet_jax.hardware.plan import MIB
from resnet_jax.hardware.probe import random_bits, zeros

_CHUNK_BYTES = 256 * MIB


class Pattern:
    def __init__(self, device: Any, most_bytes: int) -> None:
        """Takes that much memory, or what there is."""
        words = min(_CHUNK_BYTES, most_bytes) // 4
        self.chunks: list[Array] = []
        try:
            for _ in range(most_bytes // (4 * words) if words > 0 else 0):
                self.chunks.append(zeros(device, (words,), np.uint32))
        except DEVICE_ERRORS as error:
            if not is_out_of_memory(error):
                raise
            del self.chunks[-4:]  # room for the load's results
        self.bytes = 4 * words * len(self.chunks)
        if self.chunks:  # compile now, and not while the load should be running
            self.write(0)
            self.count_wrong(0)

    def write(self, turn: int) -> None:
        self.chunks = [_write(old, *self._key(turn, n)) for n, old in enumerate(self.chunks)]
        jax.block_until_ready(self.chunks)

    def count_wrong(self, turn: int) -> int:
        counts = [_count_wrong(chunk, *self._key(turn, n)) for n, chunk in enumerate(self.chunks)]
        return sum(map(int, counts))

    def _key(self, turn: int, chunk: int) -> tuple[np.uint32, np.uint32]:
        return np.uint32(turn // 2 * len(self.chunks) + chunk), np.uint32(turn % 2 * 0xFFFFFFFF)


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _write(old: Array, seed: Array, flip: Array) -> Array:
    """At the addresses of `old`."""
    return random_bits(len(old), seed) ^ flip


@jax.jit
def _count_wrong(chunk: Array, seed: Array, flip: Array) -> Array:
    return jnp.sum(chunk != random_bits(len(chunk), seed) ^ flip)
