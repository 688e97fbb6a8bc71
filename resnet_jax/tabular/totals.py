"""The rows of a table that sum up other rows, and so are no examples.

A row is left out only if its numbers prove it to be a summary of the others. One that looks like a
summary, by its label or a missing identifier, but has no such proof, is refused.
"""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

TOTAL = re.compile(r"\b(sub|grand)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*)\b", re.I)
_STEMS = ("tota", "sum", "somme", "gesamt")
_SUBTOTAL = re.compile(r"\W*sub\W?total\W*", re.I)
_SUMMARY = re.compile(
    rf"\W*((grand |overall )?({TOTAL.pattern}|means?|averages?|avg)|overall|median|mittelwert|"
    r"moyenne)\W*",
    re.I,
)
_STATISTIC = re.compile(r"\W*(all|min(imum)?|max(imum)?|sd|std?\W*(dev\w*)?|count)\W*", re.I)
"""An example may have such a name too."""
_ROUNDING = 0.01
"""Of the root of a column's sum of squares: how far its rounded cells may move its sum."""
_NEAR, _NEAR_IF_LABELLED = 0.01, 0.05
"""Of a column's standard deviation: how far rounding may move its mean."""
_MOST_AT_AN_END, _FEWEST_SUMMED = 4, 5
_PARTLY_A_SUM = (
    "is in or beside a row that holds a column's sum, but does not itself sum up the others. "
    "Remove the rows of totals, or if all are examples, move these to the middle of the table."
)


class Totals(NamedTuple):
    rows: list[int]
    doubtful: tuple[int, str] | None = None
    """A row to refuse, and the words that say why."""


def find_totals(values: np.ndarray, texts: Iterable[list[str]], no_id: dict[int, str]) -> Totals:
    """`values` is `[rows, columns]`, with NaN for no number. `texts` are columns of labels.

    `no_id` has the rows that lack an identifier, with what they hold in its place.
    """
    named, outer = dict[int, str](), dict[int, str]()
    for cells in texts:
        joined = " ".join(cells).lower()
        if any(stem in joined for stem in _STEMS):
            named |= {row: cell for row, cell in enumerate(cells) if TOTAL.search(cell)}
        outer |= _outer_labels(cells)
    suspects = no_id | {row: label for row, label in outer.items() if _SUMMARY.fullmatch(label)}
    suspects |= {row: label for row, label in named.items() if _SUBTOTAL.fullmatch(label)}
    marked, found = {*suspects, *outer}, set[int]()
    if len(marked) == len(values):
        return Totals([])
    with np.errstate(all="ignore"):
        for sums in (set(named), set(named) & {0, len(values) - 1}):  # with subtotals, or without
            if not found and _all_add_up(values, sorted(sums | marked), sums):
                found = sums
        if marked:
            others = np.delete(values, list(found | marked), axis=0)
            if found or any(_is_as_labelled(values[n], others, outer[n]) for n in outer):
                found |= set(outer)
            found |= {row for row in no_id if _is_sum_or_mean(values[row], others, _NEAR)}
        if unproved := sorted(suspects.keys() - found):
            return Totals([], (unproved[0], _unproved(suspects[unproved[0]])))
        left = np.delete(np.arange(len(values)), list(found))
        rows, doubtful = _unlabelled(values[left] if found else values)
    if doubtful is not None:
        return Totals([], (int(left[doubtful]), _PARTLY_A_SUM))
    return Totals(sorted([*found, *left[rows].tolist()]))


def _unproved(label: str) -> str:
    what = f"is labelled {label!r}" if label else "has no identifier"
    return (
        f"{what}, but is neither the sum nor the mean of the others. Remove the row, or if it is "
        "an example, label it as the others are."
    )


def _outer_labels(cells: list[str]) -> dict[int, str]:
    """Words such as `Total`, `Mean` and `Max`, above or below the rest.

    A word that the column has elsewhere too is a category, such as the grade `Average`.
    """

    def is_label(row: int) -> bool:
        cell = cells[row]
        fits = _SUMMARY.fullmatch(cell) or _STATISTIC.fullmatch(cell)
        return bool(fits) and cells.count(cell) == 1

    orders = (range(len(cells)), reversed(range(len(cells))))
    return {row: cells[row] for order in orders for row in itertools.takewhile(is_label, order)}


