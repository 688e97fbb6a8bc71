"""resnet-jax: a ResNet trainer and GPU performance testbed.

The public surface is `train`, the `TrainResult` that it returns, and the modules `config` (its
dataclasses and `override`), `recipes` (`load_recipe`) and `errors`.
"""

from typing import TYPE_CHECKING

from resnet_jax.config import Config
from resnet_jax.networks import takes_tables

if TYPE_CHECKING:
    from resnet_jax.training.train import TrainResult

__all__ = ["train"]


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
