"""`tune`: find the tiles of a recipe's kernels on this card, and whether its step gains by them."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from resnet_jax.baselines.workload import OURS, Workload
from resnet_jax.benchmark import conditions
from resnet_jax.benchmark.isolated import measure_alone
from resnet_jax.cluster import child
from resnet_jax.config import Config, override, public_settings
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import devices
from resnet_jax.gpu.devices import PRECISIONS
from resnet_jax.kernels.hopper import check
from resnet_jax.kernels.hopper import table as tables
from resnet_jax.kernels.hopper.table import PassTime, StepTime, Table
from resnet_jax.kernels.hopper.tiles import Shape, candidates
from resnet_jax.models.kernel_plan import plan_kernels, work_of
from resnet_jax.storage import paths
from resnet_jax.timing import Measurement
from resnet_jax.tuning import autotune as kernel_race
from resnet_jax.tuning.autotune import Race
from resnet_jax.tuning.pool import KernelCrash, in_pool

_MOST_CRASHES = 4

Races = Callable[[Sequence[Shape], Table], Iterator[Race]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    date: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    table: str
    """The file that the tiles went to."""
    passes: list[PassTime]
    races: list[Race]
    """Of the passes that the file did not hold yet."""
    hopper: Measurement
    xla: Measurement
    format_version: int = conditions.FORMAT_VERSION


def tune(
    workload: Workload,
    out: Path | None,
    most: int,
    jobs: int,
    *,
    again: bool,
    overwrite: bool = False,
) -> Tuning:
    """For one device, which has `batch_size` images. An interrupted call loses no finished pass."""
    config = override(workload.config, {"model.kernels": "hopper"})
    card, shapes = child.call(_survey, config)
    path = out or tables.cached_path(card.name)
    paths.require_writable(path.absolute().parent, "--out")
    table = _table_to_extend(path, card.name, kept=bool(out) and not overwrite)
    if again:
        others = tuple(measured for measured in table.passes if measured.shape not in shapes)
        table = dataclasses.replace(table, passes=others, crashed=())
    run = functools.partial(_race_in_processes, jobs, card.multiprocessors, most)
    table, races = race_all(shapes, table, path, run)

    alone = dataclasses.replace(workload, max_devices=1)
    with _only_the_tiles_of(table):
        log.info("Timing the whole step, with the kernels and without...")
        hopper, machine = measure_alone(OURS, dataclasses.replace(alone, config=config))
        config = override(config, {"model.kernels": "auto"})
        xla, _ = measure_alone(OURS, dataclasses.replace(alone, config=config))
    step = StepTime(work_of(config, "gpu", 1), hopper.step_ms, xla.step_ms)
    _save(table.updated(dataclasses.replace(table, steps=(step,))), path)
    passes = [measured for measured in table.passes if measured.shape in shapes]
    settings = public_settings(workload.config)
    return Tuning(conditions.now(), machine or {}, settings, str(path), passes, races, hopper, xla)


def race_all(
    shapes: Sequence[Shape], table: Table, path: Path, run: Races
) -> tuple[Table, list[Race]]:
    """The largest first, and plain passes before those that must beat their parts at their best."""
    done = {measured.shape for measured in table.passes if measured.tiles}
    wanted = [shape for shape in shapes if shape not in done and candidates(shape)]
    wanted.sort(key=lambda shape: -shape.bytes)
    races: dict[Shape, Race] = {}
    crashes = 0
    while left := [shape for shape in wanted if shape not in races]:
        try:
            for race in run([shape for shape in left if shape == shape.plain] or left, table):
                races[race.result.shape] = race
                log.info(f"{len(races)}/{len(wanted)} {race.result.shape}")
                for tiles, reason in race.rejected:
                    log.warning(f"{race.result.shape} with {tiles} {reason}.")
                _save(
                    table := table.updated(dataclasses.replace(table, passes=(race.result,))), path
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
    return table, list(races.values())


def _table_to_extend(path: Path, card: str, *, kept: bool) -> Table:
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
    return Table(card, date=conditions.now(), jax=jax.__version__)


def _save(table: Table, path: Path) -> None:
    try:
        tables.write_table(table, path)
    except OSError as error:
        raise paths.cannot_write(path, error) from None


@contextlib.contextmanager
def _only_the_tiles_of(table: Table) -> Iterator[None]:
    """With no verdict on a whole step, so that `auto` stays with XLA."""
    before = os.environ.get(tables.VARIABLE, "")
    with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
        _save(dataclasses.replace(table, steps=()), path := Path(folder, "tiles.json"))
        os.environ[tables.VARIABLE] = str(path)
        try:
            yield
        finally:
            os.environ[tables.VARIABLE] = before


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
        not plan.passes
        and (error := check.strip_error(PRECISIONS[config.precision].dtype)) > check.TOLERANCE
    ):
        raise RunError(f"The kernels of small norms are wrong on this card, by {error:.3g}.")
    return card, plan.passes


def _race_in_processes(
    jobs: int, multiprocessors: int, most: int, shapes: Sequence[Shape], known: Table
) -> Iterator[Race]:
    calls = [functools.partial(kernel_race.race, s, known, multiprocessors, most) for s in shapes]
    return in_pool(calls, jobs)
