"""An image network's train step on a mesh: its kernels, where its state lies, and its tracing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet_jax.config import Config, override
from resnet_jax.errors import InputError
from resnet_jax.gpu.devices import (
    DATA_AXIS,
    PRECISIONS,
    hopper_card,
    put,
    put_whole,
)
from resnet_jax.gpu.graphs import overwrite
from resnet_jax.kernels.hopper.cuda.split import split
from resnet_jax.models.hopper_check import kernels_are_sound
from resnet_jax.models.kernel_plan import plan_kernels
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import (
    build_model,
    for_platform,
    initial_variables,
    kept_shapes,
)
from resnet_jax.training.kept import kept
from resnet_jax.training.memory import (
    MemoryPlan,
)
from resnet_jax.training.objective import CLASSES, Objective
from resnet_jax.training.optimizer import Hyperparameters, check_optimizer
from resnet_jax.training.sharding import ParameterServer, Replicated
from resnet_jax.training.state import TrainState, stack, state_initializer
from resnet_jax.training.step import DeviceStep
from resnet_jax.training.tasks import check_loss, check_model, image_task, input_shapes


class MeshStep:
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
        parent: "MeshStep | None" = None,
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
            self._without_kernels = unsound if parent else any(largest_of_all_processes([unsound]))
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

        layout = {
            "flat": self.plan.flat,
            "flat_stats": self.plan.name != "reference",
            "on_cpu": self.plan.on_cpu,
        }
        self._sharding = Replicated(self.shapes, DATA_AXIS, **layout)
        # A head alone is not worth sharding.
        if config.variables != "replicated" and mesh.size > 1 and not config.model.freeze_backbone:
            self._sharding = ParameterServer(self.shapes, DATA_AXIS, mesh.size, **layout)
        unshard = jax.vmap(self._sharding.unshard) if members else self._sharding.unshard
        self._unshard = jax.jit(unshard, out_shardings=self.replicated)
        self.state_from = state_initializer(config)
        """Gives the state before step 0 that has these variables."""

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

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

    def _lower(self, state: TrainState, memory: MemoryPlan) -> jax.stages.Lowered:
        arguments = (state, self.constant_rate(0), *self._window_shapes())
        parts = (self.objective, self.num_classes, self.members, memory, self.plan)

        def build() -> Callable[..., TrainState]:
            return self._on_mesh(state, memory)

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
        unroll, apart = self.platform == "cpu", split if self.plan.hopper else None
        return DeviceStep(config, task, self._sharding, microbatches, unroll, apart)

    def _window_shapes(self) -> tuple[Any, ...]:
        rows = (*([self.members] if self.members else []), self.plan.window, self.config.batch_size)
        shaped = partial(jax.ShapeDtypeStruct, sharding=self.window_sharding)
        inputs = input_shapes(self.config, self.objective, self.num_classes)
        return tuple(shaped((*rows, *shape), dtype) for shape, dtype in inputs)


def largest_of_all_processes(values: Any) -> list[float]:
    """So that all choose the same plan."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(axis=0).tolist()
