"""The C library's heap, for a step that runs on the CPU. It is set first of all: import little."""

import ctypes
import os

from resnet_jax.gpu.cpu_fallback import gpu_is_expected

# Each one's variable, its number for `mallopt`, and its value. Only the first arena can grow past
# 64 MiB without a mapping.
_SETTINGS = {
    "MALLOC_ARENA_MAX": (-8, 1),
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
}
_USUAL_MAPPINGS = 2**16
_MOST_OF_THE_MEMORY = 1 / 16


def keep_freed_memory() -> None:
    """Call it before any thread starts. Subprocesses inherit it, a baseline's too.

    XLA allocates a step's scratch memory anew each time, and glibc maps and unmaps a block so
    large. The page faults are a third of `tiny`'s step. With a GPU there is no such block, and one
    arena would slow the compiler's threads.
    """
    if gpu_is_expected() or _SETTINGS.keys() & os.environ.keys():
        return
    for name, (number, value) in _SETTINGS.items():
        ctypes.CDLL(None).mallopt(number, value)
        os.environ[name] = str(value)


def allow_for(share_of_memory: float) -> None:
    """A step's scratch block. A kept heap may come to hold several, so a large one is mapped."""
    if share_of_memory > _MOST_OF_THE_MEMORY:
        ctypes.CDLL(None).mallopt(_SETTINGS["MALLOC_MMAP_MAX_"][0], _USUAL_MAPPINGS)
