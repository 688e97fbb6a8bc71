"""Run one measurement in a process of its own.

It then has the card, the allocator and the interpreter to itself, and a crash takes nothing else
along. This module is also that process's program; the two sides exchange JSON files.
"""

import dataclasses
import json
import logging
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from input_pipeline.errors import DataError
from resnet_jax import console, errors
from resnet_jax.baselines.workload import Workload, classes_of
from resnet_jax.benchmark import input_rate
from resnet_jax.benchmark.faults import lacks_memory, summarise
from resnet_jax.benchmark.forward import UNTRACED, Inference
from resnet_jax.benchmark.input_rate import InputRate
from resnet_jax.config import Config, override, settings
from resnet_jax.gpu import cpu_fallback
from resnet_jax.timing import Measurement, Method

_KILLED = -9  # as the kernel and SLURM end a process that takes too much memory
_SIGNAL_LAG_SECONDS = 1
"""A job's processes are ended one by one. If our own turn comes, the measurement did not fail."""

log = logging.getLogger(__name__)


class OutOfMemoryError(errors.RunError):
    pass


def measure_alone(
    implementation: str, workload: Workload, *, on_cpu: bool = False, trace: Path | None = None
) -> tuple[Measurement, dict[str, Any] | None]:
    """A train step and, from JAX, the machine. `on_cpu` tells PyTorch where JAX ran.

    PyTorch then also traces a round of steps into the folder `trace`.
    """
    measurement, machine = _ask(
        "step",
        workload.config,
        workload.method,
        implementation=implementation,
        num_classes=workload.num_classes,
        max_devices=workload.max_devices,
        on_cpu=on_cpu,
        trace=trace and str(trace),
    )
    return Measurement(**measurement), machine


def measure_input_alone(config: Config, method: Method, torch_folder: str | None) -> InputRate:
    """Our loader, or PyTorch's on `torch_folder`."""
    return InputRate(**_ask("input", config, method, torch_folder=torch_folder))


