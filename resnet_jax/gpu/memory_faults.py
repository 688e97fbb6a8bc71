"""Telling from its message that a fault is about memory. It needs no JAX."""

import re

_NO_MEMORY = re.compile(
    r"out.?of.?memory|^MemoryError|RESOURCE_EXHAUSTED|ALLOC(ATION)?_FAILED"
    r"|failed to allocate|can't allocate memory",
    re.I,
)
_NO_BLAS = re.compile(r"BlasLt is unavailable|Failed to initialize BLASLT", re.I)


def lacks_memory(message: str) -> bool:
    """By the trainer's words, XLA's, CUDA's, PyTorch's or Python's."""
    return bool(_NO_MEMORY.search(message))


def card_seems_taken(message: str) -> bool:
    """cuBLAS needs room outside JAX's pool to start, however small the batch is."""
    return bool(_NO_BLAS.search(message))