def _all_add_up(values: np.ndarray, rows: list[int], sums: set[int]) -> bool:
    """Each of `sums` sums the group above it, the one below it, or all but `rows`."""
    edges, others = [-1, *rows, len(values)], np.delete(values, rows, axis=0)
    return all(
        any(
            _adds_up(values[row], group)
            for group in (values[before + 1 : row], values[row + 1 : after], others)
        )
        for before, row, after in zip(edges, rows, edges[2:], strict=False)
        if row in sums
    )


def _unlabelled(values: np.ndarray) -> tuple[list[int], int | None]:
    """The rows that are beyond chance, and else one at an end that is in doubt.

    They are a few at either end, among which is a sum, or anywhere a sum of all the others.
    """
    count, doubtful = len(values), None
    lengths = range(min(_MOST_AT_AN_END, count - _FEWEST_SUMMED), 0, -1)
    runs = [(range(count - n, count), values[:-n]) for n in lengths]
    runs += [(range(n), values[n:]) for n in lengths]
    total, norm = np.nansum(values, axis=0), np.linalg.norm(np.nan_to_num(values), axis=0)
    for run, others in runs:
        misses = np.abs(values[run] - total + np.nansum(values[run], axis=0))
        if not (misses <= _ROUNDING * norm).any():
            continue  # which saves many passes over a large table
        if any(_is_plainly_a_sum(values[row], others) for row in run):
            odd = [row for row in run if not _is_sum_or_mean(values[row], others, _NEAR)]
            if not odd:
                return list(run), None
            doubtful = odd[0]
    largest = np.nan_to_num(np.abs(values[:, [0, -1]])).argmax(axis=0).tolist()
    for row in set(largest) if lengths else ():
        others = np.delete(values, row, axis=0)
        if _is_plainly_a_sum(values[row], others) and _is_sum_or_mean(values[row], others, _NEAR):
            return [row], None
    return [], doubtful


def _filled(row: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both, in the columns where the row has a number."""
    return row[~np.isnan(row)], np.nan_to_num(group[:, ~np.isnan(row)], copy=False)


def _compared(row: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each number of the row: how far it is from the group's sum, and from its range."""
    row, group = _filled(row, group)
    miss = np.abs(row - group.sum(axis=0)) / (np.linalg.norm(group, axis=0) + 1e-300)
    return miss, np.abs(row) / (np.abs(group).max(axis=0, initial=0) + 1e-300)


def _adds_up(row: np.ndarray, group: np.ndarray) -> bool:
    """For a labelled row, one column is enough: others may hold a year, or a rate."""
    miss, size = _compared(row, group)
    fits = miss <= _ROUNDING
    return bool((fits & (size > 1)).any() or (fits.all() and size.any()))


def _is_as_labelled(row: np.ndarray, group: np.ndarray, label: str) -> bool:
    if found := re.search("min|median|max", label.lower()):
        row, group = _filled(row, group)
        wanted = np.quantile(group, {"min": 0, "median": 0.5, "max": 1}[found[0]], axis=0)
        return bool(row.any() and (np.abs(row - wanted) <= _NEAR * group.std(axis=0)).all())
    if _SUMMARY.fullmatch(label):
        return _adds_up(row, group) or _is_sum_or_mean(row, group, _NEAR_IF_LABELLED)
    return _is_sum_or_mean(row, group, _NEAR)


def _is_plainly_a_sum(row: np.ndarray, group: np.ndarray) -> bool:
    """Without a label, it must be beyond chance: far out of range, or right to many digits."""
    miss, size = _compared(row, group)
    if ((miss <= _ROUNDING) & (size > 3)).any():
        return True
    return bool((miss <= 1e-4).all() and np.count_nonzero(np.nan_to_num(row) % 1) > 1)


def _is_sum_or_mean(row: np.ndarray, group: np.ndarray, near: float) -> bool:
    """Each number is one of the two. Beside a sum far out of range a 0 is a blank, and beside two
    a column may hold anything."""
    miss, size = _compared(row, group)
    row, group = _filled(row, group)
    far = np.count_nonzero((miss <= _ROUNDING) & (size > 3))
    is_mean = np.abs(row - group.mean(axis=0)) <= near * group.std(axis=0) + 1e-9 * np.abs(row)
    fits = (miss <= _ROUNDING) | is_mean | ((row == 0) & (far > 0))
    return bool(far > 1 or (fits.all() and row.any()))
