"""Tables of numbers: CSV, TSV, parquet and `.npz`, read into named columns."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from input_pipeline import text_numbers, text_tables
from input_pipeline.errors import DataError
from input_pipeline.randomness import Stream, uniform

ENDINGS = (".csv", ".tsv", ".txt", ".parquet", ".npz")
MAX_CELLS = 100_000_000
LARGEST = 1e30
"""Differences of larger numbers could overflow float32."""

_Choose = Callable[[Sequence[str]], list[int]]


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    values: np.ndarray
    """float64 `[rows, columns]`, all finite."""

    def fingerprint(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.values).data).hexdigest()[:16]


def table_files(folder: Path) -> list[Path]:
    """Hidden files, and the locks that Excel leaves, are no tables. Nor are notes in `.txt`."""
    endings = set(ENDINGS) - {".txt"}
    found = [path for path in folder.iterdir() if path.suffix.lower() in endings]
    return sorted(path for path in found if not path.name.startswith((".", "~$")))


def read_table(path: Path, target: str | None, inputs: Sequence[str] = ()) -> Table:
    """The columns `inputs`, or else all but the target, and then the target if one is named."""

    def choose(names: Sequence[str]) -> list[int]:
        last = [_place(path, names, target)] if target else []
        if inputs:
            first = [_place(path, names, name) for name in inputs]
        else:
            first = [n for n in range(len(names)) if n not in last]
            if unnamed := [n + 1 for n in first if not names[n]]:
                raise DataError(
                    f"{path}: column {unnamed[0]} has values but no name. Name it, remove it, or "
                    "list the inputs with --set data.inputs=A,B,C."
                )
            for n in first:
                _place(path, names, names[n])
        if not first or set(first) & set(last):
            raise DataError(f"{path} needs at least one input, and {target!r} cannot be one.")
        return first + last

    ending = path.suffix.lower()
    try:
        if path.is_dir() or (path.stat() and ending not in ENDINGS):
            raise DataError(f"{path} is not a table. Give a file in {', '.join(ENDINGS)}.")
        if ending in (".parquet", ".npz"):
            names, values = (_parquet if ending == ".parquet" else _npz)(path, choose)
            lines: Sequence[int] = range(1, len(values) + 1)
        else:
            names, values, lines = text_numbers.read(path, choose, target or next(iter(inputs), ""))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None
    if not len(values):
        raise DataError(f"{path} has no rows.")
    for row, column in np.argwhere(~(np.abs(values) <= LARGEST))[:1]:
        value = values[row, column]
        what = "is empty or NaN" if np.isnan(value) else f"is {value:g}, beyond ±{LARGEST:g}"
        raise text_numbers.bad_cell(path, lines[row], names[column], what)
    return Table(tuple(names), values)


def generated_table(rows: int = 22_222) -> Table:
    """A smooth function of three inputs, with noise of variance 0.01. 20,000 rows train."""
    draws = uniform(0, Stream.TABLE, np.arange(rows), 5).T
    a, b, c = 4 * draws[:3] - 2
    noise = 0.1 * np.sqrt(-2 * np.log1p(-draws[3])) * np.cos(2 * np.pi * draws[4])
    y = np.sin(2 * a) * np.cos(b) + 0.5 * b * c + np.exp(-(c**2)) + noise
    # Rounded, since the last bit of a sine differs between processors, and with it the fingerprint.
    return Table(("x1", "x2", "x3", "y"), np.stack([a, b, c, y], axis=1).round(6))


def _place(path: Path, names: Sequence[str], wanted: str) -> int:
    places = [n for n, name in enumerate(names) if name == wanted]
    key = text_tables.name_key(wanted)
    places = places or [n for n, name in enumerate(names) if text_tables.name_key(name) == key]
    if len(places) > 1:
        raise DataError(f"{path} has {len(places)} columns named {wanted!r}. Rename all but one.")
    if not places:
        listed = ", ".join(name[:40] for name in names[:20]) + ", …" * (len(names) > 20)
        raise DataError(f"{path} has no column {wanted!r}. Its columns are: {listed}.")
    return places[0]


def _require_small(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise DataError(f"{path} is over the limit of {MAX_CELLS:,} cells.")


def _numbers(path: Path, name: str, column: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.astype(np.float64)
    cells = ["" if cell is None else str(cell) for cell in column]
    return text_numbers.numbers(path, name, cells, range(1, len(cells) + 1))


def _parquet(path: Path, choose: _Choose) -> tuple[list[str], np.ndarray]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(
            f"{path} needs pyarrow: make install EXTRAS=parquet, or pip install pyarrow."
        ) from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        names = [names[n] for n in choose(names)]
        _require_small(path, file.metadata.num_rows * len(names))
        found = file.read(names)
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is damaged, or not parquet: {error}") from None
    return names, np.stack([_numbers(path, name, found[name].to_numpy()) for name in names], 1)


def _npz(path: Path, choose: _Choose) -> tuple[list[str], np.ndarray]:
    """A vector is a column. A matrix `x` gives the columns `x0`, `x1`..."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        with np.load(path, allow_pickle=False) as file:
            arrays = {key: np.asarray(file[key]) for key in file} if size <= 8 * MAX_CELLS else {}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged, or holds more than plain arrays: {error}") from None
    _require_small(path, max(size // 8, sum(array.size for array in arrays.values())))
    found: list[tuple[str, np.ndarray]] = []
    for key, array in arrays.items():
        if array.ndim not in (1, 2):
            raise DataError(f"{path}: {key} has shape {array.shape}, and is no vector or matrix.")
        columns = np.atleast_2d(array.T)
        found += [(key + str(n) * (len(columns) > 1), one) for n, one in enumerate(columns)]
    found = [found[n] for n in choose([name for name, _ in found])]
    if len({len(column) for _, column in found}) > 1:
        lengths = ", ".join(f"{name} {len(column):,}" for name, column in found[:20])
        raise DataError(f"{path} has columns of different lengths: {lengths}.")
    return [name for name, _ in found], np.stack([_numbers(path, *one) for one in found], 1)
