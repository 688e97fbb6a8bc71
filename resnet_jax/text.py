"""How names, counts, sizes and times are written for people. Users' text stays text."""

import csv
import datetime
import difflib
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

_NEGATIVE = re.compile(r"-[1-9][0-9]{0,18}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Less than all that is not printable: a name with a no-break space must still find its file."""


def printable(value: object) -> str:
    """A name may hold anything: control characters would act on a terminal, or break an SVG."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in str(value))


def printable_message(text: str) -> str:
    """A message breaks its lines only for an indented list, and for a sentence after the list.

    Any other line break is a name's or a library's, and could pass for a message of ours.
    """
    body = text.strip("\n")
    before, _, after = text.partition(body) if body else (text, "", "")
    lines = re.split(r"\n(?=  )", body)
    if len(lines) > 1 and body.endswith("."):
        lines[-1:] = lines[-1].rsplit("\n", 1)
    return before + "\n".join(printable(line.replace("\n", " ")) for line in lines) + after


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def first_few(names: Sequence[str], most: int, between: str = ", ") -> str:
    """`a, b, and 3 more`."""
    rest = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return between.join([*names[:most], *rest])


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 row`, or `1,024 rows`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def significant(value: float) -> str:
    """`0.01235`, `12.35` or `123,457`: four digits, or all those of the whole part."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def format_bytes(size: float) -> str:
    """`512 B`, or `1.25 GiB`: three digits, in a unit that needs no more."""
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while size >= 999.5 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{size:.3g} {units[0]}"


def format_duration(seconds: float) -> str:
    """`4.2 s`, or from a minute on `0:01:05`."""
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a space before it, if one of `choices` is a near miss. Otherwise nothing."""
    # Two dashes in common would make any two short flags look alike.
    bare = {choice.lstrip("-"): choice for choice in choices}
    near = difflib.get_close_matches(word.lstrip("-").lower(), bare, n=1, cutoff=0.75)
    return f" Did you mean {bare[near[0]]}?" if near else ""


def one_line(text: object, most: int) -> str:
    """The start of a library's error, which may run over pages."""
    return " ".join(str(text).split())[:most]


def csv_text(rows: Iterable[Iterable[Any]], line_end: str = "\n") -> str:
    text = io.StringIO(newline="")
    csv.writer(text, lineterminator=line_end).writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A label such as -1 is none."""
    if not isinstance(value, str) or _NEGATIVE.fullmatch(value):
        return value
    text = _CONTROL.sub("\N{REPLACEMENT CHARACTER}", value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
