import re

import jax
import numpy as np
import optax
import pytest

from resnet_jax.gpu.devices import data_mesh
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.objective import label_rank
from resnet_jax.training.optimizer import Schedule
from resnet_jax.training.state import LossScale
from tests.compare import assert_trees_close, relative_error
from tests.models.torchvision_weights import as_torchvision, load_into, state_of
from tests.training.small import small_config
from tests.training.test_augment import augmenter

CLASSES, RATE = 5, 0.003


class Stepper:
    def __init__(self, config, devices=1):
        self.step = TrainStep(config, CLASSES, data_mesh(config.batch_size, devices))
        self.initial = self.step.initial_state()
        self.compiled = self.step.compile(self.step.shard(self.initial))

    def run(self, batches, state=None):
        step = self.step
        loaded = step.shard(state or self.initial)
        for batch in batches:
            before = loaded
            loaded = self.compiled(loaded, step.constant_rate(RATE), step.repeated(batch))
            assert all(leaf.is_deleted() for leaf in jax.tree.leaves(before.params))
        return jax.device_get((step.unshard(loaded), loaded.latest))

    def change(self, state):
        pairs = zip(*map(jax.tree.leaves, (state.params, self.initial.params)), strict=True)
        return np.concatenate([(new - old).ravel() for new, old in pairs])


def batches_for(config, count):
    rng, size = np.random.default_rng(0), config.data.image_size
    return [
        (
            rng.integers(0, 256, (config.batch_size, size, size, 3), np.uint8),
            rng.integers(0, CLASSES, config.batch_size, np.int32),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"label_smoothing": 0.1},
        {"optimizer__decay_norms_and_biases": True, "model__kernels": "reference"},
        {"optimizer__name": "adamw"},
    ],
    ids=["sgd", "reference-decays-all", "adamw"],
)
def test_steps_match_the_pytorch_peer(torch, changes):
    """The same weights and statistics: so the benchmark's two sides do the same mathematics."""
    from resnet_jax.baselines import torch_model

    config = small_config(
        precision="fp32", data__image_size=40, optimizer__weight_decay=0.5, **changes
    )
    stepper, batches = Stepper(config), batches_for(config, 2)
    state, report = stepper.run(batches)

    model = torch_model.build_model(config.model, CLASSES)
    load_into(model, stepper.initial.params, stepper.initial.batch_stats)
    objective = torch_model.Objective(config, model)
    optimizer = torch_model.build_optimizer(config, model, RATE)
    for images, labels in batches:
        optimizer.zero_grad()
        loss = objective(torch.tensor(images), torch.tensor(labels).long())
        loss.backward()
        optimizer.step()

    assert report.loss == pytest.approx(loss.item(), rel=1e-3)
    initial = as_torchvision(stepper.initial.params, stepper.initial.batch_stats)
    ours, theirs = (
        {name: value - initial[name] for name, value in final.items()}
        for final in (as_torchvision(state.params, state.batch_stats), state_of(model))
    )
    assert_trees_close(ours, theirs, 0.02)


def test_mixup_trains_on_the_soft_target_of_the_mixed_images(torch):
    from resnet_jax.baselines import torch_model

    config = small_config(precision="fp32", data__image_size=40, augment__mixup=2.0)
    stepper, ((images, labels),) = Stepper(config), batches_for(config, 1)
    share = float(augmenter(config.augment)(0).partner_share)
    model = torch_model.build_model(config.model, CLASSES)
    load_into(model, stepper.initial.params, stepper.initial.batch_stats)
    mixed, target = (
        torch.tensor((1 - share) * x + share * np.roll(x, 1, axis=0)).float()
        for x in (images, np.eye(CLASSES)[labels])
    )
    expected = torch_model.Objective(config, model)(mixed, target).item()
    assert stepper.run([(images, labels)])[1].loss == pytest.approx(expected, rel=1e-4)


