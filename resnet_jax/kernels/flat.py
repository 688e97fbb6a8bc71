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
import optax
from jax import Array

# XLA hands a kernel its slice of the buffer without a copy, and Mosaic wants it at 256 bytes.
_ALIGNMENT = 64


class Flat(NamedTuple):
    """Vectors stay one-dimensional and kernels do not, so a rule by `ndim` holds for both forms."""

    vectors: Any
    """None for an empty tree."""
    kernels: Any
    """The tree, with None in the place of each vector."""


Split = Callable[[Array, Sequence[tuple[int, int]]], list[Array]]
"""From a buffer to the vectors that have these starts and sizes."""


def _slices(buffer: Array, spans: Sequence[tuple[int, int]]) -> list[Array]:
    return [buffer[start : start + size] for start, size in spans]


class Packing:
    """Converts between `Flat` and trees with the structure and shapes of `like`.

    A CPU reads a kernel as Linen keeps it, so `on_cpu` none is transposed. An optimizer's slot may
    have optax's `MaskedNode` for some of the kernels, or for all of the vectors.
    """

    def __init__(self, like: Any, *, on_cpu: bool = False) -> None:
        self._on_cpu = on_cpu
        self._structure: Any = jax.tree.structure(like)
        self._shapes = [leaf.shape for leaf in jax.tree.leaves(like)]

    def pack(self, tree: Any) -> Flat:
        """NumPy arrays stay on the host."""
        leaves = list(zip(self._structure.flatten_up_to(tree), self._shapes, strict=True))
        kernels = (None if len(shape) == 1 else self._to_library_layout(x) for x, shape in leaves)
        vectors = _joined([leaf for leaf, shape in leaves if len(shape) == 1])
        return Flat(vectors, self._structure.unflatten(kernels))

    def unpack(self, flat: Flat, split: Split | None = None) -> Any:
        sizes = [shape[0] for shape in self._shapes if len(shape) == 1]
        starts = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        if isinstance(flat.vectors, optax.MaskedNode):
            vectors = iter([flat.vectors] * len(sizes))
        else:
            vectors = iter((split or _slices)(flat.vectors, list(zip(starts, sizes, strict=False))))
        kernels = zip(self._structure.flatten_up_to(flat.kernels), self._shapes, strict=True)
        return self._structure.unflatten(
            next(vectors) if len(shape) == 1 else self._from_library_layout(kernel, shape)
            for kernel, shape in kernels
        )

    def _to_library_layout(self, kernel: Any) -> Any:
        """A convolution as a matrix: a 1x1 by its inputs, a larger `[out, height * width * in]`."""
        if isinstance(kernel, optax.MaskedNode) or kernel.ndim != 4:
            return kernel
        if kernel.shape[:2] == (1, 1):
            return kernel[0, 0]
        return kernel if self._on_cpu else kernel.transpose(3, 0, 1, 2).reshape(kernel.shape[3], -1)

    def _from_library_layout(self, kernel: Any, shape: tuple[int, ...]) -> Any:
        if isinstance(kernel, optax.MaskedNode):
            return kernel
        if len(shape) != 4 or shape[:2] == (1, 1) or self._on_cpu:
            return kernel.reshape(shape)
        return kernel.reshape(shape[3], *shape[:3]).transpose(1, 2, 3, 0)


def _joined(vectors: Sequence[Any]) -> Any:
    if not vectors or isinstance(vectors[0], optax.MaskedNode):
        return next(iter(vectors), None)
    xp: Any = np if isinstance(vectors[0], np.ndarray) else jnp
    gaps = (xp.zeros(-len(vector) % _ALIGNMENT, vector.dtype) for vector in vectors)
    pieces = itertools.chain(*zip(vectors, gaps, strict=True))
    return xp.concatenate([piece for piece in pieces if len(piece)])
