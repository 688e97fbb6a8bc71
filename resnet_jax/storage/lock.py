"""One process at a time in a folder, on any file system.

`flock` is absent or node-local on many cluster file systems, and their clocks disagree, so neither
is used. A claimant writes a file of its own and then looks at the others'. A claim is dead if its
process is gone from this host, if an earlier start of this SLURM job made it, or if its heartbeat
stands still while we watch.
"""

import contextlib
import json
import logging
import os
import random
import re
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Self

from resnet_jax.cluster import slurm
from resnet_jax.errors import InputError, RunError

BEAT_SECONDS = 1.0
STALE_SECONDS = 20.0
FORMAT_VERSION = 1

_PREFIX = ".lock-"
_ATTEMPTS = 3  # two that arrive together both step back
_CLAIM_BYTES = 1024

log = logging.getLogger(__name__)


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / f"{_PREFIX}{uuid.uuid4().hex}"
        self._claim = {
            "format_version": FORMAT_VERSION,
            "host": socket.gethostname(),
            "kernel": _kernel(),
            "user": os.getuid(),
            "pid": os.getpid(),
            "born": _birth(os.getpid()),
            "job": slurm.submission(),
            "restarts": slurm.restarts(),
        }
        self._released = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, name="lock", daemon=True).start()
        try:
            for _ in range(_ATTEMPTS):
                self._path.write_bytes(self._text(0))
                if (rival := self._living_rival()) is None:
                    return self
                self._path.unlink(missing_ok=True)
                time.sleep(random.SystemRandom().uniform(0, 0.3))
            job = f", SLURM job {rival['job'].rpartition(':')[2]}" if rival.get("job") else ""
            raise InputError(
                f"{self._folder} is in use by process {rival.get('pid')} on {rival.get('host')}"
                f"{job}. Wait for it, stop it, or give this run its own --workdir."
            )
        except BaseException:
            self.release()
            raise

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self, *_: object) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            self._path.unlink()

    def require_held(self) -> None:
        """Call before writing: a process that was suspended may have been taken for dead."""
        if _read(self._path) is None:
            raise RunError(
                f"Another process has taken over {self._folder}, or it was moved or removed. "
                "This one stops without writing to it."
            )

    def _text(self, beat: int) -> bytes:
        return json.dumps(self._claim | {"beat": beat}).encode().ljust(_CLAIM_BYTES)

    def _beat(self) -> None:
        beat = 0
        while not self._released.wait(BEAT_SECONDS):
            beat += 1
            # In place: that works on a full disk, and never brings back a claim that was removed.
            with contextlib.suppress(OSError), self._path.open("r+b") as file:
                file.write(self._text(beat))

    def _living_rival(self) -> Any:
        for path in sorted(self._folder.glob(f"{_PREFIX}*")):
            if path == self._path or not re.fullmatch(rf"\{_PREFIX}[0-9a-f]+", path.name):
                continue
            if (claim := _read(path)) is not None and self._is_alive(path, claim):
                return claim
            path.unlink(missing_ok=True)
        return None

    def _is_alive(self, path: Path, claim: dict[str, Any]) -> bool:
        own = self._claim
        if own["kernel"] and claim.get("kernel") == own["kernel"]:
            if (born := _birth(claim["pid"])) is not None:
                return born == claim["born"]
            if claim["user"] == own["user"]:
                return False  # another user's process may only be hidden from us
        if own["job"] and claim.get("job") == own["job"] and claim["restarts"] < own["restarts"]:
            return False
        for beats in range(round(STALE_SECONDS / BEAT_SECONDS)):
            if beats == 3:
                log.info(f"Waiting {STALE_SECONDS:.0f} s for a sign of life from {path}.")
            time.sleep(BEAT_SECONDS)
            if (now := _read(path)) != claim:
                return now is not None
        return False


def _read(path: Path) -> dict[str, Any] | None:
    """None if the file is gone. Opening it anew is what makes NFS fetch it again."""
    try:
        claim = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        return {}
    return claim if isinstance(claim, dict) else {}


def _kernel() -> str | None:
    """Equal for two processes only if they mean the same by a process id."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return None


def _birth(pid: int) -> str | None:
    """When a living process started, which tells it from a later one with its id."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state in b"ZX" else fields[18].decode()
    return None
