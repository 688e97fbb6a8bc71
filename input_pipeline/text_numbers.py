"""The numbers in a table's cells of text. A doubtful decimal mark is refused."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.text_tables import NUMBER as _NUMBER
from input_pipeline.text_tables import read_text_table

_SAMPLE_ROWS = 50
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MINUS = "\N{MINUS SIGN}"


def read(
    path: Path, choose: Callable[[Sequence[str]], list[int]], known_name: str
) -> tuple[list[str], np.ndarray, list[int]]:
    table = read_text_table(path, known_name)
    header, rows, lines, separator = table.header, table.rows, table.lines, table.separator
    if len(header) == 1 and table.empty_lines:
        raise bad_cell(path, table.empty_lines[0], header[0], "is empty")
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
