"""A document's words and tables as Markdown that is fit to post."""

import re

from resnet_jax.report.document import Document, Table
from resnet_jax.text import printable

# Markup, HTML and mathematics; and what a forum turns into a link, a mention or an emoji.
_SPECIAL = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S\D)|(?<=www)\.", re.I)
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@\N{WORD JOINER}"}
_OPENS_A_BLOCK = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= ))")


def render_markdown(document: Document) -> str:
    blocks = [f"# {_text(document.title)}", *map(_paragraph, document.verdicts)]
    for point in document.points:
        blocks += [f"## {_text(point.title)}", "\n".join(f"- {_paragraph(x)}" for x in point.lines)]
    for table in document.tables:
        blocks += [f"## {_text(table.title)}", _table(table), _paragraph(table.note)]
    return "\n\n".join(filter(None, [*blocks, *map(_paragraph, document.facts)])) + "\n"


def _table(table: Table) -> str:
    rule = ["---:" if form else "---" for form in table.columns.values()]
    rows = [map(_text, table.columns), rule, *(map(_text, table.cells(row)) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(value: str) -> str:
    escaped = _SPECIAL.sub(r"\\\g<0>", printable(value))
    return "".join(_ENTITIES.get(character, character) for character in escaped)


def _paragraph(value: str) -> str:
    return _OPENS_A_BLOCK.sub(r"\1\\\2", _text(value).lstrip())
