"""`resnet-jax data check` and `resnet-jax data pack`."""

import argparse
import logging
import os
import signal
from pathlib import Path
from typing import Any

from input_pipeline.errors import DataError
from resnet_jax import cli
from resnet_jax.config import Config, DataConfig, check, override
from resnet_jax.errors import InputError, RunError
from resnet_jax.recipes import load_recipe
from resnet_jax.storage import outputs
from resnet_jax.text import format_bytes

_DATA = "the data set's folder, or a table of labels"

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    kinds = cli.add_group(commands, "data", "Check a data set, or pack it.")

    summary = "Show how a data set is read, decode all of it, and list its problems."
    parser = cli.add_command(kinds, "check", run_check, summary)
    parser.add_argument("dir", metavar="DIR", help=_DATA)
    parser.add_argument("--list", action="store_true", help="list every image with its label")
    parser.add_argument("--sheet", metavar="FILE.png", help="draw augmented samples, labelled")
    cli.add_overwrite_argument(parser)
    _add_settings(parser)

    summary = "Write a data set as a few large files, which cluster file systems read faster."
    parser = cli.add_command(kinds, "pack", run_pack, summary)
    parser.add_argument("dir", metavar="DIR", help=_DATA)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--short-side",
        type=cli.positive,
        metavar="PX",
        help="shrink larger images to this short side; 256 suits training at 224",
    )
    parser.add_argument(
        "--skip-unreadable", action="store_true", help="go on past images that cannot be read"
    )
    _add_settings(parser)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE_OR_NAME", help="read it as this recipe would")
    cli.add_target_argument(parser)
    cli.add_set_argument(parser, "data.holdout=0.2")


def _config(args: argparse.Namespace) -> Config:
    base = load_recipe(args.config) if args.config else Config(data=DataConfig(crop="resized"))
    config = override(base, cli.changes(args) | {"data.path": args.dir})
    check(config)
    return config


def run_check(args: argparse.Namespace) -> int:
    from resnet_jax.training.data_check import check_data

    return check_data(_config(args), args)


def run_pack(args: argparse.Namespace) -> int:
    from input_pipeline.pack import pack
    from resnet_jax.training.data import describe_reading, find_dataset

    config, out = _config(args), Path(os.path.abspath(os.path.expanduser(args.out)))
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and packing never overwrites. Name a new folder.")
    dataset = find_dataset(config)
    outputs.Guard(read_only=[dataset.root]).check_folder(out, "OUT")
    for name, line in describe_reading(dataset):
        log.info(f"{name}: {line}")
    # A time limit should leave no more behind than Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with cli.progress("Packing", sum(map(len, dataset.splits.values()))) as advance:
            packed = pack(
                dataset,
                out,
                short_side=args.short_side,
                skip_unreadable=args.skip_unreadable or config.data.skip_unreadable,
                workers=config.data.workers,
                advance=advance,
            )
    except (DataError, OSError) as error:
        raise RunError(f"{error}\nNothing was written to {out}.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)

    for message in packed.unreadable:
        log.warning(message)
    if packed.unreadable:
        log.warning("Train on this set with --set data.skip_unreadable=true.")
    log.info(f"Packed {packed.images:,} images into {out}: {format_bytes(packed.bytes)}.")
    if args.json:
        print(cli.to_json(packed))
    return 0
