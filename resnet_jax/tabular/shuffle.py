"""A random permutation that needs no sort, and whose length may differ within one program."""

import jax
import jax.numpy as jnp
from jax import Array

_ROUNDS = 32


def shuffled(places: Array, count: Array, seed: Array, epoch: Array) -> Array:
    """Where a permutation of `range(count)` sends each of `places`, which must be below `count`.

    It is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012): each round pairs `x` with
    `key - x`, and a coin that both share says whether they trade places.
    """
    size = jnp.uint32(count)
    stream = _mix(_mix(jnp.uint32(seed)) + jnp.uint32(epoch))
    draws = _mix(stream ^ _mix(jnp.arange(2 * _ROUNDS, dtype=jnp.uint32))).reshape(2, -1)

    def one_round(x: Array, keys: tuple[Array, Array]) -> tuple[Array, None]:
        key, salt = keys
        partner = jnp.where(x <= key, key - x, key + size - x)
        return jnp.where(_mix(jnp.maximum(x, partner) ^ salt) >> 31, partner, x), None

    moved, _ = jax.lax.scan(one_round, places.astype(jnp.uint32), (draws[0] % size, draws[1]))
    return moved.astype(jnp.int32)


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser, after an offset that keeps zero from mapping to itself."""
    x = x + jnp.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
