"""Starting a run from trained weights: `model.weights`."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from input_pipeline.fingerprint import Seen
from input_pipeline.targets import TargetScale
from resnet_jax.config import CONVNEXT_LR, Config, check, override, settings
from resnet_jax.errors import InputError, RunError
from resnet_jax.models.initializers import Variables
from resnet_jax.networks import CUSTOM, MEAN_RGB, STD_RGB, is_convnext
from resnet_jax.text import counted
from resnet_jax.training.checkpoint import Checkpoints
from resnet_jax.training.record import RunRecord
from resnet_jax.training.trained import load_pretrained, newest_record
from resnet_jax.weights.file import read_seen
from resnet_jax.weights.hub import WEIGHTS
from resnet_jax.weights.pretrained import OUTPUTS, PretrainedModel

_ARCHITECTURE = ("model.name", "model.stem", "model.width")

log = logging.getLogger(__name__)


def find_weights(
    config: Config, begun: RunRecord | None
) -> tuple[dict[str, object], Callable[[], PretrainedModel] | None]:
    """The settings that the weights decide, and a function that gives the weights.

    A run that has `begun` has both in its checkpoints, so it continues without file or network.
    This starts no back end. That function may, as Orbax does, so call it once the mesh exists.
    """
    if not (source := config.model.weights):
        return {}, None
    read = functools.partial(load_pretrained, source, build=config.model.build)
    if begun:
        saved = begun.settings
        return {key: saved[key] for key in _ARCHITECTURE if saved.get("model.weights")}, None
    if Checkpoints(folder := Path(os.path.expanduser(source))).newest_first():
        saved = newest_record(folder)[1].settings
        decided = {key: saved[key] for key in _ARCHITECTURE}
        return _announced(config, decided), read
    trained = read()
    mean, std = trained.preprocessing.mean, trained.preprocessing.std
    if not np.allclose((mean, std), (MEAN_RGB, STD_RGB), atol=1e-3):
        raise InputError(
            f"{source} expects images normalised by {mean} and {std}, but training uses "
            f"ImageNet's {MEAN_RGB} and {STD_RGB}. Give other model.weights."
        )
    decided = dict(zip(_ARCHITECTURE, dataclasses.astuple(trained.architecture), strict=True))
    return _announced(config, decided), lambda: trained


def seen_by_weights(config: Config) -> Seen | None:
    """The images of the run that `model.weights` come from, if it was one of ours."""
    if not config.model.weights:
        return None
    path = Path(os.path.expanduser(config.model.weights))
    if record := Checkpoints(path).newest_record():
        return record.seen
    return read_seen(path / WEIGHTS if path.is_dir() else path)


def _announced(config: Config, decided: dict[str, object]) -> dict[str, object]:
    if config.model.build and decided["model.name"] != CUSTOM:
        raise InputError(
            f"model.weights are of {decided['model.name']}, but the recipe builds its own model."
        )
    if decided["model.name"] == CUSTOM and not config.model.build:
        raise InputError("model.weights are of a recipe's own model. Give that recipe as --config.")
    if other := [
        f"{key}={value}" for key, value in decided.items() if settings(config)[key] != value
    ]:
        log.info(f"The network is that of the weights, so {' and '.join(other)}.")
    is_hasty = config.optimizer.name == "adamw" and config.optimizer.lr > 2 * CONVNEXT_LR
    if is_hasty and is_convnext(str(decided["model.name"])) and not config.model.freeze_backbone:
        log.warning(
            f"At a learning rate of {config.optimizer.lr:g}, a ConvNeXt forgets much of what it "
            f"had learned. Try --lr {CONVNEXT_LR:g}."
        )
    return decided


def adopt(config: Config, decided: dict[str, object]) -> Config:
    """`config` with the weights' network. Its own image size stays."""
    adopted = override(config, decided | {"data.image_size": config.data.image_size})
    check(adopted)
    return adopted


def as_trained(config: Config) -> Config:
    """The network that `train` would run, for a tool that needs none of the weights' values."""
    try:
        return adopt(config, find_weights(config, None)[0])
    except (InputError, RunError) as error:
        log.warning(f"Going on with {config.model.name}, as model.weights cannot be used. {error}")
        return config


def start_from(
    trained: PretrainedModel,
    new: Variables,
    classes: Sequence[str],
    task: str = "classes",
    scale: TargetScale | None = None,
) -> Variables:
    """The trained variables. For other outputs, or another task, the head is that of `new`.

    In a user's own network, the head is whatever has another shape for them.
    """
    params = dict(trained.variables["params"])
    if trained.build:
        return jax.tree.map(
            lambda old, fresh: old if old.shape == fresh.shape else fresh, trained.variables, new
        )
    if sorted(classes) == sorted(trained.classes) and OUTPUTS[trained.task] == OUTPUTS[task]:
        order = [trained.classes.index(name) for name in classes]
        params["head"] = {name: value[..., order] for name, value in params["head"].items()}
        if scale:  # the head gives the targets' units, and training standardised values
            head = params["head"]
            kernel = (head["kernel"] / scale.deviation).astype(np.float32)
            params["head"] = {"kernel": kernel, "bias": scale.standardised(head["bias"])}
        log.info(f"The data has the weights' own {OUTPUTS[task][1]}, so their head is kept.")
    else:
        params["head"] = new["params"]["head"]
        log.info(f"The weights get a new head, for {counted(len(classes), *OUTPUTS[task])}.")
    return trained.variables | {"params": params}
