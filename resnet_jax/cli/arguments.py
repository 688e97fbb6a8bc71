"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from resnet_jax.config import Config, check, override
from resnet_jax.errors import InputError
from resnet_jax.networks import takes_tables
from resnet_jax.recipes import load_recipe, recipe_names

_FLAGS = {
    "--data": ("data.path", "DIR", "the data set's folder"),
    "--target": ("data.target", "COLUMN", "the column of a table to predict"),
    "--workdir": ("workdir", "DIR", "the run's folder (default: checkpoints/<recipe>)"),
    "--batch-size": ("batch_size", "N", "images a step, over all devices"),
    "--epochs": ("epochs", "N", "passes over the training set"),
    "--lr": ("optimizer.lr", "X", "the peak learning rate"),
}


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
            metavar, text = "DIR_OR_TABLE", f"{text}, or a CSV, TSV, parquet or .npz file"
        if tables or flag != "--target":
            parser.add_argument(flag, dest=key, metavar=metavar, help=helps.get(flag[2:], text))
    add_set_argument(parser)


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


def read_config(args: argparse.Namespace, *, tables: bool = False) -> Config:
    config = override(load_recipe(args.config), changes(args))
    check(config)
    if takes_tables(config.model.name) and not tables:
        raise InputError("This command is for images. mlp works with train, sweep and profile.")
    data = config.data.path or ""
    is_table = data.lower().endswith((".csv", ".tsv", ".npz")) and os.path.isfile(data)
    if is_table and tables and not takes_tables(config.model.name):
        raise InputError(
            f"{data} is a table, but {config.model.name} takes a folder of images. For a table, "
            "give --config mlp --target COLUMN."
        )
    return config


def read_measured_config(args: argparse.Namespace, *, tables: bool = False) -> Config:
    """For timing a step: `model.weights` decides the network, as it does for `train`."""
    config = read_config(args, tables=tables)
    if not config.model.weights or takes_tables(config.model.name):
        return config
    from resnet_jax.training.finetune import as_trained

    return as_trained(config)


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
