"""Loss and accuracy on the validation split."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.loader import PADDING, Loader
from resnet_jax.models.build import build_model
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.runtime.compiler import compile_program
from resnet_jax.runtime.devices import DATA_AXIS
from resnet_jax.runtime.precision import PRECISIONS
from resnet_jax.training.feed import Feed
from resnet_jax.training.objective import cross_entropy, label_rank, normalize_images
from resnet_jax.training.step import TrainStep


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
        self._step = step
        self._precision = PRECISIONS[step.config.precision]
        layers = ReferenceLayers(self._precision.dtype, train=False)
        self._model = build_model(step.config, step.num_classes, layers)
        self._compiled: jax.stages.Compiled | None = None

    def __call__(self, params: Any, batch_stats: Any, loader: Loader) -> Scores:
        variables = {"params": params, "batch_stats": batch_stats}
        sums, split = [], NamedSharding(self._step.mesh, PartitionSpec(DATA_AXIS))
        with loader.val_batches() as batches, Feed(batches, split) as feed:
            for _ in range(loader.val_steps):
                arguments = (variables, *feed.next())
                self._compiled = self._compiled or self._compile(arguments)
                sums.append(self._compiled(*arguments))
        images, *totals = np.array(jax.device_get(sums), np.float64).sum(axis=0).tolist()
        return Scores(round(images), *(total / images for total in totals))

    def _compile(self, arguments: tuple[Any, ...]) -> jax.stages.Compiled:
        mesh, whole, split = self._step.mesh, PartitionSpec(), PartitionSpec(DATA_AXIS)
        sums = jax.shard_map(self._sums, mesh=mesh, in_specs=(whole, split, split), out_specs=whole)
        with jax.default_matmul_precision(self._precision.products):
            return compile_program(jax.jit(sums).lower(*arguments), mesh, library_products=True)

    def _sums(self, variables: Any, images: Array, labels: Array) -> Array:
        """The fields of `Scores`, summed over the batch's real images."""
        logits: Any = self._model.apply(variables, normalize_images(images))
        rank = label_rank(logits, labels)
        rows = jnp.stack([jnp.ones(len(labels)), cross_entropy(logits, labels), rank < 1, rank < 5])
        return jax.lax.psum(jnp.where(labels == PADDING, 0, rows).sum(axis=1), DATA_AXIS)
