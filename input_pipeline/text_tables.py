"""Tables in text, as programs and spreadsheets save them. Nothing doubtful is guessed."""

import codecs
import contextlib
import csv
import io
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError

MAX_BYTES = 256 * 2**20

_SAMPLE_ROWS = 50
_SEPARATORS = "\t;|,"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.I)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MINUS = "\N{MINUS SIGN}"


def read(
    path: Path, choose: Callable[[Sequence[str]], list[int]], known_name: str
) -> tuple[list[str], np.ndarray, list[int]]:
    """The chosen columns' names, their values, and each row's line in the file."""
    text = _text(path)
    separator = _separator(text, known_name)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not a table's: {error}.") from None
    if not numbered:
        raise DataError(f"{path} is empty.")
    first = _header(path, [row for _, row in numbered[:_SAMPLE_ROWS]], known_name)
    header = [name.strip() for name in numbered[first][1]]
    lines = [line for line, _ in numbered[first + 1 :]]
    rows = [row for _, row in numbered[first + 1 :]]
    previous = numbered[first][0]
    for line, row in zip(lines, rows, strict=True):
        if line > previous + 1:
            _require_no_lost_rows(path, separator, header, row, line, previous)
        previous = line
        if len(row) != len(header):
            if "".join(row[len(header) :]).strip():
                raise DataError(
                    f"{path}, row {line}, has {len(row)} cells, but the header has {len(header)}. "
                    "If its numbers hold commas, save it with semicolons or tabs between cells."
                )
            row += [""] * (len(header) - len(row))
    used = [n for n, name in enumerate(header) if name or any(row[n].strip() for row in rows)]
    places = [used[n] for n in choose([header[n] for n in used])]
    names, columns = [header[n] for n in places], [[row[n] for row in rows] for n in places]
    doubtful = separator == ";" or (separator == "\t" and _may_group_by_points(rows, columns))
    comma = _has_decimal_commas(path, doubtful, names, columns, lines)
    values = [numbers(path, *pair, lines, comma) for pair in zip(names, columns, strict=True)]
    return names, np.stack(values, axis=1), lines


def numbers(
    path: Path, name: str, cells: list[str], lines: Sequence[int], decimal_comma: bool = False
) -> np.ndarray:
    plain = [cell.replace(",", ".") for cell in cells] if decimal_comma else cells
    if "_" not in "".join(plain):  # which Python would skip
        with contextlib.suppress(ValueError):
            return np.array(plain, np.float64)
    plain = [cell.strip().replace(_MINUS, "-") for cell in plain]
    for line, cell, given in zip(lines, plain, cells, strict=True):
        if "," in cell or not _NUMBER.fullmatch(cell):
            what = f"is {given[:40]!r}, not a number" if cell else "is empty"
            raise bad_cell(path, line, name, what)
    return np.array(plain, np.float64)


def bad_cell(path: Path, row: int, column: str, what: str) -> DataError:
    return DataError(
        f"{path}, row {row}, column {column!r}, {what}. Correct it, or remove the row. "
        "Training can leave out an input: list the others with --set data.inputs=A,B,C."
    )


def name_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Save it as parquet.")
    data = path.read_bytes()
    try:
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Excel writes on Windows
    if "\0" in text:
        raise DataError(f"{path} is not text in a known encoding. Save it as CSV in UTF-8.")
    return text


def _require_no_lost_rows(
    path: Path, separator: str, header: list[str], row: list[str], line: int, previous: int
) -> None:
    """For a row that ends on `line`, although the one before ended well before it."""
    inner = [part for cell in row for part in re.split(r"\r\n?|\n", cell)[1:]]
    for cells in (part.split(separator) for part in inner):
        if len(cells) > 1 and any(_NUMBER.fullmatch(cell.strip()) for cell in cells):
            raise DataError(
                f"{path}, row {max(line - len(inner), previous + 1)}, opens a quote that takes in "
                "the rows after it. Close that quote, or remove it."
            )
    if len(header) == 1 and not inner:  # with one column, an empty row is an empty cell
        raise bad_cell(path, previous + 1, header[0], "is empty")


def _separator(text: str, known_name: str) -> str:
    """One that sets the name apart, if any does. The comma comes last: numbers may hold it too."""
    lines = [line for line in text[: 2**20].splitlines() if re.search(r"\w", line)][:_SAMPLE_ROWS]

    def parts_the_name(mark: str) -> bool:
        cells = (cell for line in lines if mark in line for cell in line.split(mark))
        return name_key(known_name) in {name_key(cell.replace('"', "")) for cell in cells}

    marks = list(filter(parts_the_name, _SEPARATORS)) or list(_SEPARATORS)
    lines = [re.sub(r'"[^"]*"', "", line) for line in lines]
    for mark in marks:
        count = sum(mark in line for line in lines)
        if count > len(lines) / 2 or (count > 1 and mark in lines[-1]):
            return mark
    return marks[-1]


def _header(path: Path, rows: list[list[str]], known_name: str) -> int:
    """The first row that is as wide as the data, and if possible has the name. Titles are not."""
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    width = statistics.median_high(map(len, filled[len(filled) // 2 :]))
    wide = [n for n, row in enumerate(rows) if len(filled[n]) + (not row[0].strip()) >= width]
    named = [n for n, row in enumerate(filled) if name_key(known_name) in map(name_key, row)]
    if found := [n for n in named if n in wide] or named:
        return found[0]
    if all(_NUMBER.fullmatch(cell.strip()) for cell in filled[wide[0]]):
        raise DataError(f"{path} has no header. Put a row of column names above the numbers.")
    return wide[0]


def _may_group_by_points(rows: list[list[str]], columns: list[list[str]]) -> bool:
    """Between tabs, `1.200` is doubtful beside a decimal comma, or in a column with a `950`."""
    cells = (cell.strip() for row in rows[:_SAMPLE_ROWS] for cell in row)
    decimal = (c for c in cells if "," in c and _NUMBER.fullmatch(c) and not _GROUPED.fullmatch(c))
    return any(decimal) or any(
        "." in "".join(column) and any(cell.strip().isdecimal() for cell in column)
        for column in columns
    )


def _has_decimal_commas(
    path: Path, points_may_group: bool, names: list[str], columns: list[list[str]], lines: list[int]
) -> bool:
    """`1,234` may be a thousand or one, and so may `1.234` if `points_may_group`."""

    def holding(mark: str) -> list[tuple[int, str, str]]:
        return [
            (line, name, cell.strip())
            for name, cells in zip(names, columns, strict=True)
            if mark in "".join(cells)
            for line, cell in zip(lines, cells, strict=True)
            if mark in cell and _NUMBER.fullmatch(cell.strip().replace(_MINUS, "-"))
        ]

    commas = holding(",")
    points = holding(".") if commas or points_may_group else []
    if commas and points:
        (line, name, cell), other = min(commas, points, key=len)[0], max(points, commas, key=len)[0]
        cause = f"while row {other[0]} has {other[2]!r}"
    elif (odd := points if points_may_group else commas) and all(
        _GROUPED.fullmatch(cell) for _, _, cell in odd
    ):
        (line, name, cell), cause = odd[0], "and that mark may set off decimals or thousands"
    else:
        return bool(commas)
    raise DataError(
        f"{path}, row {line}, column {name!r}, is {cell!r}, {cause}. Save the table with commas "
        "between cells, decimal points, and no thousands separators."
    )
