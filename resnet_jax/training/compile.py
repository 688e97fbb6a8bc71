"""The train step of an image network on a mesh. The trainer and every tool build it here."""

import contextlib
import dataclasses
import math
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
from resnet_jax.gpu.devices import DATA_AXIS, PRECISIONS, hopper_card, is_out_of_memory, put_whole
from resnet_jax.gpu.graphs import FixedInputs
from resnet_jax.models import initializers as weights
from resnet_jax.models.hopper_plan import kernel_advice
from resnet_jax.models.kernel_plan import plan_kernels
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import build_model
from resnet_jax.training.memory import Fit, MemoryEstimate, MemoryPlan, choose_plan
from resnet_jax.training.optimizer import Schedule, build_optimizer, head_only
from resnet_jax.training.sharding import ParameterServer, Replicated
from resnet_jax.training.state import TrainState
from resnet_jax.training.step import DeviceStep
from resnet_jax.training.tasks import image_task, input_shapes

# Eight are prefetched or held by queued programs. Four of training wait through validation.
_WINDOWS_ALIVE = 12
_FRAGMENTATION = 1.02


class CompiledStep:
    """Call `show` with a window of batches, and then the step once for each of them."""

    def __init__(self, program: jax.stages.Compiled, fixed: FixedInputs | None, fit: Fit) -> None:
        self.program, self._fixed, self.fit = program, fixed, fit
        self._window: tuple[Array, ...] = ()

    def show(self, *inputs: Array) -> None:
        """Each `[window, batch, ...]`, on the devices. Step `n` trains on row `n % window`."""
        self._window = self._fixed.holding(inputs) if self._fixed else inputs

    def take_over(self, other: "CompiledStep") -> None:
        """Go on with the window that `other` was shown, if any."""
        if other._window:
            self.show(*other._window)

    def __call__(self, loaded: TrainState, schedule: Schedule) -> TrainState:
        """The next state. The one given is consumed."""
        return self.program(loaded, schedule, *self._window)


