"""`resnet-jax report`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from resnet_jax import cli
from resnet_jax.profiling.runs import read_runs
from resnet_jax.profiling.runs_page import runs_document
from resnet_jax.storage import paths
from resnet_jax.sweep.page import with_sweeps
from resnet_jax.sweep.records import is_sweep
from resnet_jax.sweep.results import read_whole_results


def add_parser(commands: Any) -> None:
    parser = cli.add_command(commands, "report", run, "Put training runs and sweeps side by side.")
    parser.add_argument(
        "workdirs", type=Path, nargs="+", metavar="WORKDIR", help="the folder of a run or a sweep"
    )
    cli.add_document_arguments(parser)


def run(args: argparse.Namespace) -> int:
    cli.check_documents(
        args, [folder / name for folder in args.workdirs for name in paths.RUN_FILES]
    )
    runs = read_runs([folder for folder in args.workdirs if not is_sweep(folder)])
    folders = dict.fromkeys(folder.resolve() for folder in args.workdirs if is_sweep(folder))
    sweeps = list(map(read_whole_results, folders))
    cli.publish(with_sweeps(runs_document(runs) if runs else None, sweeps), args)
    if args.json:
        found: dict[str, list[Any]] = {"runs": runs, "sweeps": sweeps}
        found = {key: [dataclasses.asdict(one) for one in each] for key, each in found.items()}
        print(cli.to_json({"format_version": 1, **found}))
    return 0
