"""Loss and accuracy on the validation split."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.loader import PADDING, Loader
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import DATA_AXIS, PRECISIONS
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import build_model
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.objective import cross_entropy, label_rank, normalize_images
from resnet_jax.training.prefetch import Prefetcher
from resnet_jax.training.step import sum_over_parts


class Scores(NamedTuple):
    images: int
    loss: float
    """Without label smoothing."""
    top1: float
    """A fraction, like `top5`."""
    top5: float


class Evaluator:
    """Scores the weights of `step`'s model, with stock layers whichever kernels trained them."""

    def __init__(self, step: TrainStep) -> None:
        self._step, self._split = step, NamedSharding(step.mesh, PartitionSpec(DATA_AXIS))
        self._precision = PRECISIONS[step.config.precision]
        layers = ReferenceLayers(self._precision.dtype, train=False)
        self._model = build_model(step.config, step.num_classes, layers)
        self._compiled: jax.stages.Compiled | None = None

    def __call__(
        self,
        params: Any,
        batch_stats: Any,
        loader: Loader,
        between_batches: Callable[[], Any] = lambda: None,
        while_starved: Callable[[], None] = lambda: None,
    ) -> Scores:
        """Either callback may end the evaluation by raising."""
        variables, lead = {"params": params, "batch_stats": batch_stats}, self._step.plan.lead
        program, sums = self.compile(), []
        with (
            loader.val_batches() as batches,
            Prefetcher(batches, self._split, while_starved) as feed,
        ):
            for number in range(loader.val_steps):
                between_batches()
                sums.append(program(variables, *feed.next()))
                if number >= lead:
                    sums[number - lead].block_until_ready()
        images, *totals = np.array(jax.device_get(sums), np.float64).sum(axis=0).tolist()
        return Scores(round(images), *(total / images for total in totals))

    def compile(self) -> jax.stages.Compiled:
        if self._compiled:
            return self._compiled
        step, whole, split = self._step, PartitionSpec(), self._split.spec
        rows, size = step.config.batch_size, step.config.val_size
        sums = jax.shard_map(
            self._sums,
            mesh=step.mesh,
            in_specs=(whole, split, split),
            out_specs=whole,
            check_vma=False,
        )
        with jax.default_matmul_precision(self._precision.products):
            lowered = jax.jit(sums, in_shardings=(step.replicated, self._split, self._split)).lower(
                step.shapes,
                jax.ShapeDtypeStruct((rows, size, size, 3), np.uint8),
                jax.ShapeDtypeStruct((rows,), np.int32),
            )
        self._compiled = compile_program(
            lowered, step.mesh, library_matmuls=True, deterministic=step.config.deterministic
        )
        return self._compiled

    def _sums(self, variables: Any, images: Array, labels: Array) -> Array:
        """The fields of `Scores`, summed over the batch's real images, in the step's parts."""
        work, step = partial(self._part_sums, variables), self._step
        sums = sum_over_parts(work, (images, labels), step.parts, unroll=step.platform == "cpu")
        return jax.lax.psum(sums, DATA_AXIS)

    def _part_sums(self, variables: Any, part: tuple[Array, Array]) -> Array:
        images, labels = part
        logits: Any = self._model.apply(variables, normalize_images(images))
        rank = label_rank(logits, labels)
        rows = jnp.stack([jnp.ones(len(labels)), cross_entropy(logits, labels), rank < 1, rank < 5])
        return jnp.where(labels == PADDING, 0, rows).sum(axis=1)
