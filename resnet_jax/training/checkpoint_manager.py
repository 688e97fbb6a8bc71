"""Orbax's `CheckpointManager` on the checkpoint store, and the process that runs it for a GPU."""

import contextlib
import glob
import json
import logging
import mmap
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, CustomSteps, LatestN

from input_pipeline.workers import anonymous_file
from resnet_jax.cluster.child import Child, ChildDied
from resnet_jax.errors import RunError
from resnet_jax.storage import store
from resnet_jax.training import run_files

KEEP_LATEST = 2
UNVALIDATED = "-unvalidated"
"""Marks a stop between an epoch's last step and its validation, whose save has the same step."""

log = logging.getLogger(__name__)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Oldest first, by `_number`. A stranger's folders are not among them."""
    named = (path for path in folder.glob("*") if re.fullmatch(run_files.STEP, path.name))
    return dict(sorted((_number(p.name), p) for p in named if run_files.is_checkpoint(p)))


def write(checkpoint: Path, tree: dict[str, Any], fields: dict[str, Any], best: int | None) -> None:
    """Save nested dicts of NumPy arrays and a JSON record. The step `best` outlives the pruning."""
    items = ocp.args.Composite(
        state=ocp.args.PyTreeSave(_encode(tree)), run=ocp.args.JsonSave(fields)
    )
    try:
        checkpoint.parent.mkdir(exist_ok=True)
        with _pruning(checkpoint.parent, best) as (manager, _):
            if os.path.lexists(partial := checkpoint.with_suffix(store.PARTIAL)):
                raise RunError(f"{partial} is in the way of a checkpoint. Move it away.")
            manager.save(_number(checkpoint.name), args=items, force=True)
    except (OSError, ValueError) as error:  # the second is how TensorStore reports a full disk
        raise RunError(
            f"Cannot save to {checkpoint.parent}: {store.cause(error)}. The checkpoint before this "
            "one is whole. Make room, or check the quota, and run the same command again."
        ) from None


def prune(folder: Path, best: int | None) -> None:
    """As `write` does, in case a kill came between a save and its pruning."""
    with _pruning(folder, best) as (manager, kept):
        for number in set(manager.all_steps()[:-KEEP_LATEST]) - kept:
            manager.delete(number)


def read(checkpoint: Path) -> dict[str, Any]:
    """The tree, as NumPy arrays, whichever devices it was saved from."""

    def wanted(leaf: Any) -> Any:
        is_text = isinstance(leaf, ocp.metadata.StringMetadata)
        return ocp.RestoreArgs(restore_type=str if is_text else np.ndarray)

    with _manager(checkpoint.parent) as manager:
        number = _number(checkpoint.name)
        leaves = jax.tree.map(wanted, manager.item_metadata(number)["state"].tree)
        items = ocp.args.Composite(state=ocp.args.PyTreeRestore(restore_args=leaves))
        return _decode(manager.restore(number, args=items)["state"])


class WriterProcess:
    """Called as `write` is. It ignores the job's signals, and ends the moment that we do.

    Orbax spends most of a second in Python on ResNet-50. From a thread, that holds the GIL against
    the loop and the loader, and an H200 stands still for as long. So would pickling the arrays.
    """

    def __enter__(self) -> Self:
        self._memory = anonymous_file()
        self._child = Child(
            {"JAX_PLATFORMS": "cpu"},
            on_signal="ignore",
            fds=[self._memory],
            output=subprocess.DEVNULL,
        )
        self._child.submit(_number, "0")  # it imports Orbax now, and not when time is short
        self._is_starting = True
        return self

    def __exit__(self, *error: Any) -> None:
        self._child.__exit__(*error)
        os.close(self._memory)

    def __call__(
        self, checkpoint: Path, tree: dict[str, Any], fields: dict[str, Any], best: int | None
    ) -> None:
        leaves, structure = jax.tree.flatten(tree)
        places = []
        with open(self._memory, "wb", closefd=False) as memory:
            memory.seek(0)
            for leaf in leaves:
                places.append((leaf.shape, leaf.dtype, memory.tell()))
                memory.write(np.ravel(leaf).view(np.uint8).data)
        try:
            if self._is_starting:
                self._is_starting = False
                self._child.result()
            self._child.call(_write_from, self._memory, places, structure, checkpoint, fields, best)
        except ChildDied:
            log.warning("The process that saves has ended, so this save is slower.")
            if not checkpoint.exists():
                write(checkpoint, tree, fields, best)


