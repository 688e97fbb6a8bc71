"""Choosing a memory plan, what each plan saves, and that none changes a gradient."""

import ctypes
import os
import random
import re
import threading
import types
from unittest.mock import Mock

import flax.linen as nn
import jax
import numpy as np
import pytest
from jaxlib import xla_client

from resnet_jax.config import Config, override
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import allocator
from resnet_jax.gpu.allocator import GIB
from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.models.fast_layers import FastLayers
from resnet_jax.models.fused_resnet import Bottleneck, Stage
from resnet_jax.models.remat import Remat
from resnet_jax.profiling import hlo
from resnet_jax.recipes import load_recipe
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.memory import MemoryEstimate, MemoryPlan, MemoryUse, choose_plan
from tests.compare import assert_trees_close, relative_error
from tests.training.small import small_config


class Compiler:
    """Answers as a compiler might: 1 GiB of state, 1 of gradients, and 1/16 for each image."""

    def __init__(self, gives_up_above=np.inf):
        self.asked, self._most = [], gives_up_above

    def __call__(self, config, plan):
        self.asked.append(plan)
        kept = (1 - plan.remat.blocks / 34) / (1 + plan.remat.offload)
        scratch = 1 + config.batch_size / 16 * kept / plan.microbatches
        return MemoryEstimate(
            GIB, config.batch_size * GIB / 1024, GIB * scratch if scratch < self._most else np.inf
        )


def choose(compiler, limit_gib, **changes):
    config = override(Config(), {key.replace("__", "."): v for key, v in changes.items()})
    return choose_plan(config, "gpu", 1, limit_gib and int(limit_gib * GIB), compiler)


@pytest.mark.parametrize(
    ("name", "limit_gib", "expected", "compilations"),
    [
        ("resnet50", None, "plain", 1),
        ("vgg16", 19, "plain", 1),
        ("vgg16", 12, "2 microbatches", 2),
        ("vgg16", 3.5, "16 microbatches", 3),
        ("resnet50", 15, "the first 9 blocks recomputed", 3),
        ("resnet50", 7, "the first 17 blocks recomputed, their inputs offloaded to the host", 6),
    ],
)
def test_the_cheapest_plan_that_fits_is_taken(name, limit_gib, expected, compilations):
    fit = choose(compiler := Compiler(), limit_gib, model__name=name)
    assert (str(fit.plan), len(compiler.asked)) == (expected, compilations)
    assert compiler.asked[-1] == fit.plan


def test_a_compiler_that_runs_out_of_memory_is_given_the_next_plan():
    assert choose(Compiler(gives_up_above=6), 12, model__name="vgg16").plan == MemoryPlan(4)


def test_the_batch_that_is_named_fits_and_twice_that_does_not():
    rng = random.Random(0)
    for _ in range(100):
        limit, changes = rng.uniform(2.2, 6), {"memory__plan": rng.choice(["auto", "plain"])}
        with pytest.raises(RunError, match=r"^Out of memory") as error:
            choose(Compiler(), limit, batch_size=rng.randint(300, 3000), **changes)
        batch = int(re.search(r"--batch-size (\d+) would fit", str(error.value))[1])
        assert choose(Compiler(), limit, batch_size=batch, **changes).needed_bytes <= limit * GIB
        with pytest.raises(RunError):
            choose(Compiler(), limit, batch_size=2 * batch + 2, **changes)


@pytest.mark.parametrize(("limit_gib", "message"), [(0.5, "state alone"), (1.5, "last plan")])
def test_no_batch_is_named_if_none_fits(limit_gib, message):
    with pytest.raises(RunError, match=f"{message}.*No batch would fit"):
        choose(Compiler(), limit_gib)


@pytest.mark.cpu
def test_recomputed_blocks_need_less_memory_for_the_same_gradients_and_statistics():
    x = np.random.default_rng(0).standard_normal((8, 16, 16, 8)).astype(np.float32)
    stage = Stage(FastLayers(lambda *_: False), Bottleneck, 3, 2, 1, blocks_before=1, name="stage1")
    shapes = jax.eval_shape(stage.init, jax.random.key(0), x)["params"]
    params = jax.tree.map(lambda s: np.random.default_rng(1).normal(size=s.shape), shapes)

    def run(recompute):
        def projected(params, x):
            y, changed = stage.clone(remat=recompute).apply({"params": params}, x, mutable=True)
            return (y * x).sum(), changed["batch_stats"]

        lowered = jax.jit(jax.grad(projected, (0, 1), has_aux=True)).lower(params, x)
        program = compile_program(lowered, data_mesh(1, 1), library_matmuls=True, low_memory=True)
        return program(params, x), program

    (expected, plain), (found, low_memory) = run(Remat()), run(Remat(4, offload=True))
    assert_trees_close(found, expected, 1e-4)
    sizes = [program.memory_analysis().temp_size_in_bytes for program in (plain, low_memory)]
    assert sizes[1] < 0.9 * sizes[0]
    places = {(op.layer, op.phase) for op in hlo.operations(low_memory.as_text()).values()}
    assert ("stage1/block2/conv2", "backward") in places


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("vgg16", MemoryPlan(4)),
        ("resnet50", MemoryPlan(remat=Remat(9))),
        ("resnet50", MemoryPlan(remat=Remat(9, offload=True))),
    ],
    ids=str,
)
def test_a_plan_gives_the_plain_steps_gradients_on_the_card(name, plan):
    """Other algorithms tip a few ReLUs. A wrong part or a lost input is off by far more."""
    config = small_config(model__name=name, model__width=8, data__image_size=64, precision="fp32")
    rng = np.random.default_rng(0)
    batch = rng.integers(0, 256, (8, 64, 64, 3), np.uint8), rng.integers(0, 10, 8, np.int32)

    def gradient(plan):
        step = TrainStep(override(config, {"optimizer.weight_decay": 0}), 10, data_mesh(8, 1))
        step.memory = MemoryUse(plan, 0, None)
        compiled = step.compile(state := step.shard(step.initial_state()))
        after = compiled(state, step.constant_rate(0), step.repeated(batch))
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(step.unshard(after).opt_state)])

    assert relative_error(gradient(plan), gradient(MemoryPlan())) < 0.02


