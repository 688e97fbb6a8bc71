"""Tables of numbers: which columns are inputs, and which rows are examples."""

import contextlib
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from input_pipeline.cell_numbers import has_decimal_commas, numbers
from input_pipeline.errors import DataError
from input_pipeline.randomness import Stream, uniform
from input_pipeline.text_tables import name_key
from resnet_jax.tabular.columns import ENDINGS, as_text, open_columns
from resnet_jax.tabular.totals import TOTAL, Totals, find_totals
from resnet_jax.text import first_few

LARGEST = 1e30
"""Differences of larger numbers could overflow float32."""

_PANDAS_INDEX = "__index_level_"
_DIGIT = re.compile(r"\d")
_IDENTIFIER = re.compile(r"#?|id|index|idx|index col|unnamed( \d+)+|index level \d+")
_IDENTIFIER_IF_WHOLE = re.compile(
    r"(.+ )?(idx|identifier)|.*id|id( .+|\d+)|key|pk|name|serial|obs|level 0|no|nr|"
    r"(row|record|sample|case|serial|sr|sl|s|obs|user|customer) ?(index|no|nr|num|number)|"
    r"row ?(names?)?"
)
"""A measurement may have such a name too, as nitric oxide has."""
_WORD_IN_ID = re.compile(
    r"(.+ )?(.*(acid|lipid|oid|fluid|liquid|solid|paid|valid)|humid|arid|rapid|hybrid|grid|"
    r"covid|aid|bid|mid|kid)"
)
_COUNTER = re.compile(r"X(\.\d+)?|\.\.\.\d+")
"""What R calls a column that had no name. `X` is an identifier only if it counts the rows."""


@dataclass(frozen=True)
class NumericTable:
    columns: tuple[str, ...]
    values: np.ndarray
    """float64 `[rows, columns]`, all finite."""
    identifiers: tuple[str, ...] = ()
    """The columns that were left out, since they name the rows."""
    totals: tuple[int, ...] = ()
    """The file's rows that were left out, since they sum up others."""
    whole: bool = False
    """Whether neither was looked for."""
    rows: Sequence[int] = ()
    """The number of each, as `predict` counts them."""

    def fingerprint(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.values).data).hexdigest()[:16]


@dataclass(frozen=True)
class Inputs:
    """A table to predict, with every row in its place."""

    values: np.ndarray
    """float64 `[rows, inputs]`, with NaN in the rows that are empty."""
    identifiers: list[tuple[str, list[str]]]
    """The name and the cells of each column that names the rows."""


def table_files(folder: Path) -> list[Path]:
    """Hidden files, and the locks that Excel leaves, are no tables. Nor are notes in `.txt`."""
    endings = set(ENDINGS) - {".txt"}
    found = [path for path in folder.iterdir() if path.suffix.lower() in endings]
    return sorted(path for path in found if not path.name.startswith((".", "~$")))


def read_table(
    path: Path, target: str | None, inputs: Sequence[str] = (), *, whole: bool = False
) -> NumericTable:
    """The columns `inputs`, or else all but the target, and then the target if one is named.

    Unless it is wanted `whole`, identifiers that are not listed and totals are left out.
    """
    with _reading(path):
        file = _File(path, target or next(iter(inputs), ""))
        last = [file.place(target)] if target else []
        first, identifiers = [file.place(name) for name in inputs], []
        if not inputs:
            identifiers = [] if whole else [n for n in file.identifiers() if n not in last]
            if len({*last, *identifiers}) == len(file.names):  # then `X` is what is varied
                identifiers = [n for n in identifiers if not _COUNTER.fullmatch(file.names[n])]
            first = file.other_columns({*last, *identifiers})
        if not first or set(first) & set(last):
            why = ""
            if identifiers:
                name = file.shown(identifiers[0])
                why = f" {name} names the rows, and is an input only if data.inputs lists it."
            raise DataError(f"{path} needs at least one input, and {target!r} cannot be one.{why}")
        values, lines = file.numbers(places := first + last)
        totals = Totals([])
        if not whole:
            totals = find_totals(values, file.texts(len(values)), file.without_id(len(values)))
        if totals.doubtful:
            row, why = totals.doubtful
            raise DataError(f"{path}, row {lines[row]}, {why}")
        file.require_finite(places, values, lines, totals.rows)
    return NumericTable(
        tuple(file.names[n] for n in places),
        np.delete(values, totals.rows, axis=0) if totals.rows else values,
        tuple(map(file.shown, identifiers)),
        tuple(lines[row] for row in totals.rows),
        whole,
        np.delete(
            np.sort([*lines, *file.empty_lines]).searchsorted(lines) + 1, totals.rows
        ).tolist(),
    )


