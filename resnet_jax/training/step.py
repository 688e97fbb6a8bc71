"""One device's share of a train step: a pure function of the state and a batch, for any task."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from resnet_jax.config import Config
from resnet_jax.gpu.devices import PRECISIONS
from resnet_jax.kernels.flat import Split
from resnet_jax.training.optimizer import Hyperparameters, build_optimizer, schedule_free_average
from resnet_jax.training.sharding import Replicated
from resnet_jax.training.state import Metrics, StepReport, TrainState

NORM_MOMENTUM = 0.1  # the share of each batch in the running statistics, as in PyTorch


class LossOutput(NamedTuple):
    loss: Array
    """The mean over the examples, like `accuracy`."""
    accuracy: Array
    statistics: Any
    """Like `batch_stats`: the batch's own or, from a user's model, the new running averages."""


class Task(Protocol):
    """What is learned, and from which inputs."""

    @property
    def examples(self) -> Callable[..., Any]:
        """From the seed, the step's number and its batch to arrays with a row for each example.

        Whatever is random, or depends on the batch as a whole, is settled here.
        """

    def loss(self, variables: Any, examples: Any) -> LossOutput:
        """Of `params` and `batch_stats` on all of those rows, or on a microbatch of them."""


@dataclass(frozen=True)
class DeviceStep:
    """Call it under `shard_map` if `sharding` names an axis. It can be vectorised and scanned."""

    config: Config
    task: Task
    sharding: Replicated
    microbatches: int = 1
    """Each acts as a device would."""
    unroll: bool = False
    split: Split | None = None
    """How the parameters' vectors leave their flat buffer, if not as slices."""

    def __call__(self, state: TrainState, hyper: Hyperparameters, *batch: Array) -> TrainState:
        seed = self.config.seed if hyper.seed is None else hyper.seed
        examples = self.task.examples(seed, state.step, *batch)
        scales_loss = PRECISIONS[self.config.precision].scales_loss
        scale = state.loss_scale.scale if scales_loss else 1.0

        with jax.named_scope("exchange"):
            params = self.sharding.gather(state.params)
        gradients = partial(self._gradients, params, state.batch_stats, scale)
        results = sum_over_microbatches(gradients, examples, self.microbatches, unroll=self.unroll)
        if self.microbatches > 1:
            results = jax.tree.map(lambda total: total / self.microbatches, results)
        with jax.named_scope("exchange"):
            grads, output = self.sharding.average(*results)

        with jax.named_scope("optimizer"):
            grads = jax.tree.map(lambda grad: grad / scale, grads)
            updated = self._update(state, hyper, grads, output)
            if scales_loss:  # a step that overflows is skipped
                finite = self.sharding.everywhere(_all_finite((grads, output.statistics)))
                updated = jax.tree.map(partial(jnp.where, finite), updated, state)
                updated = updated._replace(loss_scale=state.loss_scale.adjusted(finite))
            return _count(updated, output)

    def _gradients(
        self, params: Any, stats: Any, scale: Array | float, examples: Any
    ) -> tuple[Any, LossOutput]:
        """Of the scaled loss."""
        layout = self.sharding
        params, stats = layout.params.unpack(params, self.split), layout.stats.unpack(stats)

        def scaled_loss(params: Any) -> tuple[Array, LossOutput]:
            output = self.task.loss({"params": params, "batch_stats": stats}, examples)
            return output.loss * scale, output

        grads, output = jax.grad(scaled_loss, has_aux=True)(params)
        with jax.named_scope("optimizer"):
            grads, statistics = layout.params.pack(grads), layout.stats.pack(output.statistics)
            if layout.flat:  # or XLA adds the weight decay inside each gradient's matmul
                grads = jax.tree.map(jax.lax.optimization_barrier, grads)
        return grads, output._replace(statistics=statistics)

    def _update(
        self, state: TrainState, hyper: Hyperparameters, grads: Any, output: LossOutput
    ) -> TrainState:
        optimizer = build_optimizer(self.config, hyper, state.step)
        updates, opt_state = optimizer.update(
            grads, state.opt_state, state.params, value=output.loss
        )
        params = optax.apply_updates(state.params, updates)

        def running(old: Array, new: Array) -> Array:
            if self.config.model.build:
                return _cast(new, old.dtype)
            return old + NORM_MOMENTUM * (new - old)

        stats = jax.tree.map(running, state.batch_stats, output.statistics)
        state = state._replace(params=params, batch_stats=stats, opt_state=opt_state)
        return state if state.ema is None else state._replace(ema=self._average(state))

    def _average(self, state: TrainState) -> Any:
        """Debiased, as `optax.ema` is: the random first weights have no share in it."""
        params = schedule_free_average(state.opt_state, state.params) or state.params
        decay = self.config.optimizer.ema
        share = (decay - 1) / jnp.expm1((state.step + 1) * math.log(decay)) if decay else 1.0
        average = optax.incremental_update(state.variables | {"params": params}, state.ema, share)
        return jax.tree.map(lambda new, old: _cast(new, old.dtype), average, state.ema)


def sum_over_microbatches(
    work: Callable[[Any], Any], rows: Any, count: int, *, unroll: bool
) -> Any:
    """The sum of `work` over equal shares of `rows`, one after another.

    `unroll` is for a CPU, whose loops use slow convolutions.
    """
    if count == 1:
        return work(rows)
    rows = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), rows)
    one = jax.jit(work)  # traced once, for its shapes and for the loop
    shapes = jax.eval_shape(one, jax.tree.map(lambda x: x[0], rows))

    def add(total: Any, microbatch: Any) -> tuple[Any, None]:
        if unroll:  # or they would run side by side, and save no memory
            total, microbatch = jax.lax.optimization_barrier((total, microbatch))
        return jax.tree.map(jnp.add, total, one(microbatch)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), rows, unroll=unroll)[0]


def _cast(mean: Array, dtype: Any) -> Array:
    """A user's model may keep a counter, of which a mean is a float."""
    return (mean if jnp.issubdtype(dtype, jnp.floating) else jnp.round(mean)).astype(dtype)


def _all_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _count(state: TrainState, output: LossOutput) -> TrainState:
    finite, totals = jnp.isfinite(output.loss), state.totals
    return state._replace(
        step=state.step + 1,
        totals=Metrics(
            totals.loss + jnp.where(finite, output.loss, 0),
            totals.accuracy + jnp.where(finite, output.accuracy, 0),
            totals.steps + finite,
        ),
        latest=StepReport(output.loss, jnp.where(finite, 0, state.latest.nonfinite_steps + 1)),
    )
