"""`resnet-jax sweep`, and `resnet-jax report`, which puts runs and sweeps side by side."""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resnet_jax import cli
from resnet_jax.errors import InputError, RunError
from resnet_jax.profiling.runs import read_runs
from resnet_jax.profiling.runs_page import runs_document
from resnet_jax.storage import paths
from resnet_jax.sweep.members import STRATEGIES, Member, Options, Part, expand
from resnet_jax.sweep.page import sweep_document, with_sweeps
from resnet_jax.sweep.records import is_sweep
from resnet_jax.sweep.results import read_whole_results

if TYPE_CHECKING:
    from resnet_jax.sweep.run import Trainer


def add_parser(commands: Any) -> None:
    summary = "Train many models at once, and rank them. The same command continues a sweep."
    parser = cli.add_command(commands, "sweep", run, summary)
    workdir = "the sweep's folder (default: checkpoints/<recipe>-sweep)"
    cli.add_config_arguments(parser, tables=True, workdir=workdir)
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="a setting's values; several --over make a grid",
    )
    count: dict[str, Any] = {"type": cli.positive, "metavar": "N"}
    parser.add_argument(
        "--seeds", default=1, help="for each point of the grid (default: 1)", **count
    )
    parser.add_argument("--chunk", help="the most members at once (default: all that fit)", **count)
    parser.add_argument(
        "--strategy",
        choices=("auto", *STRATEGIES),
        default="auto",
        help="for images (default: time each, and take the fastest)",
    )
    parser.add_argument(
        "--part", type=_part, default=Part(), metavar="I/N", help="train one of N equal shares"
    )
    cli.add_restart_arguments(parser)
    cli.add_document_arguments(parser)

    parser = cli.add_command(
        commands, "report", run_report, "Put training runs and sweeps side by side."
    )
    parser.add_argument(
        "workdirs", type=Path, nargs="+", metavar="WORKDIR", help="the folder of a run or a sweep"
    )
    cli.add_document_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return run_members(args, expand(cli.read_config(args), read_grid(args), args.seeds))


def run_members(
    args: argparse.Namespace, members: list[Member], train: "Trainer | None" = None
) -> int:
    config = members[0].config
    if args.fresh and args.part.of > 1:
        raise InputError("--fresh would move the other parts' work. Give another --workdir.")
    workdir = paths.work_folder(config)
    workdir = workdir if config.workdir else Path(f"{workdir}-sweep")
    configs = [member.config for member in members]
    data = [cli.user_path(path) for path in {one.data.path for one in configs} if path]
    weights = [cli.user_path(path) for path in {one.model.weights for one in configs} if path]
    cli.check_documents(
        args,
        [*data, *filter(Path.is_file, weights), *(workdir / name for name in paths.RUN_FILES)],
        read_only=list(filter(Path.is_dir, data)),
        tables=("members", "ranking"),
        figures=("val-loss", "train-loss"),
    )
    from resnet_jax.sweep.run import sweep

    options = Options(args.fresh, args.accept_changes, args.part, args.chunk, args.strategy)
    result = sweep(members, workdir, options, train)
    cli.publish(sweep_document(result, every_member=bool(args.html or args.export)), args)
    if all(member.status == "diverged" for member in result.members):
        raise RunError("Every member diverged. With --fresh, try lower learning rates.")
    if args.json:
        fields = dataclasses.asdict(dataclasses.replace(result, curves={}))
        del fields["curves"]
        print(cli.to_json(fields))
    return 0


def run_report(args: argparse.Namespace) -> int:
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


def read_grid(args: argparse.Namespace) -> dict[str, list[str]]:
    grid, fixed = {}, cli.changes(args)
    for item in args.over:
        key, equals, values = (text.strip() for text in item.partition("="))
        if not equals:
            raise InputError(f"--over takes KEY=A,B,C, such as optimizer.lr=0.1,0.2, not {item!r}.")
        if key in grid or key in fixed:
            raise InputError(f"{key} is given twice. List all its values in one --over.")
        grid[key] = [value.strip() for value in values.split(",")]
    return grid


def _part(text: str) -> Part:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 1/4 or 4/4")
    return Part(int(found[1]), int(found[2]))
