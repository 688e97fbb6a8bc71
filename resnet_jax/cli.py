"""What the commands share: their flags, and how they put out a result.

Messages go to standard error. Standard output holds a command's result and nothing else.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from resnet_jax.config import Config, check, override, settings
from resnet_jax.console import LossyStream, PlainConsole, discard
from resnet_jax.errors import InputError, RunError
from resnet_jax.networks import takes_tables
from resnet_jax.recipes import load_recipe, recipe_names
from resnet_jax.report.document import Document
from resnet_jax.report.terminal import print_document
from resnet_jax.storage import outputs, own_reports
from resnet_jax.text import did_you_mean, printable

_FLAGS = {
    "--data": ("data.path", "DIR", "the data set's folder, or a table of labels"),
    "--target": ("data.target", "COLUMN[,COLUMN...]", "what to predict, of a table's columns"),
    "--workdir": ("workdir", "DIR", "the run's folder (default: checkpoints/<recipe>)"),
    "--batch-size": ("batch_size", "N", "images a step, over all devices"),
    "--epochs": ("epochs", "N", "passes over the training set"),
    "--lr": ("optimizer.lr", "X", "the peak learning rate"),
}

log = logging.getLogger(__name__)


class Parser(argparse.ArgumentParser):
    """Raises `InputError` for a command line that it cannot read."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Before Python 3.13, argparse takes -1e-3 for a flag, and the message would miss the point.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Each command refuses its own strays. argparse would answer with the program's usage."""
        found, strays = super().parse_known_args(args, namespace)
        if strays:
            raise InputError(f"Unknown argument {' '.join(strays)}.{self._advice(strays[0])}")
        return found, strays

    def error(self, message: str) -> NoReturn:
        (self.print_usage if self._is_command else self.print_help)(sys.stderr)
        raise InputError(f"{message[0].upper()}{message[1:]}.")

    @property
    def _is_command(self) -> bool:
        return self.get_default("run") is not None

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.nargs == argparse.PARSER and value not in (commands := action.choices or ()):
            advice = did_you_mean(value, commands) or f" Give one of {', '.join(commands)}."
            raise InputError(f"{self.prog} has no command {value!r}.{advice}")
        super()._check_value(action, value)

    def _advice(self, stray: str) -> str:
        if not self._is_command:
            return " Flags go after the command."
        flags, see_help = self._option_string_actions, f" See {self.prog} --help."
        if not stray.startswith("-"):
            is_setting = "--set" in flags and "=" in stray
            return (
                f" Each setting takes a --set of its own: --set {stray}" if is_setting else see_help
            )
        name = stray.partition("=")[0].lstrip("-").replace("_", "-")
        keys = [
            key for key in settings(Config()) if f".{key}".endswith(f".{name.replace('-', '_')}")
        ]
        if len(keys) == 1 and "--set" in flags and f"--{name}" not in flags:
            return f" Did you mean --set {keys[0]}=VALUE?"
        return did_you_mean(name, flags) or see_help


def version() -> str:
    try:
        return importlib.metadata.version("resnet-jax")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def add_group(commands: Any, name: str, summary: str) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(title="commands", required=True, metavar="COMMAND")


def add_command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], int], summary: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=run)
    return parser


def add_config_arguments(
    parser: argparse.ArgumentParser, *, tables: bool = False, **helps: str
) -> None:
    """`helps` describes the flags that mean something else here than to `train`: `workdir=...`."""
    recipes = f"a recipe's file, or one of: {', '.join(recipe_names())}"
    parser.add_argument("--config", required=True, metavar="FILE_OR_NAME", help=recipes)
    for flag, (key, metavar, text) in _FLAGS.items():
        if tables and flag == "--data":
            metavar, text = "DIR_OR_TABLE", f"{text} or of numbers"
        parser.add_argument(flag, dest=key, metavar=metavar, help=helps.get(flag[2:], text))
    add_set_argument(parser)
    parser.set_defaults(tables=tables, loaded_config=None)


def add_target_argument(parser: argparse.ArgumentParser) -> None:
    key, metavar, text = _FLAGS["--target"]
    parser.add_argument("--target", dest=key, metavar=metavar, help=text)


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an output file that is not a report of ours; never an input",
    )


def user_path(text: str) -> Path:
    """The shell leaves the `~` in `--flag=~/name`."""
    return Path(os.path.expanduser(text))


def add_restart_arguments(parser: argparse.ArgumentParser) -> None:
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument(
        "--accept-changes",
        action="store_true",
        help="continue the work folder's run although its settings or data differ, and log that",
    )
    existing.add_argument(
        "--fresh", action="store_true", help="start again, and move the old run to earlier/<n>"
    )


def add_set_argument(
    parser: argparse.ArgumentParser, example: str = "precision=bf16 or model.name=resnet18"
) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"any setting, such as {example}; may be repeated",
    )


def changes(args: argparse.Namespace) -> dict[str, str]:
    """The settings given on the command line. A flag wins over `--set`."""
    found = {}
    for item in args.set:
        key, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as seed=1, but got {item!r}.")
        found[key.strip()] = value
    flags = {key: getattr(args, key, None) for key, _, _ in _FLAGS.values()}
    return found | {key: value for key, value in flags.items() if value is not None}


