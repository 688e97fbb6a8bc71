import collections
import functools

import pytest

from resnet_jax import bench_record
from resnet_jax.benchmark import cases, infer, suite
from resnet_jax.benchmark.forward import Inference, Latency
from resnet_jax.cluster import child
from resnet_jax.errors import RunError
from resnet_jax.records import Machine
from resnet_jax.timing import Measurement, Timing
from resnet_jax.workloads.record import Timed


class Card:
    """Stands in for the subprocesses. A step takes 8 ms, and 0.125 ms for each image."""

    def __init__(self):
        self.machine = Machine("NVIDIA H100", 4, "Xeon", 16, {"jax": "0.11.2"}, driver="580.1")
        self.asked, self.faults, self.largest = [], {}, 4096

    def call(self, function, *arguments):
        if isinstance(function, functools.partial):
            return self.workload()
        return {
            bench_record.whole_machine: lambda: self.machine,
            cases.time_step: self.step,
            suite._survey: self.survey,
            infer._prepare: lambda *_: (self.machine, "bf16", None),
            infer._time: self.forward,
        }[function](*arguments)

    def survey(self, selection, names):
        return self.machine, dict.fromkeys(names, suite.ModelSize(224, 10, 40, 8, 2e9, 6e9))

    def step(self, name, workload, on_cpu):
        config, devices = self._note(name, workload.config), workload.max_devices or 1
        if (each := config.batch_size // devices) > self.largest:
            raise RunError("Out of memory")
        slowdown = {"torch-eager": 2, "torch-compile": 1.5}.get(name, 1.25 if devices > 1 else 1)
        timing = Timing(1, [(8 + each / 8) * slowdown] * 3)
        rest = {"compile_seconds": 1, "peak_memory_bytes": 2**30, "parameters": 10, "final_loss": 1}
        rest["details"] = {"kernels": "xla", "effective_precision": config.precision}
        found = Measurement.of(name, timing, config.batch_size, watts=400 * devices, **rest)
        return found, self.machine

    def workload(self):
        self.asked.append(("workload", None))
        return Timed(collections.defaultdict(lambda: [50.0] * 3), {"kernels": "cuda"}, 6e10)

    def forward(self, name, workload, *_):
        self._note(name, workload.config)
        return [Inference(name, 8, False, "ok", None, 100.0, 0.0, Latency.of([1.0]))]

    def _note(self, name, config):
        self.asked.append((name, config))
        if fault := self.faults.get(config.model.name):
            fault()
        return config


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(child, "call", (card := Card()).call)
    monkeypatch.setattr(cases, "require_torch", lambda config, training: None)
    return card
