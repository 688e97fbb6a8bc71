"""A user's own model, optimizer and loss, against a plain optax loop."""

import dataclasses
import json
import shutil
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import resnet_jax
from resnet_jax.config import ModelConfig, OptimizerConfig, check, override
from resnet_jax.errors import InputError, Interrupted
from resnet_jax.gpu.devices import data_mesh, put
from resnet_jax.models.registry import inference_model
from resnet_jax.models.remat import Remat
from resnet_jax.recipes import load_recipe
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.memory import MemoryPlan
from resnet_jax.training.objective import normalize_images
from resnet_jax.training.optimizer import Hyperparameters
from resnet_jax.training.preemption_sync import PreemptionSync
from resnet_jax.weights import names
from resnet_jax.weights.pretrained import Architecture
from tests.compare import assert_trees_close
from tests.datasets import write
from tests.training.small import assert_same_run, small_config
from tests.training.test_step import CLASSES, batches_for

SCHEDULE = optax.cosine_decay_schedule(0.02, 12)


class Block(nn.Module):
    norm: bool
    dropout: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(6, (3, 3), 2, use_bias=False, kernel_init=nn.initializers.normal(0.2))(x)
        x = nn.BatchNorm(not train, momentum=0.7)(x) if self.norm else x
        return nn.Dropout(self.dropout, deterministic=not train)(nn.tanh(x))


class Net(nn.Module):
    classes: int
    dtype: Any = jnp.float32
    norm: bool = True
    dropout: float = 0.0

    @nn.compact
    def __call__(self, images, train):
        calls = self.variable("counters", "calls", jnp.zeros, (), jnp.int32)
        if train and not self.is_initializing():
            calls.value += 1
        x = Block(self.norm, self.dropout, name="stem")(images, train)
        x = Block(self.norm, self.dropout)(x, train).mean(axis=(1, 2))
        self.sow("losses", "size", (x**2).mean())
        gain = self.param("gain", nn.initializers.constant(1.5), ())
        return gain * nn.Dense(self.classes, dtype=self.dtype, name="head")(x)


class NnxNet(nnx.Module):
    def __init__(self, classes, rngs):
        self.conv, self.norm = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, images, train):
        x = self.norm(self.conv(images), use_running_average=not train)
        return self.head(self.drop(nnx.relu(x), deterministic=not train).mean(axis=(1, 2)))


def squared(logits, targets):
    return optax.squared_error(logits, targets).sum(axis=-1)


def adagrad(schedule):
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(schedule))


