"""A machine and a run's state in words, for a record of any release."""

from collections.abc import Iterable, Sequence
from typing import Any

from resnet_jax.baselines.workload import OURS
from resnet_jax.text import first_few

_PACKAGES = {"python": "Python", "jax": "JAX", "torch": "PyTorch"}
_MOST_NAMED = 8


def card(machine: dict[str, Any]) -> str:
    if machine["device"] == "cpu":
        return f"{machine['cores']} cores of {machine['cpu']}"
    return f"{machine['devices']} x {machine['device']}"


def system_facts(machine: dict[str, Any], details: Iterable[dict[str, Any]] = ()) -> dict[str, str]:
    """Those that are known. `details` are the results', which name PyTorch's version."""
    versions = machine["versions"] | next(
        ({"torch": d["torch"]} for d in details if "torch" in d), {}
    )
    memory, limit = machine.get("memory_mib"), machine.get("power_limit_w")
    wheel = next((number for name, number in versions.items() if "cudnn" in name), None)
    commit = machine.get("commit") and f"commit {machine['commit']}"
    facts = {
        "CPU": machine["cpu"],
        "Cores": machine["cores"],
        "Distribution": machine.get("distribution"),
        "Kernel": machine.get("kernel"),
        "GPU": "none" if machine["device"] == "cpu" else card(machine),
        "GPU memory": memory and f"{memory / 1024:.0f} GiB",
        "MIG slice": machine.get("mig"),
        "Power limit": limit and f"{limit:.0f} W",
        "Driver": machine.get("driver"),
        "Toolkit": machine.get("toolkit"),
        "cuDNN": machine.get("cudnn") or wheel,
        "NCCL": machine.get("nccl"),
        **{title: versions.get(name) for name, title in _PACKAGES.items()},
        OURS: ", ".join(filter(None, (versions.get(OURS), commit))),
    }
    return {name: str(value or "") for name, value in facts.items()}


def unfinished(not_measured: Sequence[str], run: str = "This run") -> str:
    between = "; " if any("," in name for name in not_measured[:_MOST_NAMED]) else ", "
    return f"{run} is unfinished. Not measured: {first_few(not_measured, _MOST_NAMED, between)}."


def system_line(machine: dict[str, Any], details: Iterable[dict[str, Any]]) -> str:
    facts = system_facts(machine, details)
    shown = ("MIG slice", "Power limit", "Driver", "Toolkit", "JAX", "PyTorch")
    return ", ".join([card(machine), *(f"{name} {facts[name]}" for name in shown if facts[name])])
