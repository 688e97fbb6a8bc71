"""Text files that give each image its class, as people and spreadsheets save them."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.layouts.scan import IMAGE_ENDINGS

MAX_BYTES = 256 * 2**20

_FIELD = re.compile(r""""([^"]*)"|([^\s,;|"]+)""")


def labels_for(path: Path, images: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """The label of each image, from rows that hold an image's name and, later, its class.

    Rows are joined by name, never by position. Rows without an image or a class (a title, a
    header) and rows about images that are not there are passed over. That is safe because every
    image must end up with exactly one label.
    """
    if not path.is_file():
        raise DataError(
            f"The validation images are not in class folders, and {path}, which labels them, "
            "is missing. Copy it from the original archive."
        )
    positions = {image_key(name): position for position, name in enumerate(images)}
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    labels = np.full(len(images), -1, np.int32)
    first_lines: dict[int, int] = {}
    for line, fields in rows(path):
        at = next((i for i, field in enumerate(fields) if image_key(field) in positions), None)
        if at is None:
            continue
        image, position = fields[at], positions[image_key(fields[at])]
        label = _class_in(fields[at + 1 :] + fields[:at], numbers)
        if label is None:
            found = f"the class {fields[at + 1]!r}" if fields[at + 1 :] else "no class"
            raise DataError(
                f"{path}, line {line}: {image} has {found}, but needs one of the training "
                f"split's, such as {classes[0]}. Correct the line, or remove the image."
            )
        if labels[position] not in (-1, label):
            raise DataError(
                f"{path}, line {line}: {image} is {classes[label]} here, but "
                f"{classes[labels[position]]} on line {first_lines[position]}. Remove one of them."
            )
        labels[position] = label
        first_lines.setdefault(position, line)
    if len(missing := np.flatnonzero(labels < 0)):
        raise DataError(
            f"{path} has no line for {len(missing):,} of the {len(images):,} validation images, "
            f"such as {images[missing[0]]}. Each needs a line with its name and its class."
        )
    return labels


def _class_in(fields: Sequence[str], numbers: dict[str, int]) -> int | None:
    return next((numbers[f.casefold()] for f in fields if f.casefold() in numbers), None)


def image_key(name: str) -> str:
    """An image's name without its folder, ending or letter case."""
    name = name.replace("\\", "/").rpartition("/")[2].casefold()
    return name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name


def rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that has any."""
    for number, line in enumerate(_text(path).splitlines(), start=1):
        fields = [(quoted or bare).strip().strip("'") for quoted, bare in _FIELD.findall(line)]
        if fields := [field for field in fields if field]:
            yield number, fields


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
