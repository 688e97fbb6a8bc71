"""The form in which a step keeps a tree of weights between its calls.

Every array that a step takes costs host time, and each one's update is a kernel launch. Two thirds
of a ResNet's parameter arrays, and all its statistics, are short vectors: they share one buffer.
The kernels stay apart, because cuDNN and cuBLAS would need each copied out of a shared buffer (5%
of a small step on an H200), and are kept in the layouts that those libraries read.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# XLA hands a kernel its slice of the buffer without a copy, and Mosaic wants it at 256 bytes.
_ALIGNMENT = 64


class Flat(NamedTuple):
    """Vectors stay one-dimensional and kernels do not, so a rule by `ndim` holds for both forms."""

    vectors: Any
    """None for an empty tree."""
    kernels: tuple[Array, ...]


class Packing:
    """Converts between `Flat` and trees with the structure and shapes of `like`."""

    def __init__(self, like: Any) -> None:
        self._structure: Any = jax.tree.structure(like)
        self._shapes = [leaf.shape for leaf in jax.tree.leaves(like)]

    def pack(self, tree: Any) -> Flat:
        """NumPy arrays stay on the host."""
        leaves = self._structure.flatten_up_to(tree)
        if not leaves:
            return Flat(None, ())
        xp: Any = np if isinstance(leaves[0], np.ndarray) else jnp
        vectors = [leaf for leaf in leaves if leaf.ndim == 1]
        gaps = (xp.zeros(-len(vector) % _ALIGNMENT, vector.dtype) for vector in vectors)
        pieces = itertools.chain(*zip(vectors, gaps, strict=True))
        return Flat(
            xp.concatenate([piece for piece in pieces if len(piece)]),
            tuple(_to_library_layout(leaf) for leaf in leaves if leaf.ndim > 1),
        )

    def unpack(self, flat: Flat) -> Any:
        kernels, start, leaves = iter(flat.kernels), 0, []
        for shape in self._shapes:
            if len(shape) == 1:
                leaves.append(flat.vectors[start : start + shape[0]])
                start += shape[0] + -shape[0] % _ALIGNMENT
            else:
                leaves.append(_from_library_layout(next(kernels), shape))
        return self._structure.unflatten(leaves)


def _to_library_layout(kernel: Array) -> Array:
    """A 1x1 convolution as a matrix, and a larger one as `[out, height, width, in]`."""
    if kernel.ndim != 4:
        return kernel
    return kernel[0, 0] if kernel.shape[:2] == (1, 1) else kernel.transpose(3, 0, 1, 2)


def _from_library_layout(kernel: Array, shape: tuple[int, ...]) -> Array:
    return kernel.transpose(1, 2, 3, 0) if kernel.ndim == 4 else kernel.reshape(shape)
