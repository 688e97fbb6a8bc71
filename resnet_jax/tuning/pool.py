"""The processes that autotune kernels, and their turns on the card.

A kernel that faults spoils its process's CUDA context, and one that hangs never returns. Either way
the process ends, and leaves a note of what it was running.
"""

import contextlib
import faulthandler
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import msgspec

from resnet_jax.cluster import child
from resnet_jax.errors import RunError
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.gpu.devices import is_out_of_memory
from resnet_jax.kernels.hopper.table import Attempt
from resnet_jax.text import one_line

_LONGEST_TURN_SECONDS = {True: 30, False: 300}  # of one of our kernels, and of XLA with its tuning

_ENVIRONMENT = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}  # gives memory back between turns


class KernelCrash(Exception):
    def __init__(self, attempt: Attempt, cause: str) -> None:
        super().__init__(f"{attempt.shape} with {attempt.tiles} {cause}.")
        self.attempt = attempt


@dataclass(frozen=True)
class CardLock:
    """A pipe with one byte in it. A process that dies with the byte keeps the others waiting."""

    pipe: tuple[int, int]
    note: Path

    @contextlib.contextmanager
    def __call__(self, attempt: Attempt | None) -> Iterator[None]:
        os.read(self.pipe[0], 1)
        self.note.write_bytes(msgspec.json.encode((attempt, "crashed or hung")))
        faulthandler.dump_traceback_later(_LONGEST_TURN_SECONDS[bool(attempt)], exit=True)
        try:
            yield
        except RuntimeError as error:
            ours = isinstance(error, jax.errors.JaxRuntimeError) and not is_out_of_memory(error)
            cause = f"failed ({one_line(error, 300)})"
            self.note.write_bytes(msgspec.json.encode((attempt if ours else None, cause)))
            os._exit(1)
        finally:
            faulthandler.cancel_dump_traceback_later()
        self.note.unlink()
        os.write(self.pipe[1], b".")

    def explain_death(self) -> Exception:
        attempt, cause = None, "died"
        if self.note.exists():
            attempt, cause = msgspec.json.decode(
                self.note.read_bytes(), type=tuple[Attempt | None, str]
            )
        if attempt:
            return KernelCrash(attempt, cause)
        return RunError(
            f"A tuning process {cause}. What was measured is kept. If the card admits only one "
            "process, or has little memory, try again with --jobs 1."
        )


def in_pool(calls: Sequence[Callable[[CardLock], Any]], jobs: int) -> Iterator[Any]:
    """The results as they come. Raises `KernelCrash` if one of our kernels ended a process."""
    with (
        tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder,
        contextlib.ExitStack() as stack,
    ):
        lock, due = CardLock(os.pipe(), Path(folder, "running.json")), list(calls)
        for end in lock.pipe:
            stack.callback(os.close, end)
        os.write(lock.pipe[1], b".")
        busy = [stack.enter_context(child.Child(_ENVIRONMENT, fds=lock.pipe)) for _ in due[:jobs]]
        for process in busy:
            process.submit(_with_cache, due.pop(0), lock)
        while busy:
            process = child.wait(busy)[0]
            try:
                result = process.result()
            except child.ChildDied:
                raise lock.explain_death() from None
            if due:
                process.submit(_with_cache, due.pop(0), lock)
            else:
                process.dismiss()
                busy.remove(process)
            yield result


def _with_cache(call: Callable[[CardLock], Any], lock: CardLock) -> Any:
    enable_compile_cache()
    return call(lock)
