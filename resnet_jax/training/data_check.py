"""`data check`: decode a whole data set, and say what was found, as a record or as text."""

import argparse
import dataclasses
import logging
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.check import find_problems
from input_pipeline.depth import describe_range
from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import Dataset, Problem, Split, Unused
from input_pipeline.layouts.splits import SPLITS
from input_pipeline.layouts.unused import in_words
from resnet_jax import cli
from resnet_jax.config import Config
from resnet_jax.errors import InputError
from resnet_jax.storage import outputs
from resnet_jax.text import counted, printable
from resnet_jax.training.data import index_dataset, require_class_count, require_whole_batch

_SHOWN_OF_A_KIND = 20
_OUTPUTS = {"classes": "Classes", "multilabel": "Labels", "regression": "Targets"}

log = logging.getLogger(__name__)


def check_data(config: Config, args: argparse.Namespace) -> int:
    dataset = None
    try:
        dataset = index_dataset(config)
    except NotADatasetError as error:
        raise InputError(str(error)) from None
    except DataError as error:
        problems = [Problem("index", str(error), fatal=True)]
    else:
        sheet = _sheet_path(args, dataset) if args.sheet else None
        with cli.progress("Decoding", sum(map(len, dataset.splits.values()))) as advance:
            skip, workers = config.data.skip_unreadable, config.data.workers
            problems = find_problems(
                dataset, skip_unreadable=skip, workers=workers, advance=advance
            )
        try:
            require_class_count(config, dataset)
            if args.config or "batch_size" in cli.changes(args):
                require_whole_batch(config, dataset)
        except InputError as error:
            problems.append(Problem("settings", str(error), fatal=True))
        if sheet:
            _draw_sheet(config, dataset, sheet)

    record = _record(dataset, problems, with_records=args.list)
    if args.json:
        print(cli.to_json(record))
    else:
        for line in _lines(record, all_problems=args.list):
            print("\t".join(map(printable, [line] if isinstance(line, str) else line)))
    return 0 if record["trainable"] else 1


def _sheet_path(args: argparse.Namespace, dataset: Dataset) -> Path:
    from resnet_jax.training.contact_sheet import is_sheet

    path = cli.user_path(args.sheet).absolute()
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--sheet takes a name that ends in .png or .jpg, not {args.sheet!r}.")
    outputs.Guard(args.overwrite, read_only=[dataset.root]).check(path, "--sheet", is_sheet)
    return path


def _draw_sheet(config: Config, dataset: Dataset, path: Path) -> None:
    from resnet_jax.training.contact_sheet import contact_sheet

    try:
        sheet = contact_sheet(config, dataset, "PNG" if path.suffix.lower() == ".png" else "JPEG")
    except (DataError, OSError) as error:
        log.warning(f"Cannot draw {path}: {error}")
        return
    outputs.write(path, sheet)
    log.info(f"Drew {path}")


def _record(
    dataset: Dataset | None, problems: Sequence[Problem], *, with_records: bool
) -> dict[str, Any]:
    """`dataset` is None if a problem stopped it from being indexed."""
    splits = {name: {"images": 0} for name in SPLITS}
    if dataset:
        empty = dataset.val.select(np.arange(0))
        splits = {n: _split(dataset.splits.get(n) or empty, dataset, with_records) for n in SPLITS}
    return {
        "layout": dataset and dataset.layout,
        "root": dataset and str(dataset.root),
        "task": dataset and dataset.task,
        "classes": dataset.classes if dataset else [],
        "notes": dataset.notes if dataset else [],
        "splits": splits,
        "pixel_range": dataset and dataset.pixel_range,
        "unused": list(map(dataclasses.asdict, dataset.unused)) if dataset else [],
        "problems": list(map(dataclasses.asdict, problems)),
        "trainable": not any(problem.fatal for problem in problems),
    }


def _split(split: Split, dataset: Dataset, with_records: bool) -> dict[str, Any]:
    labels = split.labels
    summary: dict[str, Any] = {"images": len(split)}
    if dataset.task == "classes":
        summary["images_by_class"] = np.bincount(labels, minlength=len(dataset.classes)).tolist()
    elif dataset.task == "multilabel":
        summary["images_by_class"] = np.count_nonzero(labels, axis=0).tolist()
    elif len(split):
        summary["targets"] = [
            {"min": float(own.min()), "median": float(np.median(own)), "max": float(own.max())}
            for own in labels.T
        ]
    if dataset.columns.group and split.groups is not None:
        summary["groups"] = len(np.unique(split.groups))
    if with_records:
        pairs = zip(split.records.names, split.labels.tolist(), strict=True)
        summary["records"] = [{"name": name, "label": label} for name, label in pairs]
    return summary


def _lines(record: dict[str, Any], *, all_problems: bool) -> Iterator[str | tuple[str, ...]]:
    """A tuple is a line with tabs between its cells."""
    classes, problems = record["classes"], record["problems"]
    if classes:
        yield f"Layout   {record['layout']}, in {record['root']}"
        span = f"from {classes[0]} to {classes[-1]}" if classes[1:] else classes[0]
        yield f"{_OUTPUTS[record['task']]:<8} {len(classes):,}, {span}"
        for name, split in record["splits"].items():
            if name != "test" or split["images"]:
                groups = f" in {counted(split['groups'], 'group')}" if "groups" in split else ""
                spread = _spread(split, record)
                yield f"{name.title():<8} {split['images']:,} images{groups}; {spread}"
    if record["pixel_range"]:
        yield f"Pixels   {describe_range(record['pixel_range'])}"
    unused = [Unused(**fields) for fields in record["unused"]]
    yield from (f"Unused   {line}" for line in in_words(unused))
    yield from record["notes"]
    for name, split in record["splits"].items():
        for entry in split.get("records", ()):
            label = entry["label"]
            text = label if isinstance(label, int) else ",".join(f"{one:g}" for one in label)
            yield name, str(text), entry["name"]

    counts = Counter[str]()
    for problem in sorted(problems, key=lambda problem: not problem["fatal"]):
        counts[problem["kind"]] += 1
        if all_problems or counts[problem["kind"]] <= _SHOWN_OF_A_KIND:
            severity = "Error" if problem["fatal"] else "Warning"
            yield f"{severity} ({problem['kind']}): {problem['message']}"
    for kind, count in counts.items():
        if count > _SHOWN_OF_A_KIND and not all_problems:
            yield f"... and {count - _SHOWN_OF_A_KIND:,} more ({kind}); --json lists them all."
    found = counted(len(problems), "problem") if problems else "No problems"
    if unused:
        found += f"; unused files: {sum(one.files for one in unused):,}"
    yield f"{found}. " + ("Ready to train." if record["trainable"] else "Training would fail.")


def _spread(split: dict[str, Any], record: dict[str, Any]) -> str:
    classes, what = record["classes"], "class" if record["task"] == "classes" else "label"
    if record["task"] == "regression":
        return "; ".join(
            f"{name} from {one['min']:g} to {one['max']:g}, median {one['median']:g}"
            for name, one in zip(classes[:3], split.get("targets", ()), strict=False)
        )
    counts = split["images_by_class"]
    low, high = min(counts), max(counts)
    if low == high:
        return f"{low:,} in every {what}"
    return (
        f"from {low:,} ({classes[counts.index(low)]}) to {high:,} ({classes[counts.index(high)]}) "
        f"a {what}, median {statistics.median(counts):,.0f}"
    )
