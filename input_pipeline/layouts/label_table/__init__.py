"""Images anywhere, with their labels in a table, or in a table for each split."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import Files, LabelColumns, Problem
from input_pipeline.layouts.classes import Found, Labelled, some
from input_pipeline.layouts.label_table.images import image_of_each_row
from input_pipeline.layouts.label_table.labels import Labels, Rows, label_key, read_labels
from input_pipeline.layouts.label_table.sheet import is_missing
from input_pipeline.layouts.label_table.tables import (
    Table,
    names_tables,
    open_table,
    tables_in,
    target_columns,
)
from input_pipeline.layouts.scan import Scanner
from input_pipeline.layouts.splits import (
    ALL,
    NONE,
    SPLITS,
    Splits,
    by_split,
    is_called_a_split,
    is_plain_split,
    split_of,
)

LAYOUT = "label-table"
_TASKS = {
    "classes": "one class for each image",
    "multilabel": "several labels for each image",
    "regression": "amounts, for a regression",
}


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Python would search a million rows for cycles again and again, which doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
def read(path: Path, said: Splits | None, wanted: LabelColumns, scanner: Scanner) -> Found:
    """`path` is a table, or a folder that holds some."""
    tables = _open(path, said, wanted, scanner)
    names = target_columns(tables, wanted, scanner)
    tables = [table for table in tables if _keep_labelled_rows(table, names, tables[0])]
    rows = _rows(tables)
    labels, paths = read_labels(rows, names, wanted), rows.paths
    if wanted.outputs and wanted.group and None in (s.find(wanted.group) for s in rows.sheets):
        wanted = wanted._replace(group=None)  # another lab's table is scored without
    shared = os.path.commonpath({one.rpartition("/")[0] or "/" for one in paths})
    images = [one[len(shared) :].lstrip("/") for one in paths]
    splits = [split for sheet in rows.sheets for split in sheet.splits]
    if said is None and set(splits) == {ALL}:
        splits = _splits_by_folder(images) or splits
    groups = _groups(rows, wanted.group) if wanted.group else None
    order = _one_row_each(rows, images, splits, labels, groups, wanted)

    found = Found(LAYOUT, _root(path, Path(shared), images), labels.outputs, task=labels.task)
    found.sources, found.problems = [sheet.path for sheet in rows.sheets], labels.problems
    found.columns = LabelColumns(",".join(names), labels.task, wanted.group)
    columns = f"column{'s' if names[1:] else ''} {some(names)}"
    found.notes.append(
        f"The labels are in {columns} of {found.sources[0]}: {_TASKS[labels.task]}. "
        f"{labels.why if wanted.task == 'auto' else ''}".strip()
    )
    found.hint = f"Check --target: it is {columns}."
    # Every image is a group of its own at the least, which makes its folds keep the balance.
    numbers = np.zeros(len(images), np.int64) if groups is None else groups
    if groups is None:
        numbers[order] = np.arange(len(order))
    for split in filter(set(splits).__contains__, (*SPLITS, ALL)):
        own = order[np.array(splits, object)[order] == split]
        values, records = labels.values[own], Files(Path(shared), [images[n] for n in own.tolist()])
        if labels.task == "classes":
            classes = [labels.outputs[n] for n in values.tolist()]
            found.splits[split] = Labelled(records, classes, groups=numbers[own])
        else:
            found.splits[split] = Labelled(records, (), values=values, groups=numbers[own])
    if not path.is_dir():
        found.called = split_of(path.stem) or _folders_split(path)
        _name_the_split_beside(found, path, scanner)
    if wanted.group:
        _require_groups_whole(found, rows, wanted.group, splits, numbers)
    return found


@_without_collection()
def with_groups(found: Found, top: Path, wanted: LabelColumns, scanner: Scanner) -> Found:
    """For class folders beside a table that says whose each image is."""
    assert wanted.group
    tables = _open(top, NONE, wanted._replace(target=wanted.group), scanner)
    rows = _rows(tables)
    paths = rows.paths
    groups, splits, row_of = _groups(rows, wanted.group), [""] * len(paths), dict[str, int]()
    for row, path in enumerate(paths):
        if groups[first := row_of.setdefault(path, row)] != groups[row]:
            raise _disagreement(rows, first, row, path, f"two values of {wanted.group}")
    for name, split in found.splits.items():
        own = [f"{split.records.root}/{image}" for image in split.records.names]
        if missing := [path for path in own if path not in row_of]:
            raise DataError(
                f"{rows.sheets[0].path} has no row for {len(missing):,} of the images, such as "
                f"{missing[0]}. data.group needs one for each."
            )
        found.splits[name] = split._replace(groups=groups[[row_of[path] for path in own]])
        for path in own:
            splits[row_of[path]] = name
    found.sources += [sheet.path for sheet in rows.sheets]
    found.columns = LabelColumns(group=wanted.group)
    _require_groups_whole(found, rows, wanted.group, splits, groups)
    return found


def _open(path: Path, said: Splits | None, wanted: LabelColumns, scanner: Scanner) -> list[Table]:
    """With each row's split, and without the rows that `data.splits` leaves out."""
    if path.is_dir():
        tables = tables_in(path, said, wanted, scanner)
    else:
        is_train = split_of(path.stem) == "train" and is_called_a_split(path.stem)
        table = open_table(path, path.parent, "train" if is_train else None, wanted, scanner)
        tables = [table._replace(split=None)]
    by_column = None if said == NONE or (path.is_dir() and names_tables(said)) else said
    for sheet, _, split in tables:
        column, others = None, set(sheet.taken)
        if wanted.group and (group := sheet.find(wanted.group)) is not None:
            sheet.taken.add(group)
        if said is None or by_column:
            column = sheet.split_column(by_column, sheet.taken)
            if by_column and column is None:  # the groups themselves, as when one site validates
                column = sheet.split_column(by_column, others)
        elif said == NONE:
            with contextlib.suppress(DataError):
                sheet.split_column(None, sheet.taken)  # which is then no candidate for the labels
        if by_column and column is None:
            raise NotADatasetError(
                f"data.splits cannot apply: no column of {sheet.path} has the values that it names."
            )
        whole = ALL if said == NONE else split or ("train" if tables[-1].split else ALL)
        sheet.splits = column or [whole] * len(sheet)
        if by_column:
            sheet.keep(list(map(bool, sheet.splits)))
    return tables


