"""The room for scratch memory, against a model of XLA's allocator."""

import random
from collections import deque
from types import SimpleNamespace

import jax
import pytest

from resnet_jax.runtime.scratch import keep_room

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
        block = SimpleNamespace(delete=lambda: self.blocks.pop(start))
        block.block_until_ready = lambda: block
        return block


@pytest.fixture(autouse=True)
def placing(monkeypatch):
    monkeypatch.setattr(jax, "device_put", lambda array, pool: pool.take(array.nbytes))


def train(pool, rng, *, fenced):
    """Each batch arrives either while a step holds its scratch memory, or between two steps."""
    pool.take(STATE)
    if fenced:
        keep_room(pool, SCRATCH, OTHERS)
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


@pytest.mark.parametrize("partitioned", [True, False])
def test_a_step_that_was_planned_to_fit_always_finds_its_block(partitioned):
    rng = random.Random(0)
    for _ in range(50):
        size = STATE + SCRATCH + OTHERS + int(rng.random() ** 3 * 2 * SCRATCH)
        train(pool := Pool(size, partitioned), rng, fenced=True)
        assert pool.memory_stats()["bytes_in_use"] <= STATE + OTHERS


def test_without_the_fence_it_does_not():
    with pytest.raises(MemoryError):
        train(Pool(STATE + SCRATCH + 2 * OTHERS), random.Random(0), fenced=False)


@pytest.mark.parametrize("device", [Pool(3 * SCRATCH), SimpleNamespace(memory_stats=lambda: None)])
def test_a_roomy_card_and_a_cpu_are_left_alone(device):
    assert keep_room(device, SCRATCH, OTHERS) is None
