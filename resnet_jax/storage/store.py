"""The checkpoint store, for runs and sweeps: folders that are whole or absent, and show damage.

While a checkpoint is written or deleted, it is called `<name>.partial`. Under its own name it has
a checksum manifest, which lists each file's size and CRC-32.
"""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from resnet_jax.errors import InputError
from resnet_jax.storage import paths

MANIFEST = "checksums.json"
PARTIAL = ".partial"

_verified: dict[Path, object] = {}
"""For each checkpoint that was found whole, what `stat` then said of its files."""


def commit(partial: Path) -> None:
    """Write the manifest, force all to the disk, and only then give the checkpoint its name."""
    sums = {path.relative_to(partial).as_posix(): _checksum(path) for path in _files(partial)}
    (partial / MANIFEST).write_text(json.dumps(sums), encoding="utf-8")
    for path in (*partial.rglob("*"), partial):
        _sync(path)
    partial.rename(partial.with_suffix(""))
    _sync(partial.parent)


def remove_partials(folder: Path, is_ours: Callable[[Path], bool]) -> None:
    for path in filter(is_ours, folder.glob(f"*{PARTIAL}*")):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(checkpoint: Path, workdir: Path) -> Path:
    """Move it to `damaged/`, and return its place there."""
    (damaged := workdir / "damaged").mkdir(exist_ok=True)
    name = checkpoint.name
    return checkpoint.rename(paths.first_free(damaged, lambda n: f"{name}.{n}" if n else name))


def damage(checkpoint: Path) -> str | None:
    """What is wrong with it. Raises `OSError` if it could not be looked at.

    A whole one is read only once in a process, unless its files change.
    """
    name = MANIFEST
    try:
        stamps, manifest = [], json.loads((checkpoint / MANIFEST).read_bytes())
        for name in manifest:
            status = (checkpoint / name).stat()
            stamps.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        if _verified.get(checkpoint) != (manifest, stamps):
            for name, expected in manifest.items():
                if _checksum(checkpoint / name) != expected:
                    return f"{name} does not match its checksum"
            _verified[checkpoint] = manifest, stamps
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return f"{name} is missing"
    except (ValueError, AttributeError, TypeError):
        return f"{MANIFEST} is garbled"
    return None


def damaged(checkpoints: Iterable[Path]) -> list[str]:
    """A sentence for each of these that is."""
    sentences = []
    for checkpoint in sorted(checkpoints):
        try:
            found = damage(checkpoint)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if found and checkpoint.exists():  # or a running job has just replaced it
            sentences.append(f"{checkpoint} is damaged: {found}.")
    return sentences


def has_additions(checkpoint: Path) -> bool:
    """Whether somebody has put a file into it."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        names = (MANIFEST, *json.loads((checkpoint / MANIFEST).read_bytes()))
        return not set(_files(checkpoint)) <= {checkpoint / name for name in names}
    return False


def cause(error: Exception) -> str:
    """Of a failure to write or read. The libraries bury it in long messages."""
    text = getattr(error, "strerror", None) or str(error)
    known = re.search("No space left on device|Disk quota exceeded|File too large", text)
    return known[0] if known else text.partition("\n")[0][:200] or type(error).__name__


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _checksum(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**24):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
