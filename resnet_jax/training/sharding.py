"""The two ways in which devices hold the variables, and what they exchange in a step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from resnet_jax.kernels.exchange import mean_over_devices
from resnet_jax.kernels.flat import Packing, Split
from resnet_jax.kernels.shards import Sharder, Shards
from resnet_jax.training.state import TrainState


class _Unpacked:
    def pack(self, tree: Any) -> Any:
        return tree

    def unpack(self, tree: Any, split: Split | None = None) -> Any:
        return tree


class Replicated:
    """Every device holds all of the state, and makes the same update from the mean gradient.

    `shapes` has the trees `params` and `batch_stats`. Without an `axis` there is one device.
    `flat_stats` is for an optimizer that must see the parameters apart.
    """

    def __init__(
        self,
        shapes: Any,
        axis: str | None = None,
        *,
        flat: bool = False,
        flat_stats: bool = False,
        on_cpu: bool = False,
    ) -> None:
        self.axis, self.flat = axis, flat
        self.params, self.stats = (
            Packing(shapes[name], on_cpu=on_cpu) if packed else _Unpacked()
            for name, packed in (("params", flat), ("batch_stats", flat or flat_stats))
        )

    def shard(self, state: TrainState) -> TrainState:
        """A state of trees, in the form that the step works on."""
        return _convert(state, self.params.pack, self.stats.pack)

    def unshard(self, sharded: TrainState) -> TrainState:
        return _convert(sharded, self.params.unpack, self.stats.unpack)

    def specs(self, sharded: TrainState) -> Any:
        """How it lies on the mesh, as a prefix of its tree."""
        return PartitionSpec()

    def gather(self, params: Any) -> Any:
        """All of the packed parameters, from what this device holds of them."""
        return params

    def average(self, grads: Any, rest: Any) -> tuple[Any, Any]:
        """Over the devices: the gradients of what this one holds, and all of `rest`."""
        return mean_over_devices((grads, rest), self.axis) if self.axis else (grads, rest)

    def everywhere(self, true: Array) -> Array:
        """Whether something that is true of this device's averaged gradients is true of all."""
        return true


class ParameterServer(Replicated):
    """Each device owns a shard of the parameters and of the optimizer's state, and updates it.

    A step gathers the parameters and scatters the summed gradients, which together move the bytes
    of one all-reduce.
    """

    axis: str

    def __init__(self, shapes: Any, axis: str, devices: int, **layout: bool) -> None:
        super().__init__(shapes, axis, **layout)
        self._sharder = Sharder(jax.eval_shape(self.params.pack, shapes["params"]), devices)

    def shard(self, state: TrainState) -> TrainState:
        return _convert(super().shard(state), self._sharder.cut)

    def unshard(self, sharded: TrainState) -> TrainState:
        return super().unshard(_convert(sharded, self._sharder.join))

    def specs(self, sharded: TrainState) -> Any:
        return jax.tree.map(
            lambda node: PartitionSpec(self.axis) if isinstance(node, Shards) else PartitionSpec(),
            sharded,
            is_leaf=lambda node: isinstance(node, Shards),
        )

    def gather(self, params: Any) -> Any:
        return self._sharder.join(jax.lax.all_gather(params, self.axis, tiled=True))

    def average(self, grads: Any, rest: Any) -> tuple[Any, Any]:
        sums = jax.lax.psum_scatter(self._sharder.cut(grads), self.axis, tiled=True)
        means = jax.tree.map(lambda total: total / jax.lax.axis_size(self.axis), sums)
        return means, mean_over_devices(rest, self.axis)

    def everywhere(self, true: Array) -> Array:
        return jax.lax.pmin(true.astype(jnp.int32), self.axis) > 0


def _convert(
    state: TrainState,
    params: Callable[[Any], Any],
    stats: Callable[[Any], Any] = lambda stats: stats,
) -> TrainState:
    """The optimizer's slots are its nodes that are like the parameters. Its counters stay.

    That holds for the optimizers that get flat buffers or shards.
    """

    def is_slot(node: Any) -> bool:
        like = state.params
        return type(node) is type(like) and (not isinstance(node, dict) or set(node) == set(like))

    opt_state = jax.tree.map(
        lambda node: params(node) if is_slot(node) else node, state.opt_state, is_leaf=is_slot
    )
    ema = state.ema and {
        "params": params(state.ema["params"]),
        "batch_stats": stats(state.ema["batch_stats"]),
    }
    return state._replace(
        params=params(state.params),
        batch_stats=stats(state.batch_stats),
        opt_state=opt_state,
        ema=ema,
    )
