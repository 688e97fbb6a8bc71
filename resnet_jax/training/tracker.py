"""Sending a run's scalars to the tracker of `log.to`, as one run there across every restart.

The client has a process of its own, so that it takes no GIL from the loop, and can fail, crash or
hang without harm. What it has missed is sent at the next try, or at the run's next start.
"""

import contextlib
import importlib.util
import logging
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgspec

from resnet_jax.cluster.child import Child
from resnet_jax.config import Config, public_settings
from resnet_jax.errors import Error, InputError, Interrupted
from resnet_jax.storage import paths
from resnet_jax.training import run_files, tracker_clients
from resnet_jax.training.events import Scalars

FORMAT_VERSION = 1
SEND_SECONDS, RETRY_SECONDS, REPLY_SECONDS = 5, 300, 600
LAST_SECONDS = 30
"""The longest that a run's end waits for the tracker."""

_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "MLFLOW_DISABLE_TELEMETRY": "true"}

log = logging.getLogger(__name__)


class _Sent(msgspec.Struct):
    run: str | None = None
    step: int = 0
    epoch: int = 0


class _File(msgspec.Struct):
    trackers: dict[str, _Sent] = {}
    format_version: int = FORMAT_VERSION


def require_client(config: Config) -> None:
    if (to := config.log.to) != "none" and not importlib.util.find_spec(to):
        raise InputError(
            f'log.to={to} needs its client: make install EXTRAS={to}, or pip install ".[{to}]".'
        )


class Tracker:
    """It does nothing without `log.to`. A row is an epoch's if it has an `epoch`."""

    def __init__(self, config: Config, workdir: Path) -> None:
        self._config, self._path = config, workdir / run_files.TRACKERS
        self._is_on = config.log.to != "none"
        self._rows: deque[Scalars] = deque()
        self._ending: tracker_clients.Ending = "finished"
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="tracker", daemon=True)

    def __enter__(self) -> Self:
        if self._is_on:
            self._thread.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind:
            stopped = issubclass(kind, Interrupted | KeyboardInterrupt)
            self._ending = "stopped" if stopped else "failed"
        self._over.set()
        if self._is_on:
            self._thread.join(LAST_SECONDS)
        if self._thread.is_alive():
            self._warn(f"it has not answered for {LAST_SECONDS} s")

    def add(self, row: Scalars) -> None:
        if self._is_on:
            self._rows.append(row)

    def _serve(self) -> None:
        warned = False
        while True:
            try:
                with Child(_ENVIRONMENT, on_signal="ignore", output=subprocess.DEVNULL) as child:
                    return self._follow(child)
            except (Error, OSError) as error:
                if not warned:
                    self._warn(str(error).rstrip(".") or "it does not answer")
                warned = True
            if self._over.wait(RETRY_SECONDS):
                return None

    def _follow(self, child: Child) -> None:
        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            child.submit(function, *arguments)
            return child.result(REPLY_SECONDS)

        config, to, file = self._config, self._config.log.to, _File()
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            file = msgspec.json.decode(self._path.read_bytes(), type=_File)
        sent = file.trackers.setdefault(to, _Sent())
        about = (self._path.parent.name, str(self._path.parent), public_settings(config))
        sent.run = call(tracker_clients.connect, to, sent.run, *about)
        paths.write_bytes(self._path, msgspec.json.encode(file))
        while True:
            over, waiting = self._over.wait(SEND_SECONDS), list(self._rows.copy())
            # After a kill, the steps since the checkpoint are done again.
            if rows := [row for row in waiting if _is_new(row, sent)]:
                call(tracker_clients.send, rows)
                for row in rows:
                    if "epoch" in row.values:
                        sent.epoch = int(row.values["epoch"])
                    else:
                        sent.step = row.step
                paths.write_bytes(self._path, msgspec.json.encode(file))
            for _ in waiting:
                self._rows.popleft()
            if over:
                return call(tracker_clients.end, self._ending)

    def _warn(self, cause: str) -> None:
        log.warning(
            f"Cannot log to {self._config.log.to}: {cause}. Training does not depend on it, and "
            "the same command sends what it has missed."
        )


def _is_new(row: Scalars, sent: _Sent) -> bool:
    return row.values["epoch"] > sent.epoch if "epoch" in row.values else row.step > sent.step
