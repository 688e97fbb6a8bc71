"""The one reader of tables in text, as programs and spreadsheets save them. Cells stay text."""

import csv
import io
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.text_files import read_text

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.I)

_SAMPLE_ROWS = 50
_MARKS = "\t;|,"
"""The comma comes last, since numbers may hold it too."""
_SPLIT_NUMBER = re.compile(r"(^|,)[+-]?\d+,(\d+|\d{3}\.\d+)(,|$)")

_IsKnown = Callable[[str], bool]


@dataclass
class TextTable:
    separator: str
    """A space stands for any run of spaces and tabs."""
    header: list[str] = field(default_factory=list)
    header_line: int = 0
    rows: list[list[str]] = field(default_factory=list)
    """Those that hold anything, with no space around a cell."""
    lines: list[int] = field(default_factory=list)
    """Of the file, on which each row starts."""
    empty_lines: list[int] = field(default_factory=list)
    """Those of the rows whose cells are all empty. A blank line is one only in a single column."""


def read_rows(path: Path, is_known: _IsKnown = lambda cell: False) -> TextTable:
    """Every row, a title or header too. A cell that `is_known` shows what separates the cells."""
    return _split(path, read_text(path), is_known)


def read_text_table(path: Path, *names: str, likely: Collection[str] = ()) -> TextTable:
    """The header, and the rows below it, each as wide. Any of `names` helps to find the header."""
    text = read_text(path)
    return take_header(path, _split(path, text, _one_of(names)), names, likely, text)


def take_header(
    path: Path, table: TextTable, names: Collection[str], likely: Collection[str], text: str = ""
) -> TextTable:
    """Parts the header from the rows, and drops the title above it."""
    if not table.rows:
        raise DataError(f"{path} is empty.")
    at = _header_row(path, table.rows[:_SAMPLE_ROWS], _one_of(names), _one_of(likely))
    table.header, top, bottom = table.rows[at], table.lines[at], table.lines[-1]
    table.header_line = top
    del table.rows[: at + 1], table.lines[: at + 1]
    if table.separator == " " and table.header[0] == "#" and _widths(table) == {-1}:
        del table.header[0]  # NumPy writes the header as a comment
    elif _has_row_names(table, text):
        table.header.insert(0, "")
    table.empty_lines = [line for line in table.empty_lines if top < line < bottom]
    _fit_to_header(path, table)
    return table