def read_inputs(path: Path, inputs: Sequence[str]) -> Inputs:
    with _reading(path):
        file = _File(path, inputs[0])
        values, lines = file.numbers(places := [file.place(name) for name in inputs])
        file.require_finite(places, values, lines, [])
        # New rows may repeat an identifier, as when one house is priced in several forms.
        found = [(n, as_text(*file.read([n]))) for n in file.identifiers(may_repeat=True)]
    found = [(n, cells) for n, cells in found if len(cells) == len(values)]
    is_filled = np.isin(np.sort([*lines, *file.empty_lines]), lines)
    spaced = np.full((len(is_filled), len(places)), np.nan)
    spaced[is_filled] = values
    identifiers = []
    for place, cells in found:
        if place not in places or _all_differ(cells):
            name, left = file.names[place], iter(cells)
            name = "" if name.startswith(_PANDAS_INDEX) else name
            identifiers.append((name, [next(left) if filled else "" for filled in is_filled]))
    return Inputs(spaced, identifiers)


def generated_table(rows: int = 22_222) -> NumericTable:
    """A smooth function of three inputs, with noise of variance 0.01. 20,000 rows train."""
    draws = uniform(0, Stream.TABLE, np.arange(rows), 5).T
    a, b, c = 4 * draws[:3] - 2
    noise = 0.1 * np.sqrt(-2 * np.log1p(-draws[3])) * np.cos(2 * np.pi * draws[4])
    y = np.sin(2 * a) * np.cos(b) + 0.5 * b * c + np.exp(-(c**2)) + noise
    # Rounded, since the last bit of a sine differs between processors, and with it the fingerprint.
    return NumericTable(("x1", "x2", "x3", "y"), np.stack([a, b, c, y], axis=1).round(6))


def is_identifier_name(name: str) -> bool:
    words = _words(name)
    if _IDENTIFIER.fullmatch(words) or _COUNTER.fullmatch(name):
        return True
    return bool(_IDENTIFIER_IF_WHOLE.fullmatch(words)) and not _WORD_IN_ID.fullmatch(words)


def _words(name: str) -> str:
    """`passenger id` of `PassengerId` and `passenger_id`. A name of signs alone stays."""
    key = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return " ".join(re.findall(r"[^\W_]+", key)) or key


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None


