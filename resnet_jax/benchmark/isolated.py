"""Each measurement in a subprocess, which imports JAX or PyTorch but never both."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from resnet_jax.baselines.workload import Workload, classes_of
from resnet_jax.benchmark import input_rate
from resnet_jax.benchmark.forward import UNTRACED, Inference
from resnet_jax.benchmark.input_rate import InputRate
from resnet_jax.cluster import child
from resnet_jax.config import Config, override
from resnet_jax.errors import RunError
from resnet_jax.timing import Measurement, Method

log = logging.getLogger(__name__)


def measure_alone(
    implementation: str, workload: Workload, *, on_cpu: bool = False
) -> tuple[Measurement, dict[str, Any] | None]:
    """A train step and, from JAX, the machine. `on_cpu` tells PyTorch where JAX ran."""
    return child.call(_step, implementation, workload, on_cpu)


def measure_input_alone(config: Config, method: Method, torch_folder: str | None) -> InputRate:
    """Our loader, or PyTorch's on `torch_folder`."""
    return child.call(_input, config, method, torch_folder)


def describe_alone(
    config: Config, models: Sequence[str] = (), kept: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The machine with all its devices, and the `ModelCost` of each of `models` in float32.

    The settings `kept` hold whatever a model would bring with it, such as its own image size.
    """
    return child.call(_describe, config, models, kept or {})


def prepare_inference_alone(workload: Workload, folder: Path) -> dict[str, Any]:
    """`jax_infer.prepare`."""
    return child.call(_prepare, workload, folder)


def measure_inference_alone(
    name: str, workload: Workload, batch_sizes: Sequence[int], folder: Path, *, on_cpu: bool
) -> list[Inference]:
    """One back end or peer at every batch size, on what was prepared in `folder`."""
    (untraced := folder / UNTRACED).unlink(missing_ok=True)
    try:
        return child.call(_infer, name, workload, batch_sizes, folder, on_cpu)
    except RunError as error:
        if not untraced.exists():
            raise
        log.warning(f"No kernel time for {name}. {error}")
        return msgspec.json.decode(untraced.read_bytes(), type=list[Inference])


def _step(
    implementation: str, workload: Workload, on_cpu: bool
) -> tuple[Measurement, dict[str, Any] | None]:
    if implementation.startswith("torch-"):
        from resnet_jax.baselines import torch_step

        mode = implementation.removeprefix("torch-")
        return torch_step.measure(mode, workload, on_cpu=on_cpu), None
    from resnet_jax.benchmark import jax_step

    measurement, machine = jax_step.measure(implementation, workload)
    return measurement, dataclasses.asdict(machine)


def _input(config: Config, method: Method, torch_folder: str | None) -> InputRate:
    if torch_folder is None:
        return input_rate.measure_ours(config, method)
    from resnet_jax.baselines import torch_input

    return torch_input.measure(config, method, torch_folder)


def _describe(
    config: Config, models: Sequence[str], kept: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    import jax

    from resnet_jax.gpu.devices import data_mesh
    from resnet_jax.gpu.machine import describe_machine
    from resnet_jax.models.cost import model_cost

    data_mesh(1, 1)  # it explains a back end that cannot start
    configs = {
        name: override(config, {"model.name": name, "precision": "fp32"} | kept) for name in models
    }
    costs = {n: dataclasses.asdict(model_cost(c, classes_of(c))) for n, c in configs.items()}
    return dataclasses.asdict(describe_machine(data_mesh(jax.device_count()))), costs


def _prepare(workload: Workload, folder: Path) -> dict[str, Any]:
    from resnet_jax.benchmark import jax_infer

    found = jax_infer.prepare(workload, folder)
    return found | {"machine": dataclasses.asdict(found["machine"])}


def _infer(
    name: str, workload: Workload, batch_sizes: Sequence[int], folder: Path, on_cpu: bool
) -> list[Inference]:
    if name.startswith("torch-"):
        from resnet_jax.baselines import torch_infer

        return torch_infer.measure(name, workload, batch_sizes, folder, on_cpu=on_cpu)
    from resnet_jax.benchmark import jax_infer

    return jax_infer.measure(name, workload, batch_sizes, folder)
