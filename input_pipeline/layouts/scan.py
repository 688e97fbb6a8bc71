"""Listing folders, without the strays that operating systems and editors leave in them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from input_pipeline.index_cache import IndexCache

# HEIC cannot be decoded, but an error is better than a photo that silently goes missing.
IMAGE_ENDINGS = (
    ".jpe",
    ".jfif",
    ".avif",
    ".heic",
    ".jpeg",
    ".jpg",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_STRAYS = {"__macosx", "__pycache__", "@eadir", "lost+found", "$recycle.bin"}

TRAIN_NAMES = ("train", "training")
# In order of preference. `test` is often unlabelled.
VAL_NAMES = ("val", "valid", "validation", "eval", "evaluation", "test")


class Listing(NamedTuple):
    """Names, each list sorted."""

    folders: list[str]
    images: list[str]
    others: list[str]


def is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _STRAYS


def first_of(wanted: Iterable[str], present: Iterable[str]) -> str | None:
    """The first of `wanted` that is present, in whatever letter case."""
    spellings = {name.lower(): name for name in present}
    return next((spellings[name.lower()] for name in wanted if name.lower() in spellings), None)


def split_word(name: str) -> str | None:
    """The split that a name such as `seg_train` or `data/valid-00.tar` speaks of."""
    return first_of(TRAIN_NAMES + VAL_NAMES, re.findall("[a-z]+", name.lower()))


class Scanner:
    def __init__(self, cache: IndexCache) -> None:
        self.cache = cache

    def list(self, folder: Path) -> Listing:
        joined = self.cache.get("listing", folder, _joined_listing)
        return Listing(*(names.split("/") if names else [] for names in joined))

    def find(self, folder: Path, relative: str) -> Path | None:
        """`folder/relative` in whatever letter case, if it is there."""
        for part in relative.split("/"):
            listing = self.list(folder) if folder.is_dir() else Listing([], [], [])
            if not (name := first_of([part], listing.folders + listing.others)):
                return None
            folder /= name
        return folder

    def images_under(self, root: Path, folder: str) -> "Iterable[str]":
        """The images at any depth under `root/folder`, as paths from `root`, in a fixed order."""
        # A symbolic link to a folder above this one would bring in every other class.
        above = [root / parent for parent in Path(folder).parents]
        seen = {_identity(path) for start in above for path in (start, *start.resolve().parents)}
        pending = [folder]
        while pending:
            current = pending.pop()
            if (identity := _identity(root / current)) not in seen:
                seen.add(identity)
                listing = self.list(root / current)
                yield from [f"{current}/{name}" for name in listing.images]
                pending += [f"{current}/{name}" for name in reversed(listing.folders)]


def _identity(folder: Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _joined_listing(folder: Path) -> list[str]:
    """Each list as one string, which holds a million names in a tenth of the memory."""
    listing = Listing([], [], [])
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_stray(entry.name):
                continue
            try:
                is_folder = entry.is_dir()
                # A pipe would block its reader. A broken link is kept, to be named when it is read.
                is_file = entry.is_file() or (not is_folder and not os.path.exists(entry.path))
            except OSError:  # a link to itself
                continue
            if is_folder:
                listing.folders.append(entry.name)
            elif is_file:
                is_image = entry.name.lower().endswith(IMAGE_ENDINGS)
                (listing.images if is_image else listing.others).append(entry.name)
    return ["/".join(sorted(names)) for names in listing]
