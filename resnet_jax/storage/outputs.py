"""The guard on every file that a user names as an output.

An input is never replaced. A report of ours may be. Weights and anything foreign need
`--overwrite`.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from resnet_jax.errors import InputError
from resnet_jax.storage import paths

Recogniser = Callable[[Path], bool]
"""Says by a file's content whether it is an earlier report of the kind that is to be written."""

_HEAD_BYTES = 2**16


def starts_with(pattern: bytes) -> Recogniser:
    """Of files whose start matches a regular expression."""

    def recognise(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(_HEAD_BYTES)))

    return recognise


@dataclass(frozen=True)
class Guard:
    overwrite: bool = False
    inputs: Sequence[Path] = ()
    """What the command reads. In a folder among them, all but our reports count as read."""
    read_only: Sequence[Path] = ()
    """Folders in which nothing is written: data sets and checkpoints."""

    def check(self, path: Path, flag: str, is_report: Recogniser | None = None) -> None:
        """Raise `InputError` unless the file may be written. Leaves nothing behind."""
        if os.path.isdir(path):
            raise InputError(f"{flag} takes a file's name, but {path} is a folder.")
        if any(_same(path, one) for one in self.inputs):
            raise _is_input(path, flag)
        self.check_folder(path.absolute().parent, flag)
        if not os.path.lexists(path):
            return
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a device or a pipe. Give a file's name as {flag}.")
        if any(_holds(folder, path) for folder in self.read_only):
            raise _is_input(path, flag)
        if _is_replaceable(path, is_report):
            return
        if any(_is_inside(path, folder) for folder in self.inputs):
            raise _is_input(path, flag)
        if not self.overwrite:
            what = "is no report of ours that may be updated" if is_report else "exists"
            raise InputError(
                f"{path} {what}, so it is not replaced. Give another {flag}, or --overwrite."
            )

    def check_folder(self, folder: Path, flag: str) -> None:
        """As `check`, for a folder that is to be added to."""
        for read_only in self.read_only:
            # A split or a class may be a link to another disk.
            if any(_is_inside(folder, one) for one in (read_only, *_linked_folders(read_only))):
                raise InputError(
                    f"{folder} is inside the data set or the checkpoints in {read_only}, which are "
                    f"never changed. Give another {flag}."
                )
        paths.require_writable(folder.absolute(), flag)


def write(path: Path, data: bytes) -> None:
    """A file that `Guard.check` has passed, whole or not at all."""
    with writing(path) as file:
        file.write(data)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """As `write`, for a file that is too large to hold."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with paths.replacing(path) as file:
            yield file
    except OSError as error:
        raise paths.cannot_write(path, error) from None


def _is_input(path: Path, flag: str) -> InputError:
    return InputError(
        f"{path} is an input of this command, so it is not replaced. Give another {flag}."
    )


def _is_replaceable(path: Path, is_report: Recogniser | None) -> bool:
    """An empty file, as `mktemp` leaves it, has nothing to lose. A read-only one is being kept."""
    with contextlib.suppress(OSError):
        status = path.stat()
        if status.st_mode & 0o222:
            return not status.st_size or bool(is_report and is_report(path))
    return False


def _same(one: Path, other: Path) -> bool:
    """Also through symbolic and hard links."""
    with contextlib.suppress(OSError):
        return one.samefile(other)
    return False


def _is_inside(path: Path, folder: Path) -> bool:
    """By the name as it is given, or by where it leads."""
    names = (Path(os.path.abspath(path)), Path(os.path.realpath(path)))
    return any(_same(part, folder) for name in names for part in (name, *name.parents))


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        return list(found)
    return []


def _linked_folders(folder: Path) -> Iterator[Path]:
    """Of the top two levels. A folder of images is not listed to its end, which may take long."""
    for entry in _entries(folder):
        if os.path.isdir(entry):
            yield Path(entry)
            with contextlib.suppress(OSError), os.scandir(entry) as below:
                for count, one in enumerate(below):
                    if one.is_symlink() and os.path.isdir(one):
                        yield Path(one)
                    elif count > 100 and not one.is_dir():
                        break


def _holds(folder: Path, file: Path) -> bool:
    """Whether anything below `folder` is `file` under another name."""
    if not file.exists():
        return False
    inode, waiting, seen = file.stat().st_ino, [str(folder)], set()
    while waiting:
        if (real := os.path.realpath(waiting.pop())) in seen:
            continue
        seen.add(real)
        for entry in _entries(real):
            is_link = entry.is_symlink()
            if (is_link or entry.inode() == inode) and _same(Path(entry), file):
                return True
            if os.path.isdir(entry) if is_link else entry.is_dir():
                waiting.append(entry.path)
    return False
