"""From encoded images to a network's outputs, in batches."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from input_pipeline.transforms import centre_or_reason
from input_pipeline.workers import Sources, in_order
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import devices
from resnet_jax.gpu.compiler import compile_program, enable_compile_cache
from resnet_jax.models.features import features
from resnet_jax.models.registry import for_platform
from resnet_jax.training import metrics
from resnet_jax.weights.pretrained import PretrainedModel

MOST_MAPS = 8
_BATCH_PIXELS = {"cpu": 16 * 224**2, "gpu": 128 * 224**2}
_LARGEST_BATCH = 1024


class Answer(NamedTuple):
    """For one image, or with a leading axis for a batch."""

    outputs: Any
    """Logits, or for a regression values in the targets' units."""
    embedding: Any = None
    explained: Any = None
    """The outputs that `maps` are of: the likeliest first, or the targets in order."""
    maps: Any = None
    """Grad-CAM, `[explained, height, width]`."""


def link(trained: PretrainedModel) -> metrics.Link:
    """To probabilities. A regression's values stay as they are."""
    if trained.task == "regression":
        return lambda values: values
    return metrics.sigmoid if trained.task == "multilabel" else metrics.softmax


class Predictor:
    """In true float32 on one device, so the answer does not depend on the card."""

    def __init__(
        self, trained: PretrainedModel, *, embed: bool = False, explain: bool = False
    ) -> None:
        self._trained, self._embed, self._explain = trained, embed, explain
        self._mesh = devices.data_mesh(1, 1)
        self._device = self._mesh.devices.flat[0]
        self._model = for_platform(trained.model(), self._device.platform)
        self._programs: dict[int, Any] = {}
        self.embedding_size = self._check_features() if embed or explain else 0

    def answers(self, sources: Sources, batch_size: int | None = None) -> Iterator[Answer | str]:
        """For each image in order. A sentence says why one is unreadable."""
        view = self._trained.preprocessing
        usual = _BATCH_PIXELS.get(self._device.platform, _BATCH_PIXELS["gpu"]) // view.size**2
        rows = batch_size or min(max(usual, 1), _LARGEST_BATCH)
        rows = min(rows, 1 << (len(sources) - 1).bit_length())  # few sizes, so the cache has them
        try:
            batch = np.zeros((rows, view.size, view.size, 3), np.uint8)
            images = in_order(functools.partial(centre_or_reason, view.centre), sources)
            while items := list(itertools.islice(images, rows)):
                for row, item in enumerate(items):
                    batch[row] = 0 if isinstance(item, str) else item
                found = jax.device_get(self._run(batch))
                if not np.isfinite(found.outputs[: len(items)]).all():
                    raise RunError("These weights give outputs that are not finite.")
                for row, item in enumerate(items):
                    parts = (None if part is None else part[row] for part in found)
                    yield item if isinstance(item, str) else Answer(*parts)
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise RunError(
                f"Out of memory for {rows} images. Give a smaller --batch-size."
            ) from None

    @functools.cached_property
    def _variables(self) -> Any:
        return jax.device_put(self._trained.variables, self._device)

    def _run(self, batch: np.ndarray) -> Answer:
        if len(batch) not in self._programs:
            enable_compile_cache()
            with jax.default_matmul_precision("highest"):
                lowered = jax.jit(self._forward).lower(self._variables, batch)
            self._programs[len(batch)] = compile_program(lowered, self._mesh, library_matmuls=True)
        return self._programs[len(batch)](self._variables, batch)

    def _forward(self, variables: Any, images: Array) -> Answer:
        view = self._trained.preprocessing
        mean, std = (255 * np.array(values, np.float32) for values in (view.mean, view.std))
        images = (images - mean) / std
        if not (self._embed or self._explain):
            return Answer(self._model.apply(variables, images))
        run = functools.partial(features, self._model, variables, images)
        if not self._explain:
            return Answer((found := run()).logits, found.embedding)

        def shifted(shift: Array) -> tuple[Array, Any]:
            return (found := run(shift)).logits, found

        # The gradient by a shift of each channel is Grad-CAM's weight, the sum over the map.
        shift = jnp.zeros((len(images), 1, 1, jax.eval_shape(run).map.shape[-1]))
        outputs, backward, found = jax.vjp(shifted, shift, has_aux=True)
        explained, directions = self._to_explain(outputs)
        (weights,) = jax.vmap(backward, in_axes=1, out_axes=1)(directions)
        maps = (weights * found.map[:, None]).sum(axis=-1)
        return Answer(outputs, found.embedding if self._embed else None, explained, maps)

    def _to_explain(self, outputs: Array) -> tuple[Array, Array]:
        task, (rows, width) = self._trained.task, outputs.shape
        if task == "regression":
            explained = jnp.tile(jnp.arange(width), (rows, 1))
        else:
            explained = jax.lax.top_k(
                outputs, min(width, MOST_MAPS) if task == "multilabel" else 1
            )[1]
        # What raises every class's logit alike is evidence for none of them.
        common = 0 if task in ("multilabel", "regression") else 1 / width
        return explained, jax.nn.one_hot(explained, width) - common

    def _check_features(self) -> int:
        size = self._trained.preprocessing.size
        image = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
        found = jax.eval_shape(
            functools.partial(features, self._model), self._trained.variables, image
        )
        if self._embed and found.embedding is None:
            raise InputError(
                "This network has no embedding, which is what its last nn.Dense reads."
            )
        if self._explain and found.map is None:
            raise InputError(
                "--heatmaps needs a feature map, but none of this network's layers gives one."
            )
        if self._explain and found.map.shape[1:3] == (1, 1):
            raise InputError(
                f"At {size} px this network's last feature map is one cell, so a heat map would "
                "show nothing. Train it on larger images, or with model.stem=small."
            )
        return found.embedding.shape[1] if self._embed else 0
