"""`resnet-jax compare`."""

import argparse
import os
from pathlib import Path
from typing import Any

from resnet_jax import cli
from resnet_jax.benchmark.compare import compare
from resnet_jax.benchmark.compare_page import comparison_document
from resnet_jax.benchmark.suite import SUITE_FILE
from resnet_jax.errors import InputError
from resnet_jax.report.markdown import render_markdown
from resnet_jax.storage import paths
from resnet_jax.storage.own_reports import is_comparison


def add_parser(commands: Any) -> None:
    summary = "Put the results of bench or hardware side by side."
    parser = cli.add_command(commands, "compare", run, summary)
    parser.add_argument(
        "results",
        nargs="+",
        type=Path,
        metavar="RESULT.json",
        help="a record, or a suite's folder; the first is the baseline",
    )
    parser.add_argument(
        "--threshold",
        type=_percent,
        metavar="PERCENT",
        help="exit with status 1 if a case of ours is slower than the baseline's by more than "
        "this, or a later machine failed its checks",
    )
    parser.add_argument(
        "--markdown", type=cli.user_path, metavar="FILE", help="write the tables to post"
    )
    cli.add_document_arguments(parser)


def run(args: argparse.Namespace) -> int:
    cli.check_documents(
        args, [path / SUITE_FILE if path.is_dir() else path for path in args.results]
    )
    if args.markdown:
        args.guard.check(args.markdown, "--markdown", is_comparison)
    for path in args.results:
        _refuse_other_folder(path)
    comparison = compare(args.results, args.threshold)
    document = comparison_document(comparison)
    cli.publish(document, args, whole=True)
    if args.markdown:
        cli.write_file(args.markdown, render_markdown(document), "The Markdown")
    if args.json:
        print(cli.to_json(comparison))
    return int(not comparison.passes)


def _refuse_other_folder(path: Path) -> None:
    if not os.path.isdir(path) or os.path.exists(path / SUITE_FILE):
        return
    if any(os.path.exists(path / name) for name in (paths.RUN_CONFIG, paths.SWEEP_PLAN)):
        raise InputError(f"{path} is a work folder. resnet-jax report puts those side by side.")
    if any(path.glob("*.json")):
        raise InputError(f"{path} is not a suite's folder. Give its files: {path}/*.json")


def _percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < 100:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to below 100, such as 5")
