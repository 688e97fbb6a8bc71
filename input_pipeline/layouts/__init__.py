"""One reader for each layout on disk. `find_images` finds out which one a folder has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.index import Dataset
from input_pipeline.index_cache import IndexCache
from input_pipeline.layouts import detect, refusals
from input_pipeline.layouts.classes import Found, LabelColumns, assemble
from input_pipeline.layouts.scan import Scanner
from input_pipeline.layouts.splits import parse
from input_pipeline.layouts.unused import account_for_files

_Path = str | os.PathLike[str]


def open_dataset(
    path: _Path,
    *,
    holdout: float = 0.1,
    splits: str | None = None,
    cache_folder: Path | None = None,
) -> Dataset:
    """Index the data set at `path` for training, without changing it or decoding anything."""
    return assemble(find_images(path, splits, cache_folder), holdout).require_sound()


def find_images(
    path: _Path,
    splits: str | None = None,
    cache_folder: Path | None = None,
    columns: LabelColumns = LabelColumns(),
) -> Found:
    """The images by class name, with none held out. One class, or one split, is enough."""
    with _scanning(path, cache_folder) as (top, scanner):
        if splits is None:
            found = detect.read(top, scanner)
            return account_for_files(found, top, scanner, "images outside any class folder")
        found = detect.read_as(top, parse(splits), scanner)
        return account_for_files(found, top, scanner, "images that data.splits puts in no class")


def other_readings(path: _Path, cache_folder: Path | None = None) -> Iterator[Found]:
    """Every way in which a run may have begun on this folder, for one that is to keep its way."""
    for by_content in (True, False):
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
        if not top.is_dir():
            raise refusals.no_folder(top)
        scanner = Scanner(IndexCache(top, cache_folder), by_content=by_content)
        try:
            yield top, scanner
        finally:
            scanner.cache.save()
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or top}: {error.strerror}.") from None