def as_flags(values: dict[str, str]) -> str:
    """The reverse of `changes`. At the end of a command line, they win over what it has."""
    flags = {key: flag for flag, (key, _, _) in _FLAGS.items()}
    pairs = ([flags[k], v] if k in flags else ["--set", f"{k}={v}"] for k, v in values.items())
    return shlex.join(word for pair in pairs for word in pair)


def read_config(args: argparse.Namespace) -> Config:
    """The recipe with the flags applied. It runs once, however often this is called."""
    if args.loaded_config:
        return args.loaded_config
    config = override(Config() if args.config is None else load_recipe(args.config), changes(args))
    check(config)
    if takes_tables(config.model.name) and not args.tables:
        raise InputError("This command is for images. mlp works with train, sweep and profile.")
    args.loaded_config = config
    return config


def list_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    """An argument type for a comma-separated choice."""

    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def console(*, stderr: bool = False) -> Console:
    return PlainConsole(stderr=stderr)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


@contextlib.contextmanager
def delivered() -> Iterator[None]:
    """Around a command. If standard output is full, the command's files are still written."""
    stream: Any = LossyStream(sys.stdout, needs_reader=True)
    try:
        with contextlib.redirect_stdout(stream):
            yield
    finally:
        stream.flush()
        if stream.error:
            discard(stream)
    if stream.error:
        raise RunError(
            f"Cannot write the result to standard output: {stream.error.strerror}. Make room, or "
            "send it elsewhere, and run the same command again."
        )


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, or else ten lines for a long job. Call the result for each item."""
    errors = console(stderr=True)
    columns = (TextColumn(title), BarColumn(None), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=errors, transient=True, refresh_per_second=4)
    task, done = bar.add_task("", total=total), 0

    def advance() -> None:
        nonlocal done
        done += 1
        if done % 64 == 0:
            bar.update(task, completed=done)
        if not errors.is_terminal and total >= 10_000 and done % (total // 10) == 0:
            errors.print(f"{title} {done:,}/{total:,}")

    with bar if errors.is_terminal else contextlib.nullcontext():
        yield advance


def to_json(record: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    fields = record if isinstance(record, dict) else dataclasses.asdict(record)
    return json.dumps(clean(fields), indent=2)


def fail(message: str, status: int, *, as_json: bool) -> int:
    console(stderr=True).print(f"resnet-jax: {message}", style="bold red", soft_wrap=True)
    if as_json:
        print(to_json({"error": message, "exit_status": status}))
    return status


def add_document_arguments(parser: argparse.ArgumentParser) -> None:
    path = user_path
    parser.add_argument("--html", type=path, metavar="FILE", help="write a page that works offline")
    parser.add_argument(
        "--export", type=path, metavar="DIR", help="write each figure, and each table as CSV"
    )
    parser.add_argument(
        "--figure-format", choices=("svg", "pdf"), default="svg", help="for --export (default: svg)"
    )
    add_overwrite_argument(parser)


def check_documents(
    args: argparse.Namespace,
    inputs: Sequence[Path] = (),
    *,
    read_only: Sequence[Path] = (),
    tables: Sequence[str] = (),
    figures: Sequence[str] = (),
) -> None:
    """Before the work, so that a slip costs nothing. Leaves `args.guard` for later outputs.

    `tables` and `figures` are the keys of those that the document is known to get.
    """
    flags = vars(args)
    read = [Path(flags[name]) for name in ("config", "ceilings") if flags.get(name)]
    data = [user_path(path)] if (path := flags.get("data.path")) else []
    folders = filter(Path.is_dir, data)
    args.guard = outputs.Guard(args.overwrite, [*inputs, *read, *data], [*read_only, *folders])
    named = [flags[name] for name in ("html", "export", "markdown", "out") if flags.get(name)]
    if len({path.resolve() for path in named}) < len(named):
        raise InputError("Two outputs have the same name. Give each its own.")
    if args.html:
        args.guard.check(args.html, "--html", own_reports.is_page)
    if args.export:
        args.guard.check_folder(args.export, "--export")
        names = [f"{key}.csv" for key in tables]
        names += [f"{key}.{args.figure_format}" for key in figures]
        _check_export(args, dict.fromkeys(names, b""))


def _check_export(args: argparse.Namespace, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        is_report = own_reports.table_like(data) if name.endswith(".csv") else own_reports.is_figure
        args.guard.check(args.export / name, "--export", is_report)


def write_file(path: Path, text: str, what: str) -> None:
    outputs.write(path, text.encode())
    log.info(f"{what} is {path}")


def publish(document: Document, args: argparse.Namespace, *, whole: bool = False) -> None:
    """Follows `check_documents`. No file is written unless all may be."""
    print_document(document, console(stderr=args.json), whole=whole)
    if args.export:
        from resnet_jax.report.export import render_files

        _check_export(args, files := render_files(document, args.figure_format))
    if args.html:
        from resnet_jax.report.page import render_page

        args.guard.check(args.html, "--html", own_reports.is_page)  # hours may have passed
        write_file(args.html, render_page(document), "The page")
    if args.export:
        for name, data in files.items():
            outputs.write(args.export / name, data)
        log.info(f"The figures and tables are in {args.export}")
