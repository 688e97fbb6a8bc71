"""Telling splits from classes among a folder's folders. What could be either is refused."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from input_pipeline.errors import NotADatasetError
from input_pipeline.layouts import val_labels
from input_pipeline.layouts.classes import some
from input_pipeline.layouts.scan import Scanner, inside
from input_pipeline.layouts.splits import (
    NONE,
    Splits,
    ambiguous,
    by_split,
    is_plain_split,
    is_unlabelled,
    is_wrapper,
    nfc,
    other_words,
    split_of,
    words,
)

_AS_CLASSES = ("the top folders are the classes", NONE)
_PIECES = {"images", "imgs", "part", "batch", "fold", "chunk", "shard", "split"}
_BESIDE_IMAGES = {"masks", "labels", "annotations", "segmentations"}


def image_folders(root: Path, folder: str, scanner: Scanner) -> list[str]:
    """The folders in `folder` that hold images, at any depth."""
    _, listing = next(scanner.walk(root, folder), (folder, None))
    names = listing.folders if listing else []
    return [name for name in names if scanner.has_images(root, inside(folder, name))]


def unwrapped(root: Path, folder: str, scanner: Scanner) -> str:
    """Where a split's classes are: past `seg_train/seg_train`, or `train/images`."""
    while len(inner := image_folders(root, folder, scanner)) == 1:
        name, deeper = inner[0], inside(folder, inner[0])
        wraps = name == Path(folder).name or is_wrapper(name) or is_plain_split(name)
        if not wraps or scanner.list(root / folder).images:
            break
        if not image_folders(root, deeper, scanner):
            break
        folder = deeper
    return folder


