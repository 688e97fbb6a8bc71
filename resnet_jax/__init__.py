"""resnet-jax: a ResNet trainer and GPU performance testbed.

The public surface is `train` and `load`, what they return, and the modules `config` (its
dataclasses and `override`), `recipes` (`load_recipe`) and `errors`.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.networks import takes_tables

if TYPE_CHECKING:
    from resnet_jax.inference.loaded import LoadedModel
    from resnet_jax.training.train import TrainResult

__all__ = ["load", "train"]


def train(config: Config, *, accept_changes: bool = False, fresh: bool = False) -> "TrainResult":
    """Train as `resnet-jax train` does, continuing the run in the work folder if there is one.

    Raises `errors.InputError` before anything is written, or `errors.RunError` once under way.
    Asked to stop, it saves and raises `errors.Interrupted`, or `KeyboardInterrupt` for Ctrl-C.
    """
    from resnet_jax.gpu import wheels

    wheels.warn_if_mixed()
    if takes_tables(config.model.name):
        from resnet_jax.tabular.run import train_table

        return train_table(config, accept_changes=accept_changes, fresh=fresh)
    from resnet_jax.training import train as run

    return run.train(config, accept_changes=accept_changes, fresh=fresh)


def load(
    weights: str | os.PathLike[str],
    *,
    config: Config | str | None = None,
    member: int | None = None,
    latest: bool = False,
) -> "LoadedModel":
    """A work folder, a safetensors file or `hf:NAME`, with `classes`, `predict` and `embed`.

    `config` is the recipe of a model of your own, or its file. Raises `errors.InputError`.
    """
    from resnet_jax.inference.loaded import LoadedModel, load_weights
    from resnet_jax.recipes import load_recipe
    from resnet_jax.tabular.models import is_table_model

    if is_table_model(Path(os.path.expanduser(weights))):
        raise InputError(
            f"{weights} is a model of tables. Give it a table with resnet-jax predict."
        )
    recipe = load_recipe(config) if isinstance(config, str) else config or Config()
    return LoadedModel(load_weights(os.fspath(weights), member, recipe.model.build, latest=latest))
