"""The train step of an image network on a mesh. The trainer and every tool compile it here."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet_jax.config import Config, override
from resnet_jax.errors import InputError
from resnet_jax.gpu.allocator import keep_room, limit_bytes
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import (
    DATA_AXIS,
    PRECISIONS,
    hopper_card,
    is_out_of_memory,
    put,
    put_whole,
)
from resnet_jax.gpu.graphs import FixedInputs, overwrite
from resnet_jax.models.hopper_check import kernels_are_sound
from resnet_jax.models.hopper_plan import kernel_advice
from resnet_jax.models.kernel_plan import plan_kernels
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import (
    build_model,
    for_platform,
    initial_variables,
    kept_shapes,
)
from resnet_jax.training.evaluate import Evaluator
from resnet_jax.training.kept import kept
from resnet_jax.training.memory import (
    MemoryEstimate,
    MemoryPlan,
    MemoryUse,
    choose_plan,
    first_plan,
)
from resnet_jax.training.objective import CLASSES, Objective
from resnet_jax.training.optimizer import Hyperparameters, check_optimizer
from resnet_jax.training.sharding import ParameterServer, Replicated
from resnet_jax.training.state import TrainState, stack, state_initializer
from resnet_jax.training.step import DeviceStep
from resnet_jax.training.tasks import check_loss, check_model, image_task, input_shapes

# Eight are prefetched or held by queued programs. Four of training wait through validation.
_WINDOWS_ALIVE = 12
_FRAGMENTATION = 1.02


class CompiledStep:
    def __init__(self, program: jax.stages.Compiled, fixed: FixedInputs | None) -> None:
        self.program, self._fixed = program, fixed
        self._given: Any = None
        self._placed: tuple[Array, ...] = ()

    def __call__(self, state: TrainState, hyper: Hyperparameters, batch: Any) -> TrainState:
        """The next state. The one given is consumed.

        `batch` is a window of batches on the devices, each array `[window, batch, ...]`, of which
        step `n` trains on row `n % window`. A small step gets the same window many times.
        """
        if not self._fixed:
            return self.program(state, hyper, *batch)
        if batch is not self._given:
            self._given, self._placed = batch, self._fixed.holding(tuple(batch))
        return self.program(state, hyper, *self._placed)


class TrainStep:
    """One step of one model on one mesh.

    It works on a sharded state: on the devices and, as the config allows, in flat buffers. `shard`
    and `unshard` convert from and to the ordinary trees that everything else sees.

    A `shared` step takes all its hyperparameters as arguments, so that the runs of a sweep can use
    it in turn. With `members`, it is vectorised: every argument has a first axis of that many runs.
    A `parent` is the same run's step at another size, on which the processes have agreed already.
    """

    def __init__(
        self,
        config: Config,
        num_classes: int,
        mesh: Mesh,
        *,
        objective: Objective = CLASSES,
        shared: bool = False,
        members: int = 0,
        parent: "TrainStep | None" = None,
    ) -> None:
        self.config, self.num_classes, self.mesh = config, num_classes, mesh
        self.objective, self.shared, self.members = objective, shared or bool(members), members
        rows, accumulate = config.batch_size // mesh.size, config.optimizer.accumulate
        if rows % accumulate:
            raise InputError(
                f"optimizer.accumulate is {accumulate}, but must divide a device's {rows} images."
            )
        device = mesh.local_devices[0]
        self.plan = plan_kernels(config, self.platform, mesh.size, hopper_card(device))
        # Our kernels take one member's matrices.
        self._without_kernels: bool = bool(members or (parent and parent._without_kernels))
        if config.model.kernels == "auto" and self.platform == "gpu" and not self._without_kernels:
            hopper = self.plan.hopper
            unsound = bool(hopper and not kernels_are_sound(hopper, config.precision, device))
            self._without_kernels = unsound if parent else any(_largest_of_all_processes([unsound]))
        if self.plan.hopper and self._without_kernels:
            auto = override(config, {"model.kernels": "auto"})
            self.plan = plan_kernels(auto, self.platform, mesh.size)
        self.replicated = NamedSharding(mesh, PartitionSpec())
        leading = (None, None) if members else (None,)
        self.window_sharding = NamedSharding(mesh, PartitionSpec(*leading, DATA_AXIS))
        self._precision = PRECISIONS[config.precision]

        if config.model.build:
            check_model(config, num_classes)
        self.shapes = kept_shapes(config, num_classes)
        if config.model.freeze_backbone and "head" not in self.shapes["params"]:
            raise InputError(
                "model.freeze_backbone trains the layer named head, and there is none."
            )
        if config.loss:
            check_loss(config, num_classes)
        if config.optimizer.build:
            check_optimizer(config, self.shapes["params"])

        layout = {"flat": self.plan.flat, "on_cpu": self.plan.on_cpu}
        self._sharding = Replicated(self.shapes, DATA_AXIS, **layout)
        # A head alone is not worth sharding.
        if config.variables != "replicated" and mesh.size > 1 and not config.model.freeze_backbone:
            self._sharding = ParameterServer(self.shapes, DATA_AXIS, mesh.size, **layout)
        unshard = jax.vmap(self._sharding.unshard) if members else self._sharding.unshard
        self._unshard = jax.jit(unshard, out_shardings=self.replicated)
        self.state_from = state_initializer(config)
        """Gives the state before step 0 that has these variables."""
        self.memory: MemoryUse | None = None
        """Once `compile` has chosen a plan."""
        self._programs: dict[int, CompiledStep] = {}
        self._lowered: dict[MemoryPlan, jax.stages.Lowered] = {}
        self._evaluators: dict[int, Evaluator] = {}
        self._fences: list[Any] = []

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def memory_plan(self) -> MemoryPlan:
        return self.memory.plan if self.memory else MemoryPlan()

    @property
    def microbatches(self) -> int:
        return self.config.optimizer.accumulate * self.memory_plan.microbatches

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes["params"]))

    def initial_state(self, config: Config | None = None) -> TrainState:
        """Before step 0, as NumPy trees. `config` is that of a run which shares this step."""
        variables = initial_variables(config or self.config, self.num_classes, self.shapes)
        return self.state_from(variables)

    def constant_rate(self, learning_rate: float) -> Hyperparameters:
        """On the devices, for a measurement."""
        one = Hyperparameters.of(self.config, 1, shared=self.shared).at_constant_rate(learning_rate)
        return put(stack([one] * self.members) if self.members else one, self.replicated)

    def repeated(self, batch: Sequence[np.ndarray]) -> tuple[Array, ...]:
        """A window on the devices in which every step, of every member, has this batch."""
        leading = self._window_shapes()[0].shape[: 2 if self.members else 1]
        window = (np.ascontiguousarray(np.broadcast_to(x, (*leading, *x.shape))) for x in batch)
        return put(tuple(window), self.window_sharding)

    def shard(self, *states: TrainState) -> TrainState:
        """Put a state of NumPy trees on the devices, or one for each member."""
        each = list(map(self._sharding.shard, states))
        sharded = stack(each) if self.members else each[0]
        return jax.tree.map(
            lambda spec, part: put_whole(part, NamedSharding(self.mesh, spec)),
            self._sharding.specs(sharded),
            sharded,
        )

    def unshard(self, state: TrainState) -> TrainState:
        """A copy as whole trees on every device, which later steps leave alone.

        Every process must ask for it at the same step.
        """
        return self._unshard(state)

    def reset_metrics(self, state: TrainState) -> TrainState:
        zeros = jax.tree.map(lambda total: np.zeros(total.shape, total.dtype), state.totals)
        return state._replace(totals=overwrite(state.totals, put(zeros, self.replicated)))

    def compile(self, state: TrainState) -> CompiledStep:
        """For images of the run's last size. It chooses the memory plan, or raises `RunError`."""
        last = self.config.train_size
        if last not in self._programs:
            self._programs[last] = self._with_fixed_inputs(self._compile_to_fit(state))
        return self._programs[last]

    def compile_run(self, state: TrainState, sizes: Iterable[int]) -> dict[int, CompiledStep]:
        """All that a run calls, with the step for each size of images.

        Tracing holds the GIL and compiling does not, so one program compiles while the next is
        traced. The last size has the card to itself: what autotuning finds free decides its plan.
        """
        if self._programs.keys() >= (sizes := {*sizes, self.config.train_size}):
            return self._programs
        likely = self.memory_plan
        if not (self.memory or self.members):
            likely = first_plan(self.config, self.platform, self.mesh.size)
        with futures.ThreadPoolExecutor(len(sizes) + 1, "compile") as pool:
            unshard = pool.submit(lambda: self._unshard.lower(state).compile())
            evaluation = pool.submit(self.compile_evaluation)
            self.lower(state, likely)
            futures.wait([evaluation])  # if it failed, it does so again below, or fits by then
            last = pool.submit(self.compile, state)
            earlier = sorted(sizes - {self.config.train_size, *self._programs})
            steps = [self._at_size(size) for size in earlier]
            for step in steps:
                step.lower(state, likely)
            last.result()
            use = self.memory
            roomy = use and len(steps) * use.needed_bytes < (use.limit_bytes or math.inf)
            each = pool.map if roomy else map
            programs = list(each(lambda step: step._compile(state, self.memory_plan), steps))
            unshard.result()
        for size, step, program in zip(earlier, steps, programs, strict=True):
            self._programs[size] = step._with_fixed_inputs(program)
        self.compile_evaluation()
        jax.block_until_ready(self.unshard(state))
        return self._programs

    def compile_without_graphs(self, state: TrainState) -> CompiledStep:
        """A step whose kernels are launched one by one, so that a trace can name each."""
        return self._with_fixed_inputs(self._compile(state, self.memory_plan, graphs=False))

    def compile_evaluation(self) -> Evaluator:
        """In the microbatches of the memory plan, once there is one."""
        if (count := self.microbatches) not in self._evaluators:
            self._evaluators[count] = Evaluator(
                self.config,
                self.objective,
                self.num_classes,
                self.mesh,
                self.shapes,
                count,
                self.plan.steps_in_flight,
            )
        return self._evaluators[count]

    def lower(self, state: TrainState, memory: MemoryPlan | None = None) -> jax.stages.Lowered:
        if (memory := memory or self.memory_plan) not in self._lowered:
            with self._advice(), jax.default_matmul_precision(self._precision.matmul):
                self._lowered[memory] = self._lower(state, memory)
        return self._lowered[memory]

    def _lower(self, state: TrainState, memory: MemoryPlan) -> jax.stages.Lowered:
        arguments = (state, self.constant_rate(0), *self._window_shapes())
        tiles = self.plan.hopper and self.plan.hopper.choices
        parts = (self.objective, self.num_classes, self.members, memory, str(self.plan), tiles)
        build = partial(self._on_mesh, state, memory)
        function = kept("_step", self.config, self.mesh, build, arguments, state, *parts)
        placed = jax.tree.map(lambda x: x.sharding, state)
        return jax.jit(function, donate_argnums=0, out_shardings=placed).lower(*arguments)

    def _on_mesh(self, state: TrainState, memory: MemoryPlan) -> Callable[..., TrainState]:
        device_step, specs = self._device_step(memory), self._sharding.specs(state)
        windows = [self.window_sharding.spec] * len(self._window_shapes())

        def _step(state: TrainState, hyper: Hyperparameters, *window: Array) -> TrainState:
            return device_step(state, hyper, *(x[state.step % len(x)] for x in window))

        return jax.shard_map(
            jax.vmap(_step) if self.members else _step,
            mesh=self.mesh,
            in_specs=(specs, PartitionSpec(), *windows),
            out_specs=specs,
            check_vma=False,  # gradients are averaged once, by hand
        )

    def _device_step(self, memory: MemoryPlan) -> DeviceStep:
        config = self.config
        norm_axis = DATA_AXIS if config.model.sync_norm and self.mesh.size > 1 else None
        layers = self.plan.layers(self._precision.dtype, norm_axis)
        if config.model.freeze_backbone:
            layers = ReferenceLayers(self._precision.dtype, train=False)
        model = build_model(config, self.num_classes, layers, memory.remat)
        if config.model.kernels != "reference":
            model = for_platform(model, self.platform)
        task = image_task(config, self.objective, model)
        microbatches = config.optimizer.accumulate * memory.microbatches
        return DeviceStep(config, task, self._sharding, microbatches, unroll=self.platform == "cpu")

    def _like(self, config: Config) -> "TrainStep":
        return TrainStep(
            config,
            self.num_classes,
            self.mesh,
            objective=self.objective,
            shared=self.shared,
            members=self.members,
            parent=self,
        )

    def _at_size(self, size: int) -> "TrainStep":
        step = self._like(override(self.config, {"resizing.start": 0, "resizing.end": size}))
        step.plan = dataclasses.replace(step.plan, window=self.plan.window)
        return step

    def _advice(self) -> contextlib.AbstractContextManager[None]:
        return kernel_advice() if self.plan.hopper else contextlib.nullcontext()

    def _compile_to_fit(self, state: TrainState) -> jax.stages.Compiled:
        if self.memory or self.members:  # a sweep has chosen how many members fit
            return self._compile(state, self.memory_plan)
        latest: list[jax.stages.Compiled] = []

        def estimate(config: Config, memory: MemoryPlan) -> MemoryEstimate:
            step = self if config == self.config else self._like(config)
            latest.clear()
            try:
                latest.append(step._compile(state, memory))
            except Exception as error:  # autotuning allocates each operation's buffers
                if not is_out_of_memory(error):
                    raise
            return MemoryEstimate(*_largest_of_all_processes(step._estimate(state, *latest)))

        (limit,) = _largest_of_all_processes([-(limit_bytes(self.config, self.mesh) or math.inf)])
        allowed = int(-limit) if math.isfinite(limit) else None
        self.memory = choose_plan(self.config, self.platform, self.mesh.size, allowed, estimate)
        needed = self._estimate(state, latest[0])
        others = int(needed.state + needed.inputs) - _bytes_on_a_device(state)
        self._fences = [keep_room(d, int(needed.scratch), others) for d in self.mesh.local_devices]
        return latest[0]

    def _compile(
        self, state: TrainState, memory: MemoryPlan, *, graphs: bool = True
    ) -> jax.stages.Compiled:
        lowered = self.lower(state, memory)
        del self._lowered[memory]
        with self._advice():
            return compile_program(
                lowered,
                self.mesh,
                library_matmuls=self.plan.name != "reference",
                one_graph=self.plan.launch_bound and memory == MemoryPlan(),
                overlap=not self.plan.hopper or self.plan.hopper.small,
                deterministic=self.config.deterministic,
                graphs=graphs,
                low_memory=memory != MemoryPlan(),
            )

    def _with_fixed_inputs(self, program: jax.stages.Compiled) -> CompiledStep:
        fixed = FixedInputs(self._window_shapes()) if self.plan.launch_bound else None
        return CompiledStep(program, fixed)

    def _estimate(
        self, state: TrainState, program: jax.stages.Compiled | None = None
    ) -> MemoryEstimate:
        """Beside the step's own memory, a run holds the copy of the state that is being saved."""
        held = _bytes_on_a_device(state) + sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        inputs = _WINDOWS_ALIVE * _bytes_on_a_device(self._window_shapes())
        if program is None:
            return MemoryEstimate(held, inputs, math.inf)
        analysis: Any = program.memory_analysis()
        scratch = _FRAGMENTATION * analysis.temp_size_in_bytes if analysis else 0
        return MemoryEstimate(held, inputs, scratch)

    def _window_shapes(self) -> tuple[Any, ...]:
        rows = (*([self.members] if self.members else []), self.plan.window, self.config.batch_size)
        shaped = partial(jax.ShapeDtypeStruct, sharding=self.window_sharding)
        inputs = input_shapes(self.config, self.objective, self.num_classes)
        return tuple(shaped((*rows, *shape), dtype) for shape, dtype in inputs)


def _bytes_on_a_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _largest_of_all_processes(values: Any) -> list[float]:
    """So that all choose the same plan."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(axis=0).tolist()
