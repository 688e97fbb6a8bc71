"""The memory and arithmetic that a network needs by its definition, however it is computed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from resnet_jax.config import Config
from resnet_jax.gpu.devices import PRECISIONS
from resnet_jax.models.registry import inference_model, variable_shapes

_MATMULS = ("conv_general_dilated", "dot_general")
_POOLS = ("reduce_window_max", "reduce_window_sum")


@dataclass(frozen=True)
class ModelCost:
    """All but the parameters are for one image."""

    image_size: int
    parameters: int
    parameter_bytes: int
    """In float32, without gradients or the optimizer's state."""
    feature_bytes: int
    """The outputs of every convolution, pool and dense layer, in the config's precision."""
    forward_flops: float
    """Of convolutions and matrix products, where a multiply-add counts as two."""
    train_flops: float
    """Each of those forward, and for both of its gradients."""


def model_cost(config: Config, num_classes: int) -> ModelCost:
    """From shapes alone: nothing is compiled or allocated."""
    model = inference_model(config, num_classes)
    size, shapes = config.train_size, variable_shapes(model)
    image = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
    equations = list(_equations(jax.make_jaxpr(model.apply)(shapes, image)))
    forward = [_flops(e) for e in equations if e.primitive.name in _MATMULS] or [0.0]
    outputs = [e.outvars[0].aval for e in equations if e.primitive.name in _MATMULS + _POOLS]
    # A pool of one channel only counts the pixels under an average's window.
    features = sum(output.size for output in outputs if output.shape[-1:] > (1,))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))
    return ModelCost(
        image_size=size,
        parameters=parameters,
        parameter_bytes=4 * parameters,
        feature_bytes=features * np.dtype(PRECISIONS[config.precision].dtype).itemsize,
        forward_flops=sum(forward),
        train_flops=3 * sum(forward) - forward[0],  # the image needs no gradient
    )


def train_flops_per_image(config: Config, num_classes: int) -> float:
    return model_cost(config, num_classes).train_flops


def _equations(program: Any) -> Iterator[Any]:
    """Those of the functions that it calls too, and of a scan's body as often as that runs."""
    for equation in getattr(program, "jaxpr", program).eqns:
        yield equation
        if inner := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
            for _ in range(equation.params.get("length", 1)):
                yield from _equations(inner)


def _flops(matmul: Any) -> float:
    kernel, numbers = matmul.invars[1].aval.shape, matmul.params["dimension_numbers"]
    summed = numbers[0][1] if matmul.primitive.name == "dot_general" else numbers.rhs_spec[1:]
    return 2.0 * matmul.outvars[0].aval.size * math.prod(kernel[axis] for axis in summed)
