"""Which image a name in a label file stands for."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

_Spelling = Callable[[str], str]


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]


_SPELLINGS: tuple[tuple[_Spelling, _Spelling], ...] = (
    (str, str),
    (_stem, str),
    (str, str.casefold),
    (_stem, str.casefold),
)
"""What is kept of an image's path, and how both sides are compared. The strictest comes first."""


class ImageNames:
    """Finds images by whole name, or else without folder, ending or letter case."""

    def __init__(self, images: Sequence[str]) -> None:
        self._paths = [_normal(image) for image in images]
        folders = {tuple(path.split("/")[:-1]) for path in self._paths}
        shared = takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))
        self._top = len(list(shared))
        self._indexes: list[tuple[dict[str, list[int]], dict[str, list[int]]]] = []

    def find(self, name: str) -> list[int]:
        """The places of the images that fit it best: none, one, or several if it is ambiguous."""
        name = _normal(name)
        for number, (keep, fold) in enumerate(_SPELLINGS):
            if number == len(self._indexes):
                self._indexes.append(self._index([fold(keep(path)) for path in self._paths]))
            whole, tails = self._indexes[number]
            key, *shorter = _tails(fold(name))
            if found := tails.get(key):
                return found
            for tail in shorter:  # the name starts above the data set
                if found := whole.get(tail):
                    return found
        return []

    def _index(self, paths: list[str]) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """A path from the folder that holds all the images is whole, and no other's short form."""
        whole, own, short = (defaultdict[str, list[int]](list) for _ in range(3))
        for place, path in enumerate(paths):
            whole[path].append(place)
            for depth, tail in enumerate(_tails(path)):
                (own if depth <= self._top else short)[tail].append(place)
        return whole, short | own


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _tails(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    tails = [path]
    while "/" in tails[-1]:
        tails.append(tails[-1].partition("/")[2])
    return tails
