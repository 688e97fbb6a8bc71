"""Averaging a step's results over the devices, in a few large all-reduces."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BUCKET_BYTES = 2**25
"""Large enough to hide a ring's latency, and small enough that the last layers' gradients can
travel while the first layers' are still being computed."""


def mean_over_devices(tree: Any, axis: str) -> Any:
    """`jax.lax.pmean` of float32 arrays, which by itself asks for an all-reduce for each."""
    if jax.lax.axis_size(axis) == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    means = list(leaves)
    for bucket in buckets([leaf.shape for leaf in leaves]):
        joined = jax.lax.pmean(jnp.concatenate([leaves[index].ravel() for index in bucket]), axis)
        ends = np.cumsum([leaves[index].size for index in bucket])
        for index, piece in zip(bucket, jnp.split(joined, ends[:-1]), strict=True):
            means[index] = piece.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, means)


def buckets(shapes: list[tuple[int, ...]]) -> list[list[int]]:
    """Positions in `shapes`, grouped.

    The backward pass reaches wide layers first, so kernels go from the largest to the smallest.
    Vectors come from every layer, and go last.
    """
    sizes = [4 * int(np.prod(shape)) for shape in shapes]
    order = sorted(range(len(shapes)), key=lambda index: (len(shapes[index]) < 2, -sizes[index]))
    groups: list[list[int]] = [[]]
    for index in order:
        if sum(sizes[member] for member in groups[-1]) >= BUCKET_BYTES:
            groups.append([])
        groups[-1].append(index)
    return groups
