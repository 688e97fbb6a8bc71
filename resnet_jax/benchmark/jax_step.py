"""Time the trainer's own step. With `model.kernels=reference` it is the stock Flax baseline."""

import time

import jax

from resnet_jax.baselines.workload import RATE, Workload
from resnet_jax.gpu import allocator, devices
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.gpu.machine import describe_machine
from resnet_jax.gpu.monitor import open_sensors
from resnet_jax.gpu.sensors import PowerMeter
from resnet_jax.records import Machine
from resnet_jax.timing import Measurement, time_steps
from resnet_jax.training.compile import TrainStep


def measure(implementation: str, workload: Workload) -> tuple[Measurement, Machine]:
    config = workload.config
    mesh = allocator.limited_mesh(config, workload.max_devices)
    enable_compile_cache()
    step = TrainStep(config, workload.num_classes, mesh)
    with devices.memory_advice(config):
        state, hyper = step.shard(step.initial_state()), step.constant_rate(RATE)
        start, stop = devices.own_rows(mesh, config.batch_size)
        rows = workload.synthetic_batch(stop - start)

        began = time.perf_counter()
        train_step, batch = step.compile(state), step.repeated(rows)
        state = jax.block_until_ready(train_step(state, hyper, batch))
        compile_seconds = time.perf_counter() - began

        def run() -> None:
            nonlocal state
            state = train_step(state, hyper, batch)

        on_cpu = mesh.devices.flat[0].platform == "cpu"
        cards = [open_sensors(device).readers for device in mesh.local_devices]
        with PowerMeter(cards) as power:
            timing = time_steps(
                run, lambda: jax.block_until_ready(state), workload.method, on_cpu=on_cpu
            )
    assert step.memory
    measurement = Measurement.of(
        implementation,
        timing,
        config.batch_size,
        compile_seconds=compile_seconds,
        peak_memory_bytes=devices.peak_memory_bytes(mesh),
        parameters=step.parameter_count,
        final_loss=float(state.latest.loss),
        watts=power.watts,
        details={
            "kernels": str(step.plan),
            "memory_plan": str(step.memory.plan),
            "memory_needed_bytes": step.memory.needed_bytes,
            "memory_limit_bytes": step.memory.limit_bytes,
            **({"left_to_xla": step.plan.hopper.left_to_xla()} if step.plan.hopper else {}),
            "effective_precision": devices.effective_precision(config.precision, mesh),
        },
    )
    return measurement, describe_machine(mesh)
