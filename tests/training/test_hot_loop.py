"""The parts of the loop that must not wait for the device, against a device that we control."""

import threading
import time

import jax
import numpy as np
import pytest

from input_pipeline.loader import Batch
from resnet_jax.errors import RunError
from resnet_jax.training import prefetch as feeding
from resnet_jax.training.divergence import PATIENCE_STEPS, StepWatch
from resnet_jax.training.prefetch import Prefetcher
from resnet_jax.training.state import StepReport


class Result:
    """A device's scalar, which fails the test if it is read before it is ready."""

    def __init__(self, value, ready):
        self.value, self.ready = value, ready

    def is_ready(self):
        return self.ready

    def copy_to_host_async(self):
        pass

    def __float__(self):
        assert self.ready
        return float(self.value)

    def __int__(self):
        return int(float(self))


def test_divergence_is_noticed_late_and_names_the_first_bad_step():
    watch = StepWatch()
    bad = StepReport(Result(np.nan, False), Result(PATIENCE_STEPS, False))
    for step in (100, 101, 102):
        watch.observe(step, bad)
    assert watch.steps_done == 0
    for value in bad:
        value.ready = True
    with pytest.raises(RunError, match=f"since step {101 - PATIENCE_STEPS}"):
        watch.observe(103, bad)


def test_a_few_overflows_are_tolerated():
    watch = StepWatch()
    for step in range(4):
        watch.observe(step, StepReport(Result(np.inf, True), Result(PATIENCE_STEPS - 1, True)))
    assert watch.loss == np.inf


@pytest.mark.parametrize("device_is_idle", [True, False])
def test_waiting_counts_only_while_the_device_is_idle(device_is_idle):
    def slow():
        for number in range(9):
            time.sleep(0.05)
            yield Batch(np.zeros((1, 1, 1, 3), np.uint8), np.array([number], np.int32))

    with Prefetcher(slow(), jax.sharding.SingleDeviceSharding(jax.devices()[0])) as feed:
        labels = [int(feed.next(Result(0, device_is_idle))[1][0]) for _ in range(4)]
    assert labels == [0, 1, 2, 3]
    assert (feed.data_wait_seconds > 0) == device_is_idle


@pytest.mark.parametrize("asks", [True, False])
def test_batches_load_at_once_but_wait_on_the_host_until_one_is_asked_for(monkeypatch, asks):
    loaded, placed = threading.Event(), []

    def batches():
        while True:
            loaded.set()
            yield Batch(0, 0)

    monkeypatch.setattr(feeding, "put", lambda batch, _: placed.append(batch) or batch)
    with Prefetcher(batches(), None) as feed:
        assert loaded.wait(60)
        time.sleep(0.1)
        assert placed == []
        if asks:
            assert feed.next() == (0, 0)
