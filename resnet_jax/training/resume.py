"""Whether a command may continue the run that its work folder holds."""

from pathlib import Path

from resnet_jax.config import Config, settings
from resnet_jax.errors import InputError
from resnet_jax.training.checkpoint import RunRecord

# Settings that say where, how fast or for how long; all others define the experiment.
_FREE = {
    "name",
    "workdir",
    "epochs",
    "model.kernels",
    "model.num_classes",
    "data.path",
    "data.workers",
    "data.cache",
    "data.skip_unreadable",  # changes only batches that could not be made without it
    "data.synthetic_classes",
    "early_stopping.patience",
    "early_stopping.min_delta",
}


def require_same_experiment(saved: RunRecord, wanted: RunRecord, workdir: Path) -> None:
    # A setting newer than the checkpoint had, in effect, its default.
    before = settings(Config()) | dict(saved.settings)
    changes = [
        f"{key}: {before[key]} -> {value}"
        for key, value in wanted.settings.items()
        if key not in _FREE and before[key] != value
    ]
    if saved.classes != wanted.classes:
        odd = sorted(set(saved.classes) ^ set(wanted.classes))[:3]
        changes.append(
            f"classes: {len(saved.classes)} -> {len(wanted.classes)}, differing in {', '.join(odd)}"
        )
    if saved.train_images != wanted.train_images:
        changes.append(f"training images: {saved.train_images:,} -> {wanted.train_images:,}")
    if changes:
        raise InputError(
            f"{workdir} holds a run with other settings:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Use the old values to continue it, or give this run its own --workdir."
        )
