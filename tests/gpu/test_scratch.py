"""The room for scratch memory, against a model of XLA's allocator."""

import random
import weakref
from collections import deque
from types import SimpleNamespace

import pytest

from resnet_jax.gpu import allocator
from resnet_jax.gpu.allocator import keep_room
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.training import compile as stepping
from tests.training.small import small_config

STATE, SCRATCH, BATCH, ALIVE = 20_000, 340_000, 3_700, 8
OTHERS = STATE + ALIVE * BATCH


class Pool:
    """Best fit. A partitioned pool takes any gap that fits before the open space at its end."""

    def __init__(self, size, partitioned=True):
        self.size, self.partitioned, self.blocks = size, partitioned, {}

    def memory_stats(self):
        return {"bytes_limit": self.size, "bytes_in_use": sum(self.blocks.values())}

    def take(self, size):
        starts = sorted(self.blocks)
        ends = [0, *(start + self.blocks[start] for start in starts)]
        gaps = [
            (self.partitioned and stop == self.size, stop - start, start)
            for start, stop in zip(ends, [*starts, self.size], strict=True)
            if stop - start >= size
        ]
        if not gaps:
            raise MemoryError
        self.blocks[start := min(gaps)[2]] = size
        return Block(self, start)


class Block:
    """As an array does, it gives its room back once nothing refers to it."""

    def __init__(self, pool, start):
        self.delete = weakref.finalize(self, pool.blocks.pop, start)

    def block_until_ready(self):
        return self


@pytest.fixture(autouse=True)
def placing(monkeypatch):
    put = SimpleNamespace(device_put=lambda array, pool: pool.take(array.nbytes))
    monkeypatch.setattr(allocator, "jax", put)


def train(pool, rng, *, fenced):
    """Each batch arrives either while a step holds its scratch memory, or between two steps."""
    kept = [pool.take(STATE)]
    if fenced:
        kept.append(keep_room(pool, SCRATCH, OTHERS))
    batches = deque()
    for _ in range(100):
        scratch, early = pool.take(SCRATCH), rng.random() < 0.5
        if not early:
            scratch.delete()
        batches.append(pool.take(BATCH))
        if early:
            scratch.delete()
        if len(batches) == ALIVE:
            batches.popleft().delete()
    return pool.memory_stats()["bytes_in_use"]


@pytest.mark.parametrize("partitioned", [True, False])
def test_a_step_that_was_planned_to_fit_always_finds_its_block(partitioned):
    rng = random.Random(0)
    for _ in range(50):
        size = STATE + SCRATCH + OTHERS + int(rng.random() ** 3 * 2 * SCRATCH)
        assert train(Pool(size, partitioned), rng, fenced=True) <= STATE + OTHERS


def test_without_the_fence_it_does_not():
    with pytest.raises(MemoryError):
        train(Pool(STATE + SCRATCH + 2 * OTHERS), random.Random(0), fenced=False)


def test_the_train_step_keeps_a_fence_on_each_device(monkeypatch):
    pool, asked = Pool(100), []

    def fence(device, scratch_bytes, other_bytes):
        asked.append(other_bytes)
        return pool.take(1)

    monkeypatch.setattr(stepping, "keep_room", fence)
    config = small_config(model__name="alexnet", model__width=1, data__image_size=63)
    step = stepping.TrainStep(config, 3, mesh := data_mesh(8))
    step.compile(step.shard(step.initial_state()))
    assert len(pool.blocks) == mesh.size
    # A copy of the weights and the momentum, and a device's share of twelve batches.
    assert min(asked) >= 8 * step.parameter_count + 12 * 8 // mesh.size * 63 * 63 * 3


@pytest.mark.parametrize("device", [Pool(3 * SCRATCH), SimpleNamespace(memory_stats=lambda: None)])
def test_a_roomy_card_and_a_cpu_are_left_alone(device):
    assert keep_room(device, SCRATCH, OTHERS) is None
