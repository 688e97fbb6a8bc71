"""Convolutions with groups, as loops. Each pads by half of its square kernel.

The times are CPU time on AVX2 for 8 maps of 32x32, with both gradients.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.conv import conv_reference
from resnet_jax.kernels.norm import widen


@partial(jax.jit, static_argnames="stride")
def by_groups(x: Array, kernel: Array, stride: int) -> Array:
    """One after another. A 3x3 of 32 groups of 4 takes 0.1 s, and XLA's own 9."""
    groups = x.shape[-1] // kernel.shape[2]
    apart = [jnp.moveaxis(widen(a).reshape(*a.shape[:3], groups, -1), 3, 0) for a in (x, kernel)]
    y = jax.lax.map(lambda pair: conv_reference(pair[0], pair[1], stride), apart)
    return jnp.moveaxis(y, 0, 3).reshape(*y.shape[1:4], -1).astype(x.dtype)


@jax.jit
def depthwise(x: Array, kernel: Array) -> Array:
    """Of stride 1, by rows of taps. A 7x7 of 96 channels takes 0.1 s, and XLA's own 0.7."""
    (_, height, width, _), size = x.shape, len(kernel)
    padded = jnp.pad(widen(x), [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])

    @jax.checkpoint  # or the backward pass keeps a copy of the map for each tap
    def add_row(total: Array, row: Array) -> tuple[Array, None]:
        met, taps = jax.lax.dynamic_slice_in_dim(padded, row, height, 1), widen(kernel)[row, :, 0]
        return total + sum(met[:, :, n : n + width] * taps[n] for n in range(size)), None

    return jax.lax.scan(add_row, jnp.zeros_like(widen(x)), jnp.arange(size))[0].astype(x.dtype)
