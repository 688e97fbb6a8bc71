"""`resnet-jax profile` and `resnet-jax analyze`."""

import argparse
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from resnet_jax import cli
from resnet_jax.baselines.workload import TORCH_MODES
from resnet_jax.errors import InputError
from resnet_jax.gpu.cards import Card
from resnet_jax.hardware.record import read_ceilings
from resnet_jax.profiling.profile import BASELINE_FOLDER, Capture, capture_images, profile
from resnet_jax.training.command import read_measured_config

MOST_STEPS = 1000

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    summary = "Trace the training loop, and say where the GPU's time goes."
    parser = cli.add_command(commands, "profile", run_profile, summary)
    workdir = "the trace goes to DIR-profile (default: checkpoints/<recipe>)"
    cli.add_config_arguments(parser, tables=True, workdir=workdir)
    parser.add_argument(
        "--steps",
        type=cli.positive,
        default=20,
        metavar="N",
        help="steps to trace (default: 20)",
    )
    parser.add_argument("--nsys", action="store_true", help="trace with Nsight Systems")
    parser.add_argument("--against", choices=["torch"], help="also trace PyTorch, and compare")
    parser.add_argument(
        "--torch-mode",
        "--torch-modes",
        metavar="NAME",
        choices=TORCH_MODES,
        default="auto",
        help=f"one of {', '.join(TORCH_MODES)} (default: cuda-graph, and on a CPU eager)",
    )
    _add_shared_arguments(parser)

    summary = "Say where the GPU's time goes in a trace of JAX, PyTorch or Nsight Systems."
    parser = cli.add_command(commands, "analyze", run_analyze, summary)
    parser.add_argument(
        "trace",
        type=Path,
        metavar="TRACE",
        help="a file, or a folder with one or with one for each rank",
    )
    parser.add_argument("--against", type=Path, metavar="TRACE", help="say why the two differ")
    _add_shared_arguments(parser)


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ceilings",
        type=Path,
        metavar="FILE.json",
        help="draw the roofline with the rates in a record from hardware --out",
    )
    cli.add_document_arguments(parser)


def run_profile(args: argparse.Namespace, capture: Capture = capture_images) -> int:
    config = read_measured_config(args)
    if args.steps > MOST_STEPS:
        raise InputError(f"--steps is {args.steps:,}, but a trace holds at most {MOST_STEPS:,}.")
    data = [cli.user_path(config.data.path)] if config.data.path else []
    cli.check_documents(args, data, read_only=list(filter(Path.is_dir, data)))
    ceilings = read_ceilings(args.ceilings) if args.ceilings else None
    torch_mode = args.torch_mode if args.against else None
    folder = profile(capture, config, args.steps, use_nsys=args.nsys, torch_mode=torch_mode)
    log.info(f"The trace is in {folder}")
    return _analyze(folder, folder / BASELINE_FOLDER if args.against else None, ceilings, args)


def run_analyze(args: argparse.Namespace) -> int:
    cli.check_documents(args, [path for path in (args.trace, args.against) if path])
    ceilings = read_ceilings(args.ceilings) if args.ceilings else None
    for path in filter(None, (args.trace, args.against)):
        _refuse_untraced_run(path)
    return _analyze(args.trace, args.against, ceilings, args)


def _refuse_untraced_run(path: Path) -> None:
    """Its checkpoints hold JSON files, one of which would be taken for a damaged trace."""
    from resnet_jax.profiling.traces import locate

    is_run = os.path.isfile(path / "training_log.csv") and os.path.isdir(path / "checkpoints")
    if is_run and locate(path)[0].is_relative_to(path / "checkpoints"):
        raise InputError(
            f"The run in {path} was not traced. Give its arguments to resnet-jax profile, or "
            "train with --set trace.steps=20."
        )


def _analyze(
    trace: Path, against: Path | None, ceilings: Card | None, args: argparse.Namespace
) -> int:
    from resnet_jax.profiling.analysis import analyze
    from resnet_jax.profiling.comparison import compare
    from resnet_jax.profiling.page import analysis_document
    from resnet_jax.profiling.timeline_figure import timeline_figure

    analysis, timeline = analyze(trace, ceilings)
    comparison = compare(analysis, analyze(against)[0]) if against else None
    document = analysis_document(analysis, comparison)
    if args.html or args.export:
        document.figures.insert(2 if comparison else 1, timeline_figure(timeline))
    cli.publish(document, args)
    if args.json:
        extra = {"comparison": dataclasses.asdict(comparison)} if comparison else {}
        print(cli.to_json(dataclasses.asdict(analysis) | extra))
    return 0