def describe_alone(
    config: Config, models: Sequence[str] = (), kept: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The machine with all its devices, and the `ModelCost` of each of `models` in float32.

    The settings `kept` hold whatever a model would bring with it, such as its own image size.
    """
    machine, costs = _ask("describe", config, Method(), models=list(models), kept=kept or {})
    return machine, costs


def prepare_inference_alone(workload: Workload, folder: Path) -> dict[str, Any]:
    """`jax_infer.prepare`."""
    config, method, classes = workload.config, workload.method, workload.num_classes
    return _ask("prepare", config, method, num_classes=classes, folder=str(folder))


def measure_inference_alone(
    name: str, workload: Workload, batch_sizes: Sequence[int], folder: Path, *, on_cpu: bool
) -> list[Inference]:
    """One back end or peer at every batch size, on what was prepared in `folder`."""
    (untraced := folder / UNTRACED).unlink(missing_ok=True)
    try:
        results = _ask(
            "infer",
            workload.config,
            workload.method,
            name=name,
            num_classes=workload.num_classes,
            batch_sizes=list(batch_sizes),
            folder=str(folder),
            on_cpu=on_cpu,
        )
    except errors.RunError as error:
        if not untraced.exists():
            raise
        log.warning(f"No kernel time for {name}. {error}")
        results = json.loads(untraced.read_text())
    return msgspec.convert(results, list[Inference])


def capture_alone(
    capture: str,
    config: Config,
    folder: Path,
    steps: int,
    nsys_report: str | None,
    wrapper: Sequence[str],
) -> None:
    """The function named `capture`, under the command `wrapper` if there is one."""
    _ask(
        "capture",
        config,
        Method(steps=steps),
        wrapper,
        capture=capture,
        folder=str(folder),
        report=nsys_report,
    )


def _capture(config: Config, method: Method, capture: str, folder: str, report: str | None) -> None:
    pkgutil.resolve_name(capture)(config, Path(folder), method.steps or 1, report)


def _step(
    config: Config,
    method: Method,
    implementation: str,
    on_cpu: bool,
    trace: str | None,
    **rest: Any,
) -> list[Any]:
    workload = Workload(config, method=method, **rest)
    if implementation.startswith("torch-"):
        from resnet_jax.baselines import torch_step

        mode = implementation.removeprefix("torch-")
        return [torch_step.measure(mode, workload, on_cpu=on_cpu, trace=trace), None]
    from resnet_jax.benchmark import jax_step

    return list(jax_step.measure(implementation, workload))


def _input(config: Config, method: Method, torch_folder: str | None) -> InputRate:
    if torch_folder is None:
        return input_rate.measure_ours(config, method)
    from resnet_jax.baselines import torch_input

    return torch_input.measure(config, method, torch_folder)


def _describe(config: Config, method: Method, models: list[str], kept: dict[str, Any]) -> list[Any]:
    import jax

    from resnet_jax.gpu.devices import data_mesh
    from resnet_jax.gpu.machine import describe_machine
    from resnet_jax.models.cost import model_cost

    data_mesh(1, 1)  # it explains a back end that cannot start
    configs = {
        name: override(config, {"model.name": name, "precision": "fp32"} | kept) for name in models
    }
    costs = {name: model_cost(one, classes_of(one)) for name, one in configs.items()}
    return [describe_machine(data_mesh(jax.device_count())), costs]


def _prepare(config: Config, method: Method, num_classes: int, folder: str) -> dict[str, Any]:
    from resnet_jax.benchmark import jax_infer

    return jax_infer.prepare(Workload(config, num_classes, method), Path(folder))


def _infer(
    config: Config,
    method: Method,
    name: str,
    num_classes: int,
    batch_sizes: list[int],
    folder: str,
    on_cpu: bool,
) -> list[Inference]:
    workload = Workload(config, num_classes, method)
    if name.startswith("torch-"):
        from resnet_jax.baselines import torch_infer

        return torch_infer.measure(name, workload, batch_sizes, Path(folder), on_cpu=on_cpu)
    from resnet_jax.benchmark import jax_infer

    return jax_infer.measure(name, workload, batch_sizes, Path(folder))


def _ask(
    task: str, config: Config, method: Method, wrapper: Sequence[str] = (), **arguments: Any
) -> Any:
    request = [task, settings(config), dataclasses.asdict(method), arguments]
    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        question, answer = Path(folder, "request.json"), Path(folder, "reply.json")
        question.write_text(json.dumps(request))
        command = [*wrapper, sys.executable, "-m", __name__, str(question), str(answer)]
        # Standard output is for our JSON alone, whatever a library prints.
        status = subprocess.run(command, stdout=2, check=False).returncode
        if not answer.exists():
            if status in (_KILLED, -signal.SIGTERM, -signal.SIGUSR1):
                time.sleep(_SIGNAL_LAG_SECONDS)
            message = f"The measuring process ended with status {status}."
            if status == _KILLED:
                raise OutOfMemoryError(f"{message} The system may have run out of memory.")
            raise errors.RunError(message)
        reply = json.loads(answer.read_text())
    if "error" in reply:
        if reply["bad_input"]:
            raise errors.InputError(reply["error"])
        raise (OutOfMemoryError if lacks_memory(reply["error"]) else errors.RunError)(
            reply["error"]
        )
    return reply["result"]


def _answer(question: str, answer: str) -> None:
    task, changes, method, arguments = json.loads(Path(question).read_text())
    tasks: dict[str, Any] = {"step": _step, "input": _input, "capture": _capture}
    run: Any = (tasks | {"describe": _describe, "prepare": _prepare, "infer": _infer})[task]
    try:
        reply = {"result": run(override(Config(), changes), Method(**method), **arguments)}
    except (errors.Error, DataError) as error:
        reply = {"error": str(error), "bad_input": isinstance(error, errors.InputError)}
    except Exception as error:
        reply = {"error": summarise(error), "bad_input": False}
    except KeyboardInterrupt:  # the parent got it too, and says so
        return
    Path(answer).write_text(json.dumps(reply, default=dataclasses.asdict))


if __name__ == "__main__":
    console.outlive_the_log()
    console.show_log_messages(logging.WARNING)
    cpu_fallback.hide_missing_driver()
    _answer(*sys.argv[1:])
