"""The latest and the best checkpoint of a run, kept by Orbax under `checkpoints/<step>/`."""

import dataclasses
import glob
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers

from resnet_jax.errors import InputError, RunError
from resnet_jax.training.history import Epoch
from resnet_jax.training.state import LossScale, TrainState

FORMAT_VERSION = 1
_FOLDER = "checkpoints"


@dataclass(frozen=True)
class RunRecord:
    """What a checkpoint knows beside its arrays."""

    settings: Mapping[str, Any]
    classes: tuple[str, ...]
    train_images: int
    kernels: str
    history: tuple[Epoch, ...] = ()


def latest_record(workdir: Path) -> RunRecord | None:
    """The record in the newest checkpoint. Writes nothing."""
    folders = [path for path in (workdir / _FOLDER).glob("*") if path.name.isdecimal()]
    if not folders:
        return None
    latest = max(folders, key=lambda path: int(path.name))
    try:
        fields = json.loads((latest / "run" / "metadata").read_text(encoding="utf-8"))
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{latest} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade resnet-jax."
            )
        history = tuple(Epoch(**row) for row in fields.pop("history"))
        return RunRecord(classes=tuple(fields.pop("classes")), history=history, **fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(_damaged(latest, error)) from None


class Checkpoints:
    def __init__(self, workdir: Path) -> None:
        self._folder = workdir / _FOLDER

        def score(metrics: Mapping[str, float]) -> Any:
            return metrics["val_acc"], metrics["epoch"]

        # `max_to_keep` beside `best_fn` would delete the latest checkpoint.
        policy = checkpoint_managers.AnyPreservationPolicy(
            [checkpoint_managers.LatestN(1), checkpoint_managers.BestN(get_metric_fn=score, n=1)]
        )
        options = ocp.CheckpointManagerOptions(
            best_fn=score,
            preservation_policy=policy,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        # Orbax finds the parts of its compact OCDBT format with an unescaped glob, and under such a
        # path silently writes checkpoints that cannot be read. A file for each array is safe.
        compact = glob.escape(str(self._folder)) == str(self._folder)
        handlers = {
            "state": ocp.PyTreeCheckpointHandler(use_ocdbt=compact),
            "run": ocp.JsonCheckpointHandler(),
        }
        self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def save(self, state: TrainState, record: RunRecord) -> None:
        """Save the state, as NumPy trees, after the last epoch of `record.history`."""
        row = record.history[-1]
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(_named_arrays(state)),
            run=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}),
        )
        metrics = {"val_acc": row.val_acc, "epoch": row.epoch}
        try:
            if not self._manager.save(row.step, args=items, metrics=metrics):
                raise FileExistsError(f"step {row.step} is there already")
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise RunError(
                f"Cannot save to {self._folder}: {_first_line(error)}. "
                "The checkpoint before this one is whole, and the same command continues from it."
            ) from None

    def restore(self, step: int, like: TrainState) -> TrainState:
        """The state at `step`, as NumPy trees of the structure and shapes of `like`."""
        items = ocp.args.Composite(state=ocp.args.PyTreeRestore(_named_arrays(like)))
        try:
            arrays = self._manager.restore(step, args=items)["state"]
        except Exception as error:  # Orbax has no type of its own for unreadable files
            raise InputError(_damaged(self._folder / str(step), error)) from None
        slots = arrays.pop("optimizer")
        opt_state = tuple(
            part._replace(**{name: slots[name] for name in part._fields if name in slots})
            for part in like.opt_state
        )
        loss_scale = LossScale(**arrays.pop("loss_scale"))
        return TrainState(opt_state=opt_state, loss_scale=loss_scale, **arrays)


def _named_arrays(state: TrainState) -> dict[str, Any]:
    """The stored tree: plain dicts, so that it does not depend on how optax nests its state."""
    slots = {name: value for part in state.opt_state for name, value in part._asdict().items()}
    return {
        "params": state.params,
        "batch_stats": state.batch_stats,
        "optimizer": {name: value for name, value in slots.items() if jax.tree.leaves(value)},
        "loss_scale": state.loss_scale._asdict(),
        "step": state.step,
    }


def _damaged(folder: Path, error: Exception) -> str:
    return (
        f"The checkpoint {folder} cannot be read: {_first_line(error)}. Move it away to continue "
        "from the one before it, or start afresh with another --workdir."
    )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
