"""A table's cells as text, from a text file, an Excel workbook or JSON Lines."""

import json
import math
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import python_calamine
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from input_pipeline.errors import DataError
from input_pipeline.text_files import read_text
from input_pipeline.text_tables import TextTable, name_key, read_text_table, take_header

ENDINGS = (".csv", ".tsv", ".xlsx", ".jsonl")
MAX_CELLS = 100_000_000
_MAX_UNZIPPED_BYTES = 2**31
_EXTENT = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')
_MERGED = {"load_merged_cells": True} if hasattr(python_calamine, "MergedCellsNotLoaded") else {}
"""From 0.12 they must be asked for. Earlier versions always load them, and take no such word."""


def read_table_file(path: Path, *names: str, likely: Collection[str] = ()) -> TextTable:
    """`names` are known to be in the header, and the `likely` ones may be."""
    if path.suffix.lower() == ".xlsx":
        return _workbook(path, names, likely)
    if path.suffix.lower() == ".jsonl":
        return _json_lines(path)
    return read_text_table(path, *names, likely=likely)


def _workbook(path: Path, names: Collection[str], likely: Collection[str]) -> TextTable:
    """The longest sheet that has the names. The others are usually a legend or a summary."""
    try:
        _require_small(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            sheets = {name: _sheet(book.get_sheet_by_name(name, **_MERGED)) for name in shown}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is damaged, has a password, or is no workbook ({error}). Save it again."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None
    keys = set(map(name_key, names))

    def rank(name: str) -> tuple[bool, int]:
        rows = sheets[name].rows
        return any(name_key(cell) in keys for row in rows[:50] for cell in row), len(rows)

    chosen = max(sheets, key=rank, default="")
    table = take_header(path, sheets.pop(chosen, TextTable(",")), names, likely)
    for name, other in sheets.items():
        if table.header in other.rows[:50]:
            raise DataError(
                f"{path} has the same columns in the sheets {chosen!r} and {name!r}. Put all rows "
                "in one sheet, or save each as a file."
            )
    return table


def _require_small(path: Path) -> None:
    """A sheet is read as a whole rectangle, which one stray cell can make enormous."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNZIPPED_BYTES:
            raise DataError(f"{path} is over the limit of 2 GiB, unzipped. Save it as CSV.")
        for name in archive.namelist():
            with archive.open(name) as file:
                extent = _EXTENT.search(file.read(4096))
            if extent:
                columns = sum((c - 64) * 26**n for n, c in enumerate(reversed(extent[1])))
                if columns * int(extent[2]) > MAX_CELLS:
                    raise DataError(
                        f"{path} reaches to {extent[1].decode()}{int(extent[2])}, over the limit "
                        f"of {MAX_CELLS:,} cells. Delete the rows and columns beyond the table."
                    )


def _sheet(sheet: CalamineSheet) -> TextTable:
    table, (top, left) = TextTable(","), sheet.start or (0, 0)
    rows = [list(map(_text, row)) for row in sheet.to_python()]
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if first >= top and 0 <= column - left < sheet.width:  # one patient beside several rows
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    for line, row in enumerate(rows, top + 1):
        if any(row):
            table.rows.append(row)
            table.lines.append(line)
        else:
            table.empty_lines.append(line)
    return table


def _json_lines(path: Path) -> TextTable:
    table, records = TextTable(","), []
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise DataError(f"{path}, row {line}, is no JSON object. Each line needs one, whole.")
        records.append(record)
        table.lines.append(line)
    if not records:
        raise DataError(f"{path} is empty.")
    table.header = list(dict.fromkeys(key for record in records for key in record))
    if len(table.header) * len(records) > MAX_CELLS:
        raise DataError(f"{path} is over the limit of {MAX_CELLS:,} cells.")
    table.rows = [[_text(record.get(key)) for key in table.header] for record in records]
    return table


def _text(value: Any) -> str:
    """Excel keeps every number as a float, an image's number too."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)
