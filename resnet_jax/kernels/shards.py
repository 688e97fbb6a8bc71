"""A tree of weights cut into an equal shard for each device, in a few large buffers."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.kernels.exchange import buckets


class Shards(NamedTuple):
    """Each array divides among the devices along its first axis.

    Vectors stay one-dimensional and kernels do not, so a rule by `ndim` holds for this form too.
    """

    vectors: tuple[Array, ...]
    kernels: tuple[Array, ...]
    """Each `[devices, elements]`."""


class Sharder:
    """Converts between `Shards` and trees with the structure and shapes of `like`."""

    def __init__(self, like: Any, devices: int) -> None:
        self._structure: Any = jax.tree.structure(like)
        self._shapes = shapes = [leaf.shape for leaf in jax.tree.leaves(like)]
        self._devices = devices
        groups = buckets(shapes)
        vectors = [index for index, shape in enumerate(shapes) if len(shape) < 2]
        kernels = ([index for index in group if len(shapes[index]) > 1] for group in groups)
        self._vectors, self._kernels = [vectors] if vectors else [], list(filter(None, kernels))

    def cut(self, tree: Any) -> Shards:
        """Zeros fill the last shard. NumPy arrays stay on the host."""
        leaves = self._structure.flatten_up_to(tree)
        xp: Any = np if isinstance(leaves[0], np.ndarray) else jnp

        def joined(group: list[int]) -> Array:
            pieces = [leaves[index].ravel() for index in group]
            filling = xp.zeros(-sum(map(len, pieces)) % self._devices, pieces[0].dtype)
            return xp.concatenate([*pieces, filling])

        return Shards(
            tuple(map(joined, self._vectors)),
            tuple(joined(group).reshape(self._devices, -1) for group in self._kernels),
        )

    def join(self, shards: Shards) -> Any:
        leaves: dict[int, Array] = {}
        buffers = shards.vectors + shards.kernels
        for group, buffer in zip(self._vectors + self._kernels, buffers, strict=True):
            buffer, start = buffer.ravel(), 0
            for index in group:
                stop = start + math.prod(self._shapes[index])
                leaves[index], start = buffer[start:stop].reshape(self._shapes[index]), stop
        return self._structure.unflatten([leaves[index] for index in range(len(leaves))])
