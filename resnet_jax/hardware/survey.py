"""`hardware`: every measurement in turn, and the verdict."""

import logging
import platform
import time
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from jax.sharding import Mesh

from resnet_jax.cluster.distributed import Cluster
from resnet_jax.gpu import cards, cpu_fallback
from resnet_jax.gpu.devices import DEVICE_ERRORS, data_mesh, is_out_of_memory
from resnet_jax.gpu.machine import describe_machine
from resnet_jax.hardware import arithmetic, collectives, host, memory, nccl_search, verdict
from resnet_jax.hardware.load import hold_load
from resnet_jax.hardware.plan import ProbePlan, plan_for
from resnet_jax.hardware.probe import summary
from resnet_jax.hardware.record import Hardware, Load, Measurements
from resnet_jax.records import now

# Each part that one device does alone, and the fields of `Measurements` that it fills.
_ON_ONE_DEVICE: dict[str, dict[str, Callable[[Any, ProbePlan, cards.Card | None], Any]]] = {
    "memory": {"memory": memory.measure_memory, "patterns": memory.measure_patterns},
    "products": {"products": arithmetic.measure_matmuls},
    "linpack": {"linpack": arithmetic.measure_linpack},
    "transfers": {"transfers": host.measure_transfers},
    "launch": {"launch": host.measure_launch},
}

log = logging.getLogger(__name__)


def survey(cluster: Cluster, burn_seconds: int, skip: Collection[str]) -> Hardware:
    """Every process must call this. All get the verdict, and the first the whole record."""
    start, mesh = time.monotonic(), data_mesh(batch_size=0)  # any number of devices
    machine, device = describe_machine(mesh), mesh.local_devices[0]
    sheet = None if machine.mig else cards.data_sheet(machine.device)
    plan = plan_for(device)
    found = Measurements(not_run=dict.fromkeys(skip, "it was skipped"))
    if device.platform == "cpu" and (cause := cpu_fallback.why_gpu_is_unused()):
        found.errors["GPU"] = f"this machine has one, but JAX cannot use it: {cause.rstrip('.')}"
    if cluster.size > 1:  # here, since the record names no hosts
        log.info(f"Process {cluster.rank} is on {platform.node()}.")

    # First: JAX takes most of a card at its first array, and the search's processes need room.
    _together(found, cluster, mesh, plan)
    if cluster.leads:
        _on_one_device(found, device, plan, sheet)
        log.info(f"Holding a load for {burn_seconds or plan.load_seconds:g} s...")
    cluster.barrier()
    own = msgspec.to_builtins(hold_load(mesh.local_devices, plan, burn_seconds))
    found.devices = [x for xs in cluster.collect(own) for x in msgspec.convert(xs, list[Load])]

    checks = verdict.judge(found, sheet)
    return Hardware(
        verdict=cluster.share(verdict.overall(checks)),
        checks=checks,
        date=now(),
        machine=machine,
        processes=cluster.size,
        burn_seconds=burn_seconds,
        seconds=time.monotonic() - start,
        data_sheet=sheet,
        ceilings=_ceilings(machine.device, found),
        nccl_settings=nccl_search.best_settings(found.nccl_search),
        measurements=found,
    )


def _together(found: Measurements, cluster: Cluster, mesh: Mesh, plan: ProbePlan) -> None:
    if mesh.size == 1:
        found.not_run |= dict.fromkeys(("collectives", "nccl-search"), "there is one device")
    elif mesh.local_devices[0].platform == "cpu":
        found.not_run["nccl-search"] = "a CPU does not use NCCL"
    if "nccl-search" not in found.not_run:
        found.nccl_search = nccl_search.search(cluster, plan.message_bytes[-3:])
    if "collectives" in found.not_run:
        return
    if cluster.leads:
        log.info("Measuring collectives...")
    try:
        for operation in collectives.OPERATIONS:
            found.collectives += collectives.measure_collective(
                mesh, operation, plan.message_bytes, plan, cluster.share
            )
    except DEVICE_ERRORS as error:
        if cluster.size > 1:  # the others are waiting in it, and only ending frees them
            raise
        _note(found, "collectives", error)


def _on_one_device(
    found: Measurements, device: Any, plan: ProbePlan, sheet: cards.Card | None
) -> None:
    for part, fields in _ON_ONE_DEVICE.items():
        if part in found.not_run:
            continue
        log.info(f"Measuring {part}...")
        try:
            for field, measure in fields.items():
                setattr(found, field, result := measure(device, plan, sheet))
                if not result:
                    found.not_run[part] = "no size fits the device's memory"
        except DEVICE_ERRORS as error:
            _note(found, part, error)


def _note(found: Measurements, part: str, error: Exception) -> None:
    """A lack of room or of a feature says nothing against the card. Any other error does."""
    if is_out_of_memory(error) or "UNIMPLEMENTED" in str(error):
        log.warning(f"Going on without {part}: {summary(error)}")
        found.not_run[part] = summary(error)
    else:
        found.errors[part] = summary(error)


def _ceilings(name: str, found: Measurements) -> cards.Card | None:
    if not (found.products and found.memory):
        return None
    largest = [one.gb_per_second for one in found.memory if one.bytes == found.memory[-1].bytes]
    tflops = {p.precision: p.tflops for p in found.products if p.computed_as == p.precision}
    link = max((one.gb_per_second for one in found.transfers), default=None)
    return cards.Card(name, tflops, max(largest), link)