def kernels(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def hidden_only(params):
    axes = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    return jax.tree.map_with_path(
        lambda path, p: axes if p.ndim == 4 and path[0].key == "Block_0" else None, params
    )


def config_with(model=Net, optimizer=None, loss=None, **changes):
    config = small_config(precision="fp32", optimizer__warmup_epochs=0, **changes)
    optimizer = dataclasses.replace(config.optimizer, build=optimizer)
    model = ModelConfig(build=model) if model else config.model
    check(config := dataclasses.replace(config, model=model, optimizer=optimizer, loss=loss))
    return config


def trained(config, devices=1, steps=4):
    step = TrainStep(config, CLASSES, data_mesh(config.batch_size, devices))
    state = step.shard(initial := step.initial_state())
    train_step, hyper = step.compile(state), put(Hyperparameters.of(config, 4), step.replicated)
    for batch in batches_for(config, steps):
        state = train_step(state, hyper, step.repeated(batch))
    return initial, jax.device_get(step.unshard(state))


def plain_loop(config, initial, optimizer, loss=optax.softmax_cross_entropy):
    params, stats, history = initial.params, dict(initial.batch_stats), []
    counters, opt_state = jax.device_put(stats.pop("@counters")), optimizer.init(params)

    @jax.jit
    def train_step(params, stats, opt_state, images, labels):
        def mean_loss(params):
            given = {"params": params, "batch_stats": stats, "counters": counters}
            logits, changed = Net(CLASSES).apply(given, images, train=True, mutable=True)
            return loss(logits, jax.nn.one_hot(labels, CLASSES)).mean(), changed["batch_stats"]

        grads, stats = jax.grad(mean_loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), stats, opt_state

    for images, labels in batches_for(config, 4):
        with jax.default_matmul_precision("highest"):
            images = normalize_images(images)
            params, stats, opt_state = train_step(params, stats, opt_state, images, labels)
        history.append(params)
    return history, stats


def moved(params, initial):
    return jax.tree.map(np.subtract, params, initial.params)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        ({"optimizer": adagrad, "loss": squared}, adagrad(SCHEDULE)),
        ({"optimizer": optax.lamb}, optax.lamb(SCHEDULE)),
        ({"optimizer": optax.contrib.muon}, optax.contrib.muon(SCHEDULE)),
        ({"optimizer__name": "lamb"}, optax.lamb(SCHEDULE, weight_decay=0.1, mask=kernels)),
        ({"optimizer__name": "lars"}, optax.lars(SCHEDULE, 0.1, kernels, trust_ratio_mask=kernels)),
        ({"optimizer__name": "lion"}, optax.lion(SCHEDULE, weight_decay=0.1, mask=kernels)),
        (
            {"optimizer__name": "muon", "optimizer__clip_norm": 0.1},
            optax.chain(
                optax.clip_by_global_norm(0.1),
                optax.contrib.muon(
                    SCHEDULE,
                    beta=0.9,
                    weight_decay=0.1,
                    muon_weight_dimension_numbers=hidden_only,
                    consistent_rms=0.2,
                ),
            ),
        ),
    ],
    ids=["own-adagrad", "own-lamb", "own-muon", "lamb", "lars", "lion", "muon"],
)
def test_steps_match_a_plain_optax_loop(ours, plain):
    config = config_with(optimizer__weight_decay=0.1, optimizer__ema=0.6, **ours)
    initial, state = trained(config)
    history, stats = plain_loop(
        config, initial, plain, ours.get("loss", optax.softmax_cross_entropy)
    )
    assert initial.params["gain"] == 1.5
    assert_trees_close(moved(state.params, initial), moved(history[-1], initial), 2e-3)
    assert state.batch_stats.pop("@counters") == {"calls": 4}
    assert_trees_close(state.batch_stats, stats, 1e-4)
    shares = 0.6 ** np.arange(4)[::-1]
    average = jax.tree.map(lambda *each: np.average(each, 0, shares), *history)
    assert_trees_close(moved(state.ema["params"], initial), moved(average, initial), 5e-3)


def test_the_schedule_follows_the_run_under_an_optimizer_that_accumulates():
    def build(schedule):
        return optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(schedule), 2)

    inner = trained(config_with(optimizer=build))[1].opt_state.inner_opt_state
    assert inner.count == 2
    assert inner.hyperparams["learning_rate"] == pytest.approx(SCHEDULE(3))


def test_a_schedule_free_optimizer_is_validated_at_its_own_average(caplog):
    _, state = trained(config_with(optimizer=lambda _: optax.contrib.schedule_free_sgd(0.5)))
    expected = optax.contrib.schedule_free_eval_params(state.opt_state, state.params)
    assert_trees_close(state.ema["params"], expected, 1e-6)
    assert not np.allclose(expected["head"]["bias"], state.params["head"]["bias"], rtol=1e-3)
    assert "ignores its schedule" in caplog.text


def test_each_recipe_imports_the_modules_beside_it(tmp_path):
    recipe = "import beside\nfrom resnet_jax.config import Config\n"
    recipe += "get_config = lambda: Config(epochs=beside.EPOCHS)"
    for epochs in (3, 4, 3):
        write(tmp_path / f"{epochs}/beside.py", f"EPOCHS = {epochs}")
        assert load_recipe(write(tmp_path / f"{epochs}/recipe.py", recipe)).epochs == epochs


