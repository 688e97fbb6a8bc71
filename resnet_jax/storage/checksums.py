"""Folders that appear whole or not at all, and whose damage shows."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from resnet_jax.errors import InputError

SEAL = "checksums.json"


def seal_and_rename(partial: Path, final: Path) -> None:
    """List each file's size and CRC-32, force all to the disk, and only then give the name."""
    files = sorted(path for path in partial.rglob("*") if path.is_file())
    sums = {path.relative_to(partial).as_posix(): _checksum(path) for path in files}
    (partial / SEAL).write_text(json.dumps(sums), encoding="utf-8")
    for path in (*partial.rglob("*"), partial):
        _sync(path)
    partial.rename(final)
    _sync(final.parent)


def damage(folder: Path) -> str | None:
    """What is wrong with a sealed folder. Raises `OSError` if it could not be looked at."""
    name = SEAL
    try:
        for name, expected in json.loads((folder / SEAL).read_bytes()).items():
            if _checksum(folder / name) != expected:
                return f"{name} does not match its checksum"
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return f"{name} is missing"
    except (ValueError, AttributeError):
        return f"{SEAL} is garbled"
    return None


def has_additions(folder: Path) -> bool:
    """Whether somebody has put a file into a sealed folder."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        listed = {folder / name for name in (SEAL, *json.loads((folder / SEAL).read_bytes()))}
        return any(path.is_file() and path not in listed for path in folder.rglob("*"))
    return False


def damaged(folders: Iterable[Path]) -> list[str]:
    """A sentence for each of these that is."""
    sentences = []
    for folder in sorted(folders):
        try:
            found = damage(folder)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if found and folder.exists():  # or a running job has just replaced it
            sentences.append(f"{folder} is damaged: {found}.")
    return sentences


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
