"""One step on several devices, against the same step on one."""

import math
import random
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from resnet_jax.gpu.devices import data_mesh
from resnet_jax.kernels.exchange import BUCKET_BYTES, buckets
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.optimizer import Schedule
from tests.training.small import ROOT, on_cpus, small_config

pytestmark = pytest.mark.cpu


def update(devices, **changes):
    """What one step adds to the parameters and to the statistics, each as one vector."""
    config = small_config(batch_size=16, data__image_size=32, precision="fp32", **changes)
    step, rng = TrainStep(config, 3, data_mesh(16, devices)), np.random.default_rng(0)
    assert step.mesh.size == devices
    images = rng.integers(0, 256, (1, 16, 32, 32, 3)) * np.linspace(0.3, 1, 16)[:, None, None, None]
    batch = images.astype(np.uint8), rng.integers(0, 3, (1, 16), np.int32)
    before = step.initial_state()
    compiled = step.compile(loaded := step.shard(before))
    batch = jax.device_put(batch, step.window_sharding)
    after = jax.device_get(step.unshard(compiled(loaded, step.constant_rate(1), batch)))
    changed = jax.tree.map(lambda new, old: np.ravel(new - old), after[:2], before[:2])
    return [np.concatenate(jax.tree.leaves(part)) for part in changed]


def error(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def compare_four_devices_with_one():
    from resnet_jax.models.resnet import ARCHITECTURES, Bottleneck

    ARCHITECTURES["resnet50"] = (
        Bottleneck,
        (2, 1, 1, 1),
    )  # every kind of norm, and little to compile
    changes = {"model__name": "resnet50", "model__kernels": "reference"}
    expected = update(1, **changes)
    assert error(update(4, **changes), expected) > 0.05
    for kernels in ("reference", "xla"):
        synced = update(4, **changes | {"model__kernels": kernels, "model__sync_norm": True})
        print(kernels, difference := error(synced, expected))
        assert difference < 1e-4


def test_four_devices_with_sync_norm_match_one():
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, env=on_cpus(4), check=True)


def test_accumulating_two_parts_matches_two_devices(monkeypatch):
    from resnet_jax.models.resnet import ARCHITECTURES, BasicBlock

    monkeypatch.setitem(ARCHITECTURES, "resnet18", (BasicBlock, (1, 1, 1, 1)))
    in_parts = update(1, optimizer__accumulate=2, augment__mixup=1)
    assert error(in_parts, update(2, augment__mixup=1)) < 1e-5


def test_the_rate_scales_with_the_batch():
    config = small_config(batch_size=1024, optimizer__lr=0.1, optimizer__lr_batch_size=256)
    assert Schedule.of(config, 10).peak == pytest.approx(0.4)


def test_resnet50_exchanges_all_its_gradients_in_three_all_reduces():
    step = TrainStep(small_config(model__name="resnet50", model__width=64), 1000, data_mesh(8))
    hlo = step.lower(step.shard(step.initial_state())).as_text("hlo")
    sizes = [int(size) for size in re.findall(r"f32\[(\d+)\]\S* all-reduce\(", hlo)]
    assert len(sizes) == hlo.count(" all-reduce(") == 3
    # torchvision's counts, the loss, the accuracy, and the gap that aligns the head's 1,000 biases
    assert sum(sizes) == 25_557_032 + 53_120 + 2 + 24


def test_buckets_hold_each_array_once_and_are_full():
    rng = random.Random(0)
    for _ in range(50):
        shapes = [(rng.randint(1, 3000),) * rng.randint(0, 2) for _ in range(rng.randint(1, 40))]
        groups = buckets(shapes)
        assert sorted(index for group in groups for index in group) == list(range(len(shapes)))
        assert all(4 * sum(math.prod(shapes[i]) for i in g) >= BUCKET_BYTES for g in groups[:-1])


if __name__ == "__main__":
    compare_four_devices_with_one()