def test_two_devices_average_what_each_would_do_alone():
    if jax.device_count() < 2:
        pytest.skip("needs a second GPU")
    config = small_config(data__image_size=40, precision="fp32")
    ((images, labels),) = batches_for(config, 1)
    together, _ = Stepper(config, devices=2).run([(images, labels)])
    alone = Stepper(small_config(data__image_size=40, precision="fp32", batch_size=4))
    halves = [alone.run([(images[i : i + 4], labels[i : i + 4])])[0] for i in (0, 4)]
    assert_trees_close(together, jax.tree.map(lambda a, b: (a + b) / 2, *halves), 1e-4)


def test_fp16_skips_a_step_that_overflows_and_unscales_one_that_does_not():
    config = small_config(precision="fp16", data__image_size=40)
    half, batches = Stepper(config), batches_for(config, 1)

    state, report = half.run(
        batches, half.initial._replace(loss_scale=LossScale(np.float32(2**40)))
    )
    assert np.isfinite(report.loss)
    assert (state.step, state.loss_scale) == (1, (2**39, 0))
    jax.tree.map(np.testing.assert_array_equal, state[:3], half.initial[:3])

    due = LossScale(np.float32(256), np.int32(1999))
    state, _ = half.run(batches, half.initial._replace(loss_scale=due))
    assert state.loss_scale == (512, 0)
    full = Stepper(small_config(precision="fp32", data__image_size=40))
    assert relative_error(half.change(state), full.change(full.run(batches)[0])) < 0.3


@pytest.mark.parametrize(
    ("precision", "operands", "passes"),
    [("fp32", "f32", "HIGHEST"), ("tf32", "f32", "DEFAULT"), ("bf16", "bf16", "DEFAULT")],
)
def test_precision_reaches_every_convolution(precision, operands, passes):
    """With float32 operands, DEFAULT is what lets a card use TF32. It is never inherited."""
    step = TrainStep(small_config(precision=precision), CLASSES, data_mesh(8))
    with jax.default_matmul_precision("high"):
        program = step.lower(step.shard(step.initial_state())).as_text()
    convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) > 40
    for line in convolutions:
        assert (re.findall(r"precision (\w+)", line) or ["DEFAULT"] * 2) == [passes] * 2
        assert re.findall(r"x([a-z]+\d+)>", line)[:2] == [operands] * 2


@pytest.mark.gpu
def test_the_fast_path_in_a_cuda_graph_matches_the_reference():
    shared = {"model__name": "resnet50", "model__width": 16, "data__image_size": 64}
    changes = []
    for kernels in ("xla", "reference"):
        config = small_config(model__kernels=kernels, precision="fp32", batch_size=32, **shared)
        stepper = Stepper(config)
        assert stepper.step.plan.launch_bound
        changes.append(stepper.change(stepper.run(batches_for(config, 1))[0]))
    assert relative_error(*changes) < 0.05


@pytest.mark.parametrize(("epochs", "warmup_steps"), [(90, 50), (10, 20), (1, 2)])
def test_schedule_matches_optax_and_shortens_its_warmup(epochs, warmup_steps):
    schedule = Schedule.of(small_config(epochs=epochs, optimizer__lr=0.4), steps_per_epoch=10)
    expected = optax.warmup_cosine_decay_schedule(
        0.4 / (warmup_steps + 1), 0.4, warmup_steps, 10 * epochs
    )
    steps = np.arange(10 * epochs)
    np.testing.assert_allclose(schedule(steps), expected(steps), atol=1e-6)


def test_a_run_of_one_step_has_the_full_rate():
    assert Schedule.of(small_config(epochs=1), 1)(0) == pytest.approx(0.02)


def test_label_rank_matches_a_stable_sort_and_never_rewards_nan():
    rng = np.random.default_rng(0)
    logits, labels = rng.integers(0, 4, (200, 9)).astype(np.float32), rng.integers(0, 9, 200)
    order = np.argsort(-logits, axis=1, kind="stable")
    np.testing.assert_array_equal(
        label_rank(logits, labels), np.argmax(order == labels[:, None], 1)
    )
    assert (label_rank(logits * np.nan, labels) >= 5).all()