def test_the_numbered_layers_of_nnx_are_exported():
    class Listed(nnx.Module):
        def __init__(self, classes, rngs):
            self.body = nnx.Sequential(nnx.Linear(3, classes, rngs=rngs))

        def __call__(self, images, train):
            return self.body(images.mean(axis=(1, 2)))

    model = inference_model(config_with(lambda n, dtype: nnx.bridge.to_linen(Listed, n)), 2)
    variables, architecture = model.init(jax.random.key(0)), Architecture("custom")
    tensors = names.to_tensors(variables, architecture)
    assert "params/body/layers/0/kernel" in tensors
    assert_trees_close(names.from_tensors(tensors, architecture, model, ""), variables, 0)


def test_our_resnet_keeps_its_fused_layers_under_an_optimizer_that_goes_by_layer():
    fused, stock = (
        config_with(None, optax.lamb, squared, model__kernels=kernels, data__image_size=40)
        for kernels in ("xla", "reference")
    )
    plan = TrainStep(fused, CLASSES, data_mesh(8, 1)).plan
    assert (plan.name, plan.flat) == ("xla", False)
    (initial, ours), (_, expected) = trained(fused, steps=1), trained(stock, steps=1)
    assert_trees_close(moved(ours.params, initial), moved(expected.params, initial), 0.05)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": adagrad},
        {"optimizer__name": "lion", "variables": "parameter_server", "optimizer__ema": 0.5},
    ],
)
def test_two_devices_give_what_one_does(changes):
    config = config_with(lambda classes, dtype: Net(classes, norm=False), **changes)
    (_, one), (_, two) = trained(config), trained(config, devices=2)
    assert_trees_close((two.params, two.ema), (one.params, one.ema), 1e-4)


@pytest.mark.parametrize(
    "model",
    [lambda n, dtype: Net(n, dropout=0.3), lambda n, dtype: nnx.bridge.to_linen(NnxNet, n)],
    ids=["linen", "nnx"],
)
def test_recomputing_changes_nothing_not_even_dropout(model):
    (_, plain), (_, lean) = (
        trained(config_with(model, memory__plan=plan)) for plan in ("plain", "recompute")
    )
    assert_trees_close(lean.variables, plain.variables, 1e-5)
    step = TrainStep(config_with(model), CLASSES, data_mesh(8, 1))
    state = step.shard(step.initial_state())
    barriers = [
        step.lower(state, MemoryPlan(remat=Remat(n))).as_text().count("optimization_barrier")
        for n in (0, 1)
    ]
    assert barriers[0] < barriers[1]


