"""From a label table's target columns to its task, its outputs and each row's label."""

import bisect
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import LabelColumns, LabelKind, Problem
from input_pipeline.layouts.classes import some
from input_pipeline.layouts.label_table.sheet import Sheet, is_missing
from input_pipeline.layouts.splits import nfc, words
from input_pipeline.table_files import MAX_CELLS
from input_pipeline.text_tables import NUMBER, name_key

FEW, SMALL = 20, 100
"""At most so many whole numbers, all below that size, are classes."""
LARGEST = 1e30
"""Differences of larger numbers could overflow float32."""

_FLAGS = dict.fromkeys(("1.0", "true", "yes", "y", "x", "wahr", "vrai"), 1.0)
_FLAGS |= dict.fromkeys(("0.0", "false", "no", "n", "falsch", "faux"), 0.0)
_SIGNS = {"1.0", "-1.0"}
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2})?")
_WITH_UNIT = re.compile(r"[+-]?[0-9][0-9.,]*\s?([^\s0-9.,]{1,8})")


class Rows:
    """The rows of one or more tables, one after another, and the path of each one's image."""

    def __init__(self, sheets: Sequence[Sheet], paths: list[str]) -> None:
        self.sheets, self.paths = sheets, paths
        self._starts = [0, *itertools.accumulate(map(len, sheets))]

    def where(self, row: int) -> str:
        at = bisect.bisect_right(self._starts, row) - 1
        return self.sheets[at].where(row - self._starts[at])

    def column(self, name: str) -> list[str]:
        return [cell for sheet in self.sheets for cell in sheet.column(sheet.place(name))]

    def numbers(self, name: str) -> np.ndarray:
        return np.concatenate([sheet.numbers(sheet.place(name)) for sheet in self.sheets])

    def filled(self, name: str, remedy: str = "") -> list[str]:
        cells = self.column(name)
        if any(map(is_missing, set(cells))):
            empty = [row for row, cell in enumerate(cells) if is_missing(cell)]
            what = f"has {cells[empty[0]]!r}, and so no value," if cells[empty[0]] else "is empty"
            more = f" (as are {len(empty) - 1:,} more)" if empty[1:] else ""
            raise DataError(
                f"{self.where(empty[0])}, {what} in column {name!r}{more}. Fill it in, or remove "
                f"the row.{remedy}"
            )
        return cells


@dataclass
class Labels:
    task: LabelKind
    outputs: list[str]
    values: np.ndarray
    """As `Split.labels`."""
    why: str = ""
    """How a task that could have been another was told."""
    problems: list[Problem] = field(default_factory=list)


def are_flags(cells: Iterable[str]) -> bool:
    found = [cell for cell in cells if not is_missing(cell)]
    return any(all(_flag_key(cell) in kind for cell in found) for kind in (_FLAGS, _SIGNS))


def _flag_key(cell: str) -> str:
    """`1.0` for 1, 1,00 and 1E+00 alike."""
    return str(float(cell.replace(",", ".")) + 0) if NUMBER.fullmatch(cell) else cell.lower()


def read_labels(rows: Rows, names: list[str], wanted: LabelColumns) -> Labels:
    task = wanted.task
    if task == "regression":
        return _regression(rows, names)
    distinct = [set(rows.column(name)) for name in names]
    if (len(names) > 1 or task == "multilabel") and all(map(are_flags, distinct)):
        return _flag_columns(rows, names, task)
    if len(names) > 1:
        return _several_columns(rows, names, distinct, wanted)
    (name,), cells = names, {cell for cell in distinct[0] if not is_missing(cell)}
    mark = None if task == "classes" else _list_mark(rows, name, cells, wanted)
    if mark or task == "multilabel":
        return _lists(rows, names, mark, wanted)
    column, why = rows.filled(name), ""
    if task == "auto" and 2 * sum(map(_is_number, cells)) > len(cells):
        if not _are_numbered_classes(name, cells, len(column)):
            labels = _regression(rows, names)
            if not (labels.values % 1).any():
                labels.why = "If its whole numbers are classes, give --set data.task=classes."
            return labels
        if len(cells) > 2:
            why = "If its numbers are amounts, give --set data.task=regression."
    elif task == "auto":
        _require_no_units(rows, name, cells)
    outputs, number_of, problems = _outputs(Counter(column), wanted.outputs)
    values = np.fromiter(map(number_of.__getitem__, column), np.int32, len(column))
    return Labels("classes", outputs, values, why, problems)


