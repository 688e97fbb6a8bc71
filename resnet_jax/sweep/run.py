"""A whole sweep, or one part of it: check everything, continue or begin, and merge the results."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from input_pipeline.errors import DataError
from resnet_jax.cluster import preemption as stop
from resnet_jax.cluster import slurm, tasks
from resnet_jax.config import Config, as_dict, check
from resnet_jax.errors import InputError, Interrupted, RunError
from resnet_jax.networks import takes_tables
from resnet_jax.storage import paths
from resnet_jax.storage.lock import FolderLock
from resnet_jax.sweep import folder, records
from resnet_jax.sweep.members import Member, Part
from resnet_jax.sweep.results import SweepResult, merge, read_results
from resnet_jax.tabular.data import Rows
from resnet_jax.tabular.epoch import TableEpoch
from resnet_jax.tabular.states import TableStates
from resnet_jax.tabular.sweep import data_of, member_mesh, rows_in, train_tables
from resnet_jax.training import run_files
from resnet_jax.training.history import Epoch
from resnet_jax.training.optimizer import Schedule

if TYPE_CHECKING:
    from resnet_jax.training.train import TrainResult

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """How to run a sweep. Its part, chunk and strategy change no member's result."""

    fresh: bool = False
    accept_changes: bool = False
    part: Part = Part()
    chunk: int | None = None
    """The most members at once. By default, as many as fit."""
    strategy: str = "auto"
    """For images."""
    plain: bool = False
    """Whether this is `train` on a table, which is another kind of run than a sweep."""


def sweep(members: list[Member], workdir: Path, options: Options = Options()) -> SweepResult:
    """Asked to stop, it saves and raises `Interrupted`, and the same call continues."""
    config, asked = members[0].config, stop.current()
    if tasks.this_task().size > 1:
        raise InputError("This runs as one task. To use several nodes, see slurm/sweep.sbatch.")
    asked.set_limits(config.time_budget_seconds, slurm.seconds_left())
    paths.require_writable(workdir, "--workdir")
    train = _tables if takes_tables(config.model.name) else _images
    try:
        try:
            train(members, workdir, options, asked)
        except (Interrupted, KeyboardInterrupt):
            if (workdir / records.PLAN).exists():
                merge(workdir)
            raise
        return merge(workdir)
    except DataError as error:
        raise RunError(str(error)) from None
    except OSError as error:
        raise paths.cannot_write(error.filename or workdir, error) from None


def train_table(
    config: Config, *, accept_changes: bool = False, fresh: bool = False
) -> "TrainResult":
    """A plain run on a table: a sweep of one member, with the logs of a work folder."""
    from resnet_jax.training.train import TrainResult

    check(config)
    workdir = paths.work_folder(config)
    try:
        sweep([Member(0, config)], workdir, Options(fresh, accept_changes, plain=True))
    except Interrupted:
        _write_logs(config, read_results(workdir))
        raise
    history = _write_logs(config, result := read_results(workdir))
    if (member := result.members[0]).status == "diverged":
        raise RunError(
            f"The loss became NaN or infinite in epoch {member.epochs + 1}. The best weights "
            "before that are kept. With --fresh, try a lower --lr."
        )
    best, early = history[(member.best_epoch or 1) - 1], member.status == "stopped early"
    if early:
        log.info(f"Stopped early: no better loss in {config.early_stopping.patience} epochs.")
    log.info(f"Best validation loss: {best.val_loss:.4g} at epoch {best.epoch}. See {workdir}")
    return TrainResult(str(workdir), _kernels(config), early, best, history)


def _tables(
    members: list[Member], workdir: Path, options: Options, asked: stop.PreemptionHandler
) -> None:
    if options.strategy not in ("auto", "vectorised"):
        raise InputError("Members on tables are always vectorised. --chunk 1 runs them in turn.")
    runs = rows_in(workdir, [member.config for member in members], fresh=options.fresh)
    if workdir in _folders(member.config.data.path for member in members):
        raise InputError(
            f"{workdir} holds the data, which is never changed. Give another --workdir."
        )
    plan = folder.make_plan(members, data_of(runs), tables=True)
    own = {member.number: runs[member.number] for member in options.part.share(members)}
    kind = run_files.TABLE_RUN if options.plain else run_files.TABLE_SWEEP
    with _claimed(workdir, plan, options, asked, kind) as (place, lock):
        train_tables(own, TableStates(workdir, place, lock, list(own)), asked, options.chunk)


def _folders(files: Iterable[str | None]) -> set[Path]:
    return {
        path.resolve().parent for f in set(files) if (path := Path(f or "").expanduser()).is_file()
    }


def _images(
    members: list[Member], workdir: Path, options: Options, asked: stop.PreemptionHandler
) -> None:
    from resnet_jax.sweep import image_sweep  # it loads Grain

    members = image_sweep.with_their_weights_networks(members, workdir, fresh=options.fresh)
    found = image_sweep.survey(members, workdir, fresh=options.fresh)
    plan = folder.make_plan(members, [(one.fingerprint, ()) for one in found], tables=False)
    members = image_sweep.in_own_folders(members, workdir)
    with _claimed(workdir, plan, options, asked, run_files.IMAGE_SWEEP) as (place, _):
        own = {member: found[member.number] for member in options.part.share(members)}
        image_sweep.train_images(own, workdir, place, asked, options.strategy, options.chunk)


def _claimed(
    workdir: Path, plan: records.Plan, options: Options, asked: stop.PreemptionHandler, kind: str
) -> AbstractContextManager[tuple[Path, FolderLock]]:
    fresh, accept = options.fresh, options.accept_changes
    return folder.claimed(workdir, plan, options.part, asked, kind, fresh=fresh, accept=accept)


def _rows(config: Config) -> Rows:
    return rows_in(paths.work_folder(config), [config])[0]


def _kernels(config: Config) -> str:
    if config.model.kernels != "hopper":  # `auto` never takes our kernel for a single run
        return "xla"
    return TableEpoch([_rows(config)], member_mesh(config, 1)).kernels(1)


def _write_logs(config: Config, result: SweepResult) -> tuple[Epoch, ...]:
    """A regression has no accuracies, and its images are rows."""
    from resnet_jax.training.logs import Logs

    steps, workdir, curves = _rows(config).steps, Path(result.workdir), result.curves[0]
    schedule, nan, history = Schedule.of(config, steps), math.nan, []
    columns = (curves.get(name, []) for name in ("train_loss", "val_loss", "epoch_time_s"))
    for epoch, (train, val, seconds) in enumerate(np.array(list(columns)).T.tolist(), start=1):
        rate, speed = (
            float(schedule.rate(epoch * steps - 1, np)),
            steps * config.batch_size / seconds,
        )
        history.append(
            Epoch(epoch, rate, train, nan, val, nan, seconds, speed, nan, 0.0, epoch * steps)
        )
    fields = {"format_version": paths.RUN_CONFIG_VERSION, **as_dict(config)}
    try:
        text = json.dumps(fields | {"resolved": {"kernels": _kernels(config)}}, indent=2)
        paths.write_text(workdir / paths.RUN_CONFIG, text + "\n")
    except OSError as error:
        raise paths.cannot_write(error.filename or workdir, error) from None
    Logs(workdir, history)
    return tuple(history)
