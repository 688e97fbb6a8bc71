"""`resnet-jax hardware`."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

from resnet_jax import cli, console
from resnet_jax.cluster import tasks
from resnet_jax.cluster.preemption import PreemptionHandler, signals_interrupt
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.hardware.record import PARTS, Hardware
from resnet_jax.records import read_fields

LONGEST_BURN_SECONDS = 7 * 24 * 3600

_TABLES = ("products", "linpack", "memory", "patterns", "transfers", "devices")
_FIGURES = ("memory", "transfers")


def add_parser(commands: Any) -> None:
    summary = "Measure this machine against its data sheet, and say whether it is healthy."
    parser = cli.add_command(commands, "hardware", run, summary)
    parser.add_argument(
        "--burn",
        type=cli.positive,
        default=0,
        metavar="SECONDS",
        help="hold a verified load on every device for this long, and test their memory",
    )
    parser.add_argument(
        "--skip",
        type=cli.list_of(PARTS),
        default=[],
        metavar="PARTS",
        help=f"leave out some of: {', '.join(PARTS)}",
    )
    parser.add_argument("--out", type=cli.user_path, metavar="FILE.json", help="write the record")
    cli.add_document_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.burn > LONGEST_BURN_SECONDS:
        raise InputError(f"--burn is {args.burn:,} s, but the most is {LONGEST_BURN_SECONDS:,}.")
    cli.check_documents(args, tables=_TABLES, figures=_FIGURES)
    if args.out:
        args.guard.check(args.out, "--out", _is_hardware_record)
    if args.burn and "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.88")  # for the pattern
    from resnet_jax.cluster.distributed import Cluster
    from resnet_jax.hardware.page import hardware_document
    from resnet_jax.hardware.survey import survey

    leads = tasks.is_leader()
    stop = PreemptionHandler(
        lambda text, status: cli.fail(text, status, as_json=args.json and leads)
    )
    stop.outcome, stop.advice = "Nothing was changed.", ""
    with (
        console.reserved(),
        Cluster(stop, Config().cluster.timeout_seconds) as cluster,
        signals_interrupt("There is no verdict."),
    ):
        record = survey(cluster, args.burn, args.skip)
    if leads:
        document = hardware_document(record)
        try:
            cli.publish(document, args)
        finally:
            if args.out:
                cli.write_file(args.out, cli.to_json(record) + "\n", "The record")
        cli.console(stderr=args.json).print(f"\n{document.verdicts[0]}", style="bold")
        if args.json:
            print(cli.to_json(record))
    return int(record.verdict == "fail")


def _is_hardware_record(path: Path) -> bool:
    with contextlib.suppress(InputError):
        return read_fields(path)[0] == Hardware.kind
    return False
