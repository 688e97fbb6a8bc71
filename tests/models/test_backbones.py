"""The networks that are timm's, against timm's own."""

import dataclasses
import json
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

from resnet_jax.config import Config, ModelConfig, check, override
from resnet_jax.errors import InputError
from resnet_jax.gpu.devices import HopperCard
from resnet_jax.models import convnext, resnet
from resnet_jax.models.cpu_layers import plain_conv
from resnet_jax.models.kernel_plan import plan_kernels
from resnet_jax.models.registry import (
    build_model,
    count_blocks,
    initial_variables,
    variable_shapes,
)
from resnet_jax.models.remat import Remat
from resnet_jax.networks import FROM_TIMM
from resnet_jax.recipes import load_recipe
from resnet_jax.training import finetune
from resnet_jax.training.trained import load_pretrained
from resnet_jax.weights import names
from resnet_jax.weights.file import write_weights
from resnet_jax.weights.pretrained import Architecture
from tests.compare import assert_trees_close

IMAGES = np.random.default_rng(0).standard_normal((3, 37, 42, 3), np.float32)


@pytest.fixture
def timm(torch):
    torch.manual_seed(0)
    return pytest.importorskip("timm")


@pytest.fixture
def shallow(monkeypatch, timm):
    """A block a stage, in both libraries."""
    for table in (resnet.ARCHITECTURES, convnext.ARCHITECTURES):
        for name, (first, depths) in table.items():
            if name in ("resnet18", "resnet50", "convnext_atto", "convnext_tiny"):
                monkeypatch.setitem(table, name, (first, (1,) * len(depths)))
    create = timm.create_model

    def create_shallow(name, **options):
        return create(name, **{"depths" if "conv" in name else "layers": (1,) * 4}, **options)

    monkeypatch.setattr(timm, "create_model", create_shallow)


