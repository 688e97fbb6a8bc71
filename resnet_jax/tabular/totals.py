"""The rows of a table that sum up other rows, and so are no examples."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

TOTAL = re.compile(r"\b(sub|grand)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*)\b", re.I)
_STEMS = ("tota", "sum", "somme", "gesamt")
_SUMMARY = re.compile(
    rf"\W*((grand |overall )?{TOTAL.pattern}|mean|average|avg|mittelwert|moyenne)\W*", re.I
)
_SUBTOTAL = re.compile(r"\W*sub\W?total\W*", re.I)
_STATISTIC = re.compile(r"\W*(median|min(imum)?|max(imum)?|sd|std?\W*(dev\w*)?|count)\W*", re.I)
_ROUNDING = 0.01
"""Of the root of a column's sum of squares: how far its rounded cells may move its sum."""


class Metrics(NamedTuple):
    rows: list[int]
    doubtful: tuple[int, str] | None = None
    """A row that is labelled as a summary but does not add up, and its label."""


def find_totals(values: np.ndarray, texts: Iterable[list[str]]) -> Metrics:
    """`values` is `[rows, columns]`, with NaN for no number. `texts` are columns of labels."""
    named, outer = dict[int, str](), dict[int, str]()
    for cells in texts:
        joined = " ".join(cells).lower()
        if any(stem in joined for stem in _STEMS):
            named |= {row: cell for row, cell in enumerate(cells) if TOTAL.search(cell)}
        outer |= _outer_summaries(cells)
    last = len(values) - 1
    with np.errstate(all="ignore"):
        for marked in (set(named), set(named) & {0, last}):  # with subtotals, or else without
            rows = sorted(marked | set(outer))
            if marked and _all_add_up(values, rows, marked):
                return Metrics(rows)
        for row, label in named.items():
            if _SUBTOTAL.fullmatch(label):
                return Metrics([], (row, label))
        if outer:
            others = np.delete(values, list(outer), axis=0)
            if any(_adds_up(values[n], others) or _is_mean(values[n], others) for n in outer):
                return Metrics(sorted(outer))
            return Metrics([], min(outer.items()))
        largest = np.nan_to_num(np.abs(values[:, [0, -1]])).argmax(axis=0).tolist()
        for row in dict.fromkeys([last, 0, *largest]):
            if _is_plainly_the_sum(values[row], np.delete(values, row, axis=0)):
                return Metrics([row])
    return Metrics([])


def _outer_summaries(cells: list[str]) -> dict[int, str]:
    """`Total` or `Mean` above or below the rest, with a `Min` or `SD` beside it.

    A word that the column has elsewhere too is a category, such as the grade `Average`.
    """

    def is_label(row: int) -> bool:
        cell = cells[row]
        fits = _SUMMARY.fullmatch(cell) or _STATISTIC.fullmatch(cell)
        return bool(fits) and cells.count(cell) == 1

    found: dict[int, str] = {}
    for order in (range(len(cells)), reversed(range(len(cells)))):
        run = {row: cells[row] for row in itertools.takewhile(is_label, order)}
        if any(map(_SUMMARY.fullmatch, run.values())):
            found |= run
    return found if len(found) < len(cells) else {}


def _all_add_up(values: np.ndarray, rows: list[int], totals: set[int]) -> bool:
    """Each of `totals` sums the group above it, the one below it, or all but `rows`."""
    edges, others = [-1, *rows, len(values)], np.delete(values, rows, axis=0)
    return all(
        any(
            _adds_up(values[row], group)
            for group in (values[before + 1 : row], values[row + 1 : after], others)
        )
        for before, row, after in zip(edges, rows, edges[2:], strict=False)
        if row in totals
    )


def _compared(row: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each number of the row: how far it is from the group's sum, and from its range."""
    row, group = row[~np.isnan(row)], np.nan_to_num(group[:, ~np.isnan(row)])
    miss = np.abs(row - group.sum(axis=0)) / (np.linalg.norm(group, axis=0) + 1e-300)
    return miss, np.abs(row) / (np.abs(group).max(axis=0, initial=0) + 1e-300)


def _adds_up(row: np.ndarray, group: np.ndarray) -> bool:
    """For a labelled row, one column is enough: others may hold a year, or a rate."""
    miss, size = _compared(row, group)
    fits = miss <= _ROUNDING
    return bool((fits & (size > 1)).any() or (fits.all() and size.any()))


def _is_mean(row: np.ndarray, group: np.ndarray) -> bool:
    row, group = row[~np.isnan(row)], np.nan_to_num(group[:, ~np.isnan(row)])
    return bool(len(row)) and np.mean(np.abs(row - group.mean(0)) <= 0.05 * group.std(0)) >= 0.5


def _is_plainly_the_sum(row: np.ndarray, group: np.ndarray) -> bool:
    """Without a label, it must be beyond chance: far out of range, or right to many digits."""
    miss, size = _compared(row, group)
    if len(group) < 5 or not len(miss):
        return False
    fits = miss <= _ROUNDING
    if fits.mean() >= 0.5 and (fits & (size > 3)).any():
        return True
    return bool((miss <= 1e-4).all() and np.count_nonzero(np.nan_to_num(row) % 1) > 1)
