"""What `data check` found, as a record and as text."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from input_pipeline.depth import describe_range
from input_pipeline.index import Dataset, Problem, Split, Unused
from input_pipeline.layouts.splits import SPLITS
from input_pipeline.layouts.unused import in_words
from resnet_jax.text import counted

_SHOWN_OF_A_KIND = 20


def check_record(
    dataset: Dataset | None, problems: Sequence[Problem], *, with_records: bool
) -> dict[str, Any]:
    """`dataset` is None if a problem stopped it from being indexed."""
    record: dict[str, Any] = {"layout": None, "root": None, "classes": [], "notes": []}
    record |= {
        "splits": {name: {"images": 0} for name in SPLITS},
        "pixel_range": None,
        "unused": [],
    }
    if dataset:
        record |= {"layout": dataset.layout, "root": str(dataset.root)}
        record |= {"classes": dataset.classes, "notes": dataset.notes}
        record["pixel_range"] = dataset.pixel_range
        record["unused"] = [dataclasses.asdict(unused) for unused in dataset.unused]
        for name in SPLITS:
            split = dataset.splits.get(name) or dataset.val.select(np.arange(0))
            record["splits"][name] = _split(split, len(dataset.classes), with_records)
    record["problems"] = [dataclasses.asdict(problem) for problem in problems]
    record["trainable"] = not any(problem.fatal for problem in problems)
    return record


def _split(split: Split, classes: int, with_records: bool) -> dict[str, Any]:
    counts = np.bincount(split.labels, minlength=classes).tolist()
    summary: dict[str, Any] = {"images": len(split), "images_by_class": counts}
    if with_records:
        pairs = zip(split.records.names, split.labels.tolist(), strict=True)
        summary["records"] = [{"name": name, "label": label} for name, label in pairs]
    return summary


def check_lines(record: dict[str, Any], *, all_problems: bool) -> Iterator[str]:
    classes, problems = record["classes"], record["problems"]
    if classes:
        yield f"Layout   {record['layout']}, in {record['root']}"
        yield f"Classes  {len(classes):,}, from {classes[0]} to {classes[-1]}"
        for name, split in record["splits"].items():
            if name != "test" or split["images"]:
                balance = _balance(split["images_by_class"], classes)
                yield f"{name.title():<8} {split['images']:,} images; {balance}"
    if record["pixel_range"]:
        yield f"Pixels   {describe_range(record['pixel_range'])}"
    unused = [Unused(**fields) for fields in record["unused"]]
    yield from (f"Unused   {line}" for line in in_words(unused))
    yield from record["notes"]
    for name, split in record["splits"].items():
        for entry in split.get("records", ()):
            yield f"{name}\t{entry['label']}\t{entry['name']}"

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


def _balance(counts: list[int], classes: Sequence[str]) -> str:
    low, high = min(counts), max(counts)
    if low == high:
        return f"{low:,} in every class"
    return (
        f"from {low:,} ({classes[counts.index(low)]}) to {high:,} ({classes[counts.index(high)]}) "
        f"a class, median {statistics.median(counts):,.0f}"
    )
