"""`train` and `sweep` on tables: from the members to their work folder."""

import functools
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import Config, as_dict, check
from resnet_jax.errors import InputError, Interrupted, RunError
from resnet_jax.storage import paths
from resnet_jax.sweep import folder
from resnet_jax.sweep.members import Member, Options
from resnet_jax.sweep.results import SweepResult, read_results
from resnet_jax.sweep.run import sweep
from resnet_jax.tabular.data import Rows
from resnet_jax.tabular.epoch import TableEpoch
from resnet_jax.tabular.states import TableStates
from resnet_jax.tabular.sweep import data_of, log_rows, member_mesh, rows_in, train_tables
from resnet_jax.training import run_files
from resnet_jax.training.history import Epoch

if TYPE_CHECKING:
    from resnet_jax.training.train import TrainResult

log = logging.getLogger(__name__)


def train_table(
    config: Config, *, accept_changes: bool = False, fresh: bool = False
) -> "TrainResult":
    """A plain run on a table: a sweep of one member, with the logs of a work folder."""
    from resnet_jax.training.tracker import require_client
    from resnet_jax.training.train import TrainResult

    check(config)
    require_client(config)
    workdir = paths.work_folder(config)
    try:
        train = functools.partial(train_members, kind=run_files.TABLE_RUN)
        sweep([Member(0, config)], workdir, Options(fresh, accept_changes), train)
    except Interrupted:
        _write_logs(config, read_results(workdir))
        raise
    kernels, history = _write_logs(config, result := read_results(workdir))
    if (member := result.members[0]).status == "diverged":
        raise RunError(
            f"The loss became NaN or infinite in epoch {member.epochs + 1}. The best weights "
            "before that are kept. With --fresh, try a lower --lr."
        )
    best, early = history[(member.best_epoch or 1) - 1], member.status == "stopped early"
    if early:
        log.info(f"Stopped early: no better loss in {config.early_stopping.patience} epochs.")
    log.info(f"Best validation loss: {best.val_loss:.4g} at epoch {best.epoch}. See {workdir}")
    return TrainResult(str(workdir), kernels, early, best, history, "regression", "loss")


def train_members(
    members: list[Member],
    workdir: Path,
    options: Options,
    preemption: PreemptionHandler,
    kind: str = run_files.TABLE_SWEEP,
) -> None:
    if options.strategy not in ("auto", "vectorised"):
        raise InputError("Members on tables are always vectorised. --chunk 1 runs them in turn.")
    if kind == run_files.TABLE_SWEEP and any(member.config.log.to != "none" for member in members):
        raise InputError("log.to is for single runs on a table. A sweep's are in its results.csv.")
    runs = rows_in(workdir, [member.config for member in members], fresh=options.fresh)
    files = {Path(member.config.data.path or "").expanduser() for member in members}
    if workdir in {file.resolve().parent for file in files if file.is_file()}:
        raise InputError(
            f"{workdir} holds the data, which is never changed. Give another --workdir."
        )
    plan = folder.make_plan(members, data_of(runs), tables=True)
    own = {member.number: runs[member.number] for member in options.part.share(members)}
    with folder.claimed(workdir, plan, options, preemption, kind) as (place, lock):
        train_tables(own, TableStates(workdir, place, lock, list(own)), preemption, options.chunk)


def _kernels(run: Rows) -> str:
    if run.config.model.kernels != "hopper":  # `auto` never takes our kernel for a single run
        return "xla"
    return TableEpoch([run], member_mesh(run.config, 1)).kernels(1)


def _write_logs(config: Config, result: SweepResult) -> tuple[str, tuple[Epoch, ...]]:
    """Returns the kernels that ran, and the log's rows."""
    from resnet_jax.training.logs import Logs
    from resnet_jax.training.tracker import Tracker

    (run,) = rows_in(workdir := Path(result.workdir), [config])
    curves = (result.curves[0].get(name, []) for name in ("train_loss", "val_loss", "epoch_time_s"))
    kernels, history = _kernels(run), log_rows(run, 1, *curves)
    fields = {"format_version": paths.RUN_CONFIG_VERSION, **as_dict(config)}
    try:
        text = json.dumps(fields | {"resolved": {"kernels": kernels}}, indent=2)
        paths.write_text(workdir / paths.RUN_CONFIG, text + "\n")
    except OSError as error:
        raise paths.cannot_write(error.filename or workdir, error) from None
    with Tracker(config, workdir) as tracker:
        Logs(workdir, history, forward=tracker.add)
    return kernels, tuple(history)
