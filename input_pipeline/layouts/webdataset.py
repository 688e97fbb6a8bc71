"""WebDataset tars: an image and a `.cls` member for each sample, read in place by offset."""

import os
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.index import Read, require_small
from input_pipeline.layouts.classes import Found, Labelled, numbered_classes
from input_pipeline.layouts.file_types import IMAGE, OTHER, type_by_ending
from input_pipeline.layouts.scan import Scanner, is_stray
from input_pipeline.layouts.shards import labelled_splits
from input_pipeline.layouts.splits import Splits, nfc

_MEMBERS_TO_SNIFF = 16

_Member = tarfile.TarInfo


def read(root: Path, shards: Splits, scanner: Scanner) -> Found:
    found = Found("webdataset", root)
    splits = labelled_splits(found, shards, lambda names: _Members(root, names, scanner))
    found.splits = {split: members.labelled() for split, members in splits.items()}
    found.order = list(numbered_classes(next(iter(splits.values())).labels).values())
    return found


class _Members:
    def __init__(self, root: Path, shards: Sequence[str], scanner: Scanner) -> None:
        self.root, self._shards = root, shards
        self.names: list[str] = []
        self.labels: list[Any] = []
        places = [np.empty((0, 3), np.int64)]
        for number, shard in enumerate(shards):
            names, offsets, sizes, labels = scanner.cache.get("tar", root / shard, _index)
            self.names += [f"{shard}/{name}" for name in names]
            self.labels += labels
            places.append(np.array([[number] * len(names), offsets, sizes], np.int64).T)
        self._places = np.concatenate(places)

    def require_labels(self) -> None:
        if None in self.labels:
            name = self.root / self.names[self.labels.index(None)]
            raise DataError(f"{name} has no .cls member beside it with its class, a whole number.")

    def labelled(self) -> Labelled:
        names = numbered_classes(self.labels)
        return Labelled(self, [names[label] for label in self.labels])

    def reader(self, index: int) -> Read:
        shard, offset, size = self._places[index].tolist()
        return _read_member, (f"{self.root}/{self._shards[shard]}", offset, size)


def _read_member(path: str, offset: int, size: int) -> bytes:
    require_small(size)
    # Opened for each read: a thousand shards would pass the usual limit of open files.
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, offset)


def has_labels(path: Path) -> bool:
    """Tells a shard from any other tar, such as one of ImageNet's official archives."""
    try:
        with tarfile.open(path, "r:") as archive:
            members = (archive.next() for _ in range(_MEMBERS_TO_SNIFF))
            return any(member and member.name.lower().endswith(".cls") for member in members)
    except tarfile.TarError:
        return False


def _index(path: Path) -> list[list[Any]]:
    """The names, offsets, sizes and labels of a shard's images. A missing label is None."""
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = [m for m in archive if m.isfile() and not _is_stray(m.name)]
            # `tarfile` takes a cut between two members for the end.
            end = os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset)
            if end != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end marker")
            texts = {
                member: os.pread(file.fileno(), min(member.size, 18), member.offset_data).strip()
                for member in members
                if _is_label(member)
            }
    except tarfile.TarError as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    pairs = _pairs(path, members)
    return [
        [image.name for image in pairs],
        [image.offset_data for image in pairs],
        [image.size for image in pairs],
        [int(texts[own]) if own and texts[own].isdigit() else None for own in pairs.values()],
    ]


def _pairs(path: Path, members: list[_Member]) -> dict[_Member, _Member | None]:
    """Each image's label: the one of its whole name, or else its sample's, if it has one image."""
    by_name, samples = defaultdict(list), defaultdict(list)
    for member in members:
        name = nfc(member.name).removeprefix("./")
        folder, _, base = name.rpartition("/")
        by_name[name.rpartition(".")[0] if "." in base else name].append(member)
        samples[folder, base.partition(".")[0]].append(member)
    labels: dict[_Member, _Member] = {}
    for group in by_name.values():
        # A name that comes again is another sample, whose two members then lie together.
        own = sorted([*_images(group), *filter(_is_label, group)], key=lambda one: one.offset)
        twos = [sorted(own[n : n + 2], key=_is_label) for n in range(0, len(own), 2)]
        if all(list(map(_is_label, two)) == [False, True] for two in twos):
            labels |= {two[0]: two[1] for two in twos}
        elif len(own) > 2:
            raise DataError(
                f"{path} has several members for one name, so its labels cannot be paired with "
                f"their images: {', '.join(member.name for member in own[:4])}."
            )
    for group in samples.values():
        images, own = _images(group), list(filter(_is_label, group))
        if len(images) == len(own) == 1 and own[0].name.rpartition("/")[2].count(".") == 1:
            labels.setdefault(images[0], own[0])
    return {m: labels.get(m) for m in members if m in labels or type_by_ending(m.name) == IMAGE}


def _is_label(member: _Member) -> bool:
    return member.name.lower().endswith(".cls")


def _images(sample: list[_Member]) -> list[_Member]:
    """Where no ending says which member is the image, decoding tells."""
    kinds = {member: type_by_ending(member.name) for member in sample}
    known = [member for member in sample if kinds[member] == IMAGE]
    return known or [member for member in sample if kinds[member] != OTHER]


def _is_stray(name: str) -> bool:
    return any(map(is_stray, name.removeprefix("./").split("/")))