def label_key(label: str) -> str:
    """The same for labels that differ only in case, spaces, a full stop or a number's format."""
    whole = _WHOLE.fullmatch(label)
    return str(int(whole[1])) if whole else name_key(label).replace(" ", "").removesuffix(".")


def _are_numbered_classes(name: str, cells: set[str], rows: int) -> bool:
    if not all(_WHOLE.fullmatch(cell) for cell in cells if _is_number(cell)):
        return False
    found = {int(label_key(cell)) for cell in cells if _is_number(cell)}
    largest, recur = max(map(abs, found)), 2 * len(found) <= rows
    is_a_count = min(found) in (0, 1) and max(found) - min(found) < len(found)
    return (
        largest < 10
        or (recur and len(found) <= FEW and largest < SMALL)
        or bool({"class", "category"} & set(words(name)))
        or (recur and is_a_count and "label" in words(name))
    )


def _regression(rows: Rows, names: list[str]) -> Labels:
    columns = []
    for name in names:
        cells = rows.filled(name)
        columns.append(rows.numbers(name))
        for row in np.flatnonzero(~(np.abs(columns[-1]) <= LARGEST))[:1].tolist():
            raise DataError(
                f"{rows.where(row)}, has {cells[row][:40]!r} in column {name!r}, where a "
                f"regression needs a number within ±{LARGEST:g}. Correct it, or for classes give "
                "--set data.task=classes."
            )
    return Labels("regression", names, np.stack(columns, axis=1).astype(np.float32))


def _flag_columns(rows: Rows, names: list[str], task: str) -> Labels:
    """Only the user can say that an empty cell means no."""
    values = np.zeros((sum(map(len, rows.sheets)), len(names)), np.float32)
    for n, name in enumerate(names):
        remedy = " If empty means 0, give --set data.task=multilabel."
        cells = rows.column(name) if task == "multilabel" else rows.filled(name, remedy)
        if task == "multilabel" and any(cell and is_missing(cell) for cell in set(cells)):
            rows.filled(name)
        flags = {cell: _FLAGS.get(_flag_key(cell), 0.0) for cell in set(cells)}
        values[:, n] = np.fromiter(map(flags.__getitem__, cells), np.float32, len(cells))
    odd = np.flatnonzero(values.sum(axis=1) != 1)
    if task == "classes" and len(odd):
        raise DataError(
            f"{rows.where(int(odd[0]))}, has a 1 in {values[odd[0]].sum():g} of the columns "
            f"{some(names)}, but one class needs it in one. Correct it, or give --set "
            "data.task=multilabel."
        )
    if task == "multilabel" or len(odd):
        return Labels("multilabel", names, values)
    why = "Each row has a single 1. To allow several, give --set data.task=multilabel."
    return Labels("classes", names, values.argmax(axis=1).astype(np.int32), why)


def _several_columns(
    rows: Rows, names: list[str], distinct: list[set[str]], wanted: LabelColumns
) -> Labels:
    cells = {cell for column in distinct for cell in column if not is_missing(cell)}
    if wanted.task == "auto" and 2 * sum(map(_is_number, cells)) > len(cells):
        if not all(key in _SIGNS or key in _FLAGS for key in map(_flag_key, cells)):
            labels = _regression(rows, names)
            labels.why = "Not all of the columns hold only 0 and 1." if len(cells) <= FEW else ""
            return labels
    elif wanted.task == "multilabel" and not any(map(are_flags, filter(any, distinct))):
        return _lists(rows, names, None, wanted)
    name = next(name for name, own in zip(names, distinct, strict=True) if not are_flags(own))
    row, cell = next(
        (row, cell)
        for row, cell in enumerate(rows.column(name))
        if _flag_key(cell) not in _FLAGS and not is_missing(cell)
    )
    raise DataError(
        f"{rows.where(row)}, has {cell[:40]!r} in column {name!r}, but several target columns must "
        "all hold 0 or 1, or all hold amounts (data.task=regression), or each name a label "
        "(data.task=multilabel). For one class, give one column as --target."
    )


