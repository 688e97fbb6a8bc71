"""Tables and figures as plain data, for the terminal, a page or the files of a paper."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal

from resnet_jax.text import csv_text, printable

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f", "#332288")
"""Mostly Okabe and Ito's, which colour-blind readers can tell apart."""


@dataclass(frozen=True)
class Table:
    key: str
    """Names its file."""
    title: str
    columns: dict[str, str]
    """Each heading, and the format of its numbers: empty for text."""
    rows: Sequence[Sequence[Any]]
    note: str = ""

    def cells(self, row: Sequence[Any]) -> list[str]:
        pairs = zip(row, self.columns.values(), strict=True)
        return ["" if v is None else format(v, form) if form else printable(v) for v, form in pairs]

    def as_csv(self) -> str:
        return csv_text([self.columns, *self.rows], "\r\n")

    def without_empty_columns(self) -> "Table":
        used = [
            any(row[n] not in (None, "") for row in self.rows) for n in range(len(self.columns))
        ]
        columns = dict(compress(self.columns.items(), used))
        return replace(self, columns=columns, rows=[list(compress(row, used)) for row in self.rows])


@dataclass(frozen=True)
class Series:
    name: str
    style: Literal["line", "dashes", "points", "crosses", "bars", "spans"]
    colour: str
    x: Sequence[Any]
    y: Sequence[Any]
    """For bars and spans, positions in `Figure.rows`."""
    x_end: Sequence[float] = ()
    labels: Sequence[int] = ()
    """Positions in `Figure.labels`."""


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    x_title: str
    y_title: str
    series: Sequence[Series]
    rows: Sequence[str] = ()
    labels: Sequence[str] = ()
    """What a point says when it is pointed at."""
    logarithmic: bool = False
    note: str = ""
    linear_x: bool = False
    """Even if it is `logarithmic`."""
    square: bool = False
    """For axes in like units."""
    fractions: bool = False
    """Both axes run from 0 to 1."""


@dataclass(frozen=True)
class Matrix:
    """Counts, each shaded by its share of its row."""

    key: str
    title: str
    x_title: str
    y_title: str
    columns: Sequence[str]
    rows: Sequence[str]
    counts: Sequence[Sequence[int]]
    note: str = ""

    def as_csv(self) -> str:
        rows = ([name, *counts] for name, counts in zip(self.rows, self.counts, strict=True))
        return csv_text([[self.y_title, *self.columns], *rows], "\r\n")

    @property
    def shares(self) -> list[list[float]]:
        return [[count / (sum(row) or 1) for count in row] for row in self.counts]


@dataclass(frozen=True)
class Picture:
    jpeg: bytes
    lines: Sequence[str]
    """Its name, and then what there is to say of it."""


@dataclass(frozen=True)
class Gallery:
    """Only a page shows it."""

    title: str
    pictures: Sequence[Picture]
    note: str = ""


@dataclass(frozen=True)
class Point:
    """A finding, or what there is to say of a run."""

    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Document:
    title: str
    verdicts: Sequence[str]
    facts: Sequence[str] = ()
    points: Sequence[Point] = ()
    figures: list[Figure] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    matrices: list[Matrix] = field(default_factory=list)
    galleries: list[Gallery] = field(default_factory=list)