class _File:
    """A table's columns, by name and as numbers."""

    def __init__(self, path: Path, known_name: str) -> None:
        self._path, self._columns = path, open_columns(path, known_name)
        self.names, self.read = self._columns.names, self._columns.read
        self.empty_lines = self._columns.source.empty_lines if self._columns.source else []
        self._by_name, self._by_key = (defaultdict[str, list[int]](list) for _ in range(2))
        for place, name in enumerate(self.names):
            self._by_name[name].append(place)
            self._by_key[name_key(name)].append(place)

    def place(self, wanted: str) -> int:
        places = self._by_name.get(wanted) or self._by_key.get(name_key(wanted), [])
        if len(places) > 1:
            raise DataError(
                f"{self._path} has {len(places)} columns named {wanted!r}. Rename all but one."
            )
        if not places:
            listed = first_few([name[:40] for name in self.names], 20)
            raise DataError(f"{self._path} has no column {wanted!r}. Its columns are: {listed}.")
        return places[0]

    def shown(self, place: int) -> str:
        return self.names[place] or f"column {place + 1}"

    def other_columns(self, taken: set[int]) -> list[int]:
        places = [
            n
            for n, name in enumerate(self.names)
            if n not in taken and not name.startswith(_PANDAS_INDEX)
        ]
        if unnamed := [n + 1 for n in places if not self.names[n]]:
            raise DataError(
                f"{self._path}: column {unnamed[0]} has values but no name. Name it, remove it, "
                "or list the inputs with --set data.inputs=A,B,C."
            )
        return [self.place(self.names[n]) for n in places]

    def identifiers(self, *, may_repeat: bool = False) -> list[int]:
        found = []
        for place, name in enumerate(self.names):
            if is_identifier_name(name):
                cells = as_text(*self.read([place]))
                is_measured = not _IDENTIFIER.fullmatch(_words(name)) and _has_fractions(cells)
                if _COUNTER.fullmatch(name) and name.startswith("X"):
                    is_measured = not _counts_from_one(cells)
                if not is_measured and (may_repeat or _all_differ(cells)):
                    found.append(place)
        return found

    def without_id(self, rows: int) -> dict[int, str]:
        """The rows with a word or a blank where the others have a number, or a blank at an end."""
        columns = (as_text(*self.read([place])) for place in self.identifiers())
        ids = [cells for cells in columns if len(cells) == rows]
        lacking = {row: cell for cells in ids for row, cell in _lacking(cells).items()}
        return {n: cell for n, cell in lacking.items() if not any(c[n].isdecimal() for c in ids)}

    def texts(self, rows: int) -> Iterator[list[str]]:
        columns = (as_text(*self.read([place])) for place in self._columns.with_text)
        return (cells for cells in columns if len(cells) == rows)

    def numbers(self, places: list[int]) -> tuple[np.ndarray, Sequence[int]]:
        """With NaN for each cell that holds none, and the rows' numbers in the file."""
        columns, source, comma = self.read(places), self._columns.source, False
        if not len(columns[0]):
            raise DataError(f"{self._path} has no rows.")
        if source:
            names = [self.names[n] for n in places]
            comma = has_decimal_commas(self._path, source, names, list(map(as_text, columns)))
            if len(source.header) == 1 and source.empty_lines:  # there, a row is a cell
                raise self._bad_cell(source.empty_lines[0], places[0], "is empty")
        each = [numbers(one, comma) if isinstance(one, list) else one for one in columns]
        values = np.stack(each, axis=1, dtype=np.float64, casting="unsafe")
        return values, source.lines if source else range(1, len(values) + 1)

    def require_finite(
        self, places: list[int], values: np.ndarray, lines: Sequence[int], left_out: list[int]
    ) -> None:
        is_bad = ~(np.abs(values) <= LARGEST)
        is_bad[left_out] = False
        if not is_bad.any():
            return
        row, column = np.unravel_index(is_bad.argmax(), is_bad.shape)
        cell = as_text(*self.read([places[column]]))[row]
        if not np.isnan(value := values[row, column]):
            what = f"is {value:g}, beyond ±{LARGEST:g}"
        elif cell.lower() in ("", "nan"):
            what = "is empty or NaN"
        else:
            what = f"is {cell[:40]!r}, not a number"
        raise self._bad_cell(lines[row], places[column], what)

    def _bad_cell(self, row: int, place: int, what: str) -> DataError:
        return DataError(
            f"{self._path}, row {row}, column {self.names[place]!r}, {what}. Correct it, or remove "
            "the row. Training can leave out an input: list the others with "
            "--set data.inputs=A,B,C."
        )


def _has_fractions(cells: list[str]) -> bool:
    return bool((np.nan_to_num(numbers(cells, decimal_comma=True)) % 1).any())


def _all_differ(cells: list[str]) -> bool:
    """A total has no identifier, or one that says what it is."""
    own = [cell for cell in cells if cell and not TOTAL.search(cell)]
    return len(set(own)) == len(own) > len(cells) / 2


def _counts_from_one(cells: list[str]) -> bool:
    found = numbers(cells)
    found = found[~np.isnan(found)]
    return np.array_equal(found, np.arange(len(found)) + 1)


def _lacking(cells: list[str]) -> dict[int, str]:
    words = {row: cell for row, cell in enumerate(cells) if not _DIGIT.search(cell)}
    if 2 * sum(map(str.isdecimal, cells)) > len(cells):
        return words
    orders = (range(len(cells)), reversed(range(len(cells))))
    return {row: "" for rows in orders for row in itertools.takewhile(lambda n: not cells[n], rows)}
