"""Run one measurement in a process of its own.

It then has the card, the allocator and the interpreter to itself, and a crash takes nothing else
along. This module is also that process's program; the two sides exchange JSON files.
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from resnet_jax import errors
from resnet_jax.config import Config, override, settings
from resnet_jax.measure.timing import Measurement, Method
from resnet_jax.measure.workload import Workload


def measure_alone(
    implementation: str, workload: Workload, *, on_cpu: bool = False
) -> tuple[Measurement, dict[str, Any] | None]:
    """The measurement and, from JAX, the machine. `on_cpu` tells PyTorch where JAX ran."""
    request = dataclasses.asdict(workload) | {"config": settings(workload.config)}
    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        question, answer = Path(folder, "request.json"), Path(folder, "reply.json")
        question.write_text(json.dumps([implementation, on_cpu, request]))
        command = [sys.executable, "-m", __name__, str(question), str(answer)]
        # Standard output is for our JSON alone, whatever a library prints.
        status = subprocess.run(command, stdout=2, check=False).returncode
        if not answer.exists():
            hint = " The system may have run out of memory." if status == -9 else ""
            raise errors.RunError(f"{implementation} ended with status {status}.{hint}")
        reply = json.loads(answer.read_text())
    if "error" in reply:
        raise (errors.InputError if reply["bad_input"] else errors.RunError)(reply["error"])
    return Measurement(**reply["measurement"]), reply["machine"]


def _serve(implementation: str, on_cpu: bool, request: dict[str, Any]) -> dict[str, Any]:
    config, method = override(Config(), request.pop("config")), Method(**request.pop("method"))
    workload = Workload(config, method=method, **request)
    if implementation.startswith("torch-"):
        from resnet_jax.measure import torch_step

        mode = implementation.removeprefix("torch-")
        measurement = torch_step.measure(mode, workload, on_cpu=on_cpu)
        return {"measurement": dataclasses.asdict(measurement), "machine": None}
    from resnet_jax.measure import jax_step

    measurement, machine = jax_step.measure(implementation, workload)
    return {"measurement": dataclasses.asdict(measurement), "machine": dataclasses.asdict(machine)}


def _main(question: str, answer: str) -> None:
    try:
        reply = _serve(*json.loads(Path(question).read_text()))
    except errors.Error as error:
        reply = {"error": str(error), "bad_input": isinstance(error, errors.InputError)}
    except Exception as error:
        summary = " ".join(str(error).split())[:400]
        reply = {"error": f"{type(error).__name__}: {summary}", "bad_input": False}
    except KeyboardInterrupt:  # the parent got it too, and says so
        return
    Path(answer).write_text(json.dumps(reply))


if __name__ == "__main__":
    _main(*sys.argv[1:])
