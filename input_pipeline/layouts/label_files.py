"""Text files that give each image its class, as people and spreadsheets save them."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.layouts.scan import IMAGE_ENDINGS

MAX_BYTES = 256 * 2**20

_SEPARATORS = "\t;,|"
_WORD = re.compile(r"""[^\s,;|"']+""")


def classes_from_table(path: Path, images: Sequence[str], known: Sequence[str]) -> list[str]:
    """The class of each image, from rows that hold an image's name and its class.

    Rows are joined by name, never by position. Rows without an image (a title, a header, an image
    that is not there) are passed over. That is safe because every image must end up with exactly
    one class.
    """
    keys = [image_key(name) for name in images]
    wanted, spellings = set(keys), {name.casefold(): name for name in known}
    spellings |= {name: name for name in known}
    seen: dict[str, tuple[str, int]] = {}
    passed_over = ""
    for line, text in lines(path):
        if not (row := _row(text, wanted)):
            passed_over = f" Line {line} ({text[:40]!r}) names none of the images."
            continue
        image, candidates = row
        found = [
            name for c in candidates if (name := spellings.get(c, spellings.get(c.casefold())))
        ]
        if not found:
            what = f"the class {candidates[0]!r}" if candidates and candidates[0] else "no class"
            raise DataError(
                f"{path}, line {line}: {image} has {what}, but needs one of the training "
                f"split's, such as {known[0]}. Correct the line, or remove the image."
            )
        for name in found:
            first, first_line = seen.setdefault(image_key(image), (name, line))
            if first != name:
                raise DataError(
                    f"{path}, line {line}: {image} is {name} here, but {first} on line "
                    f"{first_line}. Remove one of them."
                )
    if missing := [name for name, key in zip(images, keys, strict=True) if key not in seen]:
        raise DataError(
            f"{path} has no line for {len(missing):,} of the {len(images):,} validation images, "
            f"such as {missing[0]}. Each needs a line with its name and its class.{passed_over}"
        )
    return [seen[key][0] for key in keys]


def _row(text: str, wanted: set[str]) -> tuple[str, list[str]] | None:
    """A line's image, and what may be its class.

    Numbers are boxes or count the rows, so one can be a class only right after the name.
    """
    for split in (_cells, words):
        fields = split(text)
        for at, image in enumerate(fields):
            if image_key(image) in wanted:
                others = [f for f in fields[at + 2 :] + fields[:at] if not f.isdecimal()]
                cells = fields[at + 1 : at + 2] + others
                return image, [part for cell in cells for part in _without_boxes(cell)]
    return None


def _cells(text: str) -> list[str]:
    """Between separators, so that a cell may be empty or hold spaces."""
    separator = next((mark for mark in _SEPARATORS if mark in text), " ")
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=separator != "\t"))
    except csv.Error:
        return []
    return [cell.strip().strip("'") for cell in cells]


def _without_boxes(cell: str) -> list[str]:
    """Kaggle's cell is a class and four numbers, once for each object."""
    parts = words(cell)
    if len(parts) >= 5 and all(part.isdecimal() for part in parts[1:5]):
        return parts[::5]
    return [cell]


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def image_key(name: str) -> str:
    """An image's name without its folder, ending or letter case."""
    name = name.replace("\\", "/").rpartition("/")[2].casefold()
    return name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that holds more than separators."""
    for number, line in enumerate(_text(path).splitlines(), start=1):
        if _WORD.search(line):
            yield number, line.strip()


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a label file.")
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # what Excel writes on Windows
