"""The networks without BatchNorm through the train step, which no split of a batch may change."""

import functools
import json
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import resnet_jax
from resnet_jax.baselines.workload import Workload
from resnet_jax.config import override
from resnet_jax.errors import InputError
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.models.convnet import dropout
from resnet_jax.models.ssd import Detections, default_boxes
from resnet_jax.timing import Method
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.tasks import Detection
from tests.compare import assert_trees_close
from tests.training.small import small_config, weights_of

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True, scope="module")
def _quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def alexnet(**changes):
    return small_config(
        model__name="alexnet", data__image_size=63, optimizer__weight_decay=0.01, **changes
    )


def after_two_steps(config, devices):
    """The step, its sharded state, and what the steps have added to the state."""
    step = TrainStep(config, 3, data_mesh(config.batch_size, devices))
    compiled = step.compile(loaded := step.shard(before := step.initial_state()))
    batch = step.repeated(Workload(config, 3, Method()).synthetic_batch())
    for _ in range(2):
        loaded = compiled(loaded, step.constant_rate(0.5), batch)
    return step, loaded, jax.tree.map(np.subtract, jax.device_get(step.unshard(loaded)), before)


@pytest.fixture(scope="module")
def stock():
    """Stock layers, on one device, with the batch whole."""
    return after_two_steps(alexnet(model__kernels="reference", batch_size=64), 1)


def test_a_parameter_server_holds_half_on_each_of_two_devices_and_learns_the_same(stock):
    _, loaded, change = after_two_steps(alexnet(variables="parameter_server", batch_size=64), 2)
    assert_trees_close(change, stock[2], 1e-3)
    held = sum(leaf.addressable_shards[1].data.size for leaf in jax.tree.leaves(loaded[:3]))
    aligned = (x.size + -x.size % 64 * (x.ndim == 1) for x in jax.tree.leaves(change[:3]))
    assert held == pytest.approx(sum(aligned) / 2, abs=4)


def test_under_a_limit_a_step_takes_micro_batches_and_learns_the_same(stock):
    limit = 0.95 * stock[0].memory.needed_bytes
    config = alexnet(model__kernels="reference", batch_size=64, memory__limit_gib=limit / 2**30)
    step, _, change = after_two_steps(config, 1)
    assert step.memory.plan.microbatches > 1
    assert step.memory.needed_bytes <= limit
    assert_trees_close(change, stock[2], 1e-3)


def test_dropout_keeps_the_mean_and_differs_between_rows_and_layers():
    keys, ones = jax.random.split(jax.random.key(0), 2), np.ones((2, 20_000), np.float32)
    first, second = (np.array(dropout(ones, 0.2, keys, layer)) for layer in (0, 1))
    assert set(first.flat) == {0, 1.25}
    assert first.mean() == pytest.approx(1, abs=0.02)
    for other in (first[1], second[0]):
        assert np.mean(first[0] == other) == pytest.approx(0.8**2 + 0.2**2, abs=0.02)


def test_a_run_continues_with_other_variables_and_another_plan(small_set, tmp_path, capsys):
    config = alexnet(data__path=str(small_set), workdir=str(tmp_path), epochs=1)
    resnet_jax.train(override(config, {"variables": "parameter_server"}))
    first = weights_of(config, tmp_path)
    result = resnet_jax.train(override(config, {"epochs": 2, "memory.plan": "recompute"}))
    plan, said = "the first 3 blocks recomputed", capsys.readouterr().err
    for text in ("parameter_server -> replicated", f"plain -> {plan}", f", with {plan}\n"):
        assert text in said
    assert json.loads((tmp_path / "config.json").read_text())["resolved"]["memory_plan"] == plan
    assert first.params["block1"]["conv1"]["kernel"].shape == (11, 11, 3, 4)
    assert [row.step for row in result.history] == [5, 10]
    assert result.history[1].val_loss == pytest.approx(np.log(3), rel=0.1)


def test_train_refuses_the_detector_before_it_writes(small_set, tmp_path):
    config = small_config(data__path=str(small_set), workdir=str(tmp_path / "run"))
    with pytest.raises(InputError, match=r"ssd300, a detector.*bench train"):
        resnet_jax.train(override(config, {"model.name": "ssd300"}))
    assert not Path(config.workdir).exists()


def test_the_detectors_loss_over_two_devices_is_the_peers_over_the_whole_batch(torch):
    from resnet_jax.baselines.torch_ssd import multibox_loss

    config = small_config(model__name="ssd300", data__image_size=300, batch_size=2)
    step, rng = TrainStep(config, 3, data_mesh(2, 2)), np.random.default_rng(0)
    assert "stablehlo.sort" in step.lower(step.shard(step.initial_state())).as_text()
    images, labels, boxes = Workload(config, 3, Method()).synthetic_batch()
    found = Detections(*(rng.standard_normal((2, 8732, n), np.float32) for n in (3, 4)))
    task = Detection(types.SimpleNamespace(apply=lambda found, images: found))
    split = jax.sharding.PartitionSpec("data")

    @jax.jit
    @functools.partial(jax.shard_map, mesh=step.mesh, in_specs=split, out_specs=split)
    def losses(found, *batch):
        return task.loss(found, task.examples(0, 0, *batch)).loss[None]

    expected = multibox_loss(*map(torch.tensor, (*found, default_boxes(), np.int64(labels), boxes)))
    assert losses(found, images, labels, boxes).mean() == pytest.approx(expected.item(), rel=5e-3)
