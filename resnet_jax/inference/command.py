"""`resnet-jax evaluate`, `predict` and `export`: the commands that take trained weights."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from input_pipeline.errors import DataError
from resnet_jax import cli
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.inference.page import evaluation_document
from resnet_jax.recipes import load_recipe
from resnet_jax.storage import paths
from resnet_jax.storage.outputs import Guard
from resnet_jax.text import printable

if TYPE_CHECKING:
    from input_pipeline.layouts.classes import Found
    from resnet_jax.weights.pretrained import PretrainedModel

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = _add(commands, "evaluate", run_evaluate, "Score trained weights on labelled images.")
    parser.add_argument("--data", required=True, metavar="DIR", help="the data set's folder")
    parser.add_argument(
        "--by-number",
        action="store_true",
        help="the data's classes are numbers, and class N is the model's output N",
    )
    parser.add_argument(
        "--split",
        choices=("train", "val", "test"),
        help="the split to score (default: val, or else test, or else the images held out)",
    )
    cli.add_set_argument(parser, "data.splits=train=A,val=B, the only one that applies")
    _add_batch_size(parser)
    cli.add_document_arguments(parser)

    summary = "Name the likeliest classes of images, or predict a table's target."
    parser = _add(commands, "predict", run_predict, summary, "the best, or for tables the mean")
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="IMAGE",
        help="files or folders; for a model of tables, a table",
    )
    parser.add_argument("--out", metavar="FILE.csv", help="for a table's predictions")
    parser.add_argument(
        "--top",
        type=cli.positive,
        default=5,
        metavar="N",
        help="classes to show (default: 5)",
    )
    _add_batch_size(parser)
    cli.add_overwrite_argument(parser)

    parser = _add(commands, "export", run_export, "Write weights to a file that PyTorch loads.")
    parser.add_argument("out", type=Path, metavar="OUT.safetensors", help="the file to write")
    cli.add_overwrite_argument(parser)


def _add(
    commands: Any, name: str, run: Any, summary: str, member: str = "the best"
) -> argparse.ArgumentParser:
    parser = cli.add_command(commands, name, run, summary)
    parser.add_argument(
        "weights", metavar="WEIGHTS", help="a work folder, a safetensors file, or hf:NAME"
    )
    parser.add_argument(
        "--config",
        metavar="RECIPE",
        help="for weights of a recipe's own model",
    )
    parser.add_argument("--member", type=int, metavar="N", help=f"of a sweep (default: {member})")
    parser.add_argument(
        "--latest", action="store_true", help="a run's latest checkpoint (default: its best)"
    )
    return parser


def _add_batch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(  # not the setting `batch_size`
        "--batch-size", dest="at_once", type=cli.positive, metavar="N", help="images at a time"
    )


def _looks_like_weights(text: str) -> bool:
    is_run = os.path.isdir(os.path.join(text, "checkpoints"))
    is_run = is_run and os.path.isfile(os.path.join(text, paths.RUN_CONFIG))
    return is_run or text.startswith("hf:") or text.endswith(".safetensors")


def _recipe(name: str | None) -> Config:
    return load_recipe(name) if name else Config()


def _load(args: argparse.Namespace) -> "PretrainedModel":
    from resnet_jax.sweep import records, results
    from resnet_jax.training.trained import load_pretrained

    source = args.weights
    if records.is_sweep(workdir := Path(os.path.expanduser(source))):
        number = results.read_results(workdir).member(args.member).member
        source = str(records.member_folder(workdir, number))
        log.info(f"Using member {number}.")
    elif args.member is not None:
        raise InputError(f"--member is for a sweep's folder, which {source} is not.")
    return load_pretrained(source, latest=args.latest, build=_recipe(args.config).model.build)


def _find_images(args: argparse.Namespace, load: Callable[[], "PretrainedModel"]) -> "Found":
    """A folder that needs `data.splits` gets that of the run, unless one is given."""
    from input_pipeline.layouts import find_images
    from resnet_jax.training.data import data_folder

    given = cli.changes(args)
    if others := [key for key in given if key != "data.splits"]:
        raise InputError(f"{others[0]} cannot apply: evaluate takes only --set data.splits=...")
    folder, cache = data_folder(args.data), paths.cache_root() / "index"
    try:
        return find_images(folder, given.get("data.splits"), cache)
    except DataError as refusal:
        if not given and "data.splits" in str(refusal) and (splits := load().splits):
            with contextlib.suppress(DataError):
                return find_images(folder, splits, cache)
        raise InputError(str(refusal)) from None


def run_evaluate(args: argparse.Namespace) -> int:
    from input_pipeline.layouts.unused import in_words
    from resnet_jax.inference.choose import choose_images
    from resnet_jax.inference.evaluate import evaluate

    load = functools.cache(lambda: _load(args))
    found = _find_images(args, load)
    for line in in_words(found.unused):
        log.info(f"Unused, {line}")
    read = paths.files_of_weights(cli.user_path(args.weights))
    cli.check_documents(args, read, read_only=[found.top], tables=("classes", "confused"))
    trained = load()
    try:
        split, what = choose_images(found, trained, args.split, by_number=args.by_number)
    except DataError as error:
        raise InputError(str(error)) from None
    with cli.progress("Scoring", len(split)) as advance:
        record = evaluate(trained, split, what, args.at_once, advance, _recipe(args.config).loss)
    for reason in record.unreadable:
        log.warning(reason)
    cli.publish(evaluation_document(record, args.weights), args)
    if args.json:
        print(cli.to_json(record))
    return int(bool(record.unreadable))


def run_predict(args: argparse.Namespace) -> int:
    if _looks_like_weights(last := args.inputs[-1]) and not _looks_like_weights(args.weights):
        raise InputError(f"The weights come first: resnet-jax predict {last} IMAGE...")
    if args.out:
        raise InputError("--out is for a model of tables. For images, redirect --json.")
    from input_pipeline.loose import LooseFiles
    from resnet_jax.inference.predict import Unreadable, predict

    try:
        files = LooseFiles.find(args.inputs)
    except DataError as error:
        raise InputError(str(error)) from None
    trained = _load(args)
    record: dict[str, list[Any]] = {"predictions": [], "unreadable": []}
    for result in predict(trained, files, args.top, args.at_once):
        if isinstance(result, Unreadable):
            log.warning(result.error)
            record["unreadable"].append(dataclasses.asdict(result))
        elif args.json:
            record["predictions"].append(dataclasses.asdict(result))
        else:
            guesses = (f"  {g.probability:6.1%}  {printable(g.name)}" for g in result.top)
            cli.print_lines([printable(result.file), *guesses])
    if args.json:
        print(cli.to_json(record))
    return int(bool(record["unreadable"]))


def export_path(args: argparse.Namespace) -> Path:
    """The file to write, if it may be written."""
    out = Path(os.path.expanduser(args.out))
    if out.suffix != ".safetensors" or out.is_dir():
        order = " The weights to read come first." if _looks_like_weights(str(out)) else ""
        raise InputError(f"The name of the file to write must end in .safetensors: {out}.{order}")
    source = cli.user_path(args.weights)
    guard = Guard(args.overwrite, paths.files_of_weights(source), paths.saves_in(source))
    guard.check(out, "OUT.safetensors")
    return out


def run_export(args: argparse.Namespace) -> int:
    out = export_path(args)
    from resnet_jax.weights.file import write_weights

    trained = _load(args)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_weights(trained, out)
    except OSError as error:
        raise paths.cannot_write(out, error) from None
    log.info(f"Wrote {out}: {trained.architecture.name}, {len(trained.classes):,} classes.")
    if args.json:
        described = {
            key: dataclasses.asdict(getattr(trained, key))
            for key in ("architecture", "preprocessing")
        }
        print(cli.to_json({"file": str(out), "classes": trained.classes, **described}))
    return 0
