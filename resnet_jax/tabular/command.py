"""Which command lines are about tables, and what the commands then do."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from resnet_jax import cli
from resnet_jax.errors import InputError
from resnet_jax.networks import takes_tables

Run = Callable[[argparse.Namespace], int]


def run_for(command: str | None, args: argparse.Namespace) -> Run | None:
    """What runs in place of the command's own function, if its recipe or weights are of tables."""
    with_recipe = {"train": _train, "sweep": _sweep, "profile": _profile}
    if command in with_recipe and not getattr(args, "list_settings", False):
        return with_recipe[command] if _trains_on_tables(args) else None
    if command not in ("evaluate", "predict", "export"):
        return None
    from resnet_jax.tabular import models, predict

    if not models.is_table_model(cli.user_path(args.weights)):
        return None
    if command == "evaluate":
        from resnet_jax.tabular.evaluate import run_evaluate

        return run_evaluate
    return predict.run_predict if command == "predict" else predict.run_export


def _trains_on_tables(args: argparse.Namespace) -> bool:
    config = cli.read_config(args)
    if takes_tables(config.model.name):
        return True
    data = config.data.path or ""
    if data.lower().endswith((".parquet", ".npz")) and os.path.isfile(data):
        raise InputError(
            f"{data} is a table, but {config.model.name} takes a folder of images, or their labels "
            "in .csv, .tsv, .xlsx or .jsonl. For a table of numbers, give --config mlp "
            "--target COLUMN."
        )
    return False


def _train(args: argparse.Namespace) -> int:
    from resnet_jax.tabular.run import train_table

    config = cli.read_config(args)
    result = train_table(config, accept_changes=args.accept_changes, fresh=args.fresh)
    if args.json:
        print(cli.to_json(result))
    return 0


def _sweep(args: argparse.Namespace) -> int:
    """A folder of tables is one more axis of the grid."""
    from resnet_jax.sweep import command, members

    config, grid = cli.read_config(args), command.read_grid(args)
    if "data.path" not in grid and (files := _files(config.data.path)):
        grid = {"data.path": files} | grid
    expanded = members.expand(config, grid, args.seeds)
    from resnet_jax.tabular.run import train_members

    return command.run_members(args, expanded, train_members)


def _profile(args: argparse.Namespace) -> int:
    from resnet_jax.profiling.command import run_profile
    from resnet_jax.tabular.capture import capture_table

    if args.against:
        raise InputError(
            "--against is for images. scripts/sweep_speed.py compares mlp with PyTorch."
        )
    return run_profile(args, capture_table)


def _files(path: str | None) -> list[str]:
    from resnet_jax.tabular.tables import table_files

    if path is None or not (folder := Path(path).expanduser()).is_dir():
        return []
    try:
        files = table_files(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    if not files:
        raise InputError(f"{folder} holds no .csv, .tsv, .xlsx, .parquet or .npz file.")
    return list(map(str, files))