def noisy_lion(schedule):
    """Its state has a random key, bfloat16 and an infinity, and it takes the loss."""
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=100)
    lion = optax.lion(schedule, mu_dtype=jnp.bfloat16)
    return optax.chain(optax.add_noise(0.01, 0.5, key=0), lion, plateau)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "parts",
    [
        {"optimizer": adagrad, "optimizer__ema": 0.9},
        {"optimizer__name": "lamb"},
        {"optimizer__name": "muon"},
        {"optimizer": noisy_lion, "model": lambda n, dtype: nnx.bridge.to_linen(NnxNet, n)},
    ],
    ids=["adagrad", "lamb", "muon", "nnx"],
)
def test_a_run_resumes_bit_for_bit(parts, small_set, tmp_path, monkeypatch):
    parts = {"model": lambda n, dtype: Net(n, dropout=0.3), "data__workers": 1} | parts
    config, seen = config_with(data__path=str(small_set), epochs=2, **parts), []
    config = dataclasses.replace(config, on_metrics=lambda *given: seen.append(given))
    whole, broken = (override(config, {"workdir": str(tmp_path / name)}) for name in "ab")
    result = resnet_jax.train(whole)
    assert [(step, row["val_loss"]) for step, row in seen] == [
        (row.step, row.val_loss) for row in result.history
    ]
    votes = iter([False] * 3 + [True])
    with monkeypatch.context() as patch:
        patch.setattr(PreemptionSync, "vote", lambda *_, **__: (next(votes), False))
        with pytest.raises(Interrupted, match="Saved at step 3"):
            resnet_jax.train(broken)
    resnet_jax.train(broken)
    assert_same_run(config, tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": lambda n, dtype: Net(n + 1)}, r"gives \[7, 4\] for images \[7, 16, 16, 3\]"),
        ({"model": lambda n, dtype: nn.Dense(n)}, "model.build fails.*'train'"),
        ({"model": lambda n, dtype: NnxNet(n, nnx.Rngs(0))}, "to_linen"),
        ({"model": lambda: None}, "model.build fails: TypeError"),
        ({"loss": lambda logits, targets: squared(logits, targets).mean()}, r"the shape \[\]"),
        ({"loss": lambda logits, targets: logits @ targets}, r"test_custom_parts\.py, line \d+"),
        ({"optimizer": lambda schedule: optax.adam}, "must give an optax.GradientTransformation"),
        ({"optimizer": lambda _: optax.stateless(lambda g, p: g["head"])}, "updates of other"),
        ({"optimizer": optax.lamb, "variables": "parameter_server"}, "only a shard"),
        ({"optimizer__name": "lars", "variables": "parameter_server"}, "only a shard"),
    ],
)
def test_a_faulty_part_is_named_before_anything_is_written(parts, message, small_set, tmp_path):
    with pytest.raises(InputError, match=message):
        resnet_jax.train(
            config_with(data__path=str(small_set), workdir=str(tmp_path / "w"), **parts)
        )
    assert not (tmp_path / "w").exists()


@pytest.fixture(scope="module")
def example(small_set, tmp_path_factory):
    """The shipped recipe, in bfloat16 and with a weight average, on the small set."""
    folder = tmp_path_factory.mktemp("example")
    changes = {"data.path": str(small_set), "workdir": str(folder), "epochs": 1, "batch_size": 8}
    changes |= {"data.image_size": 16, "data.workers": 1, "optimizer.ema": 0.5, "precision": "bf16"}
    config = override(load_recipe("custom"), changes)
    return config, resnet_jax.train(config)


def test_its_weights_are_used_with_its_recipe_and_never_without(cli, example, small_set):
    config, result = example
    status, _, said = cli("predict", config.workdir, small_set / "val")
    assert (status, "--config RECIPE" in said) == (2, True)
    assert cli("export", config.workdir, "net.safetensors", "--config", "custom")[0] == 0
    scores = [
        json.loads(cli("evaluate", weights, "--config", "custom", "--data", small_set, "--json")[1])
        for weights in (config.workdir, "net.safetensors")
    ]
    assert scores[0] == scores[1]
    assert scores[0]["loss"] == pytest.approx(result.best.val_loss, rel=0.01)
    assert cli("predict", "net.safetensors", small_set / "val", "--config", "custom")[0] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": ModelConfig(build=Net)}, r"params/block1/.* there, and missing here"),
        (
            {"optimizer": OptimizerConfig(build=optax.sgd, lr=0.005, ema=0.5)},
            "optimizer/.* missing",
        ),
        ({"model": ModelConfig("resnet18")}, "model.name: custom -> resnet18"),
    ],
)
def test_a_changed_tree_is_refused_on_resume(example, change, message, tmp_path):
    config = override(example[0], {"workdir": str(tmp_path / "run"), "epochs": 2})
    shutil.copytree(example[0].workdir, config.workdir)
    with pytest.raises(InputError, match=message):
        resnet_jax.train(dataclasses.replace(config, **change), accept_changes=True)
    with pytest.raises(InputError, match="loss: custom -> None"):
        resnet_jax.train(dataclasses.replace(config, loss=None))
