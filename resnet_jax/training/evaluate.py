"""Loss and accuracy on the validation split."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from input_pipeline.loader import PADDING, Loader
from resnet_jax.config import Config
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import DATA_AXIS, PRECISIONS
from resnet_jax.models.registry import for_platform, inference_model
from resnet_jax.training.kept import kept
from resnet_jax.training.objective import example_losses, label_rank, normalize_images
from resnet_jax.training.prefetch import Prefetcher
from resnet_jax.training.step import sum_over_microbatches


class EvalMetrics(NamedTuple):
    images: int
    loss: float
    """Without label smoothing."""
    top1: float
    """A fraction, like `top5`."""
    top5: float


class Evaluator:
    """Compiles when it is made. The host stays at most `in_flight` batches ahead of the devices."""

    def __init__(
        self,
        config: Config,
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

        def sums(variables: Any, batch: tuple[Array, Array]) -> Array:
            """The fields of `EvalMetrics`, summed over the real images."""
            images, labels = batch
            logits: Any = model.apply(variables, normalize_images(images))
            losses = example_losses(config, logits, jax.nn.one_hot(labels, classes))
            rank = label_rank(logits, labels)
            rows = jnp.stack([jnp.ones(len(labels)), losses, rank < 1, rank < 5])
            return jnp.where(labels == PADDING, 0, rows).sum(axis=1)

        def eval_step(variables: Any, *batch: Array) -> Array:
            own = sum_over_microbatches(
                partial(sums, variables), batch, microbatches, unroll=platform == "cpu"
            )
            return jax.lax.psum(own, DATA_AXIS)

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
            jax.ShapeDtypeStruct((rows,), np.int32, sharding=self._sharding),
        )
        with jax.default_matmul_precision(precision.matmul):
            function = kept("eval_step", config, mesh, lambda: sharded, arguments, 0, microbatches)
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
        sums = []
        with (
            loader.val_batches() as batches,
            Prefetcher(batches, self._sharding, while_waiting) as prefetcher,
        ):
            for number in range(loader.val_steps):
                between_batches()
                sums.append(self._program(variables, *prefetcher.next()))
                if number >= self._in_flight:
                    sums[number - self._in_flight].block_until_ready()
        images, *totals = np.array(jax.device_get(sums), np.float64).sum(axis=0).tolist()
        return EvalMetrics(round(images), *(total / images for total in totals))
