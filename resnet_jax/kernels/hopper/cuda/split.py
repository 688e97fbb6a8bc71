"""All the slices of a flat buffer in one launch. XLA would copy each for a CUDA C kernel."""

from collections.abc import Sequence
from pathlib import Path

from jax import Array

from resnet_jax.gpu import ptx
from resnet_jax.kernels.hopper.cuda.launching import floats

SOURCE = Path(__file__).with_suffix(".cu")

_MOST_VECTORS = 500  # a kernel has 4 KiB of parameters


def split(flat: Array, spans: Sequence[tuple[int, int]]) -> list[Array]:
    """Each span is a start and a size."""
    vectors: list[Array] = []
    for first in range(0, len(spans), _MOST_VECTORS):
        part = spans[first : first + _MOST_VECTORS]
        listed = " ".join(f"F({index},{start},{size})" for index, (start, size) in enumerate(part))
        kernel = ptx.Kernel(SOURCE, "hopper_split", {"VECTORS(F)": listed}, len(part), 1024)
        vectors += ptx.call(kernel, tuple(floats(size) for _, size in part), flat)
    return vectors
