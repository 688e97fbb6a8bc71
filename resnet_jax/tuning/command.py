"""`resnet-jax tune`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from input_pipeline.resources import usable_cpus
from resnet_jax import cli
from resnet_jax.baselines.workload import Workload, classes_of
from resnet_jax.errors import InputError
from resnet_jax.gpu.cards import ceilings
from resnet_jax.report.document import Document, Table
from resnet_jax.report.terminal import print_document
from resnet_jax.storage.outputs import Guard
from resnet_jax.timing import Method
from resnet_jax.training.command import read_measured_config

_MOST_JOBS = 8


def add_parser(commands: Any) -> None:
    summary = "Tune our kernels for a recipe on one Hopper card, and see whether they win."
    parser = cli.add_command(commands, "tune", run, summary)
    unused = "not used; taken so that train's arguments can be given as they are"
    cli.add_config_arguments(parser, data=unused, workdir=unused)
    count: dict[str, Any] = {"type": cli.positive, "metavar": "N"}
    parser.add_argument("--candidates", default=6, help="tilings a kernel (default: 6)", **count)
    parser.add_argument(
        "--jobs", help=f"processes that compile (default: up to {_MOST_JOBS})", **count
    )
    parser.add_argument("--again", action="store_true", help="also tune the kernels that are done")
    parser.add_argument(
        "--out", type=Path, metavar="FILE.json", help="the table to add to (default: in the cache)"
    )
    cli.add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> int:
    config = read_measured_config(args)
    if config.model.build:
        raise InputError(
            "tune is for the kernels of our ResNets. The recipe's own model runs on XLA's, which "
            "XLA tunes itself."
        )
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


if TYPE_CHECKING:
    from resnet_jax.tuning.tune import Tuning


def tuning_document(record: "Tuning") -> Document:
    hopper, xla = record.hopper.step_ms, record.xla.step_ms
    verdict = f"A step takes {hopper:.2f} ms with our kernels and {xla:.2f} ms without, so "
    verdict += f"model.kernels=auto now picks {'hopper' if hopper < xla else 'xla'} for it."
    peak = ceilings(record.machine.device, "bf16")
    rows = []
    for measured in record.passes:
        share = (
            1000 * measured.shape.bytes / measured.best_ms / peak.bytes_per_second if peak else None
        )
        rows.append((str(measured.shape), measured.kernel_ms, measured.other_ms, share))
    rows.sort(key=lambda row: -row[2])
    columns = {"kernel": "", "ours, ms": ".3f", "other, ms": ".3f", "of bandwidth": ".0%"}
    note = "The other is XLA or, for a kernel with `outer` or `then`, its parts one after another."
    won = sum(measured.winner is not None for measured in record.passes)
    facts = [f"The tiles and the verdict are in {record.table}"]
    if not rows:
        return Document("Tuning", [verdict], facts)
    facts.insert(0, f"Our kernels won {won} of {len(rows)} fusions.")
    table = Table("passes", "Fused kernels", columns, rows, note)
    return Document("Tuning", [verdict], facts, tables=[table])
