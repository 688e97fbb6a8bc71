"""`WEIGHTS`: a work folder, a safetensors file or a folder that holds one, or `hf:NAME`."""

import logging
import os
from pathlib import Path

from input_pipeline.class_names import imagenet_classes
from input_pipeline.transforms import Centre
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.models.registry import variable_shapes
from resnet_jax.storage import paths
from resnet_jax.training.checkpoint import Checkpoints, DamagedError
from resnet_jax.training.record import RunRecord
from resnet_jax.training.state import TrainState
from resnet_jax.weights import hub
from resnet_jax.weights.file import read_weights, refuse_pickle
from resnet_jax.weights.pretrained import (
    Architecture,
    Build,
    Holdout,
    Preprocessing,
    PretrainedModel,
)

log = logging.getLogger(__name__)


def load_pretrained(
    source: str, *, latest: bool = False, build: Build | None = None
) -> PretrainedModel:
    """Of a run, the best epoch's weights, or the `latest`. A run is not locked or changed.

    `build` is the recipe's, which a user's own network needs.
    """
    if source.startswith(hub.PREFIX):
        trained = hub.read_from_hub(source)
        trained.architecture.model(2, build)  # refuses a recipe's own model
        return trained
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return read_weights(path, build=build)
    if Checkpoints(path).newest_first():
        return _from_run(path.resolve(), latest, build)
    if (path / hub.WEIGHTS).exists():
        return read_weights(path / hub.WEIGHTS, build=build)
    if pickle := next(path.glob("pytorch_model.bin"), None):
        raise refuse_pickle(pickle, str(pickle))
    problem = "holds no checkpoint" if path.is_dir() else "does not exist"
    if not path.exists() and (run := paths.work_folder(Config(name=source))).is_dir():
        raise InputError(f"{source} {problem}. Did you mean {run}?")
    raise InputError(
        f"{source} {problem}. Give a run's work folder, a .safetensors file, or a model on the "
        "Hugging Face hub, such as hf:timm/resnet50.a1_in1k."
    )


def _from_run(workdir: Path, latest: bool, build: Build | None) -> PretrainedModel:
    checkpoints = Checkpoints(workdir)
    newest, record = newest_record(workdir)
    if (best := record.best) and not latest:
        folder = newest.with_name(str(best.step))
        log.info(f"Using epoch {best.epoch}, the best, with validation {record.describe(best)}.")
    else:
        folder = newest
        log.info(f"Using the latest checkpoint, {folder.name}.")
    config = record.config()
    architecture = Architecture(config.model.name, config.model.stem, config.model.width)
    shapes = variable_shapes(architecture.model(len(record.classes), build, config.val_size))
    like = TrainState(shapes["params"], shapes["batch_stats"], opt_state=None)
    try:
        if folder != newest:  # which has been verified
            checkpoints.read_record(folder)
        state = checkpoints.restore(folder, like)
    except DamagedError as error:
        raise InputError(f"{folder} is damaged or gone: {error}. Try --latest.") from None

    centre, imagenet = Centre.of(config.data.crop, config.val_size), imagenet_classes()
    digest = record.data.get("validation file names")
    trained = PretrainedModel(
        architecture,
        state.variables,
        record.classes,
        tuple(imagenet.get(name, name) for name in record.classes),
        Preprocessing(**centre._asdict(), pixel_range=record.pixel_range),
        Holdout(config.data.holdout, digest) if digest else None,
        task=record.task,
        seen=record.seen,
        splits=config.data.splits,
        columns=(config.data.target, config.data.group),
        data_path=config.data.path,
        data_root=record.data_root,
        build=build,
    )
    return trained.in_units(record.target_scale) if record.target_scale else trained


def newest_record(workdir: Path) -> tuple[Path, RunRecord]:
    """Of the newest checkpoint that is whole."""
    checkpoints = Checkpoints(workdir)
    for folder in checkpoints.newest_first():
        try:
            return folder, checkpoints.read_record(folder)
        except DamagedError as error:
            log.warning(f"{folder} is damaged: {error}.")
    raise InputError(f"Every checkpoint in {workdir} is damaged. Restore one from a backup.")