def _list_mark(rows: Rows, name: str, cells: set[str], wanted: LabelColumns) -> str | None:
    """What parts the labels in a cell. A comma or a space may as well be part of one name."""
    is_said = wanted.task == "multilabel"
    if cells and all(cell[0] + cell[-1] in ("[]", "{}") for cell in cells):
        _require_no_vectors(rows, name, cells)
        return "["
    if mark := next((mark for mark in ";|" if any(mark in cell for cell in cells)), None):
        parts = [label_key(part) for cell in cells if mark in cell for part in _parts(cell, mark)]
        if is_said or len(set(parts)) < len(parts) or set(parts) & set(map(label_key, cells)):
            return mark
        raise _one_or_a_list(rows, name, mark)
    known = set(map(label_key, wanted.outputs))
    if known and known.issuperset(map(label_key, cells)):
        return None
    for mark in (mark for mark in ", " if any(mark in cell for cell in cells)):
        if is_said and len(set(rows.paths)) == len(rows.paths):  # or each label has a row
            return mark
        lists = {tuple(map(label_key, _parts(cell, mark))) for cell in cells}
        uses = Counter(part for parts in lists for part in set(parts))
        alone = {parts[0] for parts in lists if len(parts) == 1}
        recombine = (len(lists) > len(uses) and _one_extends_another(lists)) or any(
            len(parts) > 1 and alone.issuperset(parts) for parts in lists
        )
        if 2 * sum(map(_is_number, cells)) > len(cells) and mark == ",":
            if not all(_is_number(cell) for cell in cells if re.fullmatch(r"[\d, ]+", cell)):
                return mark
            is_doubtful = recombine and rows.sheets[0].table.separator == ","
        elif recombine or ({"labels", "tags"} & set(words(name)) and mark == ","):
            return mark
        elif mark == " ":
            return mark if all(map(str.isdecimal, uses)) and max(uses.values()) > 1 else None
        else:
            is_doubtful = max(uses.values()) > 1
        if is_doubtful and not is_said:
            raise _one_or_a_list(rows, name, mark)
        return None
    return None


def _one_extends_another(lists: set[tuple[str, ...]]) -> bool:
    """By one part, as tags do. The words of `ace of clubs` and `two of hearts` only alternate."""
    return any(parts[:n] + parts[n + 1 :] in lists for parts in lists for n in range(len(parts)))


def _require_no_vectors(rows: Rows, name: str, cells: set[str]) -> None:
    """In `[0, 1, 0]` or `[2.5, 7.1]` a number's place has the meaning, so it names no label."""
    lists = [_parts(cell, "[") for cell in cells]
    parts = set(itertools.chain(*lists))
    if len(set(map(len, lists))) > 1 or not all(map(_is_number, parts)):
        return
    if any(len(set(own)) < len(own) for own in lists) or not all(map(str.isdecimal, parts)):
        row, cell = next(pair for pair in enumerate(rows.column(name)) if pair[1] in cells)
        raise NotADatasetError(
            f"{rows.where(row)}, has {cell[:40]!r}, but a list in a cell must name the image's "
            "labels. Give each of these numbers a column of its own, and name those with --target."
        )


def _require_no_units(rows: Rows, name: str, cells: set[str]) -> None:
    """Or each of many amounts, such as `12.5%`, would be a class."""
    amounts = {cell: found for cell in cells if (found := _WITH_UNIT.fullmatch(cell))}
    units = {found[1] for found in amounts.values()}
    if len(amounts) > max(FEW, len(cells) / 2) and len(units) == 1:
        row, cell = next(pair for pair in enumerate(rows.column(name)) if pair[1] in amounts)
        raise NotADatasetError(
            f"{rows.where(row)}, has {cell[:40]!r}, one of {len(amounts):,} different amounts. For "
            f"a regression, remove {units.pop()!r} from column {name!r}. For classes, give --set "
            "data.task=classes."
        )


