"""Where runs and caches go, and how files are written there."""

import contextlib
import errno
import itertools
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from resnet_jax.config import Config
from resnet_jax.errors import InputError, RunError

RUN_CONFIG = "config.json"
RUN_CONFIG_VERSION = 1
SWEEP_PLAN = "sweep.json"
RUN_FILES = (
    *(RUN_CONFIG, "training_log.csv", "system_log.csv", "checkpoints"),
    *(SWEEP_PLAN, "results.csv", "parts", "members"),
)
"""What a command that is given a work folder reads in it."""

log = logging.getLogger(__name__)


def work_folder(config: Config) -> Path:
    runs = Path(os.environ.get("RESNET_JAX_RUNS") or "checkpoints")
    return Path(os.path.expanduser(config.workdir or runs / config.name)).resolve()


def files_of_weights(source: Path) -> list[Path]:
    """What may be read of `WEIGHTS`: a work folder, a file, or a folder that holds one."""
    if not source.is_dir():
        return [source, source.parent / "config.json", source.parent / "preprocessor_config.json"]
    if saves_in(source):
        return [source / name for name in RUN_FILES if name != "members"]
    return files_of_weights(source / "model.safetensors")


def saves_in(workdir: Path) -> list[Path]:
    """The folders that hold a run's or a sweep's checkpoints."""
    patterns = ("checkpoints/[0-9]*/", "parts/*-of-*/", "members/*/checkpoints/")
    return [folder for pattern in patterns for folder in workdir.glob(pattern)]


def first_free(folder: Path, name: Callable[[int], str]) -> Path:
    """The first of `name(0)`, `name(1)`... that `folder` does not hold."""
    return next(path for n in itertools.count() if not os.path.lexists(path := folder / name(n)))


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "resnet-jax"
    return Path(os.path.expanduser(os.environ.get("RESNET_JAX_CACHE") or default)).absolute()


def cache_folder(name: str) -> Path | None:
    """A folder in the cache, created. None, with a warning, if it cannot be written."""
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _probe(folder)
    except OSError as error:
        log.warning(
            f"Going on without the cache in {folder} ({error.strerror}). "
            "Set RESNET_JAX_CACHE to a folder that you can write."
        )
        return None
    return folder


def require_outside(path: Path, data: Path, argument: str) -> None:
    if path.is_relative_to(data.resolve()):
        raise InputError(
            f"{path} is inside the data set, which is never changed. Give another {argument}."
        )


def require_writable(folder: Path, argument: str) -> None:
    """Raise `InputError` unless `folder` can be created and written. Leaves nothing behind."""
    try:
        _probe(next(path for path in (folder, *folder.parents) if os.path.lexists(path)))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise cannot_write(folder, error) from None
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Give another {argument}."
        ) from None


def cannot_write(path: Path | str, error: OSError) -> RunError:
    return RunError(
        f"Cannot write to {path}: {error.strerror}. What was saved before is whole. "
        "Make room, or check the quota, and run the same command again."
    )


def _probe(folder: Path) -> None:
    # Permission bits say nothing of quotas, read-only mounts or ACLs: only a write does.
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        probe.write_bytes(b"probe")
    finally:
        probe.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes, *, durable: bool = False) -> None:
    """If `durable`, a crash leaves no part of it either."""
    with replacing(path) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` in one step, so that no reader sees part of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