class Arrangement:
    def __init__(self, root: Path, scanner: Scanner) -> None:
        self._root, self._scanner = root, scanner
        self._subfolders = {
            name: {
                nfc(inner).casefold()
                for inner in image_folders(root, unwrapped(root, name, scanner), scanner)
            }
            for name in image_folders(root, ".", scanner)
        }
        """Of each top folder that holds images."""
        self.reasons: dict[str, str] = {}
        """For the top folders that `splits` leaves out."""

    def splits(self) -> Splits | None:
        """None if the folders are not splits."""
        named = self._named()
        groups, nested = by_split(named), [name for name in named if self._subfolders.get(name)]
        classes = set[str]().union(*(self._subfolders[name] for name in nested))
        strangers = [
            name
            for name in self._subfolders
            if name not in named
            and name != "ILSVRC"
            and (not is_unlabelled(name) or self._subfolders[name] & classes)
        ]
        if len(self._subfolders) == 1 and nested and self._has_splits(nested[0]):
            return None  # such as train_test/, with the splits inside
        if "train" not in groups:
            labelled = [name for name in named if self._has_label_file(name)]
            if not labelled and (not nested or len(self._subfolders) == 1):
                return None
        elif not set(nested) & set(groups["train"]):
            if strangers and len(groups) == 1:
                return None  # a class called train
            return groups  # reading it says what is missing
        self.reasons = dict.fromkeys(self._linked_to(strangers, named), "what the splits link to")
        if strangers := [name for name in strangers if name not in self.reasons]:
            raise self._left_out(groups, strangers)
        tests = [name for name in groups.get("test", ()) if name in nested]
        if "val" in groups and len(tests) > 1 and not _are_parts(tests):  # training needs none
            reason = "one of several test splits, of which data.splits can name one"
            self.reasons |= dict.fromkeys(groups.pop("test"), reason)
        self._require_no_split_inside(groups)
        several = [
            split
            for split, names in groups.items()
            if len(names) > 1 and (split != "test" or set(names) & set(nested))
        ]
        # Numbers in two splits are more likely folds, which overlap, than parts.
        if several and (len(several) > 1 or not _are_parts(groups[several[0]])):
            raise self._rivals(groups, several[0])
        return groups

    def is_class_first(self) -> bool:
        """`<class>/train` beside `<class>/test`."""
        inner = {name: image_folders(self._root, name, self._scanner) for name in self._subfolders}
        every = {name for names in inner.values() for name in names}
        return (
            len(inner) > 1
            and all(inner.values())
            and all(map(is_plain_split, every))
            and set(map(split_of, every)) != {"train"}
            and not all(map(split_of, inner))
            and not any(self._has_classes_in_splits(name) for name in inner)
        )

    def require_classes(self) -> None:
        """Raise if the top folders, which are no splits by name, may still be no classes."""
        root, tops = self._root, list(self._subfolders)
        for name in tops:
            if self._has_splits(name):
                raise ambiguous(
                    f"{root / name} looks like the data set. If it is, give that folder.",
                    [_AS_CLASSES],
                )
        labelled = [name for name in tops if not is_unlabelled(name)]
        each = [self._subfolders[name] for name in labelled]
        common = set.intersection(*each) if len(each) > 1 else set()
        if len(common) > 1 and 2 * len(common) >= min(map(len, each)):
            readings = [_AS_CLASSES, ("the subfolders are the classes", {"train": labelled})]
            if len(labelled) <= 3:
                splits = dict(zip(("train", "val", "test"), ([n] for n in labelled), strict=False))
                readings.append(("they are splits, in this or another order", splits))
            raise ambiguous(
                f"The folders of {root} ({some(labelled)}) could be classes or splits: each holds "
                f"{some(sorted(common))}.",
                readings,
            )
        for name in tops:
            holds_classes = is_wrapper(name) or labelled == [name]
            if len(tops) > 1 and holds_classes and len(self._subfolders[name]) > 1:
                raise ambiguous(
                    f"{root / name} could be a class, or could hold the classes "
                    f"({some(sorted(self._subfolders[name]))}).",
                    [(f"{name} holds the classes", {"train": [name]}), _AS_CLASSES],
                )

    def _named(self) -> dict[str, str]:
        """The split of each folder whose name is a split's, and not by chance."""
        worded = {name: split for name in self._subfolders if (split := split_of(name))}
        certain = any(
            split == "train" and is_plain_split(name) and self._subfolders[name]
            for name, split in worded.items()
        )

        def has_partner(name: str) -> bool:
            return any(
                other_words(other) == other_words(name)
                or self._subfolders[other] & self._subfolders[name]
                or (
                    self._subfolders[name]
                    and len(worded) == len(self._subfolders)
                    and worded[other] != worded[name]
                )
                for other in self._subfolders
                if other != name and (other in worded or is_unlabelled(other))
            )

        named = {n: s for n, s in worded.items() if certain or is_plain_split(n) or has_partner(n)}
        # An empty split is a fault, such as a download that has not finished.
        for name in self._scanner.list(self._root).folders:
            split = str(split_of(name))
            is_usual = is_plain_split(name) and name.lower().startswith(("train", "val"))
            if is_usual and split not in named.values():
                named[name] = split
        return named

    def _require_no_split_inside(self, groups: Splits) -> None:
        """`train/val/<class>`, which would be a class called val."""
        for top in groups.get("train", ()):
            classes = image_folders(self._root, top, self._scanner)
            for name in filter(is_plain_split, classes):
                inner = image_folders(self._root, f"{top}/{name}", self._scanner)
                if set(inner) & set(classes) - {name}:
                    raise ambiguous(
                        f"{self._root / top / name} holds the classes of {top}, as a split would. "
                        "Move it out, unless it is a class.",
                        [("it is a class", groups)],
                    )

    def _linked_to(self, folders: list[str], splits: Iterable[str]) -> list[str]:
        targets = [
            (self._root / place / listing.images[0]).resolve()
            for split in (splits if folders else ())
            for place, listing in self._scanner.walk(self._root, split)
            if listing.images
        ]
        reached = {parent for target in targets for parent in target.parents}
        return [name for name in folders if (self._root / name).resolve() in reached]

    def _has_splits(self, folder: str) -> bool:
        inner = image_folders(self._root, folder, self._scanner)
        found = {(split_of(name), *other_words(name)) for name in inner}
        return any(split in ("val", "test") and ("train", *rest) in found for split, *rest in found)

    def _has_classes_in_splits(self, folder: str) -> bool:
        inner = image_folders(self._root, folder, self._scanner)
        each = [set(image_folders(self._root, f"{folder}/{n}", self._scanner)) for n in inner]
        return bool(set.intersection(*each))

    def _has_label_file(self, folder: str) -> bool:
        return has_label_file(self._root / folder, self._scanner)

    def _left_out(self, groups: Splits, strangers: list[str]) -> NotADatasetError:
        readings: list[tuple[str, Splits]] = [(f"leave out {some(strangers)}", groups)]
        classes = set().union(*(self._subfolders.get(n, ()) for g in groups.values() for n in g))
        if alike := [name for name in strangers if self._subfolders[name] & classes]:
            more = [*groups.get("train", ()), *alike]
            readings.append((f"train on {some(alike)}", {**groups, "train": more}))
            free = [split for split in ("val", "test") if split not in groups]
            if free and "train" in groups:
                readings.append((f"{alike[0]} is {free[0]}", {**groups, free[0]: alike[:1]}))
        readings.sort(key=lambda reading: "train" not in reading[1])
        splits = some([name for names in groups.values() for name in names])
        return ambiguous(
            f"In {self._root}, {splits} would be read as splits, and the images in "
            f"{some(strangers)} would be left out.",
            [*readings, _AS_CLASSES],
        )

    def _rivals(self, groups: Splits, split: str) -> NotADatasetError:
        names, firsts = groups[split], {key: found[:1] for key, found in groups.items()}
        readings = [(f"only {name}", {**firsts, split: [name]}) for name in names[:5]]
        return ambiguous(
            f"{self._root} has more than one {split} folder: {some(names)}.",
            [*readings, ("all together", groups)],
        )


def has_label_file(folder: Path, scanner: Scanner) -> bool:
    """Whether `folder` is a flat validation folder, whose labels we know where to find."""
    places = [folder, *filter(None, [scanner.find(folder, "images")])]
    is_flat = any(scanner.list(place).images for place in places if place.is_dir())
    return (
        is_flat
        and split_of(folder.name) != "train"
        and bool(
            (source := val_labels.find_source(folder, scanner))
            and (split_of(folder.name) or source.path.parent == folder)
        )
    )


def require_class_names(root: Path, classes: Iterable[str], reading: Splits) -> None:
    """Folders that only say how a download was cut up, or what else it holds, are no classes."""
    names = sorted(classes)
    stems = {tuple(words(name)) for name in names}
    are_pieces = len(names) > 1 and len(stems) == 1 and _PIECES & set(min(stems)[-2:])
    lowered = {name.lower() for name in names}
    if are_pieces or (lowered & {"images", "imgs"} and lowered & _BESIDE_IMAGES):
        raise ambiguous(
            f"The folders {some(names)} in {root} are not named like classes. Put each class in "
            "a folder of its own, unless they are.",
            [("they are the classes", reading)],
        )


def _are_parts(names: Sequence[str]) -> bool:
    """`train_1` and `train_2` are; `train_224` and `train_512` may be the same images."""
    numbers = sorted(int(found[-1]) for name in names if (found := re.findall("[0-9]+", name)))
    counted = (list(range(start, start + len(names))) for start in (0, 1))
    return len({tuple(words(name)) for name in names}) == 1 and numbers in counted
