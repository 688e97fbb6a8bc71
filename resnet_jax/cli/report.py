"""`resnet-jax report`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from resnet_jax.cli import arguments, documents, output
from resnet_jax.profiling.runs import read_runs
from resnet_jax.report.runs import runs_document
from resnet_jax.report.sweep import with_sweeps
from resnet_jax.runtime import paths
from resnet_jax.sweep.records import is_sweep
from resnet_jax.sweep.results import read_whole_results


def add_parser(commands: Any) -> None:
    parser = arguments.add_command(
        commands, "report", run, "Put training runs and sweeps side by side."
    )
    parser.add_argument(
        "workdirs", type=Path, nargs="+", metavar="WORKDIR", help="the folder of a run or a sweep"
    )
    documents.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    documents.check(args, [folder / name for folder in args.workdirs for name in paths.RUN_FILES])
    runs = read_runs([folder for folder in args.workdirs if not is_sweep(folder)])
    folders = dict.fromkeys(folder.resolve() for folder in args.workdirs if is_sweep(folder))
    sweeps = list(map(read_whole_results, folders))
    documents.publish(with_sweeps(runs_document(runs) if runs else None, sweeps), args)
    if args.json:
        found: dict[str, list[Any]] = {"runs": runs, "sweeps": sweeps}
        found = {key: [dataclasses.asdict(one) for one in each] for key, each in found.items()}
        print(output.to_json({"format_version": 1, **found}))
    return 0
