"""Which of a folder's tables hold its labels, and in which of their columns."""

import contextlib
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import LabelColumns
from input_pipeline.layouts.classes import some
from input_pipeline.layouts.label_table.images import ImageColumn, NoImagesError, image_column
from input_pipeline.layouts.label_table.labels import are_flags
from input_pipeline.layouts.label_table.sheet import LABEL_WORDS, Sheet
from input_pipeline.layouts.scan import Scanner, inside
from input_pipeline.layouts.splits import (
    Splits,
    by_split,
    is_plain_split,
    is_unlabelled,
    select,
    split_of,
    words,
)
from input_pipeline.table_files import ENDINGS, read_table_file

ROBOFLOW = "_classes.csv"
_USUAL = {"label", "labels", "metadata", "classes", "truth", "groundtruth", "annotations"}
_MOST_TABLES = 20
"""More names than this in one place are files of single images, such as their boxes."""
_NO_LABEL = re.compile(r"(unnamed|index|row|no|nr|(.+ )?id)?")


class Table(NamedTuple):
    sheet: Sheet
    images: ImageColumn
    split: str | None
    """What its name or its folder says."""


def open_table(
    path: Path, top: Path, split: str | None, wanted: LabelColumns, scanner: Scanner
) -> Table:
    sheet = Sheet(path, wanted)
    if not len(sheet):
        raise NoImagesError(f"{path} has no rows.")
    named = sheet.named(wanted.target) if wanted.target else []
    sheet.taken = {place for place in map(sheet.find, named) if place is not None}
    return Table(sheet, image_column(sheet, top, scanner, split), split)


def tables_in(
    top: Path, said: Splits | None, wanted: LabelColumns, scanner: Scanner
) -> list[Table]:
    """Those nearest to `top` that name images, with the training split's first."""
    names = [
        inside(folder, name)
        for folder, listing in scanner.walk(top)
        for name in listing.others
        if name.lower().endswith(ENDINGS) and not name.startswith(("~$", "LOC_"))
    ]
    if names_tables(said):
        assert said
        chosen = sorted(select(said, names, top).items(), key=lambda item: item[0] != "train")
        return [open_table(top / n, top, s, wanted, scanner) for s, own in chosen for n in own]
    by_depth, faults = defaultdict(list), list[DataError]()
    for name in names:
        if not is_unlabelled(Path(name).stem):
            by_depth[name.count("/")].append(name)
    for _, level in sorted(by_depth.items()):
        are_few = len({Path(name).name for name in level}) <= _MOST_TABLES
        if are_few and (tables := _of_one_level(top, level, wanted, scanner, faults)):
            return tables
    for fault in faults:
        if fault.is_about_images if isinstance(fault, NoImagesError) else wanted.target:
            raise fault
    cause = f" {faults[0]}" if faults else ""
    raise NoImagesError(f"{top} holds no table of labels in {', '.join(ENDINGS)}.{cause}")


def names_tables(said: Splits | None) -> bool:
    """Whether `data.splits` names files, and not the values of a column."""
    return said is not None and all(
        name.lower().endswith(ENDINGS) for n in said.values() for name in n
    )


def _of_one_level(
    top: Path, names: list[str], wanted: LabelColumns, scanner: Scanner, faults: list[DataError]
) -> list[Table]:
    worded = by_split({name: split for name in names if (split := _split_of(name))})
    split_by_name = {name: split for split, group in worded.items() for name in group}
    rivals: dict[str | None, list[Table]] = defaultdict(list)
    missed = []
    for name in names:
        split = split_by_name.get(name)
        try:
            table = open_table(top / name, top, split, wanted, scanner)
            for column in table.sheet.named(wanted.target) if wanted.target else ():
                table.sheet.place(column)
            rivals[split].append(table)
        except NotADatasetError as error:
            faults.append(error)
            missed += [error] if split == "val" else []
        except DataError as error:
            if split or _rank(top / name):
                raise
            faults.append(error)
    if missed and rivals and "val" not in rivals:
        raise missed[0]
    order = ("train" if "train" in rivals else None, "val", "test")
    return [table for split in order if split in rivals for table in _one_kind(top, rivals[split])]


def _split_of(name: str) -> str | None:
    """By the file's name, or else by the nearest folder's. `train_test_split.csv` has none."""
    for part in reversed(Path(name).with_suffix("").parts):
        if found := set(filter(None, map(split_of, words(part)))):
            return found.pop() if len(found) == 1 else None
    return None


def _rank(path: Path) -> int:
    said = set(words(path.stem))
    return 2 * bool(is_plain_split(path.stem) or said & _USUAL - {"metadata"}) or bool(
        said & _USUAL
    )


def _one_kind(top: Path, tables: list[Table]) -> list[Table]:
    """Tables of one name, in several folders, are parts of one."""
    best = max(_rank(table.sheet.path) for table in tables)
    tables = [table for table in tables if _rank(table.sheet.path) == best]
    if len({table.sheet.path.name for table in tables}) > 1:
        names = some([str(table.sheet.path.relative_to(top)) for table in tables])
        raise NotADatasetError(
            f"{top} has several tables that could hold the labels: {names}. Give one as the data, "
            "or name them as in --set data.splits=train=A.csv,val=B.csv."
        )
    return tables


def target_columns(tables: list[Table], wanted: LabelColumns, scanner: Scanner) -> list[str]:
    """Those that the user names, or else the ones that can only be labels."""
    sheet = tables[0].sheet
    if wanted.target:
        return [sheet.header[sheet.place(name)] for name in sheet.named(wanted.target)]
    if sheet.path.name == ROBOFLOW:  # a split has no column for a class that it lacks
        sheets = [table.sheet for table in tables]
        names = list(dict.fromkeys(name for sheet in sheets for name in _free(sheet)))
        for sheet in sheets:
            sheet.add_zeros([name for name in names if name not in sheet.header])
        return names
    if wanted.outputs and all(
        sheet.find(name) not in (None, *sheet.taken) for name in wanted.outputs
    ):
        return list(wanted.outputs)
    free = _free(sheet)
    if submitted := [name for name in _submission(sheet.path.parent, scanner) if name in free]:
        return submitted
    usual = [name for name in free if set(words(name)) - {"id", "name"} in _ALONE]
    free = [
        name for name in free if not _NO_LABEL.fullmatch(" ".join(words(name))) or name.isdecimal()
    ]
    if len(usual) == 1:
        return usual
    if len(free) == 1 or (free and all(are_flags(sheet.sample(sheet.place(n))) for n in free)):
        return free
    listed = ", ".join(name[:40] for name in sheet.header[:30] if name)
    raise NotADatasetError(
        f"Name the column of {sheet.path} that holds the labels, with --target. Its columns are: "
        f"{listed}."
    )


_ALONE = [{word} for word in LABEL_WORDS]


def _free(sheet: Sheet) -> list[str]:
    return [name for n, name in enumerate(sheet.header) if name and n not in sheet.taken]


def _submission(folder: Path, scanner: Scanner) -> list[str]:
    """Kaggle's sample has the columns that are to be predicted, after that of the images."""
    if path := scanner.find(folder, "sample_submission.csv"):
        with contextlib.suppress(DataError):
            return read_table_file(path).header[1:]
    return []
