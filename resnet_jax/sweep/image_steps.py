"""The trainer's step for image members: compiled once for all, for one at a time or several."""

import copy
import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet_jax.config import Config, override
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import DATA_AXIS
from resnet_jax.gpu.graphs import FixedInputs
from resnet_jax.models.kernel_plan import plan_kernels
from resnet_jax.training.compile import CompiledStep, TrainStep
from resnet_jax.training.evaluate import Evaluator
from resnet_jax.training.memory import Fit, MemoryPlan
from resnet_jax.training.optimizer import Hyperparameters, head_only
from resnet_jax.training.state import TrainState


class SharedStep(TrainStep):
    """In place of a `Schedule` it takes a member's `Hyperparameters`."""

    def __init__(self, config: Config, num_classes: int, mesh: Mesh) -> None:
        super().__init__(config, num_classes, mesh)
        self._forget_programs()

    def _forget_programs(self) -> None:
        self._programs: dict[int | None, CompiledStep] = {}
        self._sizes: dict[int, TrainStep] = {}
        self._first, self.evaluator = self, Evaluator(self)

    def for_member(self, config: Config) -> Self:
        """The same programs, with another's first weights."""
        view = copy.copy(self)
        view.config = config
        return view

    def vectorisable(self) -> "SharedStep":
        """As on a card without our kernels, which take one member's matrices."""
        if not self.plan.hopper:
            return self
        step, auto = copy.copy(self), override(self.config, {"model.kernels": "auto"})
        step._forget_programs()
        step.plan = plan_kernels(auto, self.platform, self.mesh.size)
        return step

    def at_size(self, size: int) -> TrainStep:
        if size not in self._sizes:
            self._sizes[size] = TrainStep.at_size(self._first, size)
        return self._sizes[size]

    def lower(self, loaded: TrainState, memory: MemoryPlan | None = None) -> jax.stages.Lowered:
        return self._lower(loaded, memory, None)

    def compile(self, loaded: TrainState, *, graphs: bool = True) -> CompiledStep:
        if None not in self._programs:
            self._programs[None] = TrainStep.compile(self._first, loaded, graphs=graphs)
        return self._programs[None]

    def compile_vectorised(self, stacked: TrainState) -> CompiledStep:
        """For states, numbers and windows that each have a first axis of members, at one step."""
        if (count := len(stacked.step)) not in self._programs:
            program = compile_program(
                self._lower(stacked, MemoryPlan(), count),
                self.mesh,
                library_matmuls=self.plan.name != "reference",
                one_graph=self.plan.launch_bound,
                deterministic=self.config.deterministic,
            )
            fixed = FixedInputs(self._windows(count)) if self.plan.launch_bound else None
            fit = Fit(MemoryPlan(), 0, None)
            self._programs[count] = CompiledStep(program, fixed, fit)
        return self._programs[count]

    def stack_windows(self, windows: list[tuple[Array, ...]]) -> tuple[Array, ...]:
        return _stacker(self._windows(len(windows))[0].sharding)(windows)

    def stack_states(self, loaded: list[TrainState]) -> TrainState:
        return _stacker(self.replicated)(loaded)

    def _windows(self, count: int | None) -> tuple[Any, ...]:
        if count is None:
            return self._window_shapes()
        split = NamedSharding(self.mesh, PartitionSpec(None, None, DATA_AXIS))
        shaped = functools.partial(jax.ShapeDtypeStruct, sharding=split)
        return tuple(shaped((count, *one.shape), one.dtype) for one in self._window_shapes())

    def _lower(
        self, loaded: TrainState, memory: MemoryPlan | None, count: int | None
    ) -> jax.stages.Lowered:
        device_step: Any = self.device_step(memory)

        def one(state: TrainState, numbers: Hyperparameters, *window: Array) -> TrainState:
            optimizer = numbers.optimizer(self.config.optimizer)
            own = dataclasses.replace(
                device_step,
                task=dataclasses.replace(device_step.task, seed=numbers.seed),
                optimizer=head_only(optimizer) if self.config.model.freeze_backbone else optimizer,
            )
            return own(state, numbers.schedule, *(x[state.step % len(x)] for x in window))

        windows, held = self._windows(count), self._variables.specs(loaded)
        sharded = jax.shard_map(
            jax.vmap(one) if count else one,
            mesh=self.mesh,
            in_specs=(held, PartitionSpec(), *(window.sharding.spec for window in windows)),
            out_specs=held,
            check_vma=False,
        )
        shaped = functools.partial(jax.ShapeDtypeStruct, sharding=self.replicated)
        numbers = jax.tree.map(
            lambda x: shaped((count,) if count else (), np.result_type(x)),
            Hyperparameters.of(self.config, 1),
        )
        with jax.default_matmul_precision(self._precision.products):
            return jax.jit(sharded, donate_argnums=0).lower(loaded, numbers, *windows)


@functools.cache
def _stacker(sharding: NamedSharding) -> Any:
    return jax.jit(
        lambda trees: jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees),
        out_shardings=sharding,
    )


@jax.jit
def unstack(stacked: TrainState, row: int) -> TrainState:
    return jax.tree.map(lambda leaf: leaf[row], stacked)