def _rows(tables: list[Table]) -> Rows:
    paths = [path for sheet, images, _ in tables for path in image_of_each_row(sheet, images)]
    return Rows([table.sheet for table in tables], paths)


def _keep_labelled_rows(table: Table, names: list[str], first: Table) -> bool:
    """A test split may have no labels at all. Whether any row is left."""
    sheet = table.sheet
    if table is not first and table.split == "test" and None in map(sheet.find, names):
        return False
    places = list(map(sheet.place, names))
    is_test = [split == "test" or table.split == "test" for split in sheet.splits]
    tests = (row for row, wanted in zip(sheet.table.rows, is_test, strict=True) if wanted)
    if all(is_missing(row[n]) for row in tests for n in places) and any(is_test):
        if table is first and all(is_test):
            raise NotADatasetError(f"{sheet.path} has no labels in {some(names)}.")
        sheet.keep([not one for one in is_test])
    return bool(len(sheet))


def _splits_by_folder(images: list[str]) -> list[str] | None:
    tops = [image.partition("/")[0] for image in images]
    if not all(is_plain_split(top) for top in set(tops)):
        return None
    named = by_split({top: str(split_of(top)) for top in set(tops)})
    split_of_top = {top: split for split, own in named.items() for top in own}
    return [split_of_top[top] for top in tops] if "train" in named and len(named) > 1 else None


def _groups(rows: Rows, name: str) -> np.ndarray:
    cells = rows.filled(name)
    keys = {cell: label_key(cell) for cell in set(cells)}
    numbers = {key: n for n, key in enumerate(sorted(set(keys.values())))}
    return np.array([numbers[keys[cell]] for cell in cells], np.int64)


def _one_row_each(
    rows: Rows,
    images: list[str],
    splits: list[str],
    labels: Labels,
    groups: np.ndarray | None,
    wanted: LabelColumns,
) -> np.ndarray:
    """The first row of each image, by name: sorting the table again must not change a run."""
    firsts: dict[str, int] = {}
    values = labels.values
    for row, image in enumerate(images):
        if (first := firsts.setdefault(image, row)) == row:
            continue
        if splits[first] != splits[row]:
            raise _disagreement(rows, first, row, image, f"both {splits[first]} and {splits[row]}")
        if groups is not None and groups[first] != groups[row]:
            raise _disagreement(rows, first, row, image, f"two values of {wanted.group}")
        if wanted.task == "multilabel":
            values[first] = np.maximum(values[first], values[row])
        elif not np.array_equal(values[first], values[row]):
            what, remedy = "two different labels", ""
            if labels.task == "classes":
                what = f"the labels {some([labels.outputs[values[n]] for n in (first, row)])}"
            if labels.task != "regression":
                remedy = " If it has both, give --set data.task=multilabel."
            raise DataError(f"{_disagreement(rows, first, row, image, what)}{remedy}")
    return np.array([firsts[image] for image in sorted(firsts)], np.int64)


def _disagreement(rows: Rows, first: int, row: int, image: str, what: str) -> DataError:
    return DataError(
        f"{rows.where(row)}, and {rows.where(first)}, give {image} {what}. Remove one of the rows."
    )


def _require_groups_whole(
    found: Found, rows: Rows, name: str, splits: list[str], groups: np.ndarray
) -> None:
    if len(found.splits) < 2:
        return
    firsts, parted = dict[int, int](), dict[int, tuple[int, int]]()
    for row, group in enumerate(groups.tolist()):
        if splits[row] and splits[first := firsts.setdefault(group, row)] != splits[row]:
            parted.setdefault(group, (first, row))
    if parted:
        first, row = next(iter(parted.values()))
        message = (
            f"The given splits part {len(parted):,} of the {len(firsts):,} values of {name}: "
            f"{rows.column(name)[row]!r} is in {splits[first]} ({rows.where(first)}) and in "
            f"{splits[row]} ({rows.where(row)}). Correct the splits, or leave data.group out to "
            "keep them as they are."
        )
        if found.layout == LAYOUT:
            message += " --set data.splits=none pools all rows, and splits them by group."
        found.problems.append(Problem("group-in-two-splits", message, fatal=True))


def _root(path: Path, shared: Path, images: list[str]) -> Path:
    """The folder that is never written to. A table's own is often where its user works."""
    if path.is_dir():
        return path
    is_close = not path.is_relative_to(shared) and max(name.count("/") for name in images) <= 2
    return shared if is_close or shared.is_relative_to(path.parent) else path.parent


def _folders_split(path: Path) -> str | None:
    return split_of(path.parent.name) if is_plain_split(path.parent.name) else None


def _name_the_split_beside(found: Found, path: Path, scanner: Scanner) -> None:
    if found.called == "train" and ALL in found.splits:
        folder = path.parent if split_of(path.stem) else path.parent.parent
        with contextlib.suppress(OSError):
            beside = scanner.list(folder).others + scanner.list(folder).folders
            if any(split_of(name) == "val" for name in beside):
                found.notes.append(f"To use the split beside it, give --data {folder}")
