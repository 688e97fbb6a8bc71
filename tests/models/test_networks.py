"""The networks other than the ResNets, against torchvision's and timm's."""

import jax
import numpy as np
import pytest

from resnet_jax.config import Config, override
from resnet_jax.models import inception
from resnet_jax.models.convnet import Block, dropout
from resnet_jax.models.cost import model_cost
from resnet_jax.models.fast_layers import FastLayers
from resnet_jax.models.initializers import init_variables
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import build_model, variable_shapes
from resnet_jax.models.ssd import default_boxes
from resnet_jax.networks import NETWORKS
from tests.compare import assert_same_function, assert_trees_close
from tests.models.in_order import copy_into, paired

FAST = FastLayers(lambda rows, channels: False)
QUICK = {"xla_backend_optimization_level": 0}


def config_of(name, width=64):
    return override(Config(), {"model.name": name, "model.width": width})


@pytest.mark.parametrize(
    ("name", "parameters", "giga_multiply_adds"),
    [  # as torchvision and timm publish them; Inception v3 without its auxiliary head
        ("inception3", 23_834_568, 5.713),
        ("inception4", 42_679_816, 12.26),
        ("vgg16", 138_357_544, 15.47),
        ("alexnet", 61_100_840, 0.714),
        ("ssd300", 35_641_826, 34.858),
    ],
)
def test_parameters_and_arithmetic_at_the_true_size(name, parameters, giga_multiply_adds):
    config = config_of(name)
    cost = model_cost(config, config.data.synthetic_classes)
    assert (cost.parameters, cost.parameter_bytes) == (parameters, 4 * parameters)
    assert cost.forward_flops == pytest.approx(2e9 * giga_multiply_adds, rel=1e-3)


def test_feature_memory_counts_every_layers_output():
    convolutions = 55**2 * 64 + 27**2 * 192 + 13**2 * (384 + 256 + 256)
    pools = 27**2 * 64 + 13**2 * 192 + 6**2 * 256
    cost = model_cost(override(config_of("alexnet"), {"precision": "bf16"}), 1000)
    assert cost.feature_bytes == 2 * (convolutions + pools + 4096 + 4096 + 1000)


# Blocks of an earlier one's form only add compile time. By our index, and the peer's name.
REPEATS = {
    "inception3": {4: "Mixed_5d", 7: "Mixed_6c", 8: "Mixed_6d", 9: "Mixed_6e", 12: "Mixed_7c"},
    "inception4": {n: f"features.{n + 3}" for n in (4, 5, 6, *range(9, 15), 17, 18)},
}


def narrow_pair(name, dtype):
    """Our network at a sixteenth of its width, its variables, and the peer with them."""
    import torch

    from resnet_jax.baselines import torch_model

    config, rng = config_of(name, 4), np.random.default_rng(0)
    model = build_model(config, 5, FAST).clone(dtype=dtype)
    peer = torch_model.build_model(config.model, 5).to(getattr(torch, dtype))
    for block in REPEATS.get(name, {}).values():
        peer.set_submodule(block, torch.nn.Identity())

    def draw(path, leaf):
        if leaf.ndim > 1:
            return rng.standard_normal(leaf.shape) * np.sqrt(2 / np.prod(leaf.shape[:-1]))
        return rng.uniform(-0.1, 0.3, leaf.shape) + (path[-1].key in ("scale", "var", "gain"))

    variables = jax.tree.map_with_path(draw, variable_shapes(model))
    copy_into(peer, *variables.values())
    return model, variables, peer


def give_our_masks(torch, peer, keys, layers):
    """Each of the peer's dropouts, at its own rate, takes the mask that we draw for that layer."""
    modules = [module for module in peer.modules() if isinstance(module, torch.nn.Dropout)]
    for module, layer in zip(modules, layers, strict=True):

        def masked(module, inputs, _, layer=layer):
            ones = np.ones(inputs[0].shape, np.float32).reshape(len(keys), -1)
            kept = np.array(dropout(ones, module.p, keys, layer) > 0)
            return inputs[0] * torch.tensor(kept).view_as(inputs[0]) / (1 - module.p)

        module.register_forward_hook(masked)


@pytest.mark.parametrize(
    ("name", "dropped"),
    [("inception3", [0]), ("inception4", [0]), ("vgg16", [1, 2]), ("alexnet", [0, 1])],
)
def test_a_classifier_in_training_matches_its_peer(torch, name, dropped, monkeypatch):
    kind = type(build_model(config_of(name), 5, FAST))
    blocks = [block for n, block in enumerate(kind.blocks) if n not in REPEATS.get(name, ())]
    monkeypatch.setattr(kind, "blocks", tuple(blocks))
    side = NETWORKS[name].smallest_image
    images = np.random.default_rng(0).standard_normal((3, side, side + 32, 3))
    keys = jax.random.split(jax.random.key(0), 3)
    with jax.enable_x64():
        model, variables, peer = narrow_pair(name, "float64")
        run = jax.jit(lambda v, x: model.apply(v, x, keys, mutable=True), compiler_options=QUICK)
        logits, changed = jax.device_get(run(variables, images))
    give_our_masks(torch, peer, keys, dropped)
    assert_trees_close(
        logits, peer(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy(), 1e-8
    )
    running = jax.tree.map(
        lambda old, new: 0.9 * old + 0.1 * new, variables["batch_stats"], changed["batch_stats"]
    )
    for ours, theirs in paired(running, peer):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-6)


def test_ssd_matches_its_peer(torch):
    images = np.random.default_rng(0).standard_normal((1, 300, 300, 3), np.float32)
    model, variables, peer = narrow_pair("ssd300", "float32")
    with jax.default_matmul_precision("highest"):
        found = jax.device_get(jax.jit(model.apply, compiler_options=QUICK)(variables, images))
    expected = peer(torch.tensor(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(default_boxes(), peer.anchors.numpy(), atol=1e-3)
    assert_trees_close(tuple(found), tuple(part.detach().numpy() for part in expected), 1e-4)


@pytest.mark.parametrize(
    ("chain", "epsilon"),
    [
        (inception.Inception4.blocks[-1], 1e-3),
        *((inception.Inception3.blocks[1], e) for e in (1e-3, None)),
    ],
    ids=["merged-and-averaged", "pooled-before-the-norm", "pooled-before-the-bias"],
)
def test_fast_layers_have_the_gradients_of_stock_ones(chain, epsilon):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 7, 6, 4))
    stock = Block(ReferenceLayers(np.float64, train=True), chain, 4, epsilon)
    with jax.enable_x64():
        shapes = jax.eval_shape(stock.init, jax.random.key(0), x)["params"]
    params = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape), shapes)

    def of(block):
        return lambda params, x: (block.apply({"params": params}, x, mutable=True)[0], None)

    assert_same_function(of(stock.clone(layers=FAST)), of(stock), params, x)


def test_first_weights_of_ssd_have_torchvisions_distributions(torch):
    import torchvision

    torch.manual_seed(0)
    peer = torchvision.models.detection.ssd300_vgg16(weights_backbone=None)
    shapes = variable_shapes(build_model(config_of("ssd300"), 91, FAST))
    for ours, theirs in paired(init_variables(shapes, 0, "ssd300")["params"], peer):
        theirs = theirs.detach().numpy()
        quantiles = [np.quantile(w.ravel()[:50_000], [0.01, 0.25, 0.9]) for w in (ours, theirs)]
        np.testing.assert_allclose(*quantiles, atol=0.3 * theirs.std())
