"""Readable names for wnids: ImageNet-1k's, and those in the tables that come with a data set."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.index import Dataset
from input_pipeline.text_files import read_text

_TABLES = ("words.txt", "LOC_synset_mapping.txt")


@functools.cache
def imagenet_classes() -> dict[str, str]:
    """The name of each wnid of ImageNet-1k, in label order. Models on a hub come without them."""
    lines = Path(__file__).with_name("imagenet_classes.txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines if not line.startswith("#"))


def is_imagenet_list(names: Sequence[str]) -> bool:
    """Whether these are its readable names in its order. Lists differ in synonyms and repeats."""
    ours = imagenet_classes().values()
    first_names = (name.partition(",")[0].strip().lower() for name in names)
    same = sum(a == b.lower() for a, b in zip(first_names, ours, strict=False))
    return len(names) == len(ours) and same >= 0.9 * len(ours)


def readable_names(dataset: Dataset) -> dict[str, str]:
    """For display only, so a missing or odd table is no fault: a class then keeps its own name."""
    names = {name: imagenet_classes().get(name, name) for name in dataset.classes}
    for folder in (dataset.root, *dataset.root.parents[:4]):
        for table in _TABLES:
            with contextlib.suppress(DataError):
                for line in read_text(folder / table).splitlines():
                    fields = line.split(maxsplit=1)
                    if len(fields) == 2 and fields[0] in names:
                        names[fields[0]] = fields[1].partition(",")[0]
                return names
    return names