def as_if_trained(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or "layer_scale" in name):
            tensor.uniform_(*((-0.3, 0.3) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    return model


def test_each_name_is_recognised_from_timms_shapes(timm, torch):
    assert {*resnet.VARIANTS, *convnext.ARCHITECTURES} == set(FROM_TIMM)
    for name in FROM_TIMM:
        with (  # drawing weights takes seconds, even where they have no values
            torch.device("meta"),
            mock.patch("timm.models.convnext.named_apply"),
            mock.patch("timm.models.resnet.ResNet.init_weights"),
            mock.patch.multiple(
                torch.nn.init, kaiming_uniform_=mock.DEFAULT, uniform_=mock.DEFAULT
            ),
        ):
            state = timm.create_model(name, num_classes=3).state_dict()
        tensors = {key: np.broadcast_to(0, tensor.shape) for key, tensor in state.items()}
        assert names.recognise(tensors) == (Architecture(name), 3)
        blocks = sum(key.endswith(("conv2.weight", "conv_dw.weight")) for key in state)
        assert count_blocks(name) - blocks == (4 if "conv" in name else 1)


@pytest.mark.parametrize(
    ("name", "width", "platform", "kernels"),
    [
        ("resnet18d", 4, "cpu", "xla"),
        ("wide_resnet50_2", 2, "gpu", "xla"),
        ("resnext50d_32x4d", 16, "cpu", "reference"),
        ("convnext_atto", 8, "cpu", "reference"),
    ],
)
def test_the_weights_and_the_logits_are_timms(
    shallow, timm, torch, tmp_path, name, width, platform, kernels
):
    import safetensors.torch

    from resnet_jax.baselines import torch_model

    config = Config(model=ModelConfig(name, width=width, kernels="xla"), batch_size=3)
    peer = torch_model.build_model(config.model, 3)
    first = {key: tensor.numpy().copy() for key, tensor in peer.state_dict().items()}
    labels = {"label_names": ["cat", "dog", "fox"]}
    timm.models._hub.save_for_hf(as_if_trained(peer), tmp_path, labels, safe_serialization=True)
    trained = load_pretrained(str(tmp_path))
    assert (trained.architecture, trained.classes[2]) == (Architecture(name, width=width), "fox")
    write_weights(trained, tmp_path / "out.safetensors")
    peer.load_state_dict(safetensors.torch.load_file(tmp_path / "out.safetensors"), strict=True)

    ours = initial_variables(config, 3, variable_shapes(trained.model()))
    for key, value in names.to_tensors(ours, trained.architecture).items():
        if first[key].std() == 0:
            np.testing.assert_array_equal(value, first[key], key)
        elif value.size > 200:
            assert value.std() == pytest.approx(first[key].std(), rel=0.25), key

    plan = plan_kernels(config, platform, 1)
    assert plan.name == kernels
    images = torch.tensor(IMAGES).permute(0, 3, 1, 2)
    training = build_model(config, 3, plan.layers(np.float32), Remat(3))
    train = jax.jit(partial(training.apply, mutable="batch_stats"))
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(trained.model().apply)(trained.variables, IMAGES)
        assert_trees_close(logits, peer.eval()(images).detach().numpy(), 1e-5)
        if kernels == "xla":
            logits, _ = train(trained.variables, IMAGES)
            assert_trees_close(logits, peer.train()(images).detach().numpy(), 1e-4)
        else:
            equations = train.trace(trained.variables, IMAGES).jaxpr.eqns
            assert sum(e.primitive.name == "custom_vjp_call" for e in equations) == 3  # recomputed


@pytest.mark.parametrize(("size", "groups", "stride"), [(3, 2, 2), (7, 6, 1)])
def test_a_cpus_loop_over_groups_is_xlas_convolution(size, groups, stride):
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(s, "f") for s in ((2, 5, 8, 6), (size, size, 6 // groups, 6)))
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}

    def results(conv, *operands):
        def run(x, kernel):
            return conv(x, kernel, (stride,) * 2, [(size // 2,) * 2] * 2, **options)

        y, pull = jax.vjp(run, *operands)
        return y, pull(y)

    forms = (partial(plain_conv, train=True), jax.lax.conv_general_dilated)
    with jax.default_matmul_precision("highest"):
        assert_trees_close(*(jax.jit(partial(results, f))(x, kernel) for f in forms), 1e-5)


def test_torchvisions_convnext_gives_its_logits(shallow, timm, torch, tmp_path):
    import safetensors.torch
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    stages = [CNBlockConfig(12 << n, 24 << n if n < 3 else None, 1) for n in range(4)]
    peer = as_if_trained(ConvNeXt(stages, num_classes=3)).eval()
    safetensors.torch.save_file(peer.state_dict(), path := tmp_path / "model.safetensors")
    trained, images = load_pretrained(str(path)), torch.tensor(IMAGES).permute(0, 3, 1, 2)
    assert trained.architecture == Architecture("convnext_tiny", width=8)
    tensors = names.to_tensors(trained.variables, trained.architecture)
    timms = timm.create_model("convnext_tiny", dims=(12, 24, 48, 96), num_classes=3)
    timms.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    torch.testing.assert_close(timms(images), peer(images))


_NARROW = {"channels": (2, 4, 8, 16), "stem_width": 1}


@pytest.mark.parametrize(
    ("name", "options", "stated", "refusal"),
    [
        ("resnet50c", _NARROW, None, "Missing: layer1.0.downsample.2"),
        ("convnextv2_atto", {"dims": (5, 10, 20, 40)}, None, "Missing: stages.0.blocks.0.gamma"),
        ("convnext_tiny_hnf", {"dims": (5, 10, 20, 40)}, None, "Extra: norm_pre"),
        ("resnetaa50d", _NARROW, {}, "is a resnetaa50d"),  # its tensors are those of resnet50d
        ("convnext_atto", {"dims": (5, 10, 20, 40)}, {"norm_eps": 1e-5}, "with norm_eps=1e-05"),
        ("convnext_atto", {"dims": (5, 10, 20, 40)}, {"act_layer": "relu"}, "with act_layer=relu"),
    ],
)
def test_a_look_alike_is_refused(shallow, timm, tmp_path, name, options, stated, refusal):
    import safetensors.torch

    state = timm.create_model(name, num_classes=3, **options).state_dict()
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    if stated is not None:
        config = {"architecture": name, "pretrained_cfg": {}, "model_args": stated}
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=refusal):
        load_pretrained(str(tmp_path))


@pytest.mark.parametrize("name", FROM_TIMM)
def test_no_variant_reaches_the_hopper_kernels(name):
    config, card = override(Config(), {"model.name": name}), HopperCard("NVIDIA H200", 132)
    expected = "reference" if "next" in name else "xla"
    assert plan_kernels(config, "gpu", 1, card).name == expected
    with pytest.raises(InputError, match="is for the plain ResNets"):
        plan_kernels(override(config, {"model.kernels": "hopper"}), "gpu", 1, card)


def test_a_width_must_give_each_group_whole_channels():
    with pytest.raises(InputError, match="multiple of 16 for resnext50_32x4d"):
        check(Config(model=ModelConfig("resnext50_32x4d", width=8)))


@pytest.mark.parametrize(("lr", "warned"), [(1e-3, True), (2e-4, False)])
def test_a_rate_that_ruins_a_trained_convnext_is_named(caplog, monkeypatch, narrow, lr, warned):
    trained = dataclasses.replace(narrow, architecture=Architecture("convnext_atto"))
    monkeypatch.setattr(finetune, "load_pretrained", lambda *_, **__: trained)
    finetune.find_weights(override(load_recipe("finetune"), {"optimizer.lr": lr}), None)
    assert ("--lr 0.0002" in caplog.text) == warned
