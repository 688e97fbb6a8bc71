"""Listing folders, without the strays that operating systems and editors leave in them."""

import os
from pathlib import Path
from typing import NamedTuple

IMAGE_ENDINGS = (".jpeg", ".jpg", ".png", ".webp", ".bmp")
_STRAYS = {"__macosx", "__pycache__", "@eadir", "lost+found", "$recycle.bin"}


class Listing(NamedTuple):
    """Names, each list sorted."""

    folders: list[str]
    images: list[str]
    others: list[str]


def list_folder(folder: Path) -> Listing:
    listing = Listing([], [], [])
    with os.scandir(folder) as entries:
        for entry in entries:
            lower = entry.name.lower()
            if lower.startswith(".") or lower in _STRAYS:
                continue
            if entry.is_dir():
                listing.folders.append(entry.name)
            elif lower.endswith(IMAGE_ENDINGS):
                listing.images.append(entry.name)
            else:
                listing.others.append(entry.name)
    for names in listing:
        names.sort()
    return listing


def images_under(root: Path, folder: str) -> list[str]:
    """The images at any depth under `root/folder`, as paths from `root`, in a fixed order."""
    images, pending, seen = [], [folder], set()
    while pending:
        current = pending.pop()
        status = os.stat(root / current)
        if (identity := (status.st_dev, status.st_ino)) in seen:  # a symbolic link in a loop
            continue
        seen.add(identity)
        listing = list_folder(root / current)
        images += [f"{current}/{name}" for name in listing.images]
        pending += [f"{current}/{name}" for name in reversed(listing.folders)]
    return images
