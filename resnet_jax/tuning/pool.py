"""The processes that race kernels, and their turns on the card.

A kernel that faults spoils its process's CUDA context, and one that hangs never returns. Either way
the process ends, and leaves a note of what it was running.
"""

import concurrent.futures
import contextlib
import faulthandler
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import msgspec

from resnet_jax.errors import RunError
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.gpu.devices import is_out_of_memory
from resnet_jax.kernels.hopper.table import Attempt

_LONGEST_TURN_SECONDS = {True: 30, False: 300}  # of one of our kernels, and of XLA with its tuning

_shared: dict[str, Any] = {}


class KernelCrash(Exception):
    def __init__(self, attempt: Attempt, cause: str) -> None:
        super().__init__(f"{attempt.shape} with {attempt.tiles} {cause}.")
        self.attempt = attempt


@contextlib.contextmanager
def race_pool(jobs: int) -> Iterator[concurrent.futures.Executor]:
    """Raises `KernelCrash` if one of our kernels ended a process, and `RunError` for any other."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        note = Path(folder, "running.json")
        pool = concurrent.futures.ProcessPoolExecutor(jobs, context, _start, (context.Lock(), note))
        try:
            yield pool
        except concurrent.futures.BrokenExecutor:
            attempt, cause = None, "died"
            if note.exists():
                attempt, cause = msgspec.json.decode(
                    note.read_bytes(), type=tuple[Attempt | None, str]
                )
            if attempt:
                raise KernelCrash(attempt, cause) from None
            raise RunError(
                f"A tuning process {cause}. What was measured is kept. If the card admits only one "
                "process, or has little memory, try again with --jobs 1."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def turn(attempt: Attempt | None) -> Iterator[None]:
    """In a process of the pool."""
    note = _shared["note"]
    with _shared["lock"]:
        note.write_bytes(msgspec.json.encode((attempt, "crashed or hung")))
        faulthandler.dump_traceback_later(_LONGEST_TURN_SECONDS[bool(attempt)], exit=True)
        try:
            yield
        except RuntimeError as error:
            ours = isinstance(error, jax.errors.JaxRuntimeError) and not is_out_of_memory(error)
            cause = f"failed ({' '.join(str(error).split())[:300]})"
            note.write_bytes(msgspec.json.encode((attempt if ours else None, cause)))
            os._exit(1)
        finally:
            faulthandler.cancel_dump_traceback_later()
        note.unlink()


def _start(lock: Any, note: Path) -> None:
    _shared.update(lock=lock, note=note)
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # gives memory back between turns
    enable_compile_cache()
