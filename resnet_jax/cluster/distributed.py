"""The processes of one run: meeting, passing small messages, and ending together.

JAX's runtime meets a missing or dead peer by aborting, or by waiting in a collective. We get there
first, so that each process ends with a sentence and the same status. The messages go through that
runtime's key-value store, which has no public name.
"""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
import traceback
from typing import Any, NoReturn, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from resnet_jax import jax_internals
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.cluster.tasks import this_task
from resnet_jax.errors import Error, Interrupted, RunError

SILENCE_SECONDS = 60
"""After this long without a sign of life, or the timeout if that is shorter, a peer is dead."""

_BEAT_SECONDS = 1
_FAREWELL_SECONDS = 3.0
_JAX_WAITS_LONGER_SECONDS = 30
_NO_TIMEOUT_MS = 2**31 - 1  # a dead peer is found by its silence

_meetings = itertools.count()


class Cluster:
    """Enter before JAX's back end starts. For a process on its own, every method is trivial."""

    def __init__(self, stop: PreemptionHandler, timeout_seconds: int) -> None:
        self.task = this_task()
        self.rank, self.size, self.leads = self.task.rank, self.task.size, self.task.rank == 0
        self._stop, self._timeout = stop, timeout_seconds
        self._prefix, self._messages = f"resnet-jax/{next(_meetings)}/", itertools.count()
        self._left, self._peer = threading.Event(), (self.rank + 1) % self.size
        self._peers_beat: str | None = None

    def __enter__(self) -> Self:
        if self.size > 1:
            # Each process would tune a share and wait a day for the others', which one that has the
            # program in its cache, or runs out of memory, never sends.
            flags = os.environ.get("XLA_FLAGS", "")
            os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}".strip()
            if not jax.distributed.is_initialized():
                self._meet()
            self._store = jax_internals.key_value_store()
            self._stop.before_quitting.append(self._take_the_others_along)
            self._watcher = threading.Thread(target=self._watch, name="peers", daemon=True)
            self._watcher.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.size == 1:
            return
        if error:
            self._fail(error)
        self.barrier()
        self._left.set()
        self._watcher.join()
        self._stop.before_quitting.remove(self._take_the_others_along)

    def share(self, value: Any) -> Any:
        """The leader's `value`, which must be JSON."""
        if self.size == 1:
            return value
        key = f"{self._prefix}share/{next(self._messages)}"
        if self.leads:
            self._store.key_value_set(key, json.dumps(value))
        return json.loads(self._store.blocking_key_value_get(key, _NO_TIMEOUT_MS))

    def share_arrays(self, tree: Any) -> Any:
        """The leader's NumPy arrays, given others of the same shapes."""
        if self.size == 1:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        # As integers: the broadcast is a sum, which would change a negative zero or a subnormal.
        bits = np.concatenate([np.ravel(leaf).view(np.uint8) for leaf in leaves])
        words = np.pad(bits, (0, -len(bits) % 4)).view(np.uint32)
        bits = multihost_utils.broadcast_one_to_all(words).view(np.uint8)
        pieces = np.split(bits, np.cumsum([leaf.nbytes for leaf in leaves]))[:-1]
        pairs = zip(pieces, leaves, strict=True)
        return jax.tree.unflatten(
            structure, [p.copy().view(x.dtype).reshape(x.shape) for p, x in pairs]
        )

    def collect(self, value: Any) -> list[Any]:
        """Everyone's `value` by rank, for the leader. The others get nothing, and do not wait."""
        if self.size == 1:
            return [value]
        key = f"{self._prefix}collect/{next(self._messages)}"
        self._store.key_value_set(f"{key}/{self.rank}", json.dumps(value))
        keys = [f"{key}/{rank}" for rank in range(self.size) if self.leads]
        return [json.loads(self._store.blocking_key_value_get(key, _NO_TIMEOUT_MS)) for key in keys]

    def barrier(self) -> None:
        if self.size > 1:
            self._store.wait_at_barrier(f"{self._prefix}{next(self._messages)}", _NO_TIMEOUT_MS)

    def _meet(self) -> None:
        task, env = self.task, os.environ
        if task.by_slurm:  # JAX's own choice is the same for all steps of a job
            number = int(env["SLURM_JOB_ID"]) + 257 * int(env.get("SLURM_STEP_ID", "0"))
            env.setdefault("JAX_COORDINATOR_PORT", str(61_440 + number % 4096))
        env["grpc_proxy"] = ""  # or gRPC would reach the first node through it, or https_proxy
        logging.getLogger(jax_internals.DISTRIBUTED_LOGGER).addFilter(_is_not_about_proxies)
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
        late = (
            f"Process {self.rank} of {self.size} has waited {self._timeout} s, and the others have "
            "not all arrived. Check that every task started and that the nodes can reach the first "
            "one, or raise cluster.timeout_seconds."
        )
        alarm = threading.Timer(self._timeout, self._stop.quit, (RunError.exit_status, late))
        alarm.daemon = True
        alarm.start()
        try:
            jax.distributed.initialize(
                num_processes=self.size,
                process_id=self.rank,
                local_device_ids=task.gpus,
                cluster_detection_method="slurm" if task.by_slurm else "deactivate",
                initialization_timeout=self._timeout + _JAX_WAITS_LONGER_SECONDS,
                heartbeat_timeout_seconds=2 * (SILENCE_SECONDS + _JAX_WAITS_LONGER_SECONDS),
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise RunError(f"Process {self.rank} cannot join the others: {error}") from None
        finally:
            alarm.cancel()

    def _watch(self) -> None:
        """Show a sign of life, read the next process's, and listen for the end of the run."""
        threading.Thread(target=self._count_silence, name="silence", daemon=True).start()
        for beat in itertools.count():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._store.key_value_set(f"{self._prefix}beat/{self.rank}", str(beat), True)
            if ending := self._read("end", _BEAT_SECONDS):
                status, message = json.loads(ending)
                self._stop.quit(status, message if self.leads else None)
            if self._left.is_set():
                return
            self._peers_beat = self._read(f"beat/{self._peer}", 0)

    def _count_silence(self) -> None:
        """Apart from `_watch`, which hangs in the store if it is the leader that has frozen."""
        patience = min(SILENCE_SECONDS, self._timeout)
        last, silent_beats = None, 0  # not seconds, so that a suspended job is not dead
        while not self._left.wait(_BEAT_SECONDS):
            seen = self._peers_beat
            last, silent_beats = seen, silent_beats + 1 if seen == last else 0
            if silent_beats * _BEAT_SECONDS >= patience:
                whom = f"process {self._peer}"
                if self._peer and self.rank:
                    whom += " or process 0"
                self._stop.quit(RunError.exit_status, _lost(f"{whom} for {patience} s"))

    def _read(self, key: str, wait_seconds: float) -> str | None:
        try:
            if not wait_seconds:
                return self._store.key_value_try_get(self._prefix + key)
            return self._store.blocking_key_value_get(self._prefix + key, int(1000 * wait_seconds))
        except jax.errors.JaxRuntimeError:
            return None

    def _fail(self, error: BaseException) -> NoReturn:
        """The others may be inside a collective, and JAX would wait for them as Python ends."""
        if self._read("end", 0):  # another's ending is the cause, and the watcher will tell it
            self._watcher.join()
        if isinstance(error, Interrupted | KeyboardInterrupt):
            self._stop.quit(Interrupted.exit_status, self._stop.message())
        if isinstance(error, Error):
            self._stop.quit(error.exit_status, str(error))
        first_line = str(error).partition("\n")[0][:300]
        if any(word in first_line.lower() for word in ("gloo", "nccl", "rccl")):
            self._stop.quit(RunError.exit_status, _lost(f"another process ({first_line})"))
        traceback.print_exception(error)
        self._stop.quit(RunError.exit_status, f"Process {self.rank} failed: {first_line}")

    def _take_the_others_along(self, status: int, message: str | None) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # only the first ending is kept
            self._store.key_value_set(f"{self._prefix}end", json.dumps([status, message]))
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._store.key_value_set(f"{self._prefix}gone/{self.rank}", "")
            # JAX aborts a process that outlives the leader.
            end = time.monotonic() + _FAREWELL_SECONDS
            while self.leads and time.monotonic() < end:
                if len(self._store.key_value_dir_get(f"{self._prefix}gone")) == self.size:
                    end = min(end, time.monotonic() + 0.3)
                time.sleep(0.05)


def _is_not_about_proxies(record: logging.LogRecord) -> bool:
    """JAX warns of any such variable, even of the one that rules a proxy out."""
    return "proxy variable" not in record.getMessage()


def _lost(whom: str) -> str:
    return (
        f"Lost contact with {whom}. The cause is in that process's output or its node's log. "
        "The same command continues from the last checkpoint."
    )
