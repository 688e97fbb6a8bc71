"""A whole run: check everything, continue or begin, and hand over to the loop."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.index import Dataset
from input_pipeline.loader import Loader
from resnet_jax.cluster import preemption as stop
from resnet_jax.cluster import slurm
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.config import Config, check
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import allocator, devices
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.networks import NETWORKS, is_resnet, takes_tables
from resnet_jax.storage import paths
from resnet_jax.training import finetune, resume
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.data import (
    build_loader,
    describe_reading,
    find_dataset,
    require_whole_batch,
)
from resnet_jax.training.display import Display
from resnet_jax.training.history import Epoch
from resnet_jax.training.loop import Loop
from resnet_jax.training.optimizer import peak_rate
from resnet_jax.training.record import RunRecord
from resnet_jax.training.selection import choose_images
from resnet_jax.training.workfolder import Keeper, WorkFolder


@dataclass(frozen=True)
class TrainResult:
    workdir: str
    kernels: str
    stopped_early: bool
    best: Epoch
    history: tuple[Epoch, ...]


def train(config: Config, *, accept_changes: bool = False, fresh: bool = False) -> TrainResult:
    check(config)
    require_classifier(config)
    workdir, asked = paths.work_folder(config), stop.current()
    with Cluster(asked, config.cluster.timeout_seconds) as cluster:
        asked.set_limits(
            config.time_budget_seconds, slurm.seconds_left() if cluster.leads else None
        )
        display = Display(quiet=not cluster.leads)
        dataset = choose_images(config, find_dataset(config, _begun(workdir, cluster, fresh)))
        paths.require_outside(workdir, dataset.root, "--workdir")
        if cluster.leads:
            paths.require_writable(workdir, "--workdir")
        begun = None if fresh else workdir
        decided, weights = finetune.find_weights(config, begun) if cluster.leads else ({}, None)
        if decided := cluster.share(decided):
            config = finetune.adopt(config, decided)
        try:
            with devices.memory_advice(config), contextlib.ExitStack() as stack:
                step, loader = prepare(config, dataset, cluster)
                stack.enter_context(loader)
                trained = weights() if weights else None  # before --fresh may move them
                keeper, start = Keeper(), None
                if cluster.leads:
                    wanted = resume.new_record(step, dataset, cluster.size)
                    keeper = stack.enter_context(folder := WorkFolder(workdir, config, asked))
                    if folder.has_lost_its_checkpoints:
                        folder.make_room()
                    if fresh:
                        folder.make_room()
                        asked.advice = "The same command without --fresh continues the run."
                    start = resume.find_start(workdir, step, wanted, accept_changes=accept_changes)
                    if trained and not start.state.step:
                        state = finetune.start_from(trained, start.state, dataset.classes)
                        start = start._replace(state=state)
                    folder.begin(start.record)
                state, record, messages = _from_the_leader(start, step, cluster)

                display.banner(_banner(step, loader, workdir))
                for name, line in describe_reading(dataset):
                    display.banner({name: line})
                for message in messages:
                    display.say(message)
                if record.is_over(config):
                    display.say(
                        "This run is over; there is nothing to do. More --epochs extends it."
                    )
                else:
                    record = Loop(step, loader, display, keeper, cluster, asked).run(state, record)
        except DataError as error:
            raise RunError(str(error)) from None
        except OSError as error:
            raise paths.cannot_write(error.filename or workdir, error) from None

    early, best = len(record.history) < config.epochs, record.best or record.history[-1]
    if early:
        display.say(f"Stopped early: no better top-1 in {config.early_stopping.patience} epochs.")
    display.say(f"Best top-1: {best.val_acc:.2f}% at epoch {best.epoch}. The run is in {workdir}")
    return TrainResult(str(workdir), record.kernels, early, best, record.history)


def require_classifier(config: Config) -> None:
    if takes_tables(name := config.model.name):
        raise InputError(f"{name} takes tables: use the train or the sweep command.")
    if NETWORKS[name].detects:
        raise InputError(
            f"model.name is {name}, a detector, and the data sets here have no boxes. "
            f"Time it on synthetic boxes with bench train --set model.name={name}."
        )


def prepare(config: Config, dataset: Dataset, cluster: Cluster) -> tuple[TrainStep, Loader]:
    """The step over all processes' devices, and the loader of this process's share."""
    require_whole_batch(config, dataset)
    own = resume.experiment(config) | {"epochs": config.epochs}
    own |= {"training images": len(dataset.train), "validation images": len(dataset.val)}
    leaders = cluster.share(own)
    if odd := [key for key in own if own[key] != leaders.get(key)]:
        raise InputError(
            f"Process {cluster.rank} differs from process 0 in {', '.join(odd)}. "
            "Give every process the same command and the same data."
        )
    mesh = allocator.limited_mesh(config)
    enable_compile_cache()
    step = TrainStep(config, len(dataset.classes), mesh)
    rows = devices.own_rows(mesh, config.batch_size)
    return step, build_loader(config, dataset, rows, cluster.task.neighbours)


def _begun(workdir: Path, cluster: Cluster, fresh: bool) -> RunRecord | None:
    record = resume.begun_record(workdir) if cluster.leads and not fresh else None
    fields = cluster.share(dataclasses.asdict(record) if record else None)
    return RunRecord.from_json(fields) if fields else None


def _from_the_leader(start: resume.Start | None, step: TrainStep, cluster: Cluster) -> resume.Start:
    """Only the leader reads the work folder, so the other hosts need not even see it."""
    fields = cluster.share(dataclasses.asdict(start.record) if start else None)
    state = cluster.share_arrays(start.state if start else step.initial_state())
    return resume.Start(state, RunRecord.from_json(fields), start.messages if start else ())


def _sizes(config: Config) -> str:
    text = f"{config.data.image_size} px"
    trained_at = [str(size) for size in (config.resizing.start, config.train_size) if size]
    if trained_at != [str(config.data.image_size)]:
        text += f", trained at {' to '.join(trained_at)}"
    return text + f", validated at {config.val_size}" * (config.val_size != config.train_size)


def _banner(step: TrainStep, loader: Loader, workdir: Path) -> dict[str, str]:
    config, dataset = step.config, loader.dataset
    precision: str = config.precision
    if (effective := devices.effective_precision(precision, step.mesh)) != precision:
        precision += f" (computed as {effective} on this device)"
    form = f", {config.model.stem} stem"
    if not is_resnet(config.model.name):
        form = "" if config.model.width == 64 else f" at {config.model.width}/64 of its width"
    sharded = config.variables == "parameter_server" and step.mesh.size > 1
    return {
        "Model": f"{config.model.name}{form}, {step.parameter_count:,} parameters"
        + (f", from {config.model.weights}" if config.model.weights else "")
        + ", backbone frozen" * config.model.freeze_backbone,
        "Device": devices.describe(step.mesh) + ", each with a shard of the variables" * sharded,
        "Precision": precision,
        "Kernels": str(step.plan),
        "Data": f"{dataset.root} ({dataset.layout})",
        "Found": f"{len(dataset.classes):,} classes, {len(dataset.train):,} training and "
        f"{len(dataset.val):,} validation images"
        + (f"; {len(dataset.test):,} test images stay unseen" if dataset.test else ""),
        "Loader": f"{_sizes(config)}, workers: {loader.workers}, "
        + ("decoded once" if loader.cached else "decoded every epoch"),
        "Schedule": f"{config.epochs} x {loader.steps_per_epoch:,} steps, batch "
        f"{config.batch_size}, {config.optimizer.name} at {peak_rate(config):g}",
        "Work folder": str(workdir),
    }
