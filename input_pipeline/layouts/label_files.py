"""Text files that give each image its class, as people and spreadsheets save them."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.layouts.scan import IMAGE_ENDINGS

MAX_BYTES = 256 * 2**20

_FIELD = re.compile(r""""([^"]*)"|([^\s,;|"]+)""")


def classes_from_table(path: Path, images: Sequence[str], known: Sequence[str]) -> list[str]:
    """The class of each image, from rows that hold an image's name and its class.

    Rows are joined by name, never by position. Rows without an image (a title, a header, an image
    that is not there) are passed over. That is safe because every image must end up with exactly
    one class.
    """
    keys = [image_key(name) for name in images]
    wanted, spellings = set(keys), {name.casefold(): name for name in known}
    seen: dict[str, tuple[str, int]] = {}
    for line, fields in rows(path):
        at = next((i for i, field in enumerate(fields) if image_key(field) in wanted), None)
        if at is None:
            continue
        # The class follows the name, and later fields are box numbers. It may come first instead,
        # but a number there is as likely to count the rows.
        beside = [*fields[at + 1 : at + 2], *(f for f in fields[:at] if not f.isdecimal())]
        words = [word for field in beside for word in (field, field.split()[0])]
        name = next((spellings[w.casefold()] for w in words if w.casefold() in spellings), None)
        if name is None:
            found = f"the class {beside[0]!r}" if beside else "no class"
            raise DataError(
                f"{path}, line {line}: {fields[at]} has {found}, but needs one of the training "
                f"split's, such as {known[0]}. Correct the line, or remove the image."
            )
        first, first_line = seen.setdefault(image_key(fields[at]), (name, line))
        if first != name:
            raise DataError(
                f"{path}, line {line}: {fields[at]} is {name} here, but {first} on line "
                f"{first_line}. Remove one of them."
            )
    if missing := [name for name, key in zip(images, keys, strict=True) if key not in seen]:
        raise DataError(
            f"{path} has no line for {len(missing):,} of the {len(images):,} validation images, "
            f"such as {missing[0]}. Each needs a line with its name and its class."
        )
    return [seen[key][0] for key in keys]


def image_key(name: str) -> str:
    """An image's name without its folder, ending or letter case."""
    name = name.replace("\\", "/").rpartition("/")[2].casefold()
    return name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name


def rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that has any."""
    for number, line in enumerate(_text(path).splitlines(), start=1):
        fields = [(quoted or bare).strip("' \t").strip() for quoted, bare in _FIELD.findall(line)]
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
