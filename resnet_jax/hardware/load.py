"""Holding every device busy at once, with each result verified and the sensors watched."""

import concurrent.futures
import dataclasses
import functools
import logging
import math
import statistics
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.errors import Interrupted, RunError
from resnet_jax.gpu.devices import DEVICE_ERRORS, is_out_of_memory
from resnet_jax.gpu.monitor import open_sensors
from resnet_jax.gpu.sensors import Reading
from resnet_jax.hardware import memory
from resnet_jax.hardware.arithmetic import multiply
from resnet_jax.hardware.pattern import Pattern
from resnet_jax.hardware.plan import ProbePlan
from resnet_jax.hardware.probe import Repeated, compile_for, summary
from resnet_jax.hardware.record import Load
from resnet_jax.timing import time_round

_LARGEST_ENTRY = 31  # 8,192 products of two such stay under 2**24
_PATTERN_SECONDS = 10
_SAMPLE_SECONDS = 0.25
_LOWER_IS_WORSE = ("clock_mhz", "power_limit_w")

log = logging.getLogger(__name__)


class ExactMatmul(NamedTuple):
    """Whole numbers, so that `a @ b.T` is exact in float32, in whatever order a card adds."""

    a: Any
    b: Any
    weights: Any
    """Odd, so that no single wrong entry leaves its row's sum unchanged."""
    row_sums: Any
    """Of the product, weighted, modulo 2**32. The host has them without forming the product."""


def make_problem(n: int) -> ExactMatmul:
    random = np.random.default_rng(0)
    a, b = random.integers(-_LARGEST_ENTRY, _LARGEST_ENTRY + 1, (2, n, n), np.int8)
    weights = random.integers(0, 2**32, n, np.uint32) | 1
    weighted = np.einsum("j,jk->k", weights, b.astype(np.uint32))
    return ExactMatmul(a, b, weights, np.einsum("ik,k->i", a.astype(np.uint32), weighted))


def count_if_wrong(problem: ExactMatmul, wrong: Array) -> Array:
    product = multiply(problem.a, problem.b, preferred_element_type=np.float32)
    whole = product.astype(np.int32)
    entries = jnp.where(whole == product, whole, 2**30).astype(np.uint32)
    return wrong + jnp.any((entries * problem.weights).sum(axis=1) != problem.row_sums)


def hold_load(devices: Sequence[Any], plan: ProbePlan, burn_seconds: float) -> list[Load]:
    """With `burn_seconds`, a pattern fills the rest of each device's memory meanwhile."""
    problem, stopped = make_problem(plan.matmul_size), threading.Event()
    workers = [_Worker(device, plan) for device in devices]
    for worker in workers:
        worker.prepare(problem, with_pattern=burn_seconds > 0)
    with concurrent.futures.ThreadPoolExecutor(len(workers)) as pool:
        seconds = burn_seconds or plan.load_seconds
        running = [pool.submit(worker.run, seconds, stopped) for worker in workers]
        try:
            while concurrent.futures.wait(running, _SAMPLE_SECONDS).not_done:
                for worker in workers:
                    worker.sample()
            return [future.result() for future in running]
        except (KeyboardInterrupt, Interrupted) as stop:
            stopped_by = str(stop) or "Stopped by Ctrl-C. There is no verdict."
            if faults := [worker.fault for worker in workers if worker.fault]:
                raise RunError(f"{stopped_by} The load failed: {' '.join(faults)}") from None
            raise Interrupted(f"{stopped_by} The load had shown no fault yet.") from None
        finally:
            stopped.set()


def worst(readings: Sequence[Reading]) -> Reading:
    """For a PCIe link that means its best state, since an idle link slows down to save power."""
    fields: dict[str, Any] = {}
    for name in (field.name for field in dataclasses.fields(Reading)):
        values = [value for one in readings if (value := getattr(one, name)) is not None]
        if values and name == "throttles":
            fields[name] = tuple(sorted(set().union(*values)))
        elif values:
            fields[name] = (min if name in _LOWER_IS_WORSE else max)(values)
    return Reading(**fields)


class _Worker:
    """One device's share. A device that raises an error is recorded, and the others go on."""

    def __init__(self, device: Any, plan: ProbePlan) -> None:
        self._sensors, self._device, self._plan = open_sensors(device), device, plan
        self._reading = Reading()
        self._pattern: Pattern | None = None
        self._found: dict[str, Any] = {}
        self.fault = ""
        """What has gone wrong so far."""

    def sample(self) -> Reading:
        self._reading = worst([self._reading, self._sensors.read()])
        return self._reading

    def prepare(self, problem: ExactMatmul, *, with_pattern: bool) -> None:
        device, plan = self._device, self._plan
        try:
            triad = memory.measure(device, "triad", plan.array_bytes[-1], plan, None)
            self._found["gb_per_second"] = triad.gb_per_second
            dtype = np.float16 if device.platform == "gpu" else np.float32  # a V100 has no bf16
            placed, none = jax.device_put((problem, np.int32(0)), device)
            placed = placed._replace(a=placed.a.astype(dtype), b=placed.b.astype(dtype))
            program = compile_for(device, count_if_wrong, placed, none)
            self._products = Repeated(functools.partial(program, placed), none)
            self._batch = self._products.steps_in(plan.round_seconds)
            if with_pattern:
                self._pattern = Pattern(device, plan.pattern_bytes)
        except DEVICE_ERRORS as error:
            self._found |= {"error": summary(error), "out_of_memory": is_out_of_memory(error)}

    def run(self, seconds: float, stopped: threading.Event) -> Load:
        try:
            if "error" not in self._found:
                self._burn(seconds, stopped)
        except DEVICE_ERRORS as error:
            self._found |= {"error": summary(error), "out_of_memory": is_out_of_memory(error)}
        device, sensors = self._device, self._sensors
        return Load(
            device.process_index,
            device.local_hardware_id or 0,
            device.device_kind,
            sensors.bus_id,
            reading=self.sample(),
            sensor_problem=sensors.problem,
            **self._found,
        )

    def _burn(self, seconds: float, stopped: threading.Event) -> None:
        turns = 2 * math.ceil(seconds / _PATTERN_SECONDS / 2)  # each pattern, then its inverse
        start, step_ms, wrong_words = time.monotonic(), [], 0
        for turn in range(turns):
            if self._pattern:
                self._pattern.write(turn)
            while True:
                step_ms.append(time_round(self._products.step, self._products.wait, self._batch))
                if stopped.is_set() or time.monotonic() - start >= seconds * (turn + 1) / turns:
                    break
            if stopped.is_set():
                return
            if self._pattern:
                wrong_words += self._pattern.count_wrong(turn)
                self._found |= {"pattern_bytes": self._pattern.bytes, "wrong_words": wrong_words}
            self._announce(int(self._products.result), wrong_words)
        warm = statistics.median(step_ms[len(step_ms) // 2 :])
        self._found |= {
            "tflops": 2 * self._plan.matmul_size**3 / warm / 1e9,
            "products": 2 + self._batch * len(step_ms),
            "wrong_products": int(self._products.result),
        }

    def _announce(self, wrong_products: int, wrong_words: int) -> None:
        """At once, since a long burn may meet its job's time limit before its verdict."""
        if wrong_products or wrong_words:
            first, device = not self.fault, self._device
            self.fault = (
                f"Device {device.local_hardware_id or 0} of process {device.process_index} gave "
                f"{wrong_products:,} wrong products and {wrong_words:,} wrong words."
            )
            if first:
                log.warning(self.fault)
