"""onnxruntime gives our logits."""

import dataclasses
import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

from input_pipeline.targets import TargetScale
from resnet_jax.errors import InputError
from resnet_jax.models import convnext, resnet
from resnet_jax.networks import CUSTOM
from resnet_jax.weights import onnx_file
from resnet_jax.weights.file import write_weights
from resnet_jax.weights.onnx_file import write_onnx
from resnet_jax.weights.pretrained import Architecture, Preprocessing, PretrainedModel
from tests.weights.random_weights import random_weights


def assert_same_logits(trained, path):
    onnx.checker.check_model(path, full_check=True)
    session, view = onnxruntime.InferenceSession(path), trained.preprocessing
    rng = np.random.default_rng(0)
    images = np.float32(rng.random((3, view.size, view.size, 3)) * rng.random((3, 1, 1, 3)))
    with jax.default_matmul_precision("highest"):
        normalised = np.float32((images - view.mean) / view.std)
        expected = np.asarray(jax.jit(trained.model().apply)(trained.variables, normalised))
    assert np.ptp(expected, axis=0).max() > 1e-3  # they depend on the image
    for rows in (1, 3):
        (found,) = session.run(["logits"], {"images": images[:rows].transpose(0, 3, 1, 2)})
        np.testing.assert_allclose(found, expected[:rows], atol=1e-4, rtol=0)
    return session


def test_export_writes_a_file_that_describes_itself(cli, narrow, tmp_path):
    view = dataclasses.replace(narrow.preprocessing, mean=(0.1, 0.5, 0.9), letterbox=True)
    trained = dataclasses.replace(narrow, classes=("é", "=1", "\udcff"), preprocessing=view)
    write_weights(trained, tmp_path / "in.safetensors")
    assert cli("export", "in.safetensors", "out.onnx")[0] == 0
    session = assert_same_logits(trained, "out.onnx")
    assert [end.shape for end in session.get_inputs()] == [["batch", 3, 16, 16]]
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["classes"], metadata["task"]) == (list(trained.classes), "classes")
    assert (metadata["preprocessing"]["size"], metadata["preprocessing"]["letterbox"]) == (16, True)
    assert "Transpose" not in {node.op_type for node in onnx.load("out.onnx").graph.node}
    assert cli("export", "in.safetensors", "out.onnx")[0] == 2
    assert "out.onnx is ONNX" in cli("export", "out.onnx", "back.safetensors")[2]


@pytest.mark.parametrize(
    ("name", "width", "size"),
    [("resnext50d_32x4d", 16, 37), ("convnext_atto", 8, 37), ("alexnet", 4, 100)],
)
def test_each_family(monkeypatch, tmp_path, name, width, size):
    monkeypatch.setitem(resnet.ARCHITECTURES, "resnet50", (resnet.Bottleneck, (1, 1)))
    monkeypatch.setitem(convnext.ARCHITECTURES, "convnext_atto", (40, (1, 1)))
    trained = random_weights(Architecture(name, width=width), ("a", "b"), size=size)
    write_onnx(trained, path := tmp_path / "out.onnx")
    assert_same_logits(trained, path)


def own_model(layers):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, images, train):
            return nn.Dense(2)(layers(nn.Conv(4, (3, 3), 2)(images)))

    architecture, view = Architecture(CUSTOM), Preprocessing(8, 8)
    trained = PretrainedModel(
        architecture, {}, ("a", "b"), ("a", "b"), view, build=lambda *_: Net()
    )
    rng, shapes = np.random.default_rng(0), jax.eval_shape(trained.model().init, jax.random.key(0))
    variables = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), shapes)
    return dataclasses.replace(trained, variables=variables)


def attention(x):
    x = jnp.pad(nn.leaky_relu(x), [(0, 0), (0, 1), (2, 0), (0, 0)]).reshape(x.shape[0], -1, 4)
    x = jnp.concatenate([jnp.ones((x.shape[0], 1, 4)), x], axis=1)
    return nn.gelu(nn.MultiHeadDotProductAttention(2)(x))[:, 0]


def branches(x):
    """As in an Inception. `len` needs the batch's size as a number."""
    x = jnp.concatenate([nn.avg_pool(x, (3, 3), padding="SAME"), nn.elu(x)], axis=-1)
    return nn.silu(x).reshape(len(x), -1)


@pytest.mark.parametrize("layers", [attention, branches])
def test_a_users_regression_gives_its_targets_units(tmp_path, layers):
    trained = own_model(layers).in_units(TargetScale((50.0, -3.0), (4.0, 0.5)))
    write_onnx(trained, path := tmp_path / "out.onnx")
    assert_same_logits(trained, path)


def test_what_cannot_be_written_is_named(cli, monkeypatch, narrow, tmp_path):
    with pytest.raises(InputError, match="uses the operation sort"):
        write_onnx(own_model(lambda x: jnp.sort(x).mean((1, 2))), tmp_path / "out.onnx")
    monkeypatch.setattr(onnx_file, "LARGEST_CONTENT", 100)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        write_onnx(own_model(lambda x: x.mean((1, 2))), tmp_path / "out.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    status, _, said = cli("export", "in.safetensors", "out.onnx")
    assert (status, "EXTRAS=onnx" in said, list(tmp_path.iterdir())) == (2, True, [])
