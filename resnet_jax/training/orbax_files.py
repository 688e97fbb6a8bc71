"""A tree of NumPy arrays and a JSON record, as one Orbax checkpoint. Also the writer's program.

Orbax spends most of a second in Python on ResNet-50. From a thread, that holds the GIL against the
loop and the loader, and an H200 stands still for as long. So a GPU run writes from a process.
"""

import contextlib
import glob
import json
import logging
import mmap
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from input_pipeline.workers import anonymous_file
from resnet_jax.cluster.preemption import SIGNALS

log = logging.getLogger(__name__)


def write(folder: Path, arrays: dict[str, Any], fields: dict[str, Any]) -> None:
    """Raises `OSError`."""
    items = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), run=ocp.args.JsonSave(fields))
    try:
        with _checkpointer(folder) as orbax:
            orbax.save(folder, args=items)
    except ValueError as error:  # how TensorStore reports a full disk
        raise OSError(str(error)) from None


def read(folder: Path) -> dict[str, Any]:
    """As NumPy arrays, whichever devices they were saved from."""
    with _checkpointer(folder) as orbax:
        leaves = orbax.metadata(folder).item_metadata["state"].tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), leaves)
        items = ocp.args.Composite(state=ocp.args.PyTreeRestore(restore_args=as_numpy))
        return orbax.restore(folder, args=items)["state"]


def _checkpointer(folder: Path) -> Any:
    rank = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
    # Orbax finds the parts of its compact OCDBT format with an unescaped glob, and under such a
    # path silently writes checkpoints that cannot be read. A file for each array is safe.
    compact = glob.escape(str(folder)) == str(folder)
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
        state=ocp.PyTreeCheckpointHandler(use_ocdbt=compact, multiprocessing_options=alone),
        run=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


class WriterProcess:
    """Called as `write` is. It ignores the job's signals, and ends the moment that we do."""

    def __enter__(self) -> Self:
        self._memory = anonymous_file()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._memory)],
                pass_fds=(self._memory,),
                env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
        os.close(self._memory)

    def __call__(self, folder: Path, arrays: dict[str, Any], fields: dict[str, Any]) -> None:
        with open(self._memory, "wb", closefd=False) as memory:
            memory.seek(0)

            def send(array: np.ndarray) -> list[Any]:
                offset = memory.tell()
                memory.write(np.ravel(array).data)
                return [array.shape, array.dtype.str, offset]

            request = json.dumps([str(folder), jax.tree.map(send, arrays), fields])
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{request}\n".encode())
            self._process.stdin.flush()
        if not (reply := self._process.stdout.readline()):
            log.warning("The process that saves has ended, so this save is slower.")
            write(folder, arrays, fields)
        elif error := json.loads(reply):
            raise OSError(error)


def _serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_the_trainer, daemon=True).start()
    for line in sys.stdin:
        folder, places, fields = json.loads(line)
        try:
            write(Path(folder), _arrays_at(places, mmap.mmap(descriptor, 0)), fields)
            print("null", flush=True)
        except OSError as error:
            print(json.dumps(str(error)), flush=True)


def _arrays_at(places: Any, memory: mmap.mmap) -> Any:
    if isinstance(places, dict):
        return {name: _arrays_at(place, memory) for name, place in places.items()}
    shape, dtype, offset = places
    return np.ndarray(shape, dtype, memory, offset)


def _end_with_the_trainer() -> None:
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
