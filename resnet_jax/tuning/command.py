"""`resnet-jax tune`."""

import argparse
from pathlib import Path
from typing import Any

from input_pipeline.resources import usable_cpus
from resnet_jax import cli
from resnet_jax.baselines.workload import Workload, classes_of
from resnet_jax.report.terminal import print_document
from resnet_jax.storage.outputs import Guard
from resnet_jax.timing import Method
from resnet_jax.training.command import read_measured_config
from resnet_jax.tuning.page import tuning_document

_MOST_JOBS = 8


def add_parser(commands: Any) -> None:
    summary = "Tune our kernels for a recipe on one Hopper card, and see whether they win."
    parser = cli.add_command(commands, "tune", run, summary)
    unused = "not used; taken so that train's arguments can be given as they are"
    cli.add_config_arguments(parser, data=unused, workdir=unused)
    count: dict[str, Any] = {"type": cli.positive, "metavar": "N"}
    parser.add_argument("--candidates", default=6, help="tilings a pass (default: 6)", **count)
    parser.add_argument(
        "--jobs", help=f"processes that compile (default: up to {_MOST_JOBS})", **count
    )
    parser.add_argument("--again", action="store_true", help="also race the passes that are done")
    parser.add_argument(
        "--out", type=Path, metavar="FILE.json", help="the table to add to (default: in the cache)"
    )
    cli.add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    config = read_measured_config(args)
    if args.out:  # a table is added to, and `tune` says what is wrong with any other file
        Guard(overwrite=True, inputs=[Path(args.config)]).check(args.out, "--out")
    from resnet_jax.tuning.tune import tune

    jobs = args.jobs or min(_MOST_JOBS, usable_cpus())
    workload = Workload(config, classes_of(config), Method())
    record = tune(
        workload, args.out, args.candidates, jobs, again=args.again, overwrite=args.overwrite
    )
    print_document(tuning_document(record), cli.console(stderr=args.json))
    if args.json:
        print(cli.to_json(record))
    return 0
