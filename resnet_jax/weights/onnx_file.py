"""A trained model as one ONNX file."""

import importlib.util
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from resnet_jax.errors import InputError
from resnet_jax.storage import paths
from resnet_jax.weights.file import PRODUCER, describe
from resnet_jax.weights.pretrained import PretrainedModel

INPUT, OUTPUT, BATCH = "images", "logits", "batch"
LARGEST_CONTENT = 2**31 - 2**20  # a protocol buffer ends at 2 GiB, with its framing


def require_onnx() -> None:
    if not importlib.util.find_spec("onnx"):
        raise InputError("An .onnx file needs onnx: make install EXTRAS=onnx, or pip install onnx.")


def write_onnx(trained: PretrainedModel, path: Path) -> None:
    """The file appears whole or not at all. Raises `OSError`."""
    from onnx import TensorProto, helper

    from resnet_jax.weights.onnx_graph import OPSET, Graph, Unsupported, Value

    (batch,), size = jax.export.symbolic_shape(BATCH), trained.preprocessing.size
    graph, images = Graph(batch, INPUT), Value(INPUT, (0, 1, 2, 3))
    try:
        program = _trace(trained, jax.ShapeDtypeStruct((batch, 3, size, size), np.float32))
        (logits,) = graph.convert(program, *jax.tree.leaves(trained.variables), images)
    except Unsupported as error:
        raise _cannot_convert(f"it uses {error}") from None
    graph.nodes.append(helper.make_node("Identity", [graph.tensor(logits)], [OUTPUT]))
    metadata, parts = describe(trained), (*graph.nodes, *graph.constants)
    if sum(part.ByteSize() for part in parts) + len(str(metadata)) > LARGEST_CONTENT:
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


def _trace(trained: PretrainedModel, images: jax.ShapeDtypeStruct) -> Any:
    model, view = trained.model(), trained.preprocessing

    def logits(variables: Any, images: Array) -> Any:
        mean, std = (np.array(values, np.float32) for values in (view.mean, view.std))
        return model.apply(variables, (images.transpose(0, 2, 3, 1) - mean) / std)

    def one_by_one(variables: Any, images: Array) -> Any:
        return jax.vmap(lambda image: logits(variables, image[None])[0])(images)

    try:
        return jax.make_jaxpr(logits)(trained.variables, images)
    except (TypeError, jax.errors.InconclusiveDimensionOperation):
        # A user's network may need the batch's size as a number, as `len` does.
        return jax.make_jaxpr(one_by_one)(trained.variables, images)


def _cannot_convert(reason: str) -> InputError:
    return InputError(f"This model cannot be written as ONNX: {reason}. Export it as .safetensors.")
