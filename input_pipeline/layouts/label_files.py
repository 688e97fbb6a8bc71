"""Text files that give each image its class, as people and spreadsheets save them."""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.layouts.file_types import IMAGE_ENDINGS
from input_pipeline.layouts.image_names import ImageNames
from input_pipeline.text_tables import NUMBER, name_key, read_rows

_WORD = re.compile(r"""[^\s,;|"']+""")
_CLASS_HEADINGS = ("class", "label", "category", "wnid", "predictionstring")
_TITLE_ROWS = 10

_Find = Callable[[str], list[int]]


def classes_from_table(path: Path, images: Sequence[str], known: Sequence[str]) -> list[str]:
    """The class of each image, from rows that hold an image's name and its class.

    Rows are joined by name, never by position. Rows without an image (a title, a header, an image
    that is not there) are passed over. That is safe because every image must end up with exactly
    one class. With no `known` classes, they are whatever the file gives.
    """
    file = _LabelFile(path, images, known)
    first, *others = file.name_columns()
    readings = []
    for column in others:
        with contextlib.suppress(DataError):
            readings.append(file.classes(column))
    try:
        readings.append(file.classes(first))
    except DataError:
        if not readings:
            raise
    if any(reading != readings[0] for reading in readings):
        raise DataError(
            f"{path} has several columns that could name the images. Write the names with their "
            "endings, or remove the column that counts the rows."
        )
    return readings[0]


class _LabelFile:
    def __init__(self, path: Path, images: Sequence[str], known: Sequence[str]) -> None:
        self._path, self._images, self._known = path, images, known
        self._spellings = {name_key(name): name for name in known}
        self._spellings |= {_nfc(name): name for name in known}
        self._find: _Find = functools.lru_cache(4096)(ImageNames(images).find)
        table = read_rows(path, lambda cell: self._is_image(_unquoted(cell)))
        self._spaced = table.separator == " "
        self._lines, self._rows = table.lines, [self._cells(row) for row in table.rows]
        self._files = [[n for n, cell in enumerate(row) if _is_file(cell)] for row in self._rows]
        self._follow_a_move()
        self._class_column = None if known or self._spaced else self._headed_as_class()

    def name_columns(self) -> list[int]:
        """For names without an ending, which look like numbers or classes: where most fit."""
        named: dict[int, set[int]] = defaultdict(set)
        for row, files in zip(self._rows, self._files, strict=True):
            if not files:
                for column, cell in enumerate(row):
                    named[column].update(self._find(cell))
        if self._rows and not self._rows[0][0] and any(named[n] for n in list(named) if n):
            named.pop(0, None)  # it has no header, so it counts the rows
        most = max(map(len, named.values()), default=0)
        return [column for column in sorted(named) if 0 < len(named[column]) == most] or [0]

    def classes(self, column: int) -> list[str]:
        seen: dict[int, tuple[str, int]] = {}
        passed_over = ""
        for line, row, files in zip(self._lines, self._rows, self._files, strict=True):
            places = files or [column]
            at = next((n for n in places if n < len(row) and self._find(row[n])), None)
            if at is None:
                passed_over = f" Line {line} ({' '.join(row)[:40]!r}) names none of the images."
                continue
            where = f"{self._path}, line {line}: {row[at]}"
            image, *others = self._find(row[at])
            if others:
                raise DataError(
                    f"{where} is ambiguous: it could be {self._images[image]} or "
                    f"{self._images[others[0]]}. Write its whole name, with folder and ending."
                )
            name = self._class(where, row, at)
            first, first_line = seen.setdefault(image, (name, line))
            if first != name:
                raise DataError(
                    f"{where} is {name} here, but {first} on line {first_line}. Remove one of them."
                )
        if missing := [name for n, name in enumerate(self._images) if n not in seen]:
            raise DataError(
                f"{self._path} has no line for {len(missing):,} of the {len(self._images):,} "
                f"validation images, such as {missing[0]}. Each needs a line with its name and "
                f"its class.{passed_over}"
            )
        return [seen[n][0] for n in range(len(self._images))]

    def _class(self, where: str, row: list[str], at: int) -> str:
        """Numbers are boxes or count the rows, so one can be a class only right after the name."""
        after = row[at + 1 :]
        if self._spaced:  # a class of several words
            words = list(itertools.takewhile(lambda cell: not _is_number(cell), after))
            if words and (not self._known or self._spelled(" ".join(words))):
                after = [" ".join(words), *after[len(words) :]]
        cells = after[:1] + [cell for cell in after[1:] + row[:at] if not _is_number(cell)]
        if self._class_column not in (None, at):
            cells = row[self._class_column :][:1]
        given = [part for cell in cells for part in _without_boxes(cell) if part]
        found = list(dict.fromkeys(filter(None, map(self._spelled, given))))
        if len(found) > 1:
            raise DataError(f"{where} could be {found[0]} or {found[1]}. Leave only its class.")
        if found:
            return found[0]
        what = f"the class {given[0]!r}" if given else "no class"
        if self._known:
            what += f", but needs one of the training split's, such as {self._known[0]}"
        raise DataError(f"{where} has {what}. Correct the line, or remove the image.")

    def _spelled(self, cell: str) -> str | None:
        name = _nfc(cell)
        if not self._known:
            return name
        return self._spellings.get(name) or self._spellings.get(name_key(name))

    def _is_image(self, cell: str) -> bool:
        return _is_file(cell) or bool(self._find(cell))

    def _cells(self, row: list[str]) -> list[str]:
        """A line that was added by hand, with spaces, or quoted whole, arrives as one cell."""
        if not any(row[1:]) and not self._find(row[0]):
            return _WORD.findall(row[0]) or row
        if "'" not in "".join(row):
            return row
        return [cell.strip("'") if self._spaced else _unquoted(cell) for cell in row]

    def _headed_as_class(self) -> int | None:
        """With no known classes, only a header tells the class from a remark."""
        top = itertools.takewhile(
            lambda row: not any(map(self._find, row)), self._rows[:_TITLE_ROWS]
        )
        found = [
            n
            for row in top
            for n, cell in enumerate(row)
            if row[1:] and name_key(cell) in _CLASS_HEADINGS
        ]
        return found[0] if len(found) == 1 else None

    def _follow_a_move(self) -> None:
        """A file whose paths all lie in one folder that is not here was written before a move."""
        paths = [row[n] for row, files in zip(self._rows, self._files, strict=True) for n in files]
        if any(map(self._find, paths)):
            return
        folders = {path[: max(path.rfind("/"), path.rfind("\\")) + 1] for path in paths}
        here = {image.rpartition("/")[0] for image in self._images}
        if len(folders) == len(here) == 1:
            find, (folder,) = self._find, folders
            self._find = lambda name: find(name.removeprefix(folder))


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS)


def _is_number(cell: str) -> bool:
    return cell.isdecimal() or bool(NUMBER.fullmatch(cell))


def _unquoted(cell: str) -> str:
    return cell[1:-1] if cell[:1] == cell[-1:] == "'" else cell


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _without_boxes(cell: str) -> list[str]:
    """Kaggle's cell is a class and four numbers, once for each object."""
    parts = cell.split()
    if len(parts) >= 5 and all(map(str.isdecimal, parts[1:5])):
        return parts[::5]
    return [cell]
