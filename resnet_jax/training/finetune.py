"""Starting a run from trained weights: `model.weights`."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from resnet_jax.config import Config, check, override, settings
from resnet_jax.errors import InputError, RunError
from resnet_jax.networks import MEAN_RGB, STD_RGB
from resnet_jax.training.checkpoint import Checkpoints
from resnet_jax.training.state import TrainState
from resnet_jax.training.trained import load_pretrained, newest_record
from resnet_jax.weights.pretrained import PretrainedModel

_ARCHITECTURE = ("model.name", "model.stem", "model.width")

log = logging.getLogger(__name__)


def find_weights(
    config: Config, run: Path | None
) -> tuple[dict[str, object], Callable[[], PretrainedModel] | None]:
    """The settings that the weights decide, and a function that gives the weights.

    A `run` that has begun has both in its checkpoints, so it continues without file or network.
    This starts no back end. That function may, as Orbax does, so call it once the mesh exists.
    """
    if not (source := config.model.weights):
        return {}, None
    if run and Checkpoints(run).newest_first():
        saved = newest_record(run)[1].settings
        return {key: saved[key] for key in _ARCHITECTURE if saved.get("model.weights")}, None
    if Checkpoints(folder := Path(os.path.expanduser(source))).newest_first():
        saved = newest_record(folder)[1].settings
        decided = {key: saved[key] for key in _ARCHITECTURE}
        return _announced(config, decided), lambda: load_pretrained(source)
    trained = load_pretrained(source)
    mean, std = trained.preprocessing.mean, trained.preprocessing.std
    if not np.allclose((mean, std), (MEAN_RGB, STD_RGB), atol=1e-3):
        raise InputError(
            f"{source} expects images normalised by {mean} and {std}, but training uses "
            f"ImageNet's {MEAN_RGB} and {STD_RGB}. Give other model.weights."
        )
    decided = dict(zip(_ARCHITECTURE, dataclasses.astuple(trained.architecture), strict=True))
    return _announced(config, decided), lambda: trained


def _announced(config: Config, decided: dict[str, object]) -> dict[str, object]:
    if other := [
        f"{key}={value}" for key, value in decided.items() if settings(config)[key] != value
    ]:
        log.info(f"The network is that of the weights, so {' and '.join(other)}.")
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


def start_from(trained: PretrainedModel, state: TrainState, classes: Sequence[str]) -> TrainState:
    """`state`, which is new, with the trained variables. Its own head stays for other classes."""
    params = dict(trained.variables["params"])
    if sorted(classes) == sorted(trained.classes):
        order = [trained.classes.index(name) for name in classes]
        params["head"] = {name: value[..., order] for name, value in params["head"].items()}
        log.info("The data has the weights' own classes, so their head is kept.")
    else:
        params["head"] = state.params["head"]
        log.info(f"The weights get a new head, for {len(classes):,} classes.")
    return state._replace(params=params, batch_stats=trained.variables["batch_stats"])
