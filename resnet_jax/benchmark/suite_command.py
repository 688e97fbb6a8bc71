"""`resnet-jax bench suite`, and the folder that it keeps."""

import argparse
import functools
import logging
from pathlib import Path

from resnet_jax import cli
from resnet_jax.benchmark import suite
from resnet_jax.benchmark.scores import read_scores
from resnet_jax.benchmark.suite_page import results_table, suite_document
from resnet_jax.cluster.preemption import signals_interrupt
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.report.markdown import render_markdown
from resnet_jax.report.terminal import print_document
from resnet_jax.storage import own_reports, paths
from resnet_jax.storage.lock import FolderLock
from resnet_jax.storage.outputs import Guard
from resnet_jax.timing import Method
from resnet_jax.workloads.command import WORKLOADS

_TABLE, _SUMMARY = "suite.csv", "summary.md"

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, choices, default, usual in (
        ("--models", tuple(suite.BATCH_SIZES), tuple(suite.BATCH_SIZES), "all"),
        ("--precisions", suite.PRECISIONS, None, "all, and on a CPU fp32"),
        ("--devices", suite.DEVICES, suite.DEVICES, "both"),
        ("--variables", suite.VARIABLES, suite.VARIABLES, "both, with several devices"),
        ("--workloads", WORKLOADS, None, "none"),
    ):
        parser.add_argument(
            flag,
            nargs="+",
            type=cli.list_of(choices),
            default=[default] if default else [],
            metavar="NAMES",
            help=f"some of {', '.join(choices)} (default: {usual})",
        )
    parser.add_argument(
        "--out", "--workdir", metavar="DIR", help="the results' folder (default: checkpoints/suite)"
    )
    parser.add_argument(
        "--batch-size",
        dest="batch_for_each",
        type=cli.positive,
        metavar="N",
        help=f"for each device (default: the model's own, and on a CPU {suite.CPU_BATCH_SIZE})",
    )
    parser.add_argument("--again", action="store_true", help="also measure the cases that are done")
    cli.add_overwrite_argument(parser)
    cli.add_set_argument(parser, "model.width=8")


def run(args: argparse.Namespace) -> int:
    def chosen(lists: list[list[str]]) -> list[str]:
        return list(dict.fromkeys(name for names in lists for name in names))

    selection = suite.Selection(
        models=chosen(args.models),
        precisions=chosen(args.precisions),
        devices=chosen(args.devices),
        variables=chosen(args.variables),
        workloads=chosen(args.workloads),
        against=args.against,
        torch_modes=args.torch_modes,
        batch_size=args.batch_for_each,
        changes=cli.changes(args),
        method=Method(args.rounds, args.steps),
        again=args.again,
    )
    suite.check_selection(selection)
    folder = paths.work_folder(Config(name="suite", workdir=args.out))
    guard = Guard(args.overwrite)
    guard.check(folder / _TABLE, "--out", own_reports.is_suite_table)
    guard.check(folder / _SUMMARY, "--out", own_reports.is_suite_summary)
    folder.mkdir(parents=True, exist_ok=True)
    outcome = "The finished cases are saved, and the same command continues the suite."
    with signals_interrupt(outcome), FolderLock(folder) as lock:
        save = functools.partial(_save, folder, lock)
        record, endings = suite.bench_suite(selection, _earlier(folder, args.overwrite), save)
    print_document(suite_document(record), cli.console(stderr=args.json), whole=True)
    log.info(f"Saved as {suite.SUITE_FILE}, {_TABLE} and {_SUMMARY} in {folder}")
    if args.json:
        print(cli.to_json(record))
    return int("failed" in endings)


def _earlier(folder: Path, overwrite: bool) -> suite.Suite | None:
    path = folder / suite.SUITE_FILE
    if not path.exists():
        return None
    try:
        if not isinstance(record := read_scores(path)[0], suite.Suite):
            raise InputError(f"{path} is not a suite's record.")
        return record
    except InputError as error:
        if not overwrite or not path.is_file():
            raise InputError(f"{error} Give another --out, or --overwrite.") from None
    return None


def _save(folder: Path, lock: FolderLock, record: suite.Suite) -> None:
    lock.require_held()
    try:
        text = cli.to_json(record) + "\n"
        paths.write_bytes(folder / suite.SUITE_FILE, text.encode(), durable=True)
        paths.write_text(folder / _TABLE, results_table(record).as_csv())
        paths.write_text(folder / _SUMMARY, render_markdown(suite_document(record)))
    except OSError as error:
        raise paths.cannot_write(folder, error) from None
