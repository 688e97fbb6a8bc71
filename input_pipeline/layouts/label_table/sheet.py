"""One label table: its columns by name, and what each of them may be for."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline.cell_numbers import has_decimal_commas, numbers
from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import LabelColumns
from input_pipeline.layouts.classes import some
from input_pipeline.layouts.splits import Splits, by_split, is_plain_split, split_of, words
from input_pipeline.table_files import read_table_file
from input_pipeline.text_tables import name_key

FILE_WORDS = {"file", "filename", "filepath", "fname", "path", "image", "img", "photo", "picture"}
LABEL_WORDS = {
    "label",
    "labels",
    "class",
    "classes",
    "category",
    "target",
    "diagnosis",
    "dx",
    "tags",
}
_LIKELY = (*FILE_WORDS, *LABEL_WORDS, "file_name", "file name", "image_id", "image_name", "id")
_MISSING = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "?", "#N/A", "#VALUE!"}
_MISSING |= {"#DIV/0!", "#REF!", "#NAME?", "#NUM!"}
_SPLIT_HEADINGS = {"split", "set", "subset", "partition", "usage", "dataset", "data set"}
_FLAG_OF_A_SPLIT = re.compile(r"is (train|training|val|valid|validation|test)( image)?")
_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average|count):?", re.I)
_UNIT = re.compile(r"\(.*\)|\[.*\]|-?")
_SAMPLE_ROWS = 200


def is_missing(cell: str) -> bool:
    """Empty, or what R, pandas and Excel write for that."""
    return cell in _MISSING


class Sheet:
    def __init__(self, path: Path, wanted: LabelColumns) -> None:
        names = [wanted.target, wanted.group, *(wanted.target or "").split(",")]
        self.path = path
        self.table = read_table_file(path, *filter(None, names), likely=_LIKELY)
        self.header = self.table.header
        self.splits: list[str] = []
        self.taken: set[int] = set()
        """The columns of the images, the splits and the groups."""

    def __len__(self) -> int:
        return len(self.table.rows)

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.table.lines[row]}"

    def column(self, place: int) -> list[str]:
        return [row[place] for row in self.table.rows]

    def sample(self, place: int) -> list[str]:
        return [row[place] for row in self.table.rows[:: len(self) // _SAMPLE_ROWS + 1]]

    def numbers(self, place: int) -> np.ndarray:
        cells = self.column(place)
        comma = has_decimal_commas(self.path, self.table, [self.header[place]], [cells])
        return numbers(cells, comma)

    def find(self, name: str) -> int | None:
        places = [n for n, own in enumerate(self.header) if own == name] or [
            n for n, own in enumerate(self.header) if name_key(own) == name_key(name)
        ]
        if len(places) > 1:
            raise DataError(
                f"{self.path} has {len(places)} columns named {name!r}. Rename all but one."
            )
        return places[0] if places else None

    def place(self, name: str) -> int:
        if (place := self.find(name)) is None:
            listed = ", ".join(own[:40] for own in self.header[:30] if own)
            raise NotADatasetError(
                f"{self.path} has no column {name!r}. Its columns are: {listed}."
            )
        return place

    def named(self, target: str) -> list[str]:
        """The names in `--target`. One column's own name may hold a comma."""
        if self.find(target) is not None:
            return [target]
        return list(dict.fromkeys(name.strip() for name in target.split(",") if name.strip()))

    def keep(self, rows: Sequence[bool]) -> None:
        self.table.rows = list(itertools.compress(self.table.rows, rows))
        self.table.lines = list(itertools.compress(self.table.lines, rows))
        self.splits = list(itertools.compress(self.splits, rows))

    def drop_units_and_totals(self, images: int) -> None:
        """The rows at either end that are about the columns. `images` is a column's place."""
        rows, lines = self.table.rows, self.table.lines
        if rows[1:] and all(map(_UNIT.fullmatch, rows[0])):
            del rows[0], lines[0]
        while rows[1:] and _SUMMARY.fullmatch(first := next(filter(None, rows[-1]), "")):
            if rows[-1][images] not in ("", first):
                break
            del rows[-1], lines[-1]

    def add_zeros(self, names: list[str]) -> None:
        self.header += names
        for row in self.table.rows if names else ():
            row += ["0"] * len(names)

    def header_is_a_row(self) -> None:
        """Its columns are then known by their numbers."""
        self.table.rows.insert(0, self.header)
        self.table.lines.insert(0, self.table.header_line)
        self.header = self.table.header = [str(n + 1) for n in range(len(self.header))]

    def split_column(self, said: Splits | None, others: set[int]) -> list[str] | None:
        """Each row's split, if a column has them. With `said`, a row in none has an empty one."""
        if (place := self._split_place(said, others)) is None:
            return None
        self.taken.add(place)
        cells = self.column(place)
        meanings = _meanings(self.header[place], set(cells), said)
        if not said and len(meanings) < len(set(cells)):
            row = next(n for n, cell in enumerate(cells) if cell not in meanings)
            raise DataError(
                f"{self.where(row)}, has {cells[row]!r} in column {self.header[place]!r}, which "
                "is not train, val or test. Correct it, name the values as in --set "
                "data.splits=train=A+B,val=C, or ignore the column with --set data.splits=none."
            )
        return [meanings.get(cell, "") for cell in cells]

    def _split_place(self, said: Splits | None, others: set[int]) -> int | None:
        ranks = {}
        for place, name in enumerate(self.header):
            if place in others:
                continue
            heading, values = " ".join(words(name)), set(self.sample(place))
            is_headed = heading in _SPLIT_HEADINGS or (bool(said) and heading in ("fold", "kfold"))
            if said and (is_headed or len(values) <= 50):
                values = set(self.column(place))
            meanings = _meanings(name, values, said)
            if said:
                fits = set(meanings.values()) == set(said)
            else:
                is_whole = len(meanings) == len(values - {""}) and "train" in meanings.values()
                # One stray cell must not turn the test images into training images.
                cells, splits = self.sample(place), set(meanings.values())
                is_most = 2 * sum(cell in meanings for cell in cells) > len(cells)
                fits = name_key(name) == "split" or (bool(meanings) and is_headed) or is_whole
                fits |= is_most and splits > {"train"}
            if fits:
                ranks[place] = name_key(name) == "split", is_headed
        best = [place for place, rank in ranks.items() if rank == max(ranks.values())]
        if len(best) > 1:
            raise NotADatasetError(
                f"{self.path} has several columns of splits: {some([self.header[n] for n in best])}"
                ". Name the one to use split, or ignore all with --set data.splits=none."
            )
        return best[0] if best else None


def _meanings(heading: str, values: set[str], said: Splits | None) -> dict[str, str]:
    """The split of each value that names one."""
    if said:
        keys = {
            name_key(part): split
            for split, names in said.items()
            for name in names
            for part in (name, *name.split("+"))
        }
        return {value: keys[name_key(value)] for value in values if name_key(value) in keys}
    if flag := _FLAG_OF_A_SPLIT.fullmatch(" ".join(words(heading))):  # as fastai's is_valid
        marked = str(split_of(flag[1]))
        rest = "val" if marked == "train" else "train"
        truths = {"true": marked, "1": marked, "false": rest, "0": rest}
        return {value: truths[value.lower()] for value in values if value.lower() in truths}
    is_headed = " ".join(words(heading)) in _SPLIT_HEADINGS  # which may also say PublicTest
    plain = {value: unicodedata.normalize("NFKC", value) for value in values}
    named = {
        v: s for v, p in plain.items() if (s := split_of(p)) and (is_headed or is_plain_split(p))
    }
    return {value: split for split, group in by_split(named).items() for value in group}
