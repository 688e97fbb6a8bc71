"""What a classifier computes on the way to its logits."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jax import Array

from resnet_jax.models.registry import Model


class Features(NamedTuple):
    """A user's own network may lack either of the first two."""

    map: Array | None
    """`[batch, height, width, channels]`, from the last block that gives such an array."""
    embedding: Array | None
    """`[batch, features]`, which the last dense layer reads."""
    logits: Array


def features(model: Model, variables: Any, images: Array, shift: Array | float = 0.0) -> Features:
    """Of normalised images. `shift` is added to the map, so a gradient by it is one by the map."""
    maps: dict[tuple[str, ...], Array] = {}
    embeddings: list[Array] = []

    def run(shifted: tuple[str, ...] | None) -> Any:
        def watch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            output, module = call(*args, **kwargs), context.module
            if context.method_name != "__call__" or not isinstance(output, Array):
                return output
            if isinstance(module, nn.Dense) and output.ndim == 2 and args:
                embeddings.append(args[0])
            if len(module.path) == 1 and output.ndim == 4:
                output = maps[module.path] = output + shift if module.path == shifted else output
            return output

        with nn.intercept_methods(watch):
            return model.apply(variables, images)

    jax.eval_shape(lambda: run(None))  # only its end shows which block is the last
    last = next(reversed(maps), None)
    logits = run(last)
    return Features(maps[last] if last else None, embeddings[-1] if embeddings else None, logits)
