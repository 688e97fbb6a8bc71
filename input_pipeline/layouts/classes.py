"""From what a reader found to a `Dataset`: the one class order, and the held-out share."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.index import Dataset, Problem, Records, Split


class Labelled(NamedTuple):
    records: Records
    classes: Sequence[str]
    """Each record's class, by name."""


@dataclass
class Found:
    layout: str
    root: Path
    order: Sequence[str]
    """Every class that the training split names, in label order, empty ones included."""
    train: Labelled
    val: Labelled | None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def is_wnid(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name) is not None


def numbered_classes(numbers: Sequence[int], names: Sequence[str] = ()) -> dict[int, str]:
    """Names for the integer labels of a table or an archive, in label order.

    That is the order of the numbers, unless the names are wnids, which are always sorted.
    """
    repeats = Counter(names)  # ImageNet has two classes called "crane"
    named = {n: f"{name} ({n})" if repeats[name] > 1 else name for n, name in enumerate(names)}
    classes = sorted(({number: str(number) for number in set(numbers)} | named).items())
    if all(is_wnid(name) for _, name in classes):
        classes.sort(key=lambda item: item[1])
    return dict(classes)


def assemble(found: Found, holdout: float, *, always_hold_out: bool = False) -> Dataset:
    problems, notes = list(found.problems), list(found.notes)
    present = set(found.train.classes)
    classes = tuple(name for name in found.order if name in present)
    if len(classes) < 2:
        raise DataError(
            f"Training needs images of at least two classes, but {found.root} has {len(classes)}. "
            "Put each class in a folder of its own."
        )
    if empty := [name for name in found.order if name not in present]:
        message = f"No training images, and so no label, for {_some(empty)}."
        problems.append(Problem("empty-class", message))

    numbers = {name: number for number, name in enumerate(classes)}
    train = _numbered(found.train, numbers)
    if found.val is None or always_hold_out:
        train, val = _hold_out(train, holdout)
        why = (
            "The validation split is left unseen"
            if found.val
            else "There is no labelled validation split"
        )
        notes.append(
            f"{why}, so {100 * holdout:g}% of each class is held out "
            f"({len(val):,} images; set data.holdout to change it)."
        )
    else:
        val = _numbered(found.val, numbers)
        if len(strangers := np.flatnonzero(val.labels < 0)):
            unknown = sorted({found.val.classes[int(n)] for n in strangers})
            message = (
                f"The validation split has {_some(unknown)}, with no training images; for one, "
                f"{val.path(strangers[0])}. Correct the name, or remove those images."
            )
            problems.append(Problem("unknown-class", message, fatal=True))
            val = val.select(np.flatnonzero(val.labels >= 0))
    if not len(val):
        problems.append(Problem("no-validation", f"{found.root} has no validation images.", True))
    elif unseen := [classes[int(n)] for n in np.setdiff1d(range(len(classes)), val.labels)]:
        problems.append(Problem("empty-class", f"No validation images for {_some(unseen)}."))
    return Dataset(found.layout, found.root, classes, train, val, tuple(problems), tuple(notes))


def _numbered(labelled: Labelled, numbers: dict[str, int]) -> Split:
    labels = np.fromiter((numbers.get(name, -1) for name in labelled.classes), np.int32)
    return Split(labelled.records, labels)


def _hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Each class gives the images whose names hash lowest, and keeps at least one.

    The hash has a seed of its own, so runs with different seeds are scored on the same images.
    """
    keys = np.fromiter(map(_holdout_key, split.records.names), np.uint64)
    order, counts = np.lexsort((keys, split.labels)), np.bincount(split.labels)
    rank = np.arange(len(split)) - np.repeat(np.cumsum(counts) - counts, counts)
    wanted = np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)
    held = rank < np.repeat(wanted, counts)
    return split.select(np.sort(order[~held])), split.select(np.sort(order[held]))


def _holdout_key(name: str) -> int:
    # The last two parts of the path, which stay the same from whichever level the set is opened.
    tail = os.fsencode("/".join(name.rsplit("/", 2)[-2:]))
    return int.from_bytes(hashlib.blake2b(tail, digest_size=8, key=b"holdout-0").digest())


def _some(names: Sequence[str]) -> str:
    listed = ", ".join(repr(name) for name in names[:5]) + ", ..." * (len(names) > 5)
    return f"the class {listed}" if len(names) == 1 else f"{len(names):,} classes ({listed})"
