import json

import pytest

from resnet_jax.benchmark import cases, scan, suite
from resnet_jax.cluster import child
from resnet_jax.errors import RunError
from resnet_jax.timing import Measurement, Timing


class Card:
    """Stands in for the measuring processes. A step takes 8 ms, and 0.125 ms for each image."""

    def __init__(self):
        self.machine = {"device": "NVIDIA H100", "devices": 4, "cpu": "Xeon", "cores": 16}
        self.machine |= {"versions": {"python": "3.12.3", "jax": "0.11.2"}, "driver": "580.1"}
        self.asked, self.faults, self.largest = [], {}, 4096

    def describe(self, config, models=(), kept=None):
        cost = {"image_size": 224, "parameters": 10, "parameter_bytes": 40, "feature_bytes": 8}
        cost |= {"forward_flops": 2e9, "train_flops": 6e9}
        return json.loads(json.dumps(self.machine)), dict.fromkeys(models, cost)

    def measure(self, name, workload, on_cpu):
        config, devices = workload.config, workload.max_devices
        self.asked.append((name, config))
        if fault := self.faults.get(config.model.name):
            fault()
        if (each := config.batch_size // devices) > self.largest:
            raise RunError("Out of memory")
        slowdown = {"torch-eager": 2, "torch-compile": 1.5}.get(name, 1.25 if devices > 1 else 1)
        timing = Timing(1, [(8 + each / 8) * slowdown] * 3)
        rest = {"compile_seconds": 1, "peak_memory_bytes": 2**30, "parameters": 10, "final_loss": 1}
        return Measurement.of(name, timing, config.batch_size, watts=400 * devices, **rest), None


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(cases, "measure_alone", card.measure)
    for module in (scan, suite):
        monkeypatch.setattr(module, "describe_alone", card.describe)
        monkeypatch.setattr(module, "require_torch", lambda config: None)
    return card


@pytest.fixture
def in_this_process(monkeypatch):
    """Without the cost of starting a subprocess for each measurement."""
    monkeypatch.setattr(child, "call", lambda function, *args, **kwargs: function(*args, **kwargs))
