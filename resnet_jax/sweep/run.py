"""A whole sweep, or one part of it: check everything, continue or begin, and merge the results."""

from collections.abc import Callable
from pathlib import Path

from input_pipeline.errors import DataError
from resnet_jax.cluster import slurm, tasks
from resnet_jax.cluster.preemption import PreemptionHandler, current
from resnet_jax.config import override
from resnet_jax.errors import InputError, Interrupted, RunError
from resnet_jax.storage import paths
from resnet_jax.sweep import folder, records
from resnet_jax.sweep.members import Member, Options
from resnet_jax.sweep.results import SweepResult, merge
from resnet_jax.training import run_files

Trainer = Callable[[list[Member], Path, Options, PreemptionHandler], None]


def sweep(
    members: list[Member],
    workdir: Path,
    options: Options | None = None,
    train: Trainer | None = None,
) -> SweepResult:
    """Asked to stop, it saves and raises `Interrupted`, and the same call continues.

    `train` takes the part's members to their end. By default they are members on images.
    """
    config, preemption = members[0].config, current()
    if tasks.this_task().size > 1:
        raise InputError("This runs as one task. To use several nodes, see slurm/sweep.sbatch.")
    preemption.set_limits(config.time_budget_seconds, slurm.seconds_left())
    paths.require_writable(workdir, "--workdir")
    try:
        try:
            (train or _images)(members, workdir, options or Options(), preemption)
        except (Interrupted, KeyboardInterrupt):
            if (workdir / records.PLAN).exists():
                merge(workdir)
            raise
        return merge(workdir)
    except DataError as error:
        raise RunError(str(error)) from None
    except OSError as error:
        raise paths.cannot_write(error.filename or workdir, error) from None


def _is_from_before_best_by(workdir: Path) -> bool:
    return records.is_sweep(workdir) and "best_by" not in records.read_plan(workdir).settings(0)


def _images(
    members: list[Member], workdir: Path, options: Options, preemption: PreemptionHandler
) -> None:
    from resnet_jax.sweep import image_sweep  # it loads Grain

    members = image_sweep.with_their_weights_networks(members, workdir, fresh=options.fresh)
    found = image_sweep.survey(members, workdir, fresh=options.fresh)
    plan = folder.make_plan(members, [(one.fingerprint, ()) for one in found], tables=False)
    if not options.fresh and _is_from_before_best_by(workdir):  # it keeps its rule, and its plan
        plan.shared.pop("best_by", None)
        members = [Member(m.number, override(m.config, {"best_by": "auto"})) for m in members]
    members = image_sweep.in_own_folders(members, workdir)
    with folder.claimed(workdir, plan, options, preemption, run_files.IMAGE_SWEEP) as (place, _):
        own = {member: found[member.number] for member in options.part.share(members)}
        image_sweep.train_images(own, workdir, place, preemption, options.strategy, options.chunk)