def _one_or_a_list(rows: Rows, name: str, mark: str) -> NotADatasetError:
    row, cell = next(pair for pair in enumerate(rows.column(name)) if mark in pair[1])
    other = "regression" if _is_number(cell) else "classes"
    return NotADatasetError(
        f"{rows.where(row)}, has {cell[:40]!r}, which could be one label or a list. Give "
        f"--set data.task={other}, or --set data.task=multilabel."
    )


def _parts(cell: str, mark: str | None) -> list[str]:
    if mark != "[":
        found = cell.split(mark) if mark else [cell]
    else:  # as JSON, Python or NumPy prints a list
        quoted = re.findall(r"""'([^']*)'|("(?:[^"\\]|\\.)*")""", cell)
        found = [single or _unescaped(double) for single, double in quoted]
        found = found or cell[1:-1].split("," if "," in cell else None)
    return [part for part in map(str.strip, found) if part]


def _unescaped(quoted: str) -> str:
    try:
        return json.loads(quoted)
    except ValueError:
        return quoted[1:-1]


def _lists(rows: Rows, names: list[str], mark: str | None, wanted: LabelColumns) -> Labels:
    remedy = " If empty means no label, give --set data.task=multilabel."
    columns = [
        rows.column(name) if wanted.task == "multilabel" else rows.filled(name, remedy)
        for name in names
    ]
    cells = Counter(itertools.chain(*columns))
    parts = {cell: [] if is_missing(cell) else _parts(cell, mark) for cell in cells}
    counts = Counter(dict.fromkeys(wanted.outputs, 0))
    for cell, count in cells.items():
        for part in parts[cell]:
            counts[part] += count
    outputs, number_of, problems = _outputs(counts, wanted.outputs)
    if len(outputs) * len(columns[0]) > 10 * MAX_CELLS:
        raise DataError(
            f"{len(columns[0]):,} images by {len(outputs):,} labels is over the limit of "
            f"{10 * MAX_CELLS:,}. Leave out the rarest labels."
        )
    values = np.zeros((len(columns[0]), len(outputs)), np.float32)
    for column in columns:
        places = [(row, number_of[part]) for row, cell in enumerate(column) for part in parts[cell]]
        values[tuple(np.array(places, np.int64).reshape(-1, 2).T)] = 1
    why = "If each cell is one class, give --set data.task=classes." if mark else ""
    return Labels("multilabel", outputs, values, why, problems)


def _outputs(
    counts: Counter[str], known: Sequence[str]
) -> tuple[list[str], dict[str, int], list[Problem]]:
    """The labels in order, each under its commonest spelling, and every spelling's place."""
    spellings = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings[label if label in known else label_key(label)].append(label)
    theirs = {label_key(name): name for name in known} | {name: name for name in known}
    names, problems = {}, []
    for key, found in spellings.items():
        is_number = _WHOLE.fullmatch(found[0])
        names[key] = theirs.get(key) or (
            key if is_number and not found[0].isdecimal() else nfc(found[0])
        )
        if len(found) > 1 and not is_number:
            listed = ", ".join(f"{label!r} ({counts[label]:,})" for label in found[:5])
            message = (
                f"The labels {listed} differ only in case, spaces or a full stop, and are all "
                f"read as {names[key]!r}. If they are different things, give them different names."
            )
            problems.append(Problem("spelling", message))
    outputs = sorted(set(names.values()))
    if all(map(_WHOLE.fullmatch, outputs)):
        outputs.sort(key=lambda name: int(label_key(name)))
    places = {name: n for n, name in enumerate(outputs)}
    number_of = {label: places[names[key]] for key, found in spellings.items() for label in found}
    return outputs, number_of, problems


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-")))