def name_key(name: str) -> str:
    """The same for all spellings of a column's name, with or without NumPy's comment sign."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removeprefix("# ")


def _one_of(names: Collection[str]) -> _IsKnown:
    keys = set(map(name_key, names))
    return lambda cell: name_key(cell) in keys


def _split(path: Path, text: str, is_known: _IsKnown) -> TextTable:
    table, line = TextTable(_separator(text, is_known)), 1
    lines = io.StringIO(text, newline=None)
    spaced = (one.replace("\t", " ").strip(" \n") + "\n" for one in lines)
    source = spaced if table.separator == " " else lines
    reader = csv.reader(source, delimiter=table.separator, skipinitialspace=True)
    try:
        for row in reader:
            if reader.line_num > line and _holds_rows(row, table.separator, is_known):
                raise DataError(
                    f"{path}, row {line}, opens a quote that takes in the rows after it. "
                    "Close that quote, or remove it."
                )
            if any(cells := [cell.strip() for cell in row]):
                table.rows.append(cells)
                table.lines.append(line)
            elif row or (table.rows and len(table.rows[-1]) == 1):
                table.empty_lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, row {line}, is not a table's: {error}.") from None
    return table


def _separator(text: str, is_known: _IsKnown) -> str:
    """One that sets a known cell apart, if any does, and that most lines have."""
    filled = (line.rstrip("\n") for line in io.StringIO(text, None) if re.search(r"\w", line))
    lines = list(itertools.islice(filled, _SAMPLE_ROWS))
    unquoted = [re.sub(r'"[^"]*"', '""', line) for line in lines]

    def sets_apart(mark: str) -> bool:
        cells = (cell for line in lines if mark in line for cell in line.split(mark))
        return any(is_known(cell.replace('"', "").strip()) for cell in cells)

    def is_common(has_it: list[bool]) -> bool:
        return sum(has_it) > len(lines) / 2 or (sum(has_it) > 1 and has_it[-1])

    def regularity(mark: str) -> int:
        """A mark within cells, as in `cat;dog`, is not in the header as often as in each row."""
        return max(Counter(line.count(mark) for line in unquoted if mark in line).values())

    marks = list(filter(sets_apart, _MARKS))
    common = [mark for mark in marks or _MARKS if is_common([mark in line for line in unquoted])]
    if not marks and is_common([len(line.split()) > 1 for line in unquoted]):
        # Beside another mark, a space is part of a name.
        plain = (a for a, b in zip(lines, unquoted, strict=True) if not set(b) & set(_MARKS))
        words = (word for line in plain for word in re.findall(r'"[^"]*"|\S+', line))
        if not common or any(is_known(word.strip('"')) for word in words):
            return " "
    return max(common, key=regularity) if common else (marks or _MARKS)[-1]


def _holds_rows(row: list[str], separator: str, is_known: _IsKnown) -> bool:
    """Whether the further lines of a quoted cell look like rows, and not like a note."""
    inner = (part.split(separator) for cell in row for part in cell.split("\n")[1:])
    return any(
        NUMBER.fullmatch(cell.strip()) or is_known(cell.strip())
        for cells in inner
        if len(cells) > 1
        for cell in cells
    )


def _header_row(path: Path, rows: list[list[str]], is_name: _IsKnown, is_likely: _IsKnown) -> int:
    """The first row that is as wide as the data, and if possible has a name. Titles are not."""
    filled = [list(filter(None, row)) for row in rows]
    width = statistics.median_high(map(len, filled[len(filled) // 2 :]))
    wide = [n for n, row in enumerate(rows) if len(filled[n]) + (not row[0]) >= width]
    widest_first = sorted(
        range(len(rows)), key=lambda n: 0 if n in wide else width - len(filled[n])
    )
    for n in widest_first:
        if any(map(is_name, filled[n])):
            return n
    cells = Counter(cell for row in filled for cell in row)  # a class recurs, a heading does not
    for n in wide:
        if any(cells[cell] == 1 and is_likely(cell) for cell in filled[n]):
            return n
    if all(map(NUMBER.fullmatch, filled[wide[0]])):
        if wide[0] and len(filled[wide[0] - 1]) == width - 1 > 1:
            return wide[0] - 1  # above row names
        raise DataError(f"{path} has no header. Put a row of column names above the numbers.")
    return wide[0]


def _widths(table: TextTable) -> set[int]:
    """By how many cells the rows are wider than the header."""
    return {len(row) - len(table.header) for row in table.rows}


def _has_row_names(table: TextTable, text: str) -> bool:
    """R starts each row with a name of its own, and has no cell for these in the header."""
    if _widths(table) != {1} or not any(row[-1] for row in table.rows):
        return False
    names = {row[0] for row in table.rows}
    if len(names) < len(table.rows):
        return False
    if re.search(f'[\r\n]"{re.escape(table.rows[0][0])}"', text):
        return True
    if table.separator == "," and all(_SPLIT_NUMBER.search(",".join(row)) for row in table.rows):
        return False
    return all(name.isdecimal() or not NUMBER.fullmatch(name) for name in names)


def _fit_to_header(path: Path, table: TextTable) -> None:
    width = len(table.header)
    for line, row in zip(table.lines, table.rows, strict=True):
        if len(row) == width:
            continue
        # Between spaces, nothing shows which of a short row's cells is the missing one.
        if any(row[width:]) or table.separator == " ":
            remedy = {
                ",": "If its numbers hold commas, save it with semicolons or tabs between cells.",
                " ": "Fill every cell, and put quotes around those that hold spaces.",
            }.get(table.separator, "Give every column a name, or correct the row.")
            raise DataError(
                f"{path}, row {line}, has {len(row)} cells, but the header has {width}. {remedy}"
            )
        row[:] = row[:width] + [""] * (width - len(row))
