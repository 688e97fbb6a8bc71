"""`bench suite`: the seven networks, in every precision, on one device and on all."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.baselines.workload import OURS, Workload, classes_of
from resnet_jax.bench_record import Benchmark, whole_machine
from resnet_jax.benchmark.cases import (
    Case,
    Result,
    baselines,
    implementations,
    run_case,
)
from resnet_jax.cluster import child
from resnet_jax.config import Config, check, override, settings
from resnet_jax.errors import InputError
from resnet_jax.records import Machine, Status, now
from resnet_jax.timing import Method
from resnet_jax.workloads.command import bench_usual
from resnet_jax.workloads.record import WorkloadBenchmark

SUITE_FILE = "suite.json"
BATCH_SIZES = {
    "resnet50": 256,
    "resnet152": 128,
    "inception3": 128,
    "inception4": 128,
    "vgg16": 128,
    "alexnet": 512,
    "ssd300": 64,
}
"""For each device. They are the same on every card, so that cards can be compared."""
CPU_BATCH_SIZE = 2
PRECISIONS = ("bf16", "fp16", "tf32", "fp32")
DEVICES = ("one", "all")
VARIABLES = ("replicated", "parameter_server")

_OWN_FLAGS = {
    "model.name": "--models",
    "precision": "--precisions",
    "batch_size": "--batch-size",
    "variables": "--variables",
    "workdir": "--out",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    models: Sequence[str] = tuple(BATCH_SIZES)
    precisions: Sequence[str] | None = None
    """By default all, and on a CPU fp32."""
    devices: Sequence[str] = DEVICES
    variables: Sequence[str] = VARIABLES
    workloads: Sequence[str] = ()
    """Those that are no networks."""
    against: Sequence[str] = ()
    torch_modes: Sequence[str] = ()
    batch_size: int | None = None
    changes: dict[str, str] = field(default_factory=dict)
    method: Method = Method()
    again: bool = False
    """Also measure the cases that are done."""


@dataclass(frozen=True)
class ModelSize:
    """A `ModelCost`, which cannot be imported without JAX."""

    image_size: int
    parameters: int
    parameter_bytes: int
    feature_bytes: int
    forward_flops: float
    train_flops: float


@dataclass(frozen=True, kw_only=True)
class Suite(Benchmark):
    """`settings` are those that `--set` changed. `not_measured` covers every run in its folder."""

    benchmark: str = "suite"
    results: list[Result]
    models: dict[str, ModelSize]
    workloads: list[WorkloadBenchmark] = field(default_factory=list)


def check_selection(selection: Selection) -> None:
    for key in selection.changes.keys() & _OWN_FLAGS.keys():
        raise InputError(f"The suite sets {key} for each case. Use {_OWN_FLAGS[key]}.")
    if "data.path" in selection.changes:
        raise InputError("The suite makes its own data. Leave data.path out.")
    for model in selection.models:
        config = _config(selection, {"model.name": model, "batch_size": selection.batch_size or 1})
        check(config)
        baselines(config, selection.against, selection.torch_modes)
    if selection.against and "one" not in selection.devices:
        raise InputError("The baselines run on one device. Use --devices one,all.")


def bench_suite(
    selection: Selection, earlier: Suite | None, save: Callable[[Suite], None]
) -> tuple[Suite, list[Status]]:
    """Add the selected cases to `earlier`, and `save` after each. Also returns how they ended.

    A case that is done or out of memory is kept, and one that failed is tried again.
    """
    known = earlier.models if earlier else {}
    log.info("Looking at the machine and the models...")
    new = [model for model in selection.models if model not in known]
    machine, costs = child.call(_survey, selection, new)
    models = known | costs
    suite = Suite(
        date=now(), machine=machine, settings=_changed(selection), models=models, results=[]
    )
    if earlier:
        _require_alike(earlier, suite)
    done = {result.case: result for result in earlier.results} if earlier else {}
    cases = _cases(selection, machine, models)
    others = {str(record.benchmark): record for record in earlier.workloads} if earlier else {}
    selected = dict.fromkeys(
        [*(earlier.not_measured if earlier else ()), *map(str, cases), *selection.workloads]
    )

    def so_far() -> Suite:
        results, names = with_scaling(list(done.values())), {*map(str, done), *others}
        missing = [name for name in selected if name not in names]
        return dataclasses.replace(
            suite, results=results, workloads=list(others.values()), not_measured=missing
        )

    due = [c for c in cases if selection.again or c not in done or done[c].status == "failed"]
    if len(due) < len(cases):
        log.info(f"{len(cases) - len(due)} of the {len(cases)} cases are done already.")
    for number, case in enumerate(due, start=1):
        log.info(f"[{number}/{len(due)}] {case}")
        own = {"model.name": case.model, "precision": case.precision, "variables": case.variables}
        config = _config(selection, own | {"batch_size": case.batch_size})
        workload = Workload(config, classes_of(config), selection.method, case.devices)
        done[case] = run_case(case, workload, machine, models[case.model].parameters)
        save(so_far())
    due_too = [
        name
        for name in selection.workloads
        if selection.again or name not in others or others[name].results[0].status == "failed"
    ]
    for name in due_too:
        log.info(f"bench {name}")
        others[name] = bench_usual(name, machine, selection.method.rounds)
        save(so_far())
    endings = [done[case].status for case in cases]
    endings += [others[name].results[0].status for name in selection.workloads]
    if earlier and not (due or due_too):
        save(earlier)  # its tables may be missing
        return earlier, endings
    return so_far(), endings


def with_scaling(results: list[Result]) -> list[Result]:
    rates = {result.case: result.images_per_second for result in results}

    def efficiency(result: Result) -> float | None:
        each = result.batch_size // result.devices
        alone = dataclasses.replace(result.case, batch_size=each, devices=1, variables=VARIABLES[0])
        if result.devices == 1 or not (one := rates.get(alone)) or not result.images_per_second:
            return None
        return result.images_per_second / (result.devices * one)

    return [dataclasses.replace(r, scaling_efficiency=efficiency(r)) for r in results]


def _survey(selection: Selection, names: Sequence[str]) -> tuple[Machine, dict[str, ModelSize]]:
    """In a subprocess. The costs are those in float32."""
    from resnet_jax.models.cost import model_cost

    machine, costs = whole_machine(), {}
    for name in names:
        config = _config(selection, {"model.name": name, "precision": "fp32"})
        costs[name] = ModelSize(**vars(model_cost(config, classes_of(config))))
    return machine, costs


def _config(selection: Selection, own: dict[str, Any]) -> Config:
    """The plan is plain: `auto` would rescue a case that does not fit, by doing other work."""
    return override(Config(), {"memory.plan": "plain"} | own | selection.changes)


def _changed(selection: Selection) -> dict[str, Any]:
    """With their types, so that two ways to write a value are the same."""
    parsed = settings(_config(selection, {}))
    return {key: parsed[key] for key in sorted(selection.changes)}


def _cases(selection: Selection, machine: Machine, models: dict[str, ModelSize]) -> list[Case]:
    on_cpu, count = machine.is_cpu, machine.devices
    names = implementations(baselines(Config(), selection.against, selection.torch_modes), machine)
    runs = [(name, 1, VARIABLES[0]) for name in names if "one" in selection.devices or count == 1]
    if "all" in selection.devices and count > 1:
        runs += [(OURS, count, variables) for variables in selection.variables]
    precisions = selection.precisions or (("fp32",) if on_cpu else PRECISIONS)
    cases = []
    for precision, model, (name, devices, held) in itertools.product(
        precisions, selection.models, runs
    ):
        each = selection.batch_size or (CPU_BATCH_SIZE if on_cpu else BATCH_SIZES[model])
        size = models[model].image_size
        cases.append(Case(name, model, size, precision, each * devices, devices, held))
    return cases


def _require_alike(earlier: Suite, later: Suite) -> None:
    """One record has one set of conditions."""

    def facts(suite: Suite) -> dict[str, Any]:
        machine = vars(suite.machine) | {"kernel": None, "versions": None}
        return machine | suite.machine.versions | suite.settings

    before, after = facts(earlier), facts(later)
    for key in before | after:
        if before.get(key) != after.get(key):
            was, is_now = (side.get(key, "not set") for side in (before, after))
            raise InputError(
                f"The suite in this folder was measured with {key} {was}, and now it is {is_now}. "
                "Give another --out, and put the two side by side with resnet-jax compare."
            )