class TrainStep:
    """One step of one model on one mesh.

    The step works on a *loaded* state: on the devices and, as the config says, in flat buffers or
    in shards. `load` and `trees` convert from and to the ordinary trees that everything else sees.
    """

    def __init__(self, config: Config, num_classes: int, mesh: Mesh) -> None:
        self.config, self.num_classes, self.mesh = config, num_classes, mesh
        rows, parts = config.batch_size // mesh.size, config.optimizer.accumulate
        if rows % parts:
            raise InputError(
                f"optimizer.accumulate is {parts}, but must divide each device's {rows} images."
            )
        self.platform: str = mesh.devices.flat[0].platform
        self.plan = plan_kernels(
            config, self.platform, mesh.size, hopper_card(mesh.devices.flat[0])
        )
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.window_sharding = NamedSharding(mesh, PartitionSpec(None, DATA_AXIS))
        self._precision = PRECISIONS[config.precision]
        self._optimizer = build_optimizer(config.optimizer)
        model = build_model(config, num_classes, self.plan.layers(self._precision.dtype))
        self.shapes = weights.variable_shapes(model)
        self._variables = Replicated(self.shapes, DATA_AXIS, flat=self.plan.flat)
        if config.model.freeze_backbone:  # a head alone is not worth sharding
            self._optimizer = head_only(self._optimizer)
        elif config.variables == "parameter_server" and mesh.size > 1:
            self._variables = ParameterServer(
                self.shapes, DATA_AXIS, mesh.size, flat=self.plan.flat
            )
        self._trees = jax.jit(self._variables.trees, out_shardings=self.replicated)
        self._fit: Fit | None = None
        self._fences: list[Any] = []

    @property
    def memory_plan(self) -> MemoryPlan:
        """The one that `compile` chose, and until then the plain one."""
        return self._fit.plan if self._fit else MemoryPlan()

    @property
    def parts(self) -> int:
        return self.config.optimizer.accumulate * self.memory_plan.parts

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes["params"]))

    def initial_state(self) -> TrainState:
        """The state before step 0, as NumPy trees."""
        variables = weights.init_variables(self.shapes, self.config.seed, self.config.model.name)
        if self.config.model.zero_init_residual:
            variables["params"] = weights.without_residuals(variables["params"])
        return TrainState.initial(variables, self._optimizer)

    def load(self, state: TrainState) -> TrainState:
        """Put a state of NumPy trees on the devices."""
        held = self._variables.held(state)
        return jax.tree.map(
            lambda spec, part: put_whole(part, NamedSharding(self.mesh, spec)),
            self._variables.specs(held),
            held,
        )

    def trees(self, loaded: TrainState) -> TrainState:
        """A copy as whole trees on every device, which later steps leave alone.

        Every process must ask for it at the same step.
        """
        return self._trees(loaded)

    def at_size(self, size: int) -> "TrainStep":
        """The step for an earlier size of `resizing`, with the same windows and memory plan."""
        config = override(self.config, {"resizing.start": 0, "resizing.end": size})
        step = type(self)(config, self.num_classes, self.mesh)
        step.plan = dataclasses.replace(step.plan, window=self.plan.window, lead=self.plan.lead)
        step._fit = self._fit
        return step

    def device_step(self, memory: MemoryPlan | None = None) -> DeviceStep:
        config, memory = self.config, memory or self.memory_plan
        norm_axis = DATA_AXIS if config.model.sync_norm and self.mesh.size > 1 else None
        layers = self.plan.layers(self._precision.dtype, norm_axis)
        if config.model.freeze_backbone:
            layers = ReferenceLayers(self._precision.dtype, train=False)
        return DeviceStep(
            image_task(config, build_model(config, self.num_classes, layers, memory.recompute)),
            self._optimizer,
            self._variables,
            scales_loss=self._precision.scales_loss,
            parts=config.optimizer.accumulate * memory.parts,
            unroll=self.platform == "cpu",
        )

    def lower(self, loaded: TrainState, memory: MemoryPlan | None = None) -> jax.stages.Lowered:
        device_step, window = self.device_step(memory), self._window_shapes()

        def _step(state: TrainState, schedule: Schedule, *window: Array) -> TrainState:
            return device_step(state, schedule, *(x[state.step % len(x)] for x in window))

        held = self._variables.specs(loaded)
        sharded = jax.shard_map(
            _step,
            mesh=self.mesh,
            in_specs=(held, PartitionSpec(), *[self.window_sharding.spec] * len(window)),
            out_specs=held,
            check_vma=False,  # gradients are averaged once, by hand
        )
        scalar = jax.ShapeDtypeStruct((), np.float32, sharding=self.replicated)
        with jax.default_matmul_precision(self._precision.products):
            return jax.jit(sharded, donate_argnums=0).lower(
                loaded, Schedule(scalar, scalar, scalar), *window
            )

    def compile(self, loaded: TrainState, *, graphs: bool = True) -> CompiledStep:
        """The first call chooses the memory plan, and raises `RunError` if none fits."""
        if self._fit:
            program = self._compile(loaded, self._fit.plan, graphs)
        else:
            self._fit, program = self._compile_to_fit(loaded, graphs)
            self._keep_room(loaded, program)
        fixed = FixedInputs(self._window_shapes()) if self.plan.launch_bound else None
        return CompiledStep(program, fixed, self._fit)

    def _compile_to_fit(self, loaded: TrainState, graphs: bool) -> tuple[Fit, jax.stages.Compiled]:
        latest: list[jax.stages.Compiled] = []

        def measure(config: Config, memory: MemoryPlan) -> MemoryEstimate:
            step = self if config == self.config else TrainStep(config, self.num_classes, self.mesh)
            latest.clear()
            try:
                latest.append(step._compile(loaded, memory, graphs))
            except Exception as error:  # autotuning allocates each operation's buffers
                if not is_out_of_memory(error):
                    raise
            return MemoryEstimate(*_largest_of_all_processes(step._need(loaded, *latest)))

        (limit,) = _largest_of_all_processes([-(limit_bytes(self.config, self.mesh) or math.inf)])
        allowed = int(-limit) if math.isfinite(limit) else None
        return choose_plan(self.config, self.platform, self.mesh.size, allowed, measure), latest[0]

    def _keep_room(self, loaded: TrainState, program: jax.stages.Compiled) -> None:
        need = self._need(loaded, program)
        others = int(need.state + need.inputs) - _bytes_on_a_device(loaded)
        self._fences = [keep_room(d, int(need.scratch), others) for d in self.mesh.local_devices]

    def _compile(self, loaded: TrainState, memory: MemoryPlan, graphs: bool) -> jax.stages.Compiled:
        with kernel_advice() if self.plan.hopper else contextlib.nullcontext():
            return compile_program(
                self.lower(loaded, memory),
                self.mesh,
                library_matmuls=self.plan.name != "reference",
                one_graph=self.plan.launch_bound and memory == MemoryPlan(),
                deterministic=self.config.deterministic,
                graphs=graphs,
                low_memory=memory != MemoryPlan(),
            )

    def _need(
        self, loaded: TrainState, program: jax.stages.Compiled | None = None
    ) -> MemoryEstimate:
        """Beside the step's own memory, a run holds the copy of the state that is being saved."""
        state = _bytes_on_a_device(loaded) + sum(leaf.nbytes for leaf in jax.tree.leaves(loaded))
        inputs = _WINDOWS_ALIVE * _bytes_on_a_device(self._window_shapes())
        if program is None:
            return MemoryEstimate(state, inputs, math.inf)
        analysis: Any = program.memory_analysis()
        return MemoryEstimate(
            state, inputs, _FRAGMENTATION * analysis.temp_size_in_bytes if analysis else 0
        )

    def _window_shapes(self) -> tuple[Any, ...]:
        rows = (self.plan.window, self.config.batch_size)
        shaped = partial(jax.ShapeDtypeStruct, sharding=self.window_sharding)
        return tuple(shaped((*rows, *shape), dtype) for shape, dtype in input_shapes(self.config))


def _bytes_on_a_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _largest_of_all_processes(values: Any) -> list[float]:
    """So that all choose the same plan."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(axis=0).tolist()
