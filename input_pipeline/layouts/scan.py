"""Listing folders, with every entry sorted by what it is."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from input_pipeline.errors import NotADatasetError
from input_pipeline.index_cache import IndexCache
from input_pipeline.layouts.file_types import IMAGE, OTHER, type_by_content, type_by_ending

FOLDER, HIDDEN, HIDDEN_FOLDER, SPECIAL = "folder", "hidden", "hidden folder", "special"
BROKEN_LINK = "broken link"
"""With no known ending, so it may stand for a folder."""
IMAGE_BY_CONTENT = "image by content"

_STRAYS = {"__macosx", "__pycache__", "@eadir", "lost+found", "$recycle.bin"}


@dataclass(frozen=True)
class Listing:
    joined: Mapping[str, str]
    """Each type's sorted names as one string, which holds a million in a tenth of the memory."""
    identity: tuple[int, int] = (0, 0)
    error: OSError | None = None
    """Why the folder cannot be listed."""

    def names(self, kind: str) -> list[str]:
        return self.joined[kind].split("/") if kind in self.joined else []

    def count(self, kind: str) -> int:
        return self.joined[kind].count("/") + 1 if kind in self.joined else 0

    @property
    def folders(self) -> list[str]:
        return self.names(FOLDER)

    @property
    def images(self) -> list[str]:
        return self.names(IMAGE)

    @property
    def others(self) -> list[str]:
        return self.names(OTHER)


def is_stray(name: str) -> bool:
    """Of the kind that operating systems and editors leave behind."""
    return name.startswith(".") or name.lower() in _STRAYS


def first_of(wanted: Iterable[str], present: Iterable[str]) -> str | None:
    """The first of `wanted` that is present, in whatever letter case."""
    spellings = {name.lower(): name for name in present}
    return next((spellings[name.lower()] for name in wanted if name.lower() in spellings), None)


def inside(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"


class Scanner:
    """Lists each folder once. Without `by_content`, only its ending makes a file an image."""

    def __init__(self, cache: IndexCache, *, by_content: bool = True) -> None:
        self.cache, self._by_content = cache, by_content
        self._listing = functools.cache(self._read)
        self._above = functools.cache(self._identities_above)

    def list(self, folder: Path) -> Listing:
        listing = self._listing(str(folder))
        if listing.error:
            raise listing.error
        return listing

    def find(self, folder: Path, relative: str) -> Path | None:
        """`folder/relative` in whatever letter case, if it is there."""
        for part in relative.split("/"):
            listing = self._listing(str(folder))
            if not (name := first_of([part], listing.folders + listing.others)):
                return None
            folder /= name
        return folder

    def walk(self, root: Path, folder: str = ".") -> Iterator[tuple[str, Listing]]:
        """`folder` and all below it, as paths from `root`, in a fixed order.

        A link to a folder above itself is not followed: it would bring in every other class.
        """
        pending = [(folder, self._above(os.path.dirname(os.path.normpath(f"{root}/{folder}"))))]
        while pending:
            current, above = pending.pop()
            listing = self._listing(str(root) if current == "." else f"{root}/{current}")
            if current == "." or listing.identity not in above:
                yield current, listing
                if names := listing.folders:
                    above |= {listing.identity}
                    pending += [(inside(current, name), above) for name in reversed(names)]

    def has_images(self, root: Path, folder: str = ".") -> bool:
        return any(IMAGE in listing.joined for _, listing in self.walk(root, folder))

    def images_under(self, root: Path, folder: str) -> "Iterable[str]":
        """The images at any depth. A folder that two links lead to gives them once."""
        images, seen = [], set()
        for current, listing in self.walk(root, folder):
            require_whole(root, current, listing)
            if listing.identity not in seen:
                seen.add(listing.identity)
                images += [f"{current}/{name}" for name in listing.images]
        return images

    def _read(self, folder: str) -> Listing:
        try:
            status, joined = os.stat(folder), self.cache.get("listing", Path(folder), _sorted_out)
            # Mounting a link's target leaves the time stamps of the link's folder as they were.
            if any(os.path.exists(f"{folder}/{n}") for n in Listing(joined).names(BROKEN_LINK)):
                joined = _sorted_out(Path(folder))
        except OSError as error:
            return Listing({}, error=error)
        if self._by_content and IMAGE_BY_CONTENT in joined:
            joined = dict(joined)
            names = Listing(joined).images + joined.pop(IMAGE_BY_CONTENT).split("/")
            joined[IMAGE] = "/".join(sorted(names))
        return Listing(joined, (status.st_dev, status.st_ino))

    def _identities_above(self, folder: str) -> frozenset[tuple[int, int]]:
        """Of `folder` and its parents, by name and by way of links."""
        start = Path(folder).absolute()
        found = map(os.stat, {start, *start.parents, *start.resolve().parents})
        return frozenset((status.st_dev, status.st_ino) for status in found)


def require_whole(root: Path, folder: str, listing: Listing) -> None:
    """Images behind a broken link, or in a closed folder, must not just go missing."""
    if listing.error:
        raise listing.error
    for name in listing.names(BROKEN_LINK):
        raise NotADatasetError(
            f"{root / folder / name} is a broken link. Mount its target, or remove it."
        )


def _sorted_out(folder: Path) -> dict[str, str]:
    found = defaultdict(list)
    with os.scandir(folder) as entries:
        for entry in entries:
            found[_type_of(entry)].append(entry.name)
    return {kind: "/".join(sorted(names)) for kind, names in found.items()}


def _type_of(entry: os.DirEntry[str]) -> str:
    if is_stray(entry.name):
        return HIDDEN_FOLDER if entry.is_dir(follow_symlinks=False) else HIDDEN
    try:
        if entry.is_dir():
            return FOLDER
        is_file = entry.is_file()
    except OSError:  # a link to itself
        return SPECIAL
    if not is_file and os.path.exists(entry.path):
        return SPECIAL  # a pipe would block its reader
    # A broken link with an image's ending is kept, to be named when it is read.
    if kind := type_by_ending(entry.name):
        return kind
    if not is_file:
        return BROKEN_LINK
    kind = type_by_content(entry.path)
    return IMAGE_BY_CONTENT if kind == IMAGE else kind
