"""A trained model as one ONNX file."""

import contextlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from resnet_jax.errors import InputError
from resnet_jax.storage import paths
from resnet_jax.weights.file import PRODUCER, describe
from resnet_jax.weights.pretrained import PretrainedModel

if TYPE_CHECKING:
    from resnet_jax.weights.onnx_graph import Graph

INPUT, OUTPUT, BATCH = "images", "logits", "batch"
LARGEST_CONTENT = 2**31 - 2**22  # a protocol buffer ends at 2 GiB, and the nodes need room too


def require_onnx() -> None:
    if not importlib.util.find_spec("onnx"):
        raise InputError("An .onnx file needs onnx: make install EXTRAS=onnx, or pip install onnx.")


def write_onnx(trained: PretrainedModel, path: Path) -> None:
    """The file appears whole or not at all. Raises `OSError`."""
    from onnx import TensorProto, helper

    from resnet_jax.weights.onnx_graph import OPSET

    graph, size = _convert(trained), trained.preprocessing.size
    metadata = describe(trained)
    if sum(x.ByteSize() for x in graph.constants) + len(str(metadata)) > LARGEST_CONTENT:
        raise _cannot_convert("it is over the format's limit of 2 GiB")

    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *shape])]
        for name, shape in ((INPUT, [3, size, size]), (OUTPUT, [len(trained.classes)]))
    ]
    model = helper.make_model_gen_version(
        helper.make_graph(
            graph.nodes, trained.architecture.name, ends[0], ends[1], graph.constants
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name=PRODUCER,
    )
    helper.set_model_props(model, metadata)
    paths.write_bytes(path, model.SerializeToString(), durable=True)


def _convert(trained: PretrainedModel) -> "Graph":
    from resnet_jax.weights.onnx_graph import Graph, Unsupported

    model, view = trained.model(), trained.preprocessing
    (batch,) = jax.export.symbolic_shape(BATCH)
    images = jax.ShapeDtypeStruct((batch, 3, view.size, view.size), np.float32)

    def logits(variables: Any, images: Array) -> Any:
        mean, std = (np.array(values, np.float32) for values in (view.mean, view.std))
        return model.apply(variables, (images.transpose(0, 2, 3, 1) - mean) / std)

    def one_by_one(variables: Any, images: Array) -> Any:
        return jax.vmap(lambda image: logits(variables, image[None])[0])(images)

    def graph_of(function: Callable[..., Any]) -> Graph:
        program = jax.make_jaxpr(function)(trained.variables, images)
        return Graph.of(program, jax.tree.leaves(trained.variables), INPUT, OUTPUT)

    # A user's network may need the batch's size as a number, as `len` and some indexing do.
    with contextlib.suppress(TypeError, jax.errors.InconclusiveDimensionOperation, Unsupported):
        return graph_of(logits)
    try:
        return graph_of(one_by_one)
    except Unsupported as error:
        raise _cannot_convert(f"it uses {error}") from None


def _cannot_convert(reason: str) -> InputError:
    return InputError(f"This model cannot be written as ONNX: {reason}. Export it as .safetensors.")
