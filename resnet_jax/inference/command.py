"""`resnet-jax evaluate`, `predict` and `export`: the commands that take trained weights."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from input_pipeline.errors import DataError
from resnet_jax import cli
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.recipes import load_recipe
from resnet_jax.storage import paths
from resnet_jax.storage.outputs import Guard
from resnet_jax.text import counted

if TYPE_CHECKING:
    from resnet_jax.inference.evaluation import Evaluation
    from resnet_jax.weights.pretrained import PretrainedModel

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = _add(commands, "evaluate", run_evaluate, "Score trained weights on labelled data.")
    parser.add_argument(
        "--data", required=True, metavar="DIR_OR_TABLE", help="the data set's folder, or a table"
    )
    parser.add_argument(
        "--target",
        dest="data.target",
        metavar="COLUMN[,COLUMN...]",
        help="a table's true answers (default: the run's own)",
    )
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
    cli.add_set_argument(parser, "data.group=patient or data.splits=val=B")
    _add_batch_size(parser)
    cli.add_document_arguments(parser)

    summary = "Predict the classes, labels or values of images, or a table's target."
    parser = _add(commands, "predict", run_predict, summary, "the best, or for tables the mean")
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="IMAGE",
        help="files or folders; for a model of tables, a table",
    )
    parser.add_argument("--out", metavar="FILE.csv", help="write the predictions as a table")
    parser.add_argument(
        "--embeddings", type=cli.user_path, metavar="FILE.npy", help="write a vector for each image"
    )
    parser.add_argument(
        "--heatmaps", type=cli.user_path, metavar="DIR", help="draw what each answer rests on"
    )
    parser.add_argument(
        "--top",
        type=cli.positive,
        default=5,
        metavar="N",
        help="classes to show (default: 5)",
    )
    _add_batch_size(parser)
    cli.add_overwrite_argument(parser)

    parser = _add(commands, "export", run_export, "Write a model for PyTorch, or as ONNX.")
    parser.add_argument(
        "out", type=Path, metavar="OUT", help="the file to write: NAME.safetensors or NAME.onnx"
    )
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
    from resnet_jax.inference.loaded import load_weights

    build = _recipe(args.config).model.build
    return load_weights(args.weights, args.member, build, latest=args.latest)


def _kept_whole(
    args: argparse.Namespace, trained: "PretrainedModel"
) -> tuple[list[Path], list[Path]]:
    """The files and the folders of the weights and of their data set, which no output may touch."""
    weights = cli.user_path(args.weights)
    files, folders = paths.files_of_weights(weights), paths.saves_in(weights)
    if trained.data_path:
        if not (data := cli.user_path(trained.data_path)).is_dir():
            files.append(data)
        for root in filter(Path.is_dir, [data, Path(trained.data_root or data)]):
            if data.is_absolute() or not Path.cwd().is_relative_to(root.resolve()):  # unlike "."
                folders.append(root)
    return files, folders


def run_evaluate(args: argparse.Namespace) -> int:
    from input_pipeline.layouts.unused import in_words
    from resnet_jax.inference.choose import choose_images
    from resnet_jax.inference.evaluate import evaluate, outputs_of, thumbnail
    from resnet_jax.inference.reading import find_labelled

    load = functools.cache(lambda: _load(args))
    found, trained = find_labelled(args.data, cli.changes(args), load), load()
    for line in in_words(found.unused):
        log.info(f"Unused, {line}")
    files, folders = _kept_whole(args, trained)
    files += [*found.sources, *filter(Path.is_file, [cli.user_path(args.data)])]
    tables = ["metrics", "mistakes", *(["classes"] if found.task != "regression" else [])]
    tables += ["confused", "confusion"] if found.task == "classes" else []
    cli.check_documents(args, files, read_only=[found.top, *folders], tables=tables)
    try:
        split, what = choose_images(found, trained, args.split, by_number=args.by_number)
    except DataError as error:
        raise InputError(str(error)) from None
    with cli.progress("Scoring", len(split)) as advance:
        split, outputs, unreadable = outputs_of(trained, split, args.at_once, advance)
    for reason in unreadable:
        log.warning(reason)
    record = evaluate(trained, split, outputs, what, unreadable, _recipe(args.config).loss)
    named = {key: getattr(found.columns, key) for key in ("target", "group")}
    record = dataclasses.replace(record, conditions=record.conditions | named)
    thumbnails = [thumbnail(split, m.example) for m in record.mistakes] if args.html else []
    return publish_evaluation(record, args, thumbnails)


def publish_evaluation(
    record: "Evaluation", args: argparse.Namespace, thumbnails: Sequence[bytes] = ()
) -> int:
    from resnet_jax.inference.page import evaluation_document

    cli.publish(evaluation_document(record, args.weights, thumbnails), args)
    if args.json:
        print(cli.to_json(record.as_dict()))
    return int(bool(record.unreadable))


def run_predict(args: argparse.Namespace) -> int:
    if _looks_like_weights(last := args.inputs[-1]) and not _looks_like_weights(args.weights):
        raise InputError(f"The weights come first: resnet-jax predict {last} IMAGE...")
    from input_pipeline.loose import LooseFiles
    from resnet_jax.inference.predict import Outputs, lines, prediction
    from resnet_jax.inference.predictor import Predictor

    outputs = Outputs(args.out and cli.user_path(args.out), args.embeddings, args.heatmaps)
    try:
        files = LooseFiles.find(args.inputs)
    except DataError as error:
        raise InputError(str(error)) from None
    trained = _load(args)
    files = LooseFiles(files.paths, trained.preprocessing.pixel_range)
    read, folders = _kept_whole(args, trained)
    read += [Path(args.config)] if args.config else []
    folders += filter(Path.is_dir, map(Path, args.inputs))
    outputs.check(Guard(args.overwrite, read, folders), trained, files)
    predictor = Predictor(trained, embed=bool(args.embeddings), explain=bool(args.heatmaps))
    record: dict[str, list[Any]] = {"predictions": [], "unreadable": []}
    is_quiet = args.json or args.out
    with (
        outputs.writer(trained, files, predictor.embedding_size) as write,
        cli.progress("Predicting", len(files))
        if is_quiet
        else contextlib.nullcontext(lambda: None) as advance,
    ):
        for index, answer in enumerate(predictor.answers(files, args.at_once)):
            advance()
            file = files.paths[index]
            write(index, None if isinstance(answer, str) else answer)
            if isinstance(answer, str):
                log.warning(answer)
                record["unreadable"].append({"file": file, "error": answer})
            elif args.json:
                record["predictions"].append(prediction(trained, file, answer, args.top))
            elif not args.out:
                cli.print_lines(lines(prediction(trained, file, answer, args.top)))
    if args.json:
        print(cli.to_json(record))
    return int(bool(record["unreadable"]))


def export_path(args: argparse.Namespace, endings: tuple[str, ...] = (".safetensors",)) -> Path:
    """The file to write, if it may be written."""
    out = Path(os.path.expanduser(args.out))
    if out.suffix not in endings or out.is_dir():
        order = " The weights to read come first." if _looks_like_weights(str(out)) else ""
        ending = " or ".join(endings)
        raise InputError(f"The name of the file to write must end in {ending}: {out}.{order}")
    source = cli.user_path(args.weights)
    guard = Guard(args.overwrite, paths.files_of_weights(source), paths.saves_in(source))
    guard.check(out, f"OUT{out.suffix}")
    return out


def run_export(args: argparse.Namespace) -> int:
    out = export_path(args, (".safetensors", ".onnx"))
    from resnet_jax.weights.file import write_weights
    from resnet_jax.weights.onnx_file import require_onnx, write_onnx
    from resnet_jax.weights.pretrained import OUTPUTS

    if is_onnx := out.suffix == ".onnx":
        require_onnx()
    trained = _load(args)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        (write_onnx if is_onnx else write_weights)(trained, out)
    except OSError as error:
        raise paths.cannot_write(out, error) from None
    outputs = counted(len(trained.classes), *OUTPUTS[trained.task])
    log.info(f"Wrote {out}: {trained.architecture.name}, {outputs}.")
    if args.json:
        described = {
            key: dataclasses.asdict(getattr(trained, key))
            for key in ("architecture", "preprocessing")
        }
        print(cli.to_json({"file": str(out), "classes": trained.classes, **described}))
    return 0
