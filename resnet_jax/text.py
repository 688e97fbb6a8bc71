"""Users' text, such as a file's name, made safe to show."""

import re
from collections.abc import Sequence
from typing import Any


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


def first_few(names: Sequence[str], most: int, between: str) -> str:
    """A list that ends in a count of the rest."""
    rest = [f"and {len(names) - most:,} more"] * (len(names) > most)
    return between.join([*names[:most], *rest])


def csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
