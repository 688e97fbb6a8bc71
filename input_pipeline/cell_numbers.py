"""The numbers in a table's cells of text. A doubtful decimal mark is refused."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.text_tables import NUMBER, TextTable

_SAMPLE_ROWS = 50
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MINUS = "\N{MINUS SIGN}"
_TRUTHS = {"true": 1.0, "false": 0.0}


def numbers(cells: list[str], decimal_comma: bool = False) -> np.ndarray:
    """NaN for each cell that holds none. In a column of truth values, True is 1 and False 0."""
    plain = [cell.replace(",", ".") for cell in cells] if decimal_comma else cells
    if "_" not in "".join(plain):  # which Python would skip
        with contextlib.suppress(ValueError):
            return np.array(plain, np.float64)
    plain = [cell.replace(_MINUS, "-") for cell in plain]
    found = np.array([c if "," not in c and NUMBER.fullmatch(c) else "nan" for c in plain], float)
    truths = np.array([_TRUTHS.get(cell.lower(), np.nan) for cell in cells])
    if np.isfinite(truths).sum() > np.isfinite(found).sum():  # a total may count them
        return np.where(np.isnan(truths), found, truths)
    return found


def has_decimal_commas(
    path: Path, table: TextTable, names: Sequence[str], columns: list[list[str]]
) -> bool:
    """`1,234` may be a thousand or one, and between semicolons so may `1.234`."""

    def holding(mark: str) -> list[tuple[int, str, str]]:
        return [
            (line, name, cell)
            for name, cells in zip(names, columns, strict=True)
            if mark in "".join(cells)
            for line, cell in zip(table.lines, cells, strict=True)
            if mark in cell and NUMBER.fullmatch(cell.replace(_MINUS, "-"))
        ]

    points_may_group = table.separator == ";" or (
        table.separator == "\t" and _may_group_by_points(table.rows, columns)
    )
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


def _may_group_by_points(rows: list[list[str]], columns: list[list[str]]) -> bool:
    """Between tabs, `1.200` is doubtful beside a decimal comma, or in a column with a `950`."""
    cells = (cell for row in rows[:_SAMPLE_ROWS] for cell in row)
    decimal = (c for c in cells if "," in c and NUMBER.fullmatch(c) and not _GROUPED.fullmatch(c))
    return any(decimal) or any(
        "." in "".join(column) and any(map(str.isdecimal, column)) for column in columns
    )
