"""Which image a name in a label file stands for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

_Spelling = Callable[[str], str]
_Index = dict[str, list[int]]


def _stem(path: str) -> str:
    stem, _, ending = path.rpartition(".")
    return stem if stem and "/" not in ending else path


def unpadded(name: str) -> str:
    """`7` of `007` and of `7.0`, as a spreadsheet or pandas leaves an image's number."""
    number = _PADDED.fullmatch(name)
    return f"{number[1] or ''}{number[2]}" if number else name


_PADDED = re.compile(r"(.*/)?0*([0-9]+)(?:\.0)?")
_SPELLINGS: tuple[tuple[_Spelling, _Spelling], ...] = (
    (str, str),
    (_stem, str),
    (str, str.casefold),
    (_stem, str.casefold),
)
"""What is kept of an image's path, and how both sides are compared. The strictest comes first."""


class ImageNames:
    """Finds images by whole name, or else without folder, ending or letter case.

    With `padded`, a number also finds the image that has it with other leading zeros.
    """

    def __init__(self, images: Sequence[str], *, padded: bool = False) -> None:
        self._spellings = (*_SPELLINGS, (_stem, unpadded)) if padded else _SPELLINGS
        paths = [_normal(image) for image in images]
        folders = [folder.split("/") for folder in {path.rpartition("/")[0] for path in paths}]
        shared = takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))
        self._top = "".join(f"{level[0]}/" for level in shared if level[0])
        self._paths = [path.removeprefix(self._top) for path in paths]
        self._indexes: list[tuple[_Index, _Index]] = []
        self._keys: list[list[str]] = []

    def find(self, name: str) -> list[int]:
        """The places of the images that fit it best: none, one, or several if it is ambiguous."""
        name = _normal(name)
        for number, (keep, fold) in enumerate(self._spellings):
            if number == len(self._indexes):
                self._add_index(list(map(fold, map(keep, self._paths))))
            whole, short = self._indexes[number]
            if found := whole.get(key := fold(name)):
                return found
            # It may start at any level above the images' shared folder.
            for tail in _tails(key) if "/" in key else ():
                above, top = f"/{key.removesuffix(tail)}", f"/{fold(self._top)}"
                if tail in whole and (above.endswith(top) or top.endswith(above)):
                    return whole[tail]
            if found := short.get(key):
                return found
        return []

    def _add_index(self, keys: list[str]) -> None:
        """Names in lower case have the same index with and without their case."""
        same = self._keys.index(keys) if keys in self._keys else None
        self._indexes.append(_index(keys) if same is None else self._indexes[same])
        self._keys.append(keys if same is None else [])


def _index(paths: list[str]) -> tuple[_Index, _Index]:
    """By whole path, and by each of its shorter forms."""
    whole, short = (defaultdict[str, list[int]](list) for _ in range(2))
    for place, path in enumerate(paths):
        whole[path].append(place)
        for tail in _tails(path) if "/" in path else ():
            short[tail].append(place)
    return whole, short


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _tails(path: str) -> list[str]:
    """`b/c` and `c` of `a/b/c`."""
    tails = []
    while "/" in path:
        tails.append(path := path.partition("/")[2])
    return tails