def test_any_tree_may_pass_between_recomputed_blocks():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            y = nn.Dense(3)(x["values"] * x["mask"])
            return {"values": y, "mask": (y > 0).astype(np.int8)}

    class Network(nn.Module):
        recompute: Remat

        @nn.compact
        def __call__(self, x):
            x = {"values": x, "mask": np.ones(3, np.int8)}
            for index in range(3):
                x = self.recompute.run(index, Block(name=f"block{index}"), x)
            return x["values"].sum()

    x = np.arange(6.0).reshape(2, 3)
    variables = jax.jit(Network(Remat(3)).init)(jax.random.key(0), x)
    grads = (jax.jit(jax.grad(Network(Remat(n)).apply))(variables, x) for n in (3, 0))
    assert_trees_close(*grads, 1e-6)


@pytest.fixture
def share_at_start(monkeypatch):
    """The share that JAX would find when it starts, on a card of the given size."""

    def start(card_gib, limit_gib, read=shares):
        def measure(size, device):
            size._obj.value = card_gib * GIB

        driver = types.SimpleNamespace(
            cuInit=lambda _: 0, cuDeviceGet=lambda *_: 0, cuDeviceTotalMem_v2=measure
        )
        seen, mesh = [], data_mesh(1, 1)
        with monkeypatch.context() as patch:
            patch.delenv("JAX_PLATFORMS", raising=False)
            patch.setattr(ctypes, "CDLL", lambda _: driver)
            patch.setattr(allocator, "data_mesh", lambda *_: seen.append(read()) or mesh)
            allocator.limited_mesh(override(Config(), {"memory.limit_gib": limit_gib}))
        return seen[0]

    for name in shares():
        monkeypatch.delenv(name)
    return start


def shares():
    return {name: float(value) for name, value in os.environ.items() if "MEM_FRACTION" in name}


def test_the_allocator_gets_the_limit_as_a_share_of_the_card(share_at_start, monkeypatch):
    ours = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    assert [share_at_start(card, 0)[ours] for card in (8, 32, 80)] == [0.75, 0.875, 0.9]
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    assert share_at_start(80, 12) == {ours: 0.15}
    assert share_at_start(80, 0) == shares() == {"XLA_CLIENT_MEM_FRACTION": 0.5}
    with pytest.raises(InputError, match=r"limit_gib is 100, but the card has 80\.0 GiB"):
        share_at_start(80, 100)


def test_a_limit_is_taken_in_one_piece_whatever_the_user_has_set(share_at_start, monkeypatch):
    def preallocates():
        return xla_client.generate_pjrt_gpu_plugin_options().get("preallocate", True)

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert share_at_start(80, 12, preallocates)
    assert not share_at_start(80, 0, preallocates)
    assert not preallocates()


@pytest.mark.parametrize(("limit_gib", "together"), [(70, True), (16, False)])
def test_programs_compile_side_by_side_only_with_room_to_spare(monkeypatch, limit_gib, together):
    """The step of 512 images at 160 px needs 7.3 GiB. One that fails beside others tries alone."""
    config = override(load_recipe("tiny_fast"), {"memory.limit_gib": limit_gib})
    shapes = {"params": {f"{n}": np.ones((1, 1), "f") for n in range(54)}, "batch_stats": {}}
    monkeypatch.setattr("resnet_jax.training.mesh_step.kept_shapes", lambda *_: shapes)
    step, threads = TrainStep(config, 200, data_mesh(512, 1)), []

    def compile_earlier(*_):
        threads.append(threading.current_thread())
        if threads[-1] != threading.main_thread():
            raise MemoryError

    for name in ("lower", "compile", "compile_evaluation", "unshard", "_with_fixed_inputs"):
        monkeypatch.setattr(TrainStep, name, lambda *_: None)
    monkeypatch.setattr(TrainStep, "_compile", compile_earlier)
    step._unshard = Mock()
    assert 96 in step.compile_run(None, [96])
    assert [thread == threading.main_thread() for thread in threads] == [False] * together + [True]
