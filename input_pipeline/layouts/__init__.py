"""One reader for each layout on disk. `find_images` finds out which one a folder has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import Dataset, LabelColumns
from input_pipeline.index_cache import IndexCache
from input_pipeline.layouts import detect, label_table, packed, refusals
from input_pipeline.layouts.classes import Found, assemble
from input_pipeline.layouts.identical import with_identical_joined
from input_pipeline.layouts.label_table.images import NoImagesError
from input_pipeline.layouts.scan import Scanner
from input_pipeline.layouts.splits import ALL, Splits, parse, split_of
from input_pipeline.layouts.unused import account_for_files
from input_pipeline.table_files import ENDINGS

_Path = str | os.PathLike[str]


def open_dataset(
    path: _Path,
    *,
    holdout: float = 0.1,
    splits: str | None = None,
    cache_folder: Path | None = None,
    columns: LabelColumns = LabelColumns(),
) -> Dataset:
    """Index the data set at `path` for training, without changing it or decoding anything."""
    found = find_images(path, splits, cache_folder, columns)
    if len(found.splits) == 1:
        found = with_identical_joined(found, cache_folder)
    return assemble(found, holdout).require_sound()


def find_images(
    path: _Path,
    splits: str | None = None,
    cache_folder: Path | None = None,
    columns: LabelColumns = LabelColumns(),
) -> Found:
    """The images and their labels, with none held out. One class, or one split, is enough.

    `path` is a folder or a label table. Folders that are classes win over a table beside them,
    unless `columns` names a target.
    """
    said = None if splits is None else parse(splits)
    with _scanning(path, cache_folder) as (top, scanner):
        found = _read(top, said, columns, scanner)
        if found.layout == label_table.LAYOUT:
            return account_for_files(found, found.root, scanner, "images without a labelled row")
        why = "that data.splits puts in no class" if said else "outside any class folder"
        return account_for_files(found, top, scanner, f"images {why}")


def _read(top: Path, said: Splits | None, columns: LabelColumns, scanner: Scanner) -> Found:
    if not top.is_dir():
        return label_table.read(top, said, columns, scanner)
    is_packed = detect.is_packed(top, scanner)
    if not is_packed and (columns.target or columns.task not in ("auto", "classes")):
        try:
            return label_table.read(top, said, columns, scanner)
        except NoImagesError as error:
            if error.is_about_images or not columns.outputs:  # a model may be scored on folders
                raise
    try:
        found = detect.read_as(top, said, scanner) if said else detect.read(top, scanner)
    except DataError as refusal:
        try:
            found = label_table.read(top, said, columns, scanner)
        except NoImagesError as error:
            raise (error if error.is_about_images else refusal) from None
        trains = {"train", ALL} & set(found.splits)
        if not (trains or columns.outputs) and "train" in map(split_of, scanner.list(top).folders):
            raise  # a table for the validation split alone does not mend the folders
        return found
    if is_packed:
        return packed.as_asked(found, columns)
    if found.layout == "class-folders" and (len(found.order) == 1 or (said and columns.group)):
        try:
            return label_table.read(top, said, columns, scanner)
        except NoImagesError as error:
            found.hint = str(error) if error.is_about_images else found.hint
    if columns.group:
        with contextlib.suppress(*[NotADatasetError] if columns.outputs else []):
            return label_table.with_groups(found, top, columns, scanner)
    if not said and found.layout == "class-folders" and ALL in found.splits:
        refusals.require_no_other_labels(found, scanner)
    return found


def other_readings(path: _Path, cache_folder: Path | None = None) -> Iterator[Found]:
    """Every way in which a run may have begun on this folder, for one that is to keep its way."""
    for by_content in (True, False) if os.path.isdir(os.path.expanduser(path)) else ():
        with _scanning(path, cache_folder, by_content=by_content) as (top, scanner):
            for splits in (None, *detect.possible_splits(top, scanner)):
                with contextlib.suppress(DataError):
                    found = (
                        detect.read_as(top, splits, scanner)
                        if splits
                        else detect.read(top, scanner)
                    )
                    yield account_for_files(
                        found, top, scanner, "images that this run began without"
                    )


@contextlib.contextmanager
def _scanning(
    path: _Path, cache_folder: Path | None, *, by_content: bool = True
) -> Iterator[tuple[Path, Scanner]]:
    top = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        if not top.is_dir() and not (top.is_file() and top.suffix.lower() in (*ENDINGS, ".txt")):
            raise refusals.no_folder(top)
        scanner = Scanner(IndexCache(top, cache_folder), by_content=by_content)
        try:
            yield top, scanner
        finally:
            scanner.cache.save()
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or top}: {error.strerror}.") from None
