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

from input_pipeline.depth import PixelRange
from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import Dataset, Files, LabelKind, Problem, Records, Split, Unused
from input_pipeline.layouts.splits import ALL, nfc

NO_LABELS = "images without labels"


class LabelColumns(NamedTuple):
    """What the user has said of a label table: `data.target`, `data.task` and `data.group`."""

    target: str | None = None
    task: str = "auto"
    group: str | None = None
    outputs: Sequence[str] = ()
    """Those of the model that is to be scored, with its `task`. The table is read to fit them."""


class Labelled(NamedTuple):
    records: Records
    classes: Sequence[str]
    """Each record's class, by name. Empty where there are `values`."""
    digests: Sequence[str] | None = None
    """See `Split.digests`."""
    values: np.ndarray | None = None
    """For several labels or regression: float32 `[records, len(Found.order)]`."""
    groups: np.ndarray | None = None

    def numbered(self, classes: Sequence[str]) -> Split:
        """Any class that is not among these gets -1. `values` stay as they are."""
        if self.values is not None:
            return Split(self.records, self.values, digests=self.digests, groups=self.groups)
        numbers = {nfc(name): number for number, name in enumerate(classes)}
        known = {name: numbers.get(nfc(name), -1) for name in set(self.classes)}
        labels = np.fromiter(map(known.__getitem__, self.classes), np.int32, len(self.classes))
        return Split(self.records, labels, digests=self.digests, groups=self.groups)


@dataclass
class Found:
    layout: str
    root: Path
    order: Sequence[str] = ()
    """Every class that the training split names, in label order, empty ones included."""
    splits: dict[str, Labelled] = field(default_factory=dict)
    """Any of `train`, `val` and `test`, or else `all`."""
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)
    """The files that are read and are no records themselves: shards and label files."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a file, or the unused images under a folder, are left out. Paths are from `root`."""
    top: Path = Path()
    """The folder that was given: `root`, or one above it."""
    unused: list[Unused] = field(default_factory=list)
    pixel_range: PixelRange | None = None
    """What a packed set has stored."""
    called: str | None = None
    """The split that the folder of `all` is named after, if any."""
    hint: str = ""
    """What may be why it has too few classes."""
    task: LabelKind = "classes"

    @property
    def training(self) -> Labelled:
        return self.splits["train" if "train" in self.splits else ALL]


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
    problems, notes, unused = list(found.problems), list(found.notes), list(found.unused)
    classes = _classes(found, problems)
    train = found.training.numbered(classes)
    others = {name: found.splits[name] for name in ("val", "test") if name in found.splits}
    splits = {}
    for name, labelled in others.items():
        split = splits[name] = labelled.numbered(classes)
        if len(strangers := np.flatnonzero(split.labels < 0)):
            unknown = sorted({labelled.classes[int(n)] for n in strangers})
            validates = name == next(iter(others)) and not always_hold_out
            message = (
                f"The {name} split has {_some_classes(unknown)}, with no training images; for one, "
                f"{split.path(strangers[0])}. Correct the name, or remove those images."
            )
            problems.append(Problem("unknown-class", message, fatal=validates))
            unused += _left_out(found, split.select(strangers), "of classes that training lacks")
            splits[name] = split.select(np.flatnonzero(split.labels >= 0))

    if held_out := not splits or always_hold_out:
        train, val = hold_out(train, holdout)
        why = "The validation split is left unseen" if splits else "There is no validation split"
        notes.append(
            f"{why}, so {100 * holdout:g}% of each class is held out "
            f"({len(val):,} images; set data.holdout to change it)."
        )
        if unseen := splits.pop("val", None):
            unused += _left_out(found, unseen, "left unseen by data.always_hold_out")
    else:
        if "val" not in splits:
            notes.append("The test split is the only held-out split, so it chooses the best epoch.")
        val = splits.pop(next(iter(splits)))
    if not len(val):
        problems.append(Problem("no-validation", f"{found.root} has no validation images.", True))
    elif absent := [classes[int(n)] for n in np.setdiff1d(range(len(classes)), val.labels)]:
        problems.append(
            Problem("empty-class", f"No validation images for {_some_classes(absent)}.")
        )
    dataset = Dataset(
        found.layout,
        found.root,
        classes,
        train,
        val,
        test=splits.get("test"),
        held_out=held_out,
        problems=tuple(problems),
        notes=tuple(notes),
        unused=tuple(unused),
        task=found.task,
    )
    return dataset.with_pixel_range(found.pixel_range)


def _left_out(found: Found, split: Split, reason: str) -> list[Unused]:
    """For records in shards, the path is the shard's."""
    folders = Files(found.root, split.records.names).folders()
    return [
        Unused(os.path.relpath(found.root / folder, found.top), count, f"images {reason}")
        for folder, count in folders.items()
    ]


def _classes(found: Found, problems: list[Problem]) -> tuple[str, ...]:
    if not {"train", ALL} & set(found.splits):
        raise NotADatasetError(
            f"{found.root} has a {' and a '.join(found.splits)} split, but no train split beside "
            "it. That is enough for evaluate; training needs the rest of the download."
        )
    present = set(map(nfc, set(found.training.classes)))
    # Of two Unicode forms of one name, the first stands for both.
    spellings = {nfc(name): name for name in reversed(found.order)}
    order = [name for name in found.order if spellings[nfc(name)] == name]
    classes = tuple(name for name in order if nfc(name) in present)
    if len(classes) < 2:
        raise (DataError if "train" in found.splits else NotADatasetError)(
            f"Training needs images of at least two classes, but {found.root} has {len(classes)}. "
            + (found.hint or "Put each class in a folder of its own.")
        )
    if empty := [name for name in order if nfc(name) not in present]:
        message = f"No training images, and so no label, for {_some_classes(empty)}."
        problems.append(Problem("empty-class", message))
    return classes


def held_out_counts(counts: np.ndarray, share: float) -> np.ndarray:
    """Each class gives at least one image, and keeps at least one."""
    return np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Each class gives the images whose names hash lowest.

    The hash has a seed of its own, so runs with different seeds are scored on the same images.
    """
    keys = np.fromiter(map(_holdout_key, split.records.names), np.uint64)
    order, counts = np.lexsort((keys, split.labels)), np.bincount(split.labels)
    rank = np.arange(len(split)) - np.repeat(np.cumsum(counts) - counts, counts)
    held = rank < np.repeat(held_out_counts(counts, share), counts)
    return split.select(np.sort(order[~held])), split.select(np.sort(order[held]))


def _holdout_key(name: str) -> int:
    # The last two parts of the path, which stay the same from whichever level the set is opened.
    tail = os.fsencode("/".join(name.rsplit("/", 2)[-2:]))
    return int.from_bytes(hashlib.blake2b(tail, digest_size=8, key=b"holdout-0").digest())


def some(names: Sequence[str]) -> str:
    return ", ".join([*map(repr, names[:5]), *(["..."] if len(names) > 5 else [])])


def _some_classes(names: Sequence[str]) -> str:
    return (
        f"the class {some(names)}" if len(names) == 1 else f"{len(names):,} classes ({some(names)})"
    )
