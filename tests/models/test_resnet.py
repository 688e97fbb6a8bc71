import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from resnet_jax.config import Config, ModelConfig, override
from resnet_jax.models import resnet
from resnet_jax.models.cpu_layers import CpuLayers
from resnet_jax.models.fast_layers import FastLayers
from resnet_jax.models.initializers import init_variables
from resnet_jax.models.kernel_plan import plan_kernels
from resnet_jax.models.layers import ReferenceLayers
from resnet_jax.models.registry import build_model, for_platform, inference_model, variable_shapes
from tests.compare import assert_trees_close
from tests.models.torchvision_weights import as_torchvision, load_into, state_of

FOLDED = FastLayers(lambda rows, channels: True)


def model_of(name, classes, layers=FOLDED, **settings):
    return build_model(Config(model=ModelConfig(name, **settings)), classes, layers)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
    ],
)
def test_parameter_count(name, published):
    shapes = variable_shapes(model_of(name, 1000))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == published


def test_initial_weights_have_torchvisions_distributions(torch):
    import torchvision

    torch.manual_seed(0)
    theirs = state_of(torchvision.models.resnet50())
    ours = as_torchvision(*init_variables(variable_shapes(model_of("resnet50", 1000)), 0).values())
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        quantiles = [np.quantile(w, [0.05, 0.25, 0.5, 0.75, 0.95]) for w in (ours[name], expected)]
        np.testing.assert_allclose(*quantiles, atol=0.2 * expected.std(), err_msg=name)


@pytest.mark.parametrize(
    ("layers", "name", "settings"),
    [
        (FOLDED, "resnet50", {}),
        (ReferenceLayers(np.float64, train=True), "resnet50", {}),
        (FOLDED, "resnet18", {"stem": "small", "width": 8}),
        (CpuLayers(FOLDED.folds), "resnet18", {"width": 16}),
    ],
    ids=["fast", "reference", "small-stem", "cpu"],
)
def test_logits_gradients_and_statistics_match_torchvision(torch, layers, name, settings):
    from resnet_jax.baselines import torch_model

    rng = np.random.default_rng(0)
    images, labels = rng.standard_normal((3, 45, 40, 3)), np.array([1, 4, 2])
    model = model_of(name, 5, layers, **settings)
    model = model.clone(dtype=np.float64) if isinstance(layers, FastLayers) else model
    with jax.enable_x64():
        variables = jax.tree.map(
            lambda v: v + 0.2 * rng.standard_normal(v.shape) if v.ndim == 1 else np.float64(v),
            init_variables(variable_shapes(model), 0),
        )

        def loss(params):
            logits, new = model.apply(variables | {"params": params}, images, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean(), (logits, new["batch_stats"])

        grads, (logits, moments) = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    peer = torch_model.build_model(ModelConfig(name, **settings), 5).double()
    load_into(peer, *variables.values())
    expected = peer(torch.tensor(images).permute(0, 3, 1, 2))
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels)).backward()

    assert_trees_close(logits, expected.detach().numpy(), 1e-8)
    expected_grads = {name: p.grad.numpy() for name, p in peer.named_parameters()}
    assert_trees_close(as_torchvision(grads), expected_grads, 1e-6)
    running = jax.tree.map(
        lambda old, new: 0.9 * old + 0.1 * np.asarray(new), variables["batch_stats"], moments
    )
    expected_running = {name: v for name, v in state_of(peer).items() if "running" in name}
    assert_trees_close(as_torchvision(running), expected_running, 1e-6)


@pytest.mark.parametrize(
    ("changes", "platform", "devices", "expected"),
    [
        ({}, "gpu", 1, "xla (fold in 13 of 16 blocks, flat buffers)"),
        ({}, "gpu", 8, "xla (fold in 7 of 16 blocks, flat buffers, one CUDA graph)"),
        ({"batch_size": 32, "data.image_size": 64}, "gpu", 1, "fold in 0 of 16 blocks"),
        ({"batch_size": 32, "data.image_size": 64}, "cpu", 1, "in 3 of 16 blocks, flat buffers)"),
        ({"batch_size": 2, "model.kernels": "xla"}, "gpu", 1, "fold in 16 of 16"),
        ({"model.kernels": "reference"}, "gpu", 1, "reference (stock Flax layers)"),
    ],
)
def test_auto_picks_by_device_and_shape(changes, platform, devices, expected):
    assert expected in str(plan_kernels(override(Config(), changes), platform, devices))


@pytest.mark.parametrize(("stem", "size"), [("imagenet", 45), ("imagenet", 66), ("small", 9)])
def test_the_plan_knows_the_shapes_that_the_model_meets(stem, size):
    changes = {"model.stem": stem, "data.image_size": size, "model.kernels": "xla", "batch_size": 3}
    config, met = override(Config(), changes), set()
    model = build_model(config, 2, FastLayers(lambda *shape: met.add(shape)))
    jax.eval_shape(model.init, jax.random.key(0), np.zeros((3, size, size, 3)))
    assert met == plan_kernels(config, "gpu", 1).folded_shapes


def test_only_a_cpu_evaluates_its_smallest_maps_in_another_form():
    plain = inference_model(Config(model=ModelConfig("resnet18", width=8)), 3)
    assert for_platform(plain, "gpu") is plain
    variables = init_variables(variable_shapes(plain), 0)
    images = np.random.default_rng(0).standard_normal((2, 64, 40, 3), np.float32)
    lowered = jax.jit(for_platform(plain, "cpu").apply).lower(variables, images)
    assert lowered.as_text().count("stablehlo.convolution") == 20 - 4  # the last stage's 3x3s
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(for_platform(plain, "cpu").apply)(variables, images)
        assert_trees_close(logits, jax.jit(plain.apply)(variables, images), 1e-5)


def test_the_plain_resnet_can_be_copied_out_and_has_the_fused_ones_variables(tmp_path):
    source = Path(resnet.__file__).read_text()
    assert "resnet_jax" not in source
    (tmp_path / "copy.py").write_text(source)
    copied = runpy.run_path(str(tmp_path / "copy.py"))
    net = copied["ResNet"](*copied["ARCHITECTURES"]["resnet50"], num_classes=1000)
    images = jax.ShapeDtypeStruct((2, 64, 64, 3), np.float32)
    logits, variables = jax.eval_shape(
        lambda x: net.init_with_output(jax.random.key(0), x, train=True), images
    )
    assert logits.shape == (2, 1000)
    assert variables == variable_shapes(model_of("resnet50", 1000))
