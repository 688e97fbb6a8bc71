"""What was learnt from each folder and archive of a data set, kept for as long as it is unchanged.

Listing a million files takes minutes on a cluster's file system; checking a thousand folders for
changes takes a moment.
"""

import contextlib
import hashlib
import json
import logging
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
MAX_BYTES = 2**30
# A second change within one tick of the file system's clock would leave the same time stamp.
_SETTLED_NS = 2 * 10**9

log = logging.getLogger(__name__)


def file_for(root: Path, folder: Path) -> Path | None:
    """None if it would lie inside the data set."""
    name = f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:32]}.v{FORMAT_VERSION}.json"
    return None if folder.resolve().is_relative_to(root.resolve()) else folder / name


class IndexCache:
    """One JSON file in `folder` for the data set at `root`. Without a folder, nothing is kept."""

    def __init__(self, root: Path, folder: Path | None) -> None:
        self._stored: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        self._changed, self._file = False, folder and file_for(root, folder)
        if self._file:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._stored = dict(json.loads(self._file.read_bytes()))

    def get(self, kind: str, path: Path, compute: Callable[[Path], Any]) -> Any:
        """`compute(path)`, which must be JSON and depend on that file or listing alone."""
        status, key = os.stat(path), f"{kind}:{path}"
        stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        entry = self._used.get(key) or self._stored.pop(key, None)
        if not entry or entry[0] != stamp:
            settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
            entry, self._changed = [stamp if settled else None, compute(path)], True
        self._used[key] = entry
        return entry[1]

    def save(self) -> None:
        if not (self._file and self._changed):
            return
        partial = self._file.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w") as file:
                json.dump(self._used, file)
            partial.replace(self._file)
        except OSError as error:
            log.warning(f"Cannot keep the file index in {self._file.parent}: {error.strerror}.")
        with contextlib.suppress(OSError):  # another job may be pruning too
            partial.unlink(missing_ok=True)
            _prune(self._file.parent)


def _prune(folder: Path) -> None:
    total = 0
    for path in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
        total += path.stat().st_size
        if total > MAX_BYTES and path.suffix in (".json", ".partial"):
            path.unlink()
