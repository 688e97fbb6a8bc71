"""Every use of JAX's private names. Check this file against each new release of JAX.

JAX is imported on use, since the command line needs `BACKEND_LOGGER` before it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

BACKEND_LOGGER = "jax._src.xla_bridge"
DISTRIBUTED_LOGGER = "jax._src.distributed"


def key_value_store() -> Any:
    """The client of the distributed runtime's store and barriers."""
    from jax._src import distributed

    return distributed.global_state.client


def coordinator_address() -> str:
    from jax._src import distributed

    return str(distributed.global_state.coordinator_address)


def set_cuda_root(folder: str) -> None:
    """JAX reads CUDA_ROOT only as it is imported."""
    if lib := sys.modules.get("jax._src.lib"):
        vars(lib)["cuda_path"] = folder


@functools.cache
def wrap_cache_reads(wrapper: Callable[..., Any]) -> None:
    """Have JAX call `wrapper(read, cache_key, ...)` in place of its compile cache's `read`."""
    from jax._src import compilation_cache as cache

    cache.get_executable_and_time = functools.partial(wrapper, cache.get_executable_and_time)
