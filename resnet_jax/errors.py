"""Expected faults. Each carries a message for the user and decides the exit status."""

import contextlib
import inspect
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NO_MEMORY = re.compile(
    r"out.?of.?memory|^MemoryError|RESOURCE_EXHAUSTED|ALLOC(ATION)?_FAILED"
    r"|failed to allocate|can't allocate memory",
    re.I,
)
_NO_BLAS = re.compile(r"BlasLt is unavailable|Failed to initialize BLASLT", re.I)


class Error(Exception):
    exit_status = 1


class InputError(Error):
    """Bad input, found before anything was changed."""

    exit_status = 2


class RunError(Error):
    """The run started and could not go on."""


class Interrupted(Error):
    """A signal or the clock stopped the run. Nothing is lost, and the same call continues it."""

    exit_status = 75


def lacks_memory(message: str) -> bool:
    """Whether a fault is about memory, by the trainer's words, XLA's, CUDA's or PyTorch's."""
    return bool(_NO_MEMORY.search(message))


def card_seems_taken(message: str) -> bool:
    """cuBLAS needs room outside JAX's pool to start, however small the batch is."""
    return bool(_NO_BLAS.search(message))


def refuse_newer(source: Path | str, version: int, newest: int) -> None:
    """Every stored format has a version. Ask before reading the rest, lest it pass for damage."""
    if version > newest:
        raise InputError(
            f"{source} is of a newer format: version {version}, and this release reads up to "
            f"{newest}. Upgrade resnet-jax."
        )


def summarise(error: Exception) -> str:
    """A fault that was not expected, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


@contextlib.contextmanager
def blaming(part: str, code: Any) -> Iterator[None]:
    """Around a first call of a user's `code`: its fault becomes an `InputError` with its line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        function = code.__call__ if isinstance(code, type) else code
        file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        where = f" at {file}, line {lines[-1]}" if lines else ""
        raise InputError(f"{part} fails{where}: {type(error).__name__}: {error}") from error
