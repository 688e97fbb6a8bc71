"""The loss and the task's metrics on the validation split."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from input_pipeline.loader import PADDING, Loader
from input_pipeline.targets import TargetScale
from resnet_jax.config import Config
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import DATA_AXIS, PRECISIONS
from resnet_jax.models.registry import for_platform, inference_model
from resnet_jax.training import metrics
from resnet_jax.training.kept import kept
from resnet_jax.training.objective import Objective, label_rank, normalize_images
from resnet_jax.training.prefetch import Prefetcher
from resnet_jax.training.step import sum_over_microbatches

AUC_CLASSES = 20
"""With more, the logits stay on the devices unless `best_by` needs them: ImageNet's are 200 MB."""
TOP5_CLASSES = 6


class EvalMetrics(NamedTuple):
    images: int
    loss: float
    """Without label smoothing or weights."""
    scores: dict[str, float]
    """Those of `metrics.Metrics.overall` that the run has."""


class Evaluator:
    """Compiles when it is made. The host stays at most `in_flight` batches ahead of the devices."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        classes: int,
        mesh: Mesh,
        shapes: Any,
        microbatches: int,
        in_flight: int,
    ) -> None:
        precision, platform = PRECISIONS[config.precision], mesh.devices.flat[0].platform
        model = for_platform(inference_model(config, classes, precision.dtype), platform)
        whole, split = PartitionSpec(), PartitionSpec(DATA_AXIS)
        self._sharding, self._in_flight = NamedSharding(mesh, split), in_flight
        self._task, self._classes = objective.task, classes
        self._with_outputs = (
            objective.task != "classes" or classes <= AUC_CLASSES or config.best_by == "auc"
        )

        def table(variables: Any, batch: tuple[Array, Array, Array]) -> Array:
            """A row for each image of the global batch, and zeros for those that are not here.

            It holds the loss, the label, and then the outputs or the label's rank and the guess.
            """
            images, labels, places = batch
            logits: Any = model.apply(variables, normalize_images(images))
            losses = objective.losses(config, logits, objective.targets(logits, labels))
            found = (
                [logits] if self._with_outputs else [label_rank(logits, labels), logits.argmax(1)]
            )
            own = jnp.column_stack([losses, labels, *found]).astype(jnp.float32)
            everyone = jnp.zeros((config.batch_size, own.shape[1]), own.dtype)
            return jax.lax.dynamic_update_slice_in_dim(everyone, own, places[0], 0)

        def eval_step(variables: Any, images: Array, labels: Array) -> Array:
            places = jax.lax.axis_index(DATA_AXIS) * len(images) + jnp.arange(len(images))
            work, batch = partial(table, variables), (images, labels, places)
            own = sum_over_microbatches(work, batch, microbatches, unroll=platform == "cpu")
            return jax.lax.psum(own, DATA_AXIS)

        label_shape, label_type = objective.label_shape(classes)
        specs, rows, size = (whole, split, split), config.batch_size, config.val_size
        sharded = jax.shard_map(
            eval_step, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False
        )
        replicated = NamedSharding(mesh, whole)
        arguments = (
            jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), shapes
            ),
            jax.ShapeDtypeStruct((rows, size, size, 3), np.uint8, sharding=self._sharding),
            jax.ShapeDtypeStruct((rows, *label_shape), label_type, sharding=self._sharding),
        )
        with jax.default_matmul_precision(precision.matmul):
            parts = (objective.task, microbatches)
            function = kept("eval_step", config, mesh, lambda: sharded, arguments, 0, *parts)
            lowered = jax.jit(function, out_shardings=replicated).lower(*arguments)
        self._program = compile_program(
            lowered, mesh, library_matmuls=True, deterministic=config.deterministic
        )

    def __call__(
        self,
        variables: Any,
        loader: Loader,
        between_batches: Callable[[], Any] = lambda: None,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> EvalMetrics:
        """Either callback may end the evaluation by raising."""
        tables: list[Any] = []
        with (
            loader.val_batches() as batches,
            Prefetcher(batches, self._sharding, while_waiting) as prefetcher,
        ):
            for number in range(loader.val_steps):
                between_batches()
                tables.append(self._program(variables, *prefetcher.next()))
                tables[-1].copy_to_host_async()
                if (done := number - self._in_flight) >= 0:
                    tables[done] = np.asarray(tables[done])
        table = np.concatenate(jax.device_get(tables))
        is_padding = table[:, 1] == PADDING if self._task == "classes" else np.isnan(table[:, 1])
        table = table[~is_padding]
        loss = float(table[:, 0].mean(dtype=float))
        with np.errstate(all="ignore"):  # the caller deals with outputs that are not finite
            scores = self._scores(table[:, 1:], loader.target_scale)
        return EvalMetrics(len(table), loss, {k: v for k, v in scores.items() if math.isfinite(v)})

    def _scores(self, table: np.ndarray, scale: TargetScale | None) -> dict[str, float]:
        if self._task != "classes":
            labels, outputs = np.hsplit(table, 2)
            if scale:
                labels, outputs = scale.in_units(labels), scale.in_units(outputs)
            return metrics.score(self._task, labels, outputs).overall
        if self._with_outputs:
            scores = metrics.score_classes(table[:, 0].astype(int), table[:, 1:]).overall
        else:
            labels, rank, guesses = table.astype(int).T
            count = partial(np.bincount, minlength=self._classes)
            hits, true, chosen = count(labels[rank == 0]), count(labels), count(guesses)
            scores = metrics.from_counts("classes", hits, true, chosen, len(labels))[0]
            scores |= {"top1": float(np.mean(rank < 1)), "top5": float(np.mean(rank < 5))}
        return {k: v for k, v in scores.items() if k != "top5" or self._classes >= TOP5_CLASSES}
