"""`resnet-jax train`."""

import argparse
import logging
import os
from typing import Any

from resnet_jax import cli
from resnet_jax.cluster import slurm, tasks
from resnet_jax.config import Config, accepted_values, settings
from resnet_jax.errors import InputError
from resnet_jax.recipes import load_recipe

log = logging.getLogger(__name__)

_TINY = "tiny-imagenet-200"


def add_parser(commands: Any) -> None:
    summary = "Train a model. The same command continues a run that was stopped."
    parser = cli.add_command(commands, "train", run, summary)
    cli.add_config_arguments(parser, tables=True)
    parser.add_argument(
        "--list-settings",
        action=_ListSettings,
        nargs=0,
        help="print each key of --set, with its value and what it accepts; needs no --config",
    )
    cli.add_restart_arguments(parser)


class _ListSettings(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, *_: Any, **__: Any) -> None:
        parser._option_string_actions["--config"].required = False
        namespace.run, namespace.list_settings = list_settings, True


def list_settings(args: argparse.Namespace) -> int:
    values, accepted = settings(cli.read_config(args)), accepted_values()
    if args.json:
        print(cli.to_json({k: {"value": v, "accepts": accepted[k]} for k, v in values.items()}))
        return 0
    rows = [("KEY", "VALUE", "ACCEPTS")]
    rows += [(k, "(not set)" if v is None else str(v), accepted[k]) for k, v in values.items()]
    width = max(map(len, values))
    cli.print_lines(f"{key:<{width}}  {value:<12}  {accepts}" for key, value, accepts in rows)
    return 0


def run(args: argparse.Namespace) -> int:
    config = cli.read_config(args)
    if is_demo := _falls_back_to_the_demo(config, args):
        config = load_recipe("demo")
    if not tasks.is_leader():
        logging.getLogger("resnet_jax").setLevel(logging.ERROR)  # the leader says it for all
    from resnet_jax.training.train import train

    result = train(config, accept_changes=args.accept_changes, fresh=args.fresh)
    if args.json and tasks.is_leader():
        print(cli.to_json(result))
    if is_demo:
        log.info(f"This was the demo, on generated shapes: Tiny ImageNet is not in ./{_TINY}.")
    return 0


def read_measured_config(args: argparse.Namespace) -> Config:
    """For timing a step: `model.weights` decides the network, as it does for `train`."""
    if not (config := cli.read_config(args)).model.weights:
        return config
    from resnet_jax.training.finetune import as_trained

    return as_trained(config)


def _falls_back_to_the_demo(config: Config, args: argparse.Namespace) -> bool:
    """The first command that people try always works. Any other is done as typed, or refused."""
    changes = cli.changes(args)
    if config.data.path != _TINY or "data.path" in changes or os.path.lexists(_TINY):
        return False
    advice = (
        f"Tiny ImageNet is not in ./{_TINY}. Give its folder with --data, or get it (240 MB):\n"
        f"  curl -LO http://cs231n.stanford.edu/{_TINY}.zip && unzip -q {_TINY}.zip"
    )
    has_flags = changes or args.json or args.fresh or args.accept_changes
    if has_flags or slurm.in_job() or config != load_recipe("tiny"):
        raise InputError(advice)
    log.warning(f"{advice}\nRunning the demo recipe instead, in its own work folder.")
    return True
