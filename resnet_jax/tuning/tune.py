"""`tune`: find the tiles of a recipe's kernels on this card, and whether its step gains by them."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax

from resnet_jax.baselines.workload import OURS, Workload
from resnet_jax.benchmark import jax_step
from resnet_jax.cluster import child
from resnet_jax.config import Config, override, public_settings
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import devices
from resnet_jax.gpu.devices import PRECISIONS
from resnet_jax.kernels.hopper import check
from resnet_jax.kernels.hopper import table as tables
from resnet_jax.kernels.hopper.table import KernelTime, StepTime, TileTable
from resnet_jax.kernels.hopper.tiles import Shape, candidates
from resnet_jax.models.kernel_plan import plan_kernels, work_of
from resnet_jax.records import Machine, Record, Settings, now
from resnet_jax.storage import paths
from resnet_jax.timing import Measurement
from resnet_jax.tuning import autotune
from resnet_jax.tuning.autotune import TunedKernel
from resnet_jax.tuning.pool import KernelCrash, in_pool

_MOST_CRASHES = 4

Autotune = Callable[[Sequence[Shape], TileTable], Iterator[TunedKernel]]

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Tuning(Record):
    settings: Settings
    table: str
    """The file that the tiles went to."""
    passes: list[KernelTime]
    races: list[TunedKernel]
    """Of the kernels that the file did not hold yet."""
    hopper: Measurement
    xla: Measurement


def tune(
    workload: Workload,
    out: Path | None,
    most: int,
    jobs: int,
    *,
    again: bool,
    overwrite: bool = False,
) -> Tuning:
    """For one device, which has `batch_size` images. An interrupted call loses no tuned kernel."""
    config = override(workload.config, {"model.kernels": "hopper"})
    card, shapes = child.call(_survey, config)
    path = out or tables.cached_path(card.name)
    paths.require_writable(path.absolute().parent, "--out")
    table = _table_to_extend(path, card.name, kept=bool(out) and not overwrite)
    if again:
        others = tuple(measured for measured in table.passes if measured.shape not in shapes)
        table = dataclasses.replace(table, passes=others, crashed=())
    run = functools.partial(_tune_in_pool, jobs, card.multiprocessors, most)
    table, tuned = tune_all(shapes, table, path, run)

    log.info("Timing the whole step, with the kernels and without...")
    hopper, machine = _time_step(workload, config, str(path))
    config = override(config, {"model.kernels": "auto"})
    xla, _ = _time_step(workload, config, "none")
    step = StepTime(work_of(config, "gpu", 1), hopper.step_ms, xla.step_ms)
    _save(table.updated(dataclasses.replace(table, steps=(step,))), path)
    return Tuning(
        date=now(),
        machine=machine,
        settings=public_settings(workload.config),
        table=str(path),
        passes=[measured for measured in table.passes if measured.shape in shapes],
        races=tuned,
        hopper=hopper,
        xla=xla,
    )


def tune_all(
    shapes: Sequence[Shape], table: TileTable, path: Path, run: Autotune
) -> tuple[TileTable, list[TunedKernel]]:
    """The largest first, and plain kernels before those that must beat their tuned parts."""
    done = {measured.shape for measured in table.passes if measured.tiles}
    wanted = [shape for shape in shapes if shape not in done and candidates(shape)]
    wanted.sort(key=lambda shape: -shape.bytes)
    tuned: dict[Shape, TunedKernel] = {}
    crashes = 0
    while left := [shape for shape in wanted if shape not in tuned]:
        try:
            for one in run([shape for shape in left if shape == shape.plain] or left, table):
                tuned[one.result.shape] = one
                log.info(f"{len(tuned)}/{len(wanted)} {one.result.shape}")
                for tiles, reason in one.rejected:
                    log.warning(f"{one.result.shape} with {tiles} {reason}.")
                _save(
                    table := table.updated(dataclasses.replace(table, passes=(one.result,))), path
                )
        except KernelCrash as crash:
            _save(
                table := dataclasses.replace(table, crashed=(*table.crashed, crash.attempt)), path
            )
            if (crashes := crashes + 1) == _MOST_CRASHES:
                raise RunError(
                    f"{crash} That is {crashes} such kernels, so tuning stops."
                ) from None
            log.warning(f"{crash} Going on without it.")
    return table, list(tuned.values())


def _table_to_extend(path: Path, card: str, *, kept: bool) -> TileTable:
    """One that is damaged or for another JAX is begun anew, unless it is to be `kept`."""
    try:
        table = tables.read_table(path) if path.exists() else None
    except tables.DamagedTableError as error:
        if kept:
            raise InputError(f"{error} Give another --out, or --overwrite.") from None
        table = None
    if table and (table.card, table.jax) == (card, jax.__version__):
        return table
    if table and kept:
        raise InputError(
            f"{path} is for {table.card} under JAX {table.jax}, and this is {card} under "
            f"{jax.__version__}. Give another --out, or --overwrite."
        )
    return TileTable(card, date=now(), jax=jax.__version__)


def _save(table: TileTable, path: Path) -> None:
    try:
        tables.write_table(table, path)
    except OSError as error:
        raise paths.cannot_write(path, error) from None


def _time_step(workload: Workload, config: Config, tiles: str) -> tuple[Measurement, Machine]:
    workload = dataclasses.replace(workload, config=config, max_devices=1)
    with child.Child({tables.VARIABLE: tiles}) as process:
        return process.call(jax_step.measure, OURS, workload)


def _survey(config: Config) -> tuple[devices.HopperCard, tuple[Shape, ...]]:
    device = devices.data_mesh(config.batch_size, 1).devices.flat[0]
    if not (card := devices.hopper_card(device)):
        raise InputError(
            "tune needs an NVIDIA card of compute capability 9.0, such as an H100 or an H200. "
            "Other devices have nothing to tune."
        )
    if not (plan := plan_kernels(config, device.platform, 1, card).hopper):
        raise InputError("A frozen backbone runs on stock layers, which have nothing to tune.")
    if (
        plan.small
        and (error := check.small_norm_error(PRECISIONS[config.precision].dtype)) > check.TOLERANCE
    ):
        raise RunError(f"The kernels of small norms are wrong on this card, by {error:.3g}.")
    return card, plan.passes


def _tune_in_pool(
    jobs: int, multiprocessors: int, most: int, shapes: Sequence[Shape], known: TileTable
) -> Iterator[TunedKernel]:
    calls = [
        functools.partial(autotune.tune_kernel, s, known, multiprocessors, most) for s in shapes
    ]
    return in_pool(calls, jobs)
