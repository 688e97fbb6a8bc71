"""`resnet-jax bench ...`."""

import argparse
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from resnet_jax import cli
from resnet_jax.baselines.workload import QUICK_TORCH_MODES, TORCH_MODES, Workload, classes_of
from resnet_jax.bench_record import B, Progress, RecordFile
from resnet_jax.benchmark import forward as inference
from resnet_jax.benchmark import page
from resnet_jax.benchmark import suite_command as suite
from resnet_jax.benchmark.cases import baselines
from resnet_jax.benchmark.infer import bench_infer
from resnet_jax.benchmark.input import bench_input
from resnet_jax.benchmark.scan import LARGEST_BATCH, bench_scan
from resnet_jax.benchmark.suite_page import scan_document
from resnet_jax.benchmark.train import bench_train
from resnet_jax.cluster.preemption import signals_interrupt
from resnet_jax.config import Config
from resnet_jax.errors import Interrupted
from resnet_jax.report.document import Document
from resnet_jax.report.terminal import print_document
from resnet_jax.storage import paths
from resnet_jax.storage.outputs import Guard
from resnet_jax.timing import Method
from resnet_jax.training.command import read_measured_config
from resnet_jax.workloads import command as workloads

_USUAL_STEPS = "20, or enough for half a second"
_WORKDIR = "the record goes to DIR-bench (default: checkpoints/<recipe>)"
_DATA = "a data set's folder, read only for its class count"

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    kinds = cli.add_group(commands, "bench", "Measure speed, beside PyTorch and other baselines.")

    summary = "Time the trainer's own step, on synthetic data of the recipe's shapes."
    parser = cli.add_command(kinds, "train", run_train, summary)
    cli.add_config_arguments(parser, data=_DATA, workdir=_WORKDIR)
    _add_shared_arguments(parser, ("torch", "flax"), _USUAL_STEPS)
    _add_choice(parser, "--torch-modes", TORCH_MODES, TORCH_MODES)
    parser.add_argument(
        "--batch-sizes",
        nargs="*",
        type=_sizes,
        metavar="N,N",
        help="scan these, or else double the batch, until memory runs out",
    )

    summary = "Time inference by batch size, for each back end, with the norms folded."
    parser = cli.add_command(kinds, "infer", run_infer, summary)
    cli.add_config_arguments(parser, data=_DATA, workdir=_WORKDIR)
    _add_shared_arguments(parser, ("torch", "flax"), _USUAL_STEPS)
    _add_choice(parser, "--torch-modes", inference.TORCH_MODES, inference.DEFAULT_TORCH_MODES)
    _add_choice(parser, "--back-ends", tuple(inference.BACK_ENDS), tuple(inference.BACK_ENDS))
    parser.add_argument(
        "--batch-sizes",
        nargs="+",
        type=_sizes,
        default=[],
        metavar="N,N",
        help="to time (default: --batch-size if given, or else 1,8,256, and on a CPU 1,8)",
    )

    summary = "Time the training of seven networks, and write a summary to post."
    parser = cli.add_command(kinds, "suite", suite.run, summary)
    suite.add_arguments(parser)
    _add_shared_arguments(parser, ("torch", "flax"), _USUAL_STEPS)
    _add_choice(parser, "--torch-modes", TORCH_MODES, QUICK_TORCH_MODES)

    parser = cli.add_command(kinds, "input", run_input, "Time the loader alone.")
    cli.add_config_arguments(parser, workdir=_WORKDIR)
    _add_shared_arguments(parser, ("torch",), "enough for two seconds")
    parser.add_argument(
        "--originals", metavar="DIR", help="the image files for PyTorch, when --data is packed"
    )

    workloads.add_parsers(kinds)


def _add_shared_arguments(
    parser: argparse.ArgumentParser, others: tuple[str, ...], default_steps: str
) -> None:
    parser.add_argument(
        "--against",
        type=cli.list_of(("torch", "flax")),
        default=[],
        metavar=",".join(others),
        help="also time these baselines, each in its own process",
    )
    count: dict[str, Any] = {"type": cli.positive, "metavar": "N"}
    parser.add_argument("--rounds", default=5, help="timed rounds (default: 5)", **count)
    parser.add_argument("--steps", help=f"batches a round (default: {default_steps})", **count)


def _add_choice(
    parser: argparse.ArgumentParser, flag: str, choices: Sequence[str], default: Sequence[str]
) -> None:
    usual = "all" if default == choices else ",".join(default)
    parser.add_argument(
        flag,
        type=cli.list_of(choices),
        default=default,
        metavar="NAMES",
        help=f"some of {', '.join(choices)} (default: {usual})",
    )


def _sizes(text: str) -> list[int]:
    sizes = [cli.positive(size.strip()) for size in text.split(",")]
    if max(sizes) > LARGEST_BATCH:
        raise argparse.ArgumentTypeError(f"{max(sizes):,} is above the limit of {LARGEST_BATCH:,}")
    return sizes


def run_input(args: argparse.Namespace) -> int:
    config = cli.read_config(args)
    if "flax" in args.against:
        log.info("Flax has no loader of its own to time.")
    method, torch = Method(args.rounds, args.steps), "torch" in args.against
    records = bench_input(config, method, against_torch=torch, originals=args.originals)
    return _run(records, page.input_document, config, args)


def run_train(args: argparse.Namespace) -> int:
    workload = _read_workload(args)
    config, others = workload.config, baselines(workload.config, args.against, args.torch_modes)
    if args.batch_sizes is None:
        return _run(bench_train(workload, others), page.train_document, config, args)
    return _run(bench_scan(workload, _batch_sizes(args), others), scan_document, config, args)


def run_infer(args: argparse.Namespace) -> int:
    workload = _read_workload(args)
    config = workload.config
    given = [config.batch_size] if "batch_size" in cli.changes(args) else []
    others = baselines(config, args.against, args.torch_modes, training=False)
    records = bench_infer(workload, _batch_sizes(args) or given, args.back_ends, others)
    return _run(records, page.infer_document, config, args)


def _run(
    records: Progress[B], draw: Callable[[B], Document], config: Config, args: argparse.Namespace
) -> int:
    """The record goes beside the run's work folder, which a benchmark never touches."""
    folder = Path(f"{paths.work_folder(config)}-bench")
    data = [cli.user_path(config.data.path)] if config.data.path else []
    Guard(read_only=data).check_folder(folder, "--workdir")
    file = RecordFile(folder)
    with signals_interrupt("Nothing had been measured yet."):
        record = file.save_each(records)
    print_document(draw(record), cli.console(stderr=args.json), whole=True)
    if file.save(record):  # again, since a signal may have cut the last save short
        log.info(f"Saved as {file.path}")
    if args.json:
        print(cli.to_json(record))
    if record.not_measured:
        return Interrupted.exit_status
    # Running out of memory is a finding, unless nothing else was found.
    endings = {getattr(result, "status", "ok") for result in record.results}
    return int("failed" in endings or "ok" not in endings or bool(getattr(record, "failed", None)))


def _read_workload(args: argparse.Namespace) -> Workload:
    config = read_measured_config(args)
    num_classes = classes_of(config)
    if "data.path" in cli.changes(args):
        from resnet_jax.training.data import find_dataset

        num_classes = len(find_dataset(config).classes)
    return Workload(config, num_classes, Method(args.rounds, args.steps))


def _batch_sizes(args: argparse.Namespace) -> list[int]:
    return sorted({size for sizes in args.batch_sizes for size in sizes})