def _write_from(descriptor: int, places: Any, structure: Any, checkpoint: Path, *rest: Any) -> None:
    memory = mmap.mmap(descriptor, 0)
    leaves = [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in places]
    write(checkpoint, jax.tree.unflatten(structure, leaves), *rest)


def _number(name: str) -> int:
    """The manager's own step, of which each of ours has two: before its validation, and after."""
    return 2 * int(name.removesuffix(UNVALIDATED)) - name.endswith(UNVALIDATED)


class _Names(ocp.step.NameFormat):  # type: ignore[misc]
    """Orbax asks for a name to write a checkpoint, and to move one away: so it is the partial."""

    def build_name(self, step: int) -> str:
        return f"{(step + 1) // 2}{UNVALIDATED if step % 2 else ''}{store.PARTIAL}"

    def find_all(self, base_path: Any) -> Iterator[Any]:
        for step, path in checkpoints_in(Path(base_path)).items():
            yield ocp.step.Metadata(step, path)

    def find_step(self, base_path: Any, step: int) -> Any:
        return ocp.step.Metadata(step, checkpoints_in(Path(base_path))[step])


class _Committed(ocp.path.atomicity.AtomicRenameTemporaryPath):  # type: ignore[misc]
    """A checkpoint has its manifest and its name before the manager deletes an older one."""

    async def finalize(self) -> None:
        await super().finalize()
        if (written := Path(self.get_final())).suffix == store.PARTIAL:  # or it is just one item
            store.commit(written)


@contextlib.contextmanager
def _pruning(folder: Path, best: int | None) -> Iterator[tuple[Any, set[int]]]:
    """A manager, and what it keeps beside the latest. The record knows the best: `BestN` would go
    on comparing epochs that had other validation images."""
    kept = {n for n, path in checkpoints_in(folder).items() if store.has_additions(path)}
    if best is not None:
        kept.add(_number(str(best)))
    policy = AnyPreservationPolicy([LatestN(KEEP_LATEST), CustomSteps(list(kept))])
    store.remove_partials(folder, run_files.is_partial)
    try:
        with _manager(folder, preservation_policy=policy) as manager:
            yield manager, kept
    finally:  # what Orbax's other writers add after a failure goes with the next save
        store.remove_partials(folder, run_files.is_partial)


def _manager(folder: Path, **options: Any) -> Any:
    rank = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
    # Orbax finds the parts of its compact OCDBT format with an unescaped glob, and under such a
    # path silently writes checkpoints that cannot be read. A file for each array is safe.
    compact = glob.escape(str(folder)) == str(folder)
    return ocp.CheckpointManager(
        folder,
        item_handlers={
            "state": ocp.PyTreeCheckpointHandler(use_ocdbt=compact, multiprocessing_options=alone),
            "run": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
        },
        options=ocp.CheckpointManagerOptions(
            step_name_format=_Names(),
            temporary_path_class=_Committed,
            todelete_subdir=".",  # it renames to the partial, so half of one never has its name
            lightweight_initialize=True,  # or it would stumble over a damaged checkpoint
            enable_async_checkpointing=False,
            create=False,
            multiprocessing_options=alone,
            async_options=ocp.options.AsyncOptions(barrier_sync_fn=lambda **_: None),
            **options,
        ),
    )


def _encode(tree: Any) -> Any:
    """Orbax joins keys with dots into a file's name, and refuses an array of size zero."""
    if isinstance(tree, dict):
        return {quote(k, "").replace(".", "%2E") or "%": _encode(v) for k, v in tree.items()}
    return tree if tree.size else json.dumps([tree.shape, tree.dtype.name])


def _decode(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {unquote(k.removesuffix("%")): _decode(v) for k, v in tree.items()}
    return np.zeros(*json.loads(tree)) if isinstance(tree, str) else np.asarray(tree)
