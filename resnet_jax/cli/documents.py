"""The flags that turn a command's result into a page and into files for a paper."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from resnet_jax.cli import arguments, output
from resnet_jax.errors import InputError
from resnet_jax.report import recognise
from resnet_jax.report.document import Document
from resnet_jax.report.terminal import print_document
from resnet_jax.runtime import outputs

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    path = arguments.user_path
    parser.add_argument("--html", type=path, metavar="FILE", help="write a page that works offline")
    parser.add_argument(
        "--export", type=path, metavar="DIR", help="write each figure, and each table as CSV"
    )
    parser.add_argument(
        "--figure-format", choices=("svg", "pdf"), default="svg", help="for --export (default: svg)"
    )
    arguments.add_overwrite_argument(parser)


def check(
    args: argparse.Namespace,
    inputs: Sequence[Path] = (),
    *,
    sealed: Sequence[Path] = (),
    tables: Sequence[str] = (),
    figures: Sequence[str] = (),
) -> None:
    """Before the work, so that a slip costs nothing. Leaves `args.guard` for later outputs.

    `tables` and `figures` are the keys of those that the document is known to get.
    """
    flags = vars(args)
    read = [Path(flags[name]) for name in ("config", "ceilings") if flags.get(name)]
    data = [arguments.user_path(path)] if (path := flags.get("data.path")) else []
    folders = filter(Path.is_dir, data)
    args.guard = outputs.Guard(args.overwrite, [*inputs, *read, *data], [*sealed, *folders])
    named = [flags[name] for name in ("html", "export", "markdown", "out") if flags.get(name)]
    if len({path.resolve() for path in named}) < len(named):
        raise InputError("Two outputs have the same name. Give each its own.")
    if args.html:
        args.guard.check(args.html, "--html", recognise.is_page)
    if args.export:
        args.guard.check_folder(args.export, "--export")
        names = [f"{key}.csv" for key in tables]
        names += [f"{key}.{args.figure_format}" for key in figures]
        _check_export(args, dict.fromkeys(names, b""))


def _check_export(args: argparse.Namespace, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        is_report = recognise.table_like(data) if name.endswith(".csv") else recognise.is_figure
        args.guard.check(args.export / name, "--export", is_report)


def write_file(path: Path, text: str, what: str) -> None:
    outputs.write(path, text.encode())
    log.info(f"{what} is {path}")


def publish(document: Document, args: argparse.Namespace, *, whole: bool = False) -> None:
    """Follows `check`. No file is written unless all may be."""
    print_document(document, output.console(stderr=args.json), whole=whole)
    if args.export:
        from resnet_jax.report.export import render_files

        _check_export(args, files := render_files(document, args.figure_format))
    if args.html:
        from resnet_jax.report.page import render_page

        args.guard.check(args.html, "--html", recognise.is_page)  # hours may have passed
        write_file(args.html, render_page(document), "The page")
    if args.export:
        for name, data in files.items():
            outputs.write(args.export / name, data)
        log.info(f"The figures and tables are in {args.export}")
