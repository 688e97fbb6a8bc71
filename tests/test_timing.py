import types

from resnet_jax import timing
from resnet_jax.timing import Method, Timing


def test_timing_waits_for_an_asynchronous_device(monkeypatch):
    device = types.SimpleNamespace(clock=0.0, queued=9.0)  # work left over from compiling
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: device.clock))

    def step():
        device.queued += 1 / 128

    def wait():
        device.clock, device.queued = device.clock + device.queued, 0

    assert timing.time_steps(step, wait, Method(), on_cpu=False) == Timing(64, [1000 / 128] * 5)


def test_a_loaders_bursts_and_its_queue_do_not_show(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def batches():
        """Of three workers, which take 3/128 s together, and are three bursts ahead."""
        yield from range(9)
        while True:
            clock.now += 3 / 128
            yield from range(3)

    assert timing.time_batches(batches(), 3, Method(2)) == Timing(258, [1000 / 128] * 2)
