"""From encoded images to logits, in batches."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from input_pipeline.transforms import centre_or_reason
from input_pipeline.workers import Sources, in_order
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import devices
from resnet_jax.gpu.compiler import compile_program, enable_compile_cache
from resnet_jax.models.registry import for_platform
from resnet_jax.weights.pretrained import PretrainedModel

_BATCH_PIXELS = {"cpu": 16 * 224**2, "gpu": 128 * 224**2}
_LARGEST_BATCH = 1024


def log_probabilities(trained: PretrainedModel, logits: np.ndarray) -> np.ndarray:
    if trained.task == "multilabel":
        return -np.logaddexp(0, -logits)
    return logits - np.logaddexp.reduce(logits)


def classify(trained: PretrainedModel, sources: Sources, batch_size: int | None) -> Iterator[Any]:
    """For each image in order: float32 `[classes]`, or the sentence that says why it is unreadable.

    In true float32 on one device, so the answer does not depend on the card.
    """
    if trained.task == "regression":
        raise InputError(
            "These weights were trained for regression, so their outputs are no classes. "
            "Give a classifier, or fine-tune them as one."
        )
    mesh, view = devices.data_mesh(1, 1), trained.preprocessing
    device = mesh.devices.flat[0]
    usual = _BATCH_PIXELS.get(device.platform, _BATCH_PIXELS["gpu"]) // view.size**2
    rows = batch_size or min(max(usual, 1), _LARGEST_BATCH)
    rows = min(rows, 1 << (len(sources) - 1).bit_length())  # few sizes, so the cache has them
    model = for_platform(trained.model(), device.platform)
    mean, std = (255 * np.array(values, np.float32) for values in (view.mean, view.std))

    def logits(variables: Any, images: Array) -> Any:
        return model.apply(variables, (images - mean) / std)

    enable_compile_cache()
    batch = np.zeros((rows, view.size, view.size, 3), np.uint8)
    crop = functools.partial(centre_or_reason, view.centre)
    try:
        variables = jax.device_put(trained.variables, device)
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(logits).lower(variables, batch)
        program = compile_program(lowered, mesh, library_matmuls=True)
        images = in_order(crop, sources)
        while items := list(itertools.islice(images, rows)):
            for row, item in enumerate(items):
                batch[row] = 0 if isinstance(item, str) else item
            answers = np.asarray(program(variables, batch))
            if not np.isfinite(answers[: len(items)]).all():
                raise RunError("These weights give outputs that are not finite.")
            yield from (
                i if isinstance(i, str) else a for i, a in zip(items, answers, strict=False)
            )
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory for {rows} images. Give a smaller --batch-size.") from None
