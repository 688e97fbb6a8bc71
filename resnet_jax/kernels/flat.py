"""The form in which a step keeps a tree of weights between its calls.

Every array that a step takes costs host time, and each one's update is a kernel launch. Two thirds
of a ResNet's parameter arrays, and all its statistics, are short vectors: they share one buffer.
The kernels stay apart, because cuDNN and cuBLAS would need each copied out of a shared buffer (5%
of a small step on an H200), and are kept in the layouts that those libraries read.
"""

import itertools
from collections.abc import Callable, Sequence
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


Split = Callable[[Array, Sequence[tuple[int, int]]], list[Array]]
"""From a buffer to the vectors that have these starts and sizes."""


def _slices(buffer: Array, spans: Sequence[tuple[int, int]]) -> list[Array]:
    return [buffer[start : start + size] for start, size in spans]


class Packing:
    """Converts between `Flat` and trees with the structure and shapes of `like`.

    A CPU reads a kernel as Linen keeps it, so `on_cpu` none is transposed.
    """

    def __init__(self, like: Any, *, on_cpu: bool = False) -> None:
        self._on_cpu = on_cpu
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
            tuple(self._to_library_layout(leaf) for leaf in leaves if leaf.ndim > 1),
        )

    def unpack(self, flat: Flat, split: Split | None = None) -> Any:
        sizes = [shape[0] for shape in self._shapes if len(shape) == 1]
        starts = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        vectors = iter((split or _slices)(flat.vectors, list(zip(starts, sizes, strict=False))))
        kernels = iter(flat.kernels)
        return self._structure.unflatten(
            next(vectors) if len(shape) == 1 else self._from_library_layout(next(kernels), shape)
            for shape in self._shapes
        )

    def _to_library_layout(self, kernel: Array) -> Array:
        """A 1x1 convolution as a matrix, and a larger one as `[out, height, width, in]`."""
        if kernel.ndim != 4:
            return kernel
        if kernel.shape[:2] == (1, 1):
            return kernel[0, 0]
        return kernel if self._on_cpu else kernel.transpose(3, 0, 1, 2)

    def _from_library_layout(self, kernel: Array, shape: tuple[int, ...]) -> Array:
        if kernel.ndim == 4 and not self._on_cpu:
            return kernel.transpose(1, 2, 3, 0)
        return kernel.reshape(shape)
