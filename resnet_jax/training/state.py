"""Everything that a train step changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.training.muon import COEFFICIENTS
from resnet_jax.training.optimizer import Hyperparameters, build_optimizer, schedule_free_average

_GROWTH_INTERVAL = 2000
_COUNTERS = ("step", "loss_scale", "totals", "latest")
_FAULTS_LISTED = 6


class LossScale(NamedTuple):
    """Dynamic loss scaling for fp16, with the constants of PyTorch's `GradScaler`."""

    scale: Any = np.float32(2**16)
    good_steps: Any = np.int32(0)

    def adjusted(self, finite: Array) -> "LossScale":
        """Halved after an overflow, doubled after 2,000 steps without one."""
        grow = self.good_steps + 1 >= _GROWTH_INTERVAL
        scale = self.scale * jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        good_steps = jnp.where(finite & ~grow, self.good_steps + 1, 0)
        return LossScale(jnp.clip(scale, 1, 2.0**64), good_steps)


class Metrics(NamedTuple):
    """Sums over the epoch's steps with a finite loss. They stay on the device until it ends."""

    loss: Any = np.float32(0)
    accuracy: Any = np.float32(0)
    steps: Any = np.int32(0)


class StepReport(NamedTuple):
    loss: Any = np.float32(0)
    nonfinite_steps: Any = np.int32(0)
    """How many of the latest steps in a row had a loss that was NaN or infinite."""


class TrainState(NamedTuple):
    params: Any
    batch_stats: Any
    opt_state: Any
    step: Any = np.int32(0)
    loss_scale: LossScale = LossScale()
    totals: Metrics = Metrics()
    latest: StepReport = StepReport()
    ema: Any = None
    """The average of `variables`, under `optimizer.ema` or a schedule-free optimizer."""

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": self.params, "batch_stats": self.batch_stats}


def state_initializer(config: Config) -> Callable[[Any], TrainState]:
    """From variables to the state before step 0, both as NumPy trees."""
    init = jax.jit(lambda p: build_optimizer(config, Hyperparameters.of(config, 1)).init(p))

    def initial(variables: Any) -> TrainState:
        params = variables["params"]
        if config.optimizer.build:
            slots = jax.device_get(init(params))
        else:  # ours start at zero, which spares a compilation and two transfers
            slots = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init, params))
            if config.optimizer.name == "muon":
                slots = optax.tree.set(slots, ns_coeffs=np.array(COEFFICIENTS, np.float32))
        state = TrainState(params, variables["batch_stats"], slots)
        averages = config.optimizer.ema or jax.eval_shape(schedule_free_average, slots, params)
        return state._replace(ema=state.variables if averages else None)

    return initial


def stack(trees: list[Any]) -> Any:
    """NumPy trees as one, with a first axis that counts them."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def to_stored(state: TrainState, version: int) -> dict[str, Any]:
    """What a checkpoint holds: a pytree's leaves in nested dicts, under their path's names."""
    leaves = jax.tree.leaves_with_path(state)
    return unflatten_dict({_stored_path(path, version): leaf for path, leaf in leaves})


def from_stored(stored: dict[str, Any], like: TrainState, version: int) -> TrainState:
    """The state in a checkpoint of this format version, which must have the shapes of `like`.

    If that has no `opt_state`, only the variables are read: their average, if there is one.
    """
    if like.opt_state is None:
        stored = {name: stored.get("ema", stored).get(name, {}) for name in like.variables}
    found = flatten_dict(stored)
    leaves, structure = jax.tree.flatten_with_path(like)
    wanted = {_stored_path(path, version): leaf for path, leaf in leaves}
    if like.opt_state is None or version == 1:
        found = {path: leaf for path, leaf in wanted.items() if path[0] in _COUNTERS} | found
    faults = [
        f"{'/'.join(path)} is {there} there, and {here} here"
        for path in sorted({*found, *wanted}, key=lambda path: (path[0] != "params", path))
        if (there := _describe(found.get(path))) != (here := _describe(wanted.get(path)))
    ]
    if faults:
        listed = "".join(f"  {fault}\n" for fault in faults[:_FAULTS_LISTED])
        remedy = "Restore the recipe, or start again with --fresh, which keeps the old run."
        if like.opt_state is None:
            remedy = "Give the recipe that trained it as --config."
        raise InputError(
            f"The checkpoint does not fit this recipe, in {len(faults):,} arrays:\n{listed}{remedy}"
        )
    return jax.tree.unflatten(structure, [np.asarray(found[path]) for path in wanted])


def _stored_path(path: tuple[Any, ...], version: int) -> tuple[str, ...]:
    part, *rest = (jax.tree_util.keystr((key,), simple=True) for key in path)
    if part != "opt_state":
        return part, *rest
    # Before format 3 there were two optimizers, whose slots went by their own names alone.
    return "optimizer", *(rest if version >= 3 else rest[1:])


def _describe(array: Any) -> str:
    return "missing" if array is None else f"{np.dtype(array.dtype).name}{list(array.shape)}"
