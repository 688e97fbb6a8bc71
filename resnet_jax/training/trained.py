"""`WEIGHTS`: a work folder, a safetensors file or a folder that holds one, or `hf:NAME`."""

import logging
import os
from pathlib import Path

from input_pipeline.class_names import imagenet_classes
from input_pipeline.transforms import validation_short_side
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.models.initializers import variable_shapes
from resnet_jax.storage import paths
from resnet_jax.training.checkpoint import Checkpoints, DamagedError
from resnet_jax.training.optimizer import build_optimizer
from resnet_jax.training.record import RunRecord
from resnet_jax.training.state import TrainState, zeros_of
from resnet_jax.weights import hub
from resnet_jax.weights.file import read_weights, refuse_pickle
from resnet_jax.weights.pretrained import Architecture, Holdout, Preprocessing, PretrainedModel

log = logging.getLogger(__name__)


def load_pretrained(source: str, *, latest: bool = False) -> PretrainedModel:
    """Of a run, the best epoch's weights, or the `latest`. A run is not locked or changed."""
    if source.startswith(hub.PREFIX):
        return hub.read_from_hub(source)
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return read_weights(path)
    if Checkpoints(path).newest_first():
        return _from_run(path.resolve(), latest)
    if (path / hub.WEIGHTS).exists():
        return read_weights(path / hub.WEIGHTS)
    if pickle := next(path.glob("pytorch_model.bin"), None):
        raise refuse_pickle(pickle, str(pickle))
    problem = "holds no checkpoint" if path.is_dir() else "does not exist"
    if not path.exists() and (run := paths.work_folder(Config(name=source))).is_dir():
        raise InputError(f"{source} {problem}. Did you mean {run}?")
    raise InputError(
        f"{source} {problem}. Give a run's work folder, a .safetensors file, or a model on the "
        "Hugging Face hub, such as hf:timm/resnet50.a1_in1k."
    )


def _from_run(workdir: Path, latest: bool) -> PretrainedModel:
    checkpoints = Checkpoints(workdir)
    newest, record = newest_record(workdir)
    if (best := record.best) and not latest:
        folder = newest.with_name(str(best.step))
        log.info(f"Using epoch {best.epoch}, the best, with a top-1 of {best.val_acc:.2f}%.")
    else:
        folder = newest
        log.info(f"Using the latest checkpoint, {folder.name}.")
    config = record.config()
    architecture = Architecture(config.model.name, config.model.stem, config.model.width)
    shapes = variable_shapes(architecture.build(len(record.classes)))
    like = TrainState.initial(zeros_of(shapes), build_optimizer(config.optimizer))
    try:
        if folder != newest:  # which has been verified
            checkpoints.read_record(folder)
        state = checkpoints.restore(folder, like)
    except DamagedError as error:
        raise InputError(f"{folder} is damaged or gone: {error}. Try --latest.") from None

    size, imagenet = config.val_size, imagenet_classes()
    short_side = validation_short_side(size, config.data.crop)
    digest = record.data.get("validation file names")
    return PretrainedModel(
        architecture,
        {"params": state.params, "batch_stats": state.batch_stats},
        record.classes,
        tuple(imagenet.get(name, name) for name in record.classes),
        Preprocessing(size, short_side, pixel_range=record.pixel_range),
        Holdout(config.data.holdout, digest) if digest else None,
        seen=record.seen,
        splits=config.data.splits,
    )


def newest_record(workdir: Path) -> tuple[Path, RunRecord]:
    """Of the newest checkpoint that is whole."""
    checkpoints = Checkpoints(workdir)
    for folder in checkpoints.newest_first():
        try:
            return folder, checkpoints.read_record(folder)
        except DamagedError as error:
            log.warning(f"{folder} is damaged: {error}.")
    raise InputError(f"Every checkpoint in {workdir} is damaged. Restore one from a backup.")
