"""FASTA files, a record at a time, so that one of any size fits in memory."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from resnet_jax.errors import InputError
from resnet_jax.text import one_line, shortened

_AMBIGUOUS = "RYSWKMBDHVN"
_LETTERS = str.maketrans("T" + _AMBIGUOUS, "U" + "N" * len(_AMBIGUOUS))
_NO_BASE = re.compile(f"[^ACGTU{_AMBIGUOUS}]", re.IGNORECASE | re.ASCII)
_UNAVAILABLE = "Sequenceunavailable"
"""Without its space. Ensembl's BioMart writes it for a transcript that has no UTR."""
_LONGEST_LINE = 2**22
_NO_TITLE = re.compile(f"[ACGTUN]{{12}}|^[ACGTU{_AMBIGUOUS}]+$", re.IGNORECASE)
_PACKED = re.compile(
    rb"PK\x03\x04|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc|\x1f\x8b|(?s:.{257})ustar[\0 ]"
)
"""The starts of zip (and so of Word and Excel), bzip2, xz, zstd, 7z, gzip and tar."""


class Record(NamedTuple):
    name: str
    """The header's first word."""
    bases: str
    """Of ACGU, and N for any that is ambiguous."""


def read(path: Path, longest: int) -> Iterator[Record]:
    """Raises `InputError` at the first fault, such as a record of more than `longest` bases."""
    name, where, length, count = "", "", 0, 0
    parts: list[str] = []

    def finished() -> Iterator[Record]:
        if name and not parts:
            raise InputError(f"{where} has no sequence.")
        if length:
            yield Record(name, "".join(parts).upper().translate(_LETTERS))

    for number, line in _lines(path):
        if line.startswith(">"):
            yield from finished()
            count += bool(length)
            name, parts, length = next(iter(line[1:].split()), ""), [], 0
            where = f"Record {shortened(name, 60)!r} (line {number:,} of {path})"
            if not name:
                raise InputError(f"The header in line {number:,} of {path} has no name.")
            if "\N{REPLACEMENT CHARACTER}" in name:
                raise InputError(f"{where} has a name that is not UTF-8. Save the file in UTF-8.")
            continue
        bases = "".join(line.split())
        stray = _NO_BASE.search(bases)
        if not name:  # a title may come first
            if _NO_TITLE.search(bases):
                raise InputError(
                    f"{path} is not FASTA: line {number:,} has bases, and no line such as "
                    "'>name' comes before it."
                )
        elif bases == _UNAVAILABLE and not parts:
            parts.append("")
        elif stray:
            raise InputError(
                f"{where} has {stray[0]!r} in line {number:,}, which is no base. The letters are "
                f"A, C, G, T and U, and the ambiguous {_AMBIGUOUS}."
            )
        elif (length := length + len(bases)) > longest:
            raise InputError(f"{where} is longer than the limit of {longest:,} bases.")
        else:
            parts.append(bases)
    yield from finished()
    if not (count or length):
        raise InputError(f"{path} has no FASTA record: a line '>name', and then its bases.")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered and stripped, without those that are empty or comments."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file. It is read twice, so a pipe will not do.")
    try:
        with contextlib.ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            if _PACKED.match(start := file.peek(4)):
                raise InputError(
                    f"{path} is an archive or an office document. Give the FASTA text itself, "
                    "plain or gzipped."
                )
            text = io.TextIOWrapper(file, json.detect_encoding(start), errors="replace")
            for number, raw in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), start=1):
                # Files that were joined by `cat` have a byte-order mark each.
                if (line := raw.lstrip("\ufeff").strip()) and line[0] not in ";#":
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or one_line(error, 100)
        raise InputError(f"Cannot read {path}: {reason}.") from None
