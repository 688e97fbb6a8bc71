"""An epoch of many runs on tables as one program: shuffle, every step, validate, keep the best.

The step is the trainer's `DeviceStep`, scanned over the epoch and vectorised over the runs, which
the devices share out. Nothing passes between runs.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import DATA_AXIS, PRECISIONS, hopper_card
from resnet_jax.models.hopper_plan import kernel_advice
from resnet_jax.tabular.data import Rows
from resnet_jax.tabular.mlp import (
    apply_mlp,
    init_mlp,
    squared_error_in_one_kernel,
    takes_our_kernel,
)
from resnet_jax.tabular.shuffle import shuffled
from resnet_jax.training.optimizer import Hyperparameters, check_optimizer
from resnet_jax.training.sharding import Replicated
from resnet_jax.training.state import Metrics, TrainState, stack, state_initializer
from resnet_jax.training.step import DeviceStep, LossOutput
from resnet_jax.training.tasks import check_loss

_VAL_BLOCK = 1024
_STEPS_A_GRAPH = 4


class Progress(NamedTuple):
    """All that an epoch changes, for one run. Losses are of the scaled target."""

    state: TrainState
    best_params: Any
    epochs: Any = np.int32(0)
    best_epoch: Any = np.int32(0)
    best_loss: Any = np.float32(np.inf)
    loss_to_beat: Any = np.float32(np.inf)
    stale_epochs: Any = np.int32(0)
    diverged: Any = np.False_


class Report(NamedTuple):
    epoch: Any
    """The one that was done, counted from 1. It is 0 if the run was over, or diverged."""
    train_loss: Any
    val_loss: Any
    goes_on: Any


class _Given(NamedTuple):
    """What stays the same for one run. Rows are positions in the pool of all tables."""

    hyper: Hyperparameters
    train: Any
    train_count: Any
    val: Any
    val_count: Any
    shift: Any
    factor: Any
    epochs: Any
    patience: Any
    min_gain: Any


@dataclass(frozen=True)
class Regression:
    """A `step.Task` on scaled rows, whose last column is the target."""

    dtype: Any
    one_kernel: bool = False
    own_loss: Any = None

    def examples(self, seed: Any, step: Array, rows: Array) -> Array:
        return rows

    def errors(self, params: Any, rows: Array) -> Array:
        return (apply_mlp(params, rows[:, :-1], self.dtype) - rows[:, -1]) ** 2

    def loss(self, variables: Any, examples: Array) -> LossOutput:
        """Under a user's loss, the squared error that is logged takes the accuracy's place."""
        params = variables["params"]
        if self.own_loss:
            found, wanted = (
                apply_mlp(params, examples[:, :-1], self.dtype)[:, None],
                examples[:, -1:],
            )
            return LossOutput(
                self.own_loss(found, wanted).mean(), ((found - wanted) ** 2).mean(), {}
            )
        if self.one_kernel:
            return LossOutput(squared_error_in_one_kernel(params, examples), jnp.zeros(()), {})
        return LossOutput(self.errors(params, examples).mean(), jnp.zeros(()), {})


class TableEpoch:
    """For any of `runs`, which must agree in all that shapes the program, but not in their rows."""

    def __init__(self, runs: Sequence[Rows], mesh: Mesh) -> None:
        self.mesh, self._config = mesh, runs[0].config
        self.steps = max(run.steps for run in runs)
        self._ragged = any(run.steps < self.steps for run in runs)
        self._train_rows = max(len(run.train) for run in runs)
        val_rows = max(len(run.val) for run in runs)
        blocks = math.ceil(val_rows / _VAL_BLOCK)
        self._val_shape = (blocks, math.ceil(val_rows / blocks))
        self._precision = PRECISIONS[self._config.precision]
        self._inputs = len(runs[0].table.columns) - 1
        params = self._first_params(runs[0])
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(params))
        shapes = {"params": params, "batch_stats": {}}
        flat = self._config.optimizer.is_elementwise
        self._variables, self._by_layer = Replicated(shapes, flat=flat), Replicated(shapes)
        if self._config.loss:
            check_loss(self._config, 1)
        if self._config.optimizer.build:
            check_optimizer(self._config, params)
        self._initial = state_initializer(self._config)
        self._first = self._variables.shard(self._initial(shapes))
        self._by_run = NamedSharding(mesh, PartitionSpec(DATA_AXIS))

        # Centred in float64, so that a column of large, close numbers keeps its digits.
        tables = {id(run.table): run.table.values for run in runs}
        self._centres = {key: np.median(values, axis=0) for key, values in tables.items()}
        self._starts = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
        parts = [(values - self._centres[key]).astype(np.float32) for key, values in tables.items()]
        self.pool = np.concatenate(parts)

    def kernels(self, at_once: int) -> str:
        each, card = at_once // self.mesh.size, hopper_card(self.mesh.devices.flat[0])
        if self._config.loss:
            return "xla"
        return "hopper" if takes_our_kernel(self._config, self._inputs, each, card) else "xla"

    @property
    def bytes_per_run(self) -> int:
        """A generous estimate: the state with its copies, row numbers, and activations."""
        model, rows = self._config.model, max(self._config.batch_size, self._val_shape[1])
        activations = 3 * self._config.batch_size * model.depth * model.width
        activations += rows * (3 * model.width + 2 * self.pool.shape[1])
        numbers = 4 * self._train_rows + 2 * math.prod(self._val_shape)
        return 4 * (12 * self.parameter_count + numbers + activations)

    def first_progress(self, run: Rows) -> Progress:
        params = self._first_params(run)
        if self._variables.flat and not self._config.optimizer.ema:  # its slots are all zeros
            state = self._first._replace(params=self._variables.params.pack(params))
        else:
            state = self._variables.shard(self._initial({"params": params, "batch_stats": {}}))
        return Progress(state, state.params)

    def trees(self, held: Progress) -> Progress:
        """One run's, with its weights by layer. `packed` gives the form that the step works on."""
        best = self._variables.params.unpack(held.best_params)
        return held._replace(state=self._variables.unshard(held.state), best_params=best)

    def packed(self, trees: Progress) -> Progress:
        best = self._variables.params.pack(trees.best_params)
        return trees._replace(state=self._variables.shard(trees.state), best_params=best)

    def load(self, runs: Sequence[Rows], progress: Sequence[Progress]) -> tuple[Any, ...]:
        """The program's arguments. The number of runs must divide among the devices."""
        stacked = stack(list(progress)), stack([self._given(run) for run in runs])
        pool = jax.device_put(self.pool, NamedSharding(self.mesh, PartitionSpec()))
        return *jax.device_put(stacked, self._by_run), pool

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        return self.trace(*arguments).lower()

    def trace(self, *arguments: Any) -> jax.stages.Traced:
        split, task = self._by_run.spec, self._task(arguments[0])
        sharded = jax.shard_map(
            jax.vmap(partial(self._epoch, task), (0, 0, None)),
            mesh=self.mesh,
            in_specs=(split, split, PartitionSpec()),
            out_specs=split,
            check_vma=False,
        )
        with jax.default_matmul_precision(self._precision.matmul):
            return jax.jit(sharded, donate_argnums=0).trace(*arguments)

    def compile(self, *arguments: Any) -> jax.stages.Compiled:
        """From `load`'s arguments to the next `Progress`, and a `Report`.

        Every loop has a fixed count, so a GPU's host queues the body's CUDA graph that many times
        and never waits for a condition.
        """
        with kernel_advice() if self._task(arguments[0]).one_kernel else contextlib.nullcontext():
            return compile_program(
                self.lower(*arguments),
                self.mesh,
                library_matmuls=True,  # tuning a Triton kernel for each would outlast the training
                one_graph=True,
                convolutions=False,
                deterministic=self._config.deterministic,
            )

    def _task(self, stacked: Progress) -> Regression:
        return Regression(
            self._precision.dtype, self.kernels(len(stacked.epochs)) == "hopper", self._config.loss
        )

    def _first_params(self, run: Rows) -> Any:
        model = run.config.model
        return init_mlp(len(run.table.columns) - 1, model.width, model.depth, run.config.seed)

    def _given(self, run: Rows) -> _Given:
        start, stopping = self._starts[id(run.table)], run.config.early_stopping
        return _Given(
            Hyperparameters.of(run.config, run.steps, shared=True),
            np.resize(run.train + start, self._train_rows).astype(np.int32),
            np.int32(len(run.train)),
            np.resize(run.val + start, self._val_shape).astype(np.int32),
            np.int32(len(run.val)),
            (run.mean - self._centres[id(run.table)]).astype(np.float32),
            (1 / run.deviation).astype(np.float32),
            np.int32(run.config.epochs),
            np.int32(stopping.patience or 2**31 - 1),
            np.float32(stopping.min_delta / 100),
        )

    def _epoch(
        self, task: Regression, before: Progress, given: _Given, pool: Array
    ) -> tuple[Progress, Report]:
        def fetch(rows: Array) -> Array:
            return (pool.at[rows].get(mode="promise_in_bounds") - given.shift) * given.factor

        def goes_on(run: Progress) -> Array:
            return ~run.diverged & (run.epochs < given.epochs) & (run.stale_epochs < given.patience)

        state = self._train(task, before, given, fetch)
        validated = (state.ema or state.variables)["params"]
        with jax.named_scope("evaluation"):
            params = self._variables.params.unpack(validated)
            errors = jax.lax.map(lambda rows: task.errors(params, fetch(rows)), given.val)
            real = jnp.arange(errors.size) < given.val_count
            val_loss = jnp.where(real, errors.ravel(), 0).sum() / given.val_count
        train_loss = (
            state.totals.accuracy if task.own_loss else state.totals.loss
        ) / state.totals.steps

        best, better = val_loss < before.best_loss, val_loss < before.loss_to_beat
        after = Progress(
            state,
            _choose(best, validated, before.best_params),
            before.epochs + 1,
            jnp.where(best, before.epochs + 1, before.best_epoch),
            jnp.minimum(val_loss, before.best_loss),
            jnp.where(better, val_loss * (1 - given.min_gain), before.loss_to_beat),
            jnp.where(better, 0, before.stale_epochs + 1),
            before.diverged,
        )
        # A run that is over computes along with the others, and its results are dropped here.
        active, sound = goes_on(before), jnp.isfinite(train_loss + val_loss)
        after = _choose(active & sound, after, before._replace(diverged=before.diverged | active))
        return after, Report(after.epochs * (active & sound), train_loss, val_loss, goes_on(after))

    def _train(self, task: Regression, before: Progress, given: _Given, fetch: Any) -> TrainState:
        """Our kernel takes each bias by itself, so packing them would add launches to a step."""
        config, hyper = self._config, given.hyper
        sharding = self._by_layer if task.one_kernel else self._variables
        step = DeviceStep(config, task, sharding, config.optimizer.accumulate)
        with jax.named_scope("shuffle"):
            places = jnp.minimum(jnp.arange(self.steps * config.batch_size), given.train_count - 1)
            order = given.train[shuffled(places, given.train_count, hyper.seed, before.epochs)]

        def one(held: tuple[TrainState, Array], turn: tuple[Array, Array]) -> tuple[Any, None]:
            (state, batch), (number, next_rows) = held, turn
            after = step(state, hyper, batch)
            if self._ragged:  # a run with fewer rows sits out the last steps
                after = _choose(number < given.train_count // config.batch_size, after, state)
            if task.one_kernel:  # or XLA would repeat one step's update inside the next one's
                after = jax.lax.optimization_barrier(after)
            return (after, fetch(next_rows)), None  # gathered while this step runs

        def all_steps(state: TrainState, unroll: int) -> TrainState:
            rows = order.reshape(self.steps, -1)
            turns = jnp.arange(self.steps), jnp.roll(rows, -1, 0)
            (state, _), _ = jax.lax.scan(one, (state, fetch(rows[0])), turns, unroll=unroll)
            return state

        first = before.state._replace(totals=Metrics())
        if task.one_kernel:
            return self._variables.shard(all_steps(self._variables.unshard(first), _STEPS_A_GRAPH))
        return all_steps(first, 1)


def _choose(condition: Array, one: Any, other: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), one, other)
