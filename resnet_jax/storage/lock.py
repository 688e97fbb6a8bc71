"""One process at a time in a folder, on any file system.

`flock` is absent or node-local on many cluster file systems, so this is a lease with a heartbeat.
`filelock` takes it over if its process is gone from this host, or if the heartbeat stands still
while we watch. A file beside it names the holder's SLURM job, whose next start need not wait.
"""

import contextlib
import json
import logging
import os
import time
from pathlib import Path
from typing import Any, Self

import filelock

from resnet_jax.cluster import slurm
from resnet_jax.errors import InputError, RunError

BEAT_SECONDS = 1.0
LEASE_SECONDS = 20.0

_QUIET_WAIT_SECONDS = 3

log = logging.getLogger(__name__)


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path, self._job = folder, folder / ".lock-lease", folder / ".lock-job"
        self._lease = filelock.SoftFileLease(
            self._path,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=BEAT_SECONDS,
            thread_local=False,
        )

    def __enter__(self) -> Self:
        holder, job, restarts = self._holders_job(), slurm.submission(), slurm.restarts()
        if job and holder.get("job") == job and holder["restarts"] < restarts:
            self._lease.force_break()
        self._acquire()
        try:
            self._job.write_text(
                json.dumps({"token": self._lease.token, "job": job, "restarts": restarts})
            )
            # Earlier releases claim a folder so, and stop before they write if the claim is gone.
            for claim in self._folder.glob(".lock-" + 32 * "[0-9a-f]"):
                claim.unlink(missing_ok=True)
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            if self._is_held():
                self._job.unlink()
        with contextlib.suppress(OSError):
            self._lease.release()

    def require_held(self) -> None:
        """Call before writing: a process that was suspended may have been taken for dead."""
        if not self._is_held():
            raise RunError(
                f"Another process has taken over {self._folder}, or it was moved or removed. "
                "This one stops without writing to it."
            )

    def _is_held(self) -> bool:
        """From the disk: the lease's own `compromise` comes two heartbeats late."""
        if owner := self._lease.owner:
            return owner.token == self._lease.token
        return self._lease.is_locked and self._path.exists()  # it cannot be read just now

    def _acquire(self) -> None:
        """Wait for a dead holder's lease to end. A living holder is refused at its first beat."""
        beats: set[int] = set()
        notice_at = time.monotonic() + _QUIET_WAIT_SECONDS

        def holder_lives() -> bool:
            nonlocal notice_at
            if time.monotonic() > notice_at:
                log.info(f"Waiting {LEASE_SECONDS:.0f} s for a sign of life from {self._path}.")
                notice_at += 2 * LEASE_SECONDS
            # Opening it anew is what makes NFS fetch its time again.
            with contextlib.suppress(OSError), self._path.open("rb") as file:
                beats.add(os.fstat(file.fileno()).st_mtime_ns)
            return len(beats) > 1

        try:
            self._lease.acquire(timeout=2 * LEASE_SECONDS, cancel_check=holder_lives)
        except filelock.Timeout:
            who = "another process"
            if owner := self._lease.owner:
                who = f"process {owner.pid} on {owner.hostname.partition('?')[0]}"
            if job := self._holders_job().get("job"):
                who += f", SLURM job {job.rpartition(':')[2]}"
            raise InputError(
                f"{self._folder} is in use by {who}. Wait for it, stop it, or give this run its "
                "own --workdir."
            ) from None

    def _holders_job(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            fields = json.loads(self._job.read_bytes())
            if (owner := self._lease.owner) and fields["token"] == owner.token:
                return fields
        return {}
