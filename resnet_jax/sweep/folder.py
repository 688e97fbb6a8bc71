"""Claiming a part of a sweep's folder, and whether a command may continue what it holds."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from resnet_jax.cluster import slurm
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import Config, settings
from resnet_jax.errors import InputError
from resnet_jax.storage import paths
from resnet_jax.storage.lock import FolderLock
from resnet_jax.sweep import records
from resnet_jax.sweep.members import HYPERPARAMETERS, Member, Options
from resnet_jax.sweep.records import PlannedMember, SweepPlan
from resnet_jax.training import run_files

log = logging.getLogger(__name__)


def make_plan(
    members: list[Member], data: Sequence[tuple[str, tuple[str, ...]]], *, tables: bool
) -> SweepPlan:
    """`data` has each member's fingerprint and columns."""
    each = [settings(member.config) for member in members]
    for one in each:  # a file's name may be any bytes
        one |= {
            k: os.fsencode(v).decode(errors="replace") for k, v in one.items() if type(v) is str
        }
    varied = [key for key in each[0] if key != "seed" and len({one[key] for one in each}) > 1]
    planned = [
        PlannedMember(
            {key: one[key] for key in (*varied, "seed")}, *found, member.config.custom_parts
        )
        for member, one, found in zip(members, each, data, strict=True)
    ]
    return SweepPlan(
        tables, {k: v for k, v in each[0].items() if k not in (*varied, "seed")}, planned
    )


@contextlib.contextmanager
def claimed(
    workdir: Path, plan: SweepPlan, options: Options, preemption: PreemptionHandler, kind: str
) -> Iterator[tuple[Path, FolderLock]]:
    """The part's own folder, and the lock on it. A refusal changes nothing."""
    part, accept = options.part, options.accept_changes
    fresh = options.fresh and records.is_sweep(workdir) and not _begun_by_this_job(workdir)
    run_files.require_usable(workdir, kind, fresh=fresh)
    if fresh:
        _archive(workdir)
        preemption.advice = "The same command without --fresh continues the run."
    _require_same(workdir, plan, accept)
    (folder := workdir / records.PARTS / f"{part.number}-of-{part.of}").mkdir(0o777, True, True)
    with FolderLock(folder) as lock:
        preemption.before_quitting.append(lock.release)
        try:
            _require_same(workdir, plan, accept)  # another may have come in between
            fields = vars(plan) | {"job": slurm.submission(), "kind": kind}
            paths.write_text(workdir / records.PLAN, records.encode(fields))
            with preemption.guarded():
                yield folder, lock
        finally:
            preemption.before_quitting.remove(lock.release)


def _begun_by_this_job(workdir: Path) -> bool:
    """Before it was requeued with the same `--fresh`."""
    with contextlib.suppress(InputError):
        return bool(slurm.restarts()) and records.read_plan(workdir).job == slurm.submission()
    return False


def _archive(workdir: Path) -> None:
    for folder in workdir.glob(f"{records.PARTS}/*-of-*/"):
        with FolderLock(folder):  # raises if that part is running
            pass
    place = run_files.archive(workdir, with_plan=True)
    log.info(f"The run that was here is now in {place}")


def _require_same(workdir: Path, plan: SweepPlan, accept_changes: bool) -> None:
    if not records.is_sweep(workdir):
        saves = (f"{records.PARTS}/*-of-*/state-*", f"{records.MEMBERS}/*/checkpoints/[0-9]*")
        if run_files.kind_in(workdir) or any(any(workdir.glob(pattern)) for pattern in saves):
            raise InputError(f"{workdir} has lost its {records.PLAN}. Give another --workdir.")
        return
    changes = _changes(saved := records.read_plan(workdir), plan)
    acceptable = plan.tables and set(changes) <= set(HYPERPARAMETERS)
    if changes and not (acceptable and accept_changes):
        accepting = "--accept-changes continues it with the new values. " if acceptable else ""
        raise InputError(
            f"{workdir} holds another experiment:\n"
            + "".join(f"  {key}: {change}\n" for key, change in changes.items())
            + _way_back(changes, saved, plan)
            + accepting
            + "--fresh starts again and keeps the old run. Or give this one its own --workdir."
        )


def _way_back(changes: dict[str, str], saved: SweepPlan, wanted: SweepPlan) -> str:
    """No flag undoes a change in what the members differ by."""
    from resnet_jax.training import resume

    varied = {key for plan in (saved, wanted) for one in plan.members for key in one.settings}
    return "" if varied & set(changes) else resume.way_back(changes, saved.shared, wanted.shared)


def _changes(saved: SweepPlan, wanted: SweepPlan) -> dict[str, str]:
    from resnet_jax.training import resume  # a new sweep on tables need not wait for Orbax

    if len(saved.members) != len(wanted.members):
        return {"members": f"{len(saved.members):,} -> {len(wanted.members):,}"}
    defaults: dict[str, Any] = resume.experiment(Config())
    defaults |= {"early_stopping.patience": 0, "early_stopping.min_delta": 0}
    changes: dict[str, str] = {}
    for number, (old, new) in enumerate(zip(saved.members, wanted.members, strict=True)):
        before, after = defaults | saved.settings(number), defaults | wanted.settings(number)
        differing = [key for key in defaults if before[key] != after[key]]
        if after["epochs"] < before["epochs"]:
            differing.append("epochs")
        for key in differing:
            changes.setdefault(key, f"{before[key]} -> {after[key]}")
        for part in sorted(set(old.custom_parts) ^ set(new.custom_parts)):
            change = "your own -> ours" if part in old.custom_parts else "ours -> your own"
            changes.setdefault(part, change)
        if (old.data, old.columns) != (new.data, new.columns):
            changes.setdefault("data", f"{after['data.path']} is not what it was trained on")
    return changes
