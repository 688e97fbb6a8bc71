"""One device's share of a train step: a pure function, for any task."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from resnet_jax.training.optimizer import Schedule
from resnet_jax.training.sharding import Replicated
from resnet_jax.training.state import Metrics, StepReport, TrainState

NORM_MOMENTUM = 0.1  # the share of each batch in the running statistics, as in PyTorch


class LossOutput(NamedTuple):
    loss: Array
    """The mean over the examples, like `accuracy`."""
    accuracy: Array
    """Or whichever other figure the task wants averaged over an epoch."""
    moments: Any
    """The batch's own statistics, as a tree like `batch_stats`."""


class Task(Protocol):
    """What is learned, and from which inputs."""

    @property
    def examples(self) -> Callable[..., Any]:
        """From the step's number and its inputs to a tree of arrays, each with a row an example.

        Whatever is random, or depends on the batch as a whole, is settled here.
        """

    def outcome(self, variables: Any, examples: Any) -> LossOutput:
        """Of `params` and `batch_stats` on all of those rows, or on a part of them."""


@dataclass(frozen=True)
class DeviceStep:
    """Call it under `shard_map` if `variables` names an axis. It can be vectorised and scanned."""

    task: Task
    optimizer: optax.GradientTransformation
    variables: Replicated
    scales_loss: bool = False
    parts: int = 1
    """In how many parts it works through the rows, each of which acts as a device would."""
    unroll: bool = False

    def __call__(self, state: TrainState, schedule: Schedule, *inputs: Array) -> TrainState:
        examples = self.task.examples(state.step, *inputs)
        scale = state.loss_scale.scale if self.scales_loss else 1.0
        with jax.named_scope("exchange"):
            params = self.variables.gather(state.params)
        work = partial(self._gradients, params, state.batch_stats, scale)
        results = sum_over_parts(work, examples, self.parts, unroll=self.unroll)
        if self.parts > 1:
            results = jax.tree.map(lambda total: total / self.parts, results)
        with jax.named_scope("exchange"):
            grads, outcome = self.variables.average(*results)
        with jax.named_scope("optimizer"):
            grads = jax.tree.map(lambda grad: grad / scale, grads)
            return _count(self._update(state, schedule, grads, outcome.moments), outcome)

    def _gradients(
        self, params: Any, stats: Any, scale: Array | float, examples: Any
    ) -> tuple[Any, LossOutput]:
        """Of the scaled loss."""
        forms = self.variables
        params, stats = forms.params.unpack(params), forms.stats.unpack(stats)

        def objective(params: Any) -> tuple[Array, LossOutput]:
            outcome = self.task.outcome({"params": params, "batch_stats": stats}, examples)
            return outcome.loss * scale, outcome

        grads, outcome = jax.grad(objective, has_aux=True)(params)
        with jax.named_scope("optimizer"):
            grads, moments = forms.params.pack(grads), forms.stats.pack(outcome.moments)
            if (
                forms.flat
            ):  # or XLA adds the weight decay inside each gradient's product, from a copy
                grads = jax.tree.map(jax.lax.optimization_barrier, grads)
        return grads, outcome._replace(moments=moments)

    def _update(
        self, state: TrainState, schedule: Schedule, grads: Any, moments: Any
    ) -> TrainState:
        rate = schedule.rate(state.step)
        updates, opt_state = self.optimizer.update(grads, state.opt_state, state.params)
        updated = state._replace(
            params=jax.tree.map(lambda p, u: p - rate * u, state.params, updates),
            batch_stats=jax.tree.map(
                lambda old, new: old + NORM_MOMENTUM * (new - old), state.batch_stats, moments
            ),
            opt_state=opt_state,
        )
        if not self.scales_loss:
            return updated
        finite = self.variables.everywhere(all_finite((grads, moments)))
        updated = jax.tree.map(partial(jnp.where, finite), updated, state)
        return updated._replace(loss_scale=state.loss_scale.adjusted(finite))


def sum_over_parts(work: Callable[[Any], Any], rows: Any, parts: int, *, unroll: bool) -> Any:
    """The sum of `work` over equal parts of `rows`, one after another.

    `unroll` is for a CPU, whose loops use slow convolutions.
    """
    if parts == 1:
        return work(rows)
    rows = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), rows)
    one = jax.jit(work)  # traced once, for its shapes and for the loop
    shapes = jax.eval_shape(one, jax.tree.map(lambda x: x[0], rows))

    def add(total: Any, part: Any) -> tuple[Any, None]:
        if unroll:  # or the parts would run side by side, and save no memory
            total, part = jax.lax.optimization_barrier((total, part))
        return jax.tree.map(jnp.add, total, one(part)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), rows, unroll=unroll)[0]


def all_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _count(state: TrainState, outcome: LossOutput) -> TrainState:
    finite, totals = jnp.isfinite(outcome.loss), state.totals
    return state._replace(
        step=state.step + 1,
        totals=Metrics(
            totals.loss + jnp.where(finite, outcome.loss, 0),
            totals.accuracy + jnp.where(finite, outcome.accuracy, 0),
            totals.steps + finite,
        ),
        latest=StepReport(outcome.loss, jnp.where(finite, 0, state.latest.nonfinite_steps + 1)),
    )
