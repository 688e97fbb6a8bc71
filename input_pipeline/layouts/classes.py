"""From what a reader found to a `Dataset`: the one class order, and the held-out share."""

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
from input_pipeline.index import (
    Dataset,
    Files,
    LabelColumns,
    LabelKind,
    Problem,
    Records,
    Split,
    Unused,
)
from input_pipeline.layouts.splits import ALL, nfc
from input_pipeline.partition import held_out

NO_LABELS = "images without labels"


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
    """What a packed set has stored, like `holdout`."""
    holdout: float | None = None
    called: str | None = None
    """The split that the folder of `all` is named after, if any."""
    hint: str = ""
    """What may be why it has too few classes."""
    task: LabelKind = "classes"
    columns: LabelColumns = LabelColumns()
    """How a label table was read."""
    copies: int = 0
    """The training images that are known to be identical to another."""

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


def assemble(
    found: Found,
    holdout: float,
    *,
    always_hold_out: bool = False,
    is_held: np.ndarray | None = None,
) -> Dataset:
    """`is_held` says which training images to hold out, if that has been decided."""
    problems, notes, unused = list(found.problems), list(found.notes), list(found.unused)
    if not {"train", ALL} & set(found.splits):
        raise NotADatasetError(
            f"{found.root} has a {' and a '.join(found.splits)} split, but no train split beside "
            "it. That is enough for evaluate; training needs the rest of the download."
        )
    has_classes = found.task == "classes"
    classes = _classes(found, problems) if has_classes else tuple(found.order)
    train = found.training.numbered(classes)
    others = {name: found.splits[name] for name in ("val", "test") if name in found.splits}
    splits = {}
    for name, labelled in others.items():
        split = splits[name] = labelled.numbered(classes)
        if has_classes and len(strangers := np.flatnonzero(split.labels < 0)):
            unknown = sorted({labelled.classes[int(n)] for n in strangers})
            validates = name == next(iter(others)) and not always_hold_out
            message = (
                f"The {name} split has {_some_classes(unknown)}, with no training images; for one, "
                f"{split.path(strangers[0])}. Correct the name, or remove those images."
            )
            problems.append(Problem("unknown-class", message, fatal=validates))
            unused += _left_out(found, split.select(strangers), "of classes that training lacks")
            splits[name] = split.select(np.flatnonzero(split.labels >= 0))

    if holds_out := not splits or always_hold_out:
        is_held = held_out(train, holdout, found.task) if is_held is None else is_held
        train, val = (train.select(np.flatnonzero(part)) for part in (~is_held, is_held))
        why = "The validation split is left unseen" if splits else "There is no validation split"
        what = f"{100 * holdout:g}% of {'each class' if has_classes else 'the images'} is"
        if found.columns.group:
            held, kept = (len(np.unique(np.asarray(one.groups))) for one in (val, train))
            what = (
                f"{held:,} of the {held + kept:,} groups by {found.columns.group}, with "
                f"{is_held.mean():.0%} of the images, are"
            )
        notes.append(
            f"{why}, so {what} held out ({len(val):,} images; set data.holdout to change it)."
        )
        if unseen := splits.pop("val", None):
            unused += _left_out(found, unseen, "left unseen by data.always_hold_out")
    else:
        if "val" not in splits:
            notes.append("The test split is the only held-out split, so it chooses the best epoch.")
        val = splits.pop(next(iter(splits)))
    if not len(val):
        problems.append(Problem("no-validation", _why_no_validation(found, holds_out), True))
    elif absent := _absent(classes, val, found.task):
        problems.append(
            Problem("empty-class", f"No validation images for {_some_classes(absent)}.")
        )
    problems += _nothing_to_learn(classes, train, found)
    dataset = Dataset(
        found.layout,
        found.root,
        classes,
        train,
        val,
        test=splits.get("test"),
        held_out=holds_out,
        holdout=holdout if holds_out else found.holdout,
        problems=tuple(problems),
        notes=tuple(notes),
        unused=tuple(unused),
        task=found.task,
        columns=found.columns,
    )
    return dataset.with_pixel_range(found.pixel_range)


def _why_no_validation(found: Found, holds_out: bool) -> str:
    message = f"{found.root} has no validation images"
    if not holds_out or not (found.columns.group or found.copies):
        return f"{message}."
    whole = [f"those of one {found.columns.group}"] if found.columns.group else []
    whole += ["identical ones"] if found.copies else []
    return (
        f"{message}: {' and '.join(whole)} stay together, so none can be held out without taking "
        "a whole class from training. Add other images, or give a validation split."
    )


def _absent(classes: Sequence[str], split: Split, task: LabelKind) -> list[str]:
    if task == "classes":
        return [classes[int(n)] for n in np.setdiff1d(range(len(classes)), split.labels)]
    unused = np.flatnonzero(~split.labels.any(axis=0)) if task == "multilabel" else ()
    return [classes[int(n)] for n in unused]


def _nothing_to_learn(outputs: Sequence[str], train: Split, found: Found) -> list[Problem]:
    if found.task == "classes":
        return []
    if not len(train) or not outputs:
        return [Problem("empty-class", f"{found.root} has no labels to train on.", True)]
    same = [outputs[int(n)] for n in np.flatnonzero(np.ptp(train.labels, axis=0) == 0)]
    message = f"Every training image has the same value for {some(same)}. {found.hint}"
    return [Problem("empty-class", message, len(same) == len(outputs))] if same else []


def _left_out(found: Found, split: Split, reason: str) -> list[Unused]:
    """For records in shards, the path is the shard's."""
    folders = Files(found.root, split.records.names).folders()
    return [
        Unused(os.path.relpath(split.records.root / folder, found.top), count, f"images {reason}")
        for folder, count in folders.items()
    ]


def _classes(found: Found, problems: list[Problem]) -> tuple[str, ...]:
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


def some(names: Sequence[str]) -> str:
    return ", ".join([*map(repr, names[:5]), *(["..."] if len(names) > 5 else [])])


def _some_classes(names: Sequence[str]) -> str:
    return (
        f"the class {some(names)}" if len(names) == 1 else f"{len(names):,} classes ({some(names)})"
    )
