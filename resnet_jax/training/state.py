"""Everything that a train step changes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from resnet_jax.errors import InputError

_GROWTH_INTERVAL = 2000
_SMALL_PARTS = ("loss_scale", "totals", "latest")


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

    @classmethod
    def initial(cls, variables: Any, optimizer: optax.GradientTransformation) -> "TrainState":
        """Before step 0. The optimizer's part is NumPy zeros, so no device is touched."""
        slots = jax.eval_shape(optimizer.init, variables["params"])
        return cls(variables["params"], variables["batch_stats"], zeros_of(slots))


def zeros_of(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def to_stored(state: TrainState) -> dict[str, Any]:
    """What a checkpoint holds: nested dicts of NumPy arrays."""
    slots = {name: value for part in state.opt_state for name, value in part._asdict().items()}
    return {
        "params": state.params,
        "batch_stats": state.batch_stats,
        "optimizer": {name: value for name, value in slots.items() if jax.tree.leaves(value)},
        "step": state.step,
        **{name: getattr(state, name)._asdict() for name in _SMALL_PARTS},
    }


def from_stored(stored: dict[str, Any], like: TrainState, version: int) -> TrainState:
    """The state in a checkpoint of this format version, with the structure and dtypes of `like`."""
    expected = to_stored(like)
    if version == 1:
        stored = {name: expected[name] for name in _SMALL_PARTS[1:]} | stored
    if jax.tree.map(np.shape, stored) != jax.tree.map(np.shape, expected):
        raise InputError("The checkpoint's arrays do not fit this model and optimizer.")
    arrays = jax.tree.map(lambda value, other: np.asarray(value, other.dtype), stored, expected)
    slots = arrays.pop("optimizer")
    opt_state = tuple(
        part._replace(**{name: slots[name] for name in part._fields if name in slots})
        for part in like.opt_state
    )
    for name in _SMALL_PARTS:
        arrays[name] = getattr(like, name)._replace(**arrays[name])
    return like._replace(opt_state=opt_state, **arrays)
