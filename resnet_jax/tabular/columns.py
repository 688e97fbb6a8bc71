"""The columns of a CSV, TSV, Excel, parquet or `.npz` file, as they are stored."""

import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.table_files import MAX_CELLS, read_table_file
from input_pipeline.text_tables import TextTable
from resnet_jax.text import first_few

ENDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".npz")

Column = np.ndarray | list[str]
"""Numbers, or else text."""


@dataclass(frozen=True)
class Columns:
    names: list[str]
    read: Callable[[Sequence[int]], list[Column]]
    """Those at the given places, which are equally long."""
    with_text: Sequence[int]
    """The places of those that may hold words."""
    source: TextTable | None = None


def open_columns(path: Path, known_name: str) -> Columns:
    """`known_name` is one that the header should have."""
    ending = path.suffix.lower()
    if path.is_dir() or (path.stat() and ending not in ENDINGS):
        raise DataError(f"{path} is not a table. Give a file in {', '.join(ENDINGS)}.")
    if ending == ".parquet":
        return _parquet(path)
    return _npz(path) if ending == ".npz" else _text(path, known_name)


def as_text(column: Column) -> list[str]:
    if isinstance(column, list):
        return column
    return ["" if cell is None or cell != cell else str(cell) for cell in column.tolist()]


def _as_column(array: np.ndarray) -> Column:
    if array.dtype.kind in "biuf":
        return array
    return ["" if cell is None else str(cell).strip() for cell in array]


def _require_small(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise DataError(f"{path} is over the limit of {MAX_CELLS:,} cells.")


def _text(path: Path, known_name: str) -> Columns:
    table = read_table_file(path, known_name)
    rows = table.rows
    used = [n for n, name in enumerate(table.header) if name or any(row[n] for row in rows)]

    def read(places: Sequence[int]) -> list[Column]:
        return [[row[n] for row in rows] for n in map(used.__getitem__, places)]

    return Columns([table.header[n] for n in used], read, range(len(used)), table)


def _parquet(path: Path) -> Columns:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(
            f"{path} needs pyarrow: make install EXTRAS=parquet, or pip install pyarrow."
        ) from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        fields = list(file.schema_arrow)
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is damaged, or not parquet: {error}") from None
    names = [field.name for field in fields]
    # As a dictionary, a column would give NumPy one of its categories for each null.
    types = [f.type.value_type if pyarrow.types.is_dictionary(f.type) else f.type for f in fields]

    def read(places: Sequence[int]) -> list[Column]:
        _require_small(path, file.metadata.num_rows * len(places))
        try:
            table = file.read([names[n] for n in places])
            found = dict(zip(table.column_names, table.columns, strict=True))
            return [_as_column(found[names[n]].cast(types[n]).to_numpy()) for n in places]
        except pyarrow.ArrowException as error:
            raise DataError(f"{path} is damaged, or not parquet: {error}") from None

    words = (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())
    return Columns(names, read, [n for n, kind in enumerate(types) if kind in words])


def _npz(path: Path) -> Columns:
    """A vector is a column. A matrix `x` gives the columns `x0`, `x1`..."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        with np.load(path, allow_pickle=False) as file:
            arrays = {key: np.asarray(file[key]) for key in file} if size <= 8 * MAX_CELLS else {}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged, or holds more than plain arrays: {error}") from None
    _require_small(path, max(size // 8, sum(array.size for array in arrays.values())))
    names: list[str] = []
    columns: list[np.ndarray] = []
    for key, array in arrays.items():
        if array.ndim not in (1, 2):
            raise DataError(f"{path}: {key} has shape {array.shape}, and is no vector or matrix.")
        own = np.atleast_2d(array.T)
        names += [key] if len(own) == 1 else [f"{key}{n}" for n in range(len(own))]
        columns.extend(own)

    def read(places: Sequence[int]) -> list[Column]:
        if len({len(columns[n]) for n in places}) > 1:
            lengths = first_few([f"{names[n]} {len(columns[n]):,}" for n in places], 20)
            raise DataError(f"{path} has columns of different lengths: {lengths}.")
        return [_as_column(columns[n]) for n in places]

    return Columns(names, read, [n for n, one in enumerate(columns) if one.dtype.kind == "U"])
