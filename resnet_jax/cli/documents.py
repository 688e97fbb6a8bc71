"""The flags that turn a command's result into a page and into files for a paper."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from resnet_jax.cli import output
from resnet_jax.errors import InputError
from resnet_jax.report.document import Document
from resnet_jax.report.terminal import print_document
from resnet_jax.runtime import paths

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page that works offline")
    parser.add_argument(
        "--export", type=Path, metavar="DIR", help="write each figure, and each table as CSV"
    )
    parser.add_argument(
        "--figure-format", choices=("svg", "pdf"), default="svg", help="for --export (default: svg)"
    )


def check(args: argparse.Namespace, inputs: Sequence[Path] = ()) -> None:
    """Before the work, so that a slip costs nothing."""
    if args.html:
        check_file(args.html, "--html", "a page", (".html", ".htm"), inputs)
    if args.export:
        paths.require_writable(args.export.absolute(), "--export")


def check_file(
    path: Path, flag: str, kind: str, suffixes: Sequence[str], inputs: Sequence[Path]
) -> None:
    if path.is_dir():
        raise InputError(f"{flag} takes a file's name, but {path} is a folder.")
    is_input = path.resolve() in [one.resolve() for one in inputs]
    if is_input or (path.exists() and path.suffix.lower() not in suffixes):
        raise InputError(f"{path} is not {kind}, so it is not replaced. Give another {flag}.")
    paths.require_writable(path.absolute().parent, flag)


def write_file(path: Path, text: str, what: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        paths.write_text(path, text)
    except OSError as error:
        raise paths.cannot_write(path, error) from None
    log.info(f"{what} is {path}")


def publish(document: Document, args: argparse.Namespace, *, whole: bool = False) -> None:
    print_document(document, output.console(stderr=args.json), whole=whole)
    if args.html:
        from resnet_jax.report.page import render_page

        write_file(args.html, render_page(document), "The page")
    if args.export:
        from resnet_jax.report.export import export

        try:
            export(document, args.export, args.figure_format)
        except OSError as error:
            raise paths.cannot_write(error.filename or args.export, error) from None
        log.info(f"The figures and tables are in {args.export}")
