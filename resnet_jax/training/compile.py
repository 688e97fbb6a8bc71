"""Compiling the train step so that it fits in memory. The trainer and every tool do it here."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from resnet_jax.config import Config, override
from resnet_jax.gpu.allocator import keep_room, limit_bytes
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import is_out_of_memory
from resnet_jax.gpu.graphs import FixedInputs
from resnet_jax.models.hopper_plan import kernel_advice
from resnet_jax.models.kernel_plan import work_of
from resnet_jax.training.decoding import Decoding
from resnet_jax.training.evaluate import Evaluator
from resnet_jax.training.memory import (
    MemoryEstimate,
    MemoryPlan,
    MemoryUse,
    choose_plan,
    first_plan,
)
from resnet_jax.training.mesh_step import MeshStep, largest_of_all_processes
from resnet_jax.training.optimizer import Hyperparameters
from resnet_jax.training.state import TrainState

# Eight are prefetched or held by queued programs. Four of training wait through validation.
_WINDOWS_ALIVE = 12
_FRAGMENTATION = 1.02
# Bounds, in the first stage's narrow tensor. Autotuning holds a few wide ones and a workspace.
# A step takes 1 to 3 for each layer, and needs no fence where it has room twice.
_COPIES_TO_AUTOTUNE, _COPIES_FOR_A_LAYER = 48, 8
# On an H200, overlapping kernels gain Inception 3 (95 layers) 4%, and cost Inception 4 (150) 14%.
_OVERLAP_UP_TO_LAYERS = 100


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


class TrainStep(MeshStep):
    """A `MeshStep` with its programs, each compiled once, under a memory plan that fits."""

    def __init__(self, config: Config, num_classes: int, mesh: Mesh, **options: Any) -> None:
        super().__init__(config, num_classes, mesh, **options)
        self.memory: MemoryUse | None = None
        """Once `compile` has chosen a plan."""
        self.decoding = Decoding()
        """From `use_decoding`. `compile` leaves the decoder its memory."""
        self._programs: dict[int, CompiledStep] = {}
        self._lowered: dict[MemoryPlan, jax.stages.Lowered] = {}
        self._evaluators: dict[int, Evaluator] = {}
        self._fences: list[Any] = []
        self._decoder_room = math.inf

    @property
    def memory_plan(self) -> MemoryPlan:
        return self.memory.plan if self.memory else MemoryPlan()

    @property
    def microbatches(self) -> int:
        return self.config.optimizer.accumulate * self.memory_plan.microbatches

    def use_decoding(self, decoding: Decoding) -> None:
        """The CPU decodes if an earlier run's memory plan has left no room."""
        fits = self._decoder_bytes(decoding) <= self._decoder_room
        self.decoding = decoding if fits else Decoding(reason="the step leaves no memory")

    def compile(self, state: TrainState) -> CompiledStep:
        """For images of the run's last size. It chooses the memory plan, or raises `RunError`."""
        last = self.config.train_size
        if last not in self._programs:
            self._programs[last] = self._with_fixed_inputs(self._compile_to_fit(state))
        return self._programs[last]

    def compile_run(self, state: TrainState, sizes: Iterable[int]) -> dict[int, CompiledStep]:
        """All that a run calls, with the step for each size of images.

        Tracing holds the GIL and compiling does not, so each program compiles while the next is
        traced. On a card with little to spare they take turns, since what autotuning finds free
        decides the memory plan.
        """
        if self._programs.keys() >= (sizes := {*sizes, self.config.train_size}):
            return self._programs
        likely = self.memory_plan
        if not (self.memory or self.members):
            likely = first_plan(self.config, self.platform, self.mesh.size)
        earlier = sorted(sizes - {self.config.train_size, *self._programs})
        together = self._has_room_for(len(earlier) + 2)
        with futures.ThreadPoolExecutor(len(earlier) + 3 if together else 1, "compile") as pool:
            unshard = pool.submit(lambda: self._unshard.lower(state).compile())
            pool.submit(self.compile_evaluation)  # if it fails, it does so again below, or fits
            self.lower(state, likely)
            last = pool.submit(self.compile, state)
            steps, begun = {}, {}
            for size in earlier:
                steps[size] = step = self._at_size(size)
                step.lower(state, likely)
                if together:
                    begun[size] = pool.submit(step._compile, state, likely)
            last.result()
            unshard.result()
        for size, step in steps.items():
            is_done = together and self.memory_plan == likely and not begun[size].exception()
            program = begun[size].result() if is_done else step._compile(state, self.memory_plan)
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

    def _like(self, config: Config) -> "TrainStep":
        step = TrainStep(
            config,
            self.num_classes,
            self.mesh,
            objective=self.objective,
            shared=self.shared,
            members=self.members,
            parent=self,
        )
        step.decoding = self.decoding
        return step

    def _at_size(self, size: int) -> "TrainStep":
        step = self._like(override(self.config, {"resizing.start": 0, "resizing.end": size}))
        step.plan = dataclasses.replace(step.plan, window=self.plan.window)
        return step

    @functools.cached_property
    def _limit(self) -> float:
        """The bytes that a step may use on each device, on which all processes agree."""
        own = limit_bytes(self.config, self.mesh) or math.inf
        return -largest_of_all_processes([-own])[0]

    @property
    def _layers(self) -> int:
        return sum(leaf.ndim > 1 for leaf in jax.tree.leaves(self.shapes["params"]))

    def _has_room_for(self, programs: int) -> bool:
        """To autotune at once, and beside the step. The size of a user's layers is not known."""
        elements = work_of(self.config, self.platform, self.mesh.size).elements
        narrow = max(self.members, 1) * elements * np.dtype(self._precision.dtype).itemsize
        copies = programs * _COPIES_TO_AUTOTUNE + self._layers * _COPIES_FOR_A_LAYER
        return copies * narrow < self._limit and not self.config.model.build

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
            return MemoryEstimate(*largest_of_all_processes(step._estimate(state, *latest)))

        allowed = int(self._limit) if math.isfinite(self._limit) else None
        self.memory = choose_plan(self.config, self.platform, self.mesh.size, allowed, estimate)
        needed = self._estimate(state, latest[0])
        others = int(needed.state + needed.inputs) - _bytes_on_a_device(state)
        self._fences = [keep_room(d, int(needed.scratch), others) for d in self.mesh.local_devices]
        is_full = any(fence is not None for fence in self._fences)
        spare = 0 if is_full else self._limit - self.memory.needed_bytes
        self._decoder_room = self._decoder_bytes(self.decoding) + spare
        return latest[0]

    def _decoder_bytes(self, decoding: Decoding) -> int:
        images = self.plan.window * self.config.batch_size // self.mesh.size
        return decoding.device_bytes(images, self.config.data.image_size)

    def _compile(
        self, state: TrainState, memory: MemoryPlan, *, graphs: bool = True
    ) -> jax.stages.Compiled:
        lowered = self.lower(state, memory)
        del self._lowered[memory]
        fused = bool(self.plan.hopper and self.plan.hopper.passes)  # XLA has only small kernels
        is_small = work_of(self.config, self.platform, self.mesh.size).small
        with self._advice():
            return compile_program(
                lowered,
                self.mesh,
                library_matmuls=self.plan.name != "reference",
                one_graph=self.plan.launch_bound and memory == MemoryPlan(),
                overlap=is_small or (not fused and self._layers <= _OVERLAP_UP_TO_LAYERS),
                tune_fusions=not fused,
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
        inputs += self._decoder_bytes(self.decoding)
        if program is None:
            return MemoryEstimate(held, inputs, math.inf)
        analysis: Any = program.memory_analysis()
        scratch = _FRAGMENTATION * analysis.temp_size_in_bytes if analysis else 0
        return MemoryEstimate(held, inputs, scratch)


def _bytes_on_a_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
