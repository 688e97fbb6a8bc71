"""Why a folder is no data set, in words that say what to do about it."""

import os
from collections import defaultdict
from pathlib import Path

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.layouts.classes import Found
from input_pipeline.layouts.file_types import CONVERT, UNREAD_FORMATS
from input_pipeline.layouts.image_names import ImageNames
from input_pipeline.layouts.scan import Scanner
from input_pipeline.layouts.splits import ALL, NONE, ambiguous, words
from input_pipeline.table_files import ENDINGS
from input_pipeline.text_tables import read_text_table

_ARCHIVES = {".zip": "unzip"} | dict.fromkeys(
    (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2"), "tar -xf"
)
_LABEL_COLUMNS = {"label", "class", "category", "target", "diagnosis", "dx"}
_ROWS_COMPARED = 1000
_LARGEST_TABLE = 2**25


def no_folder(path: Path) -> NotADatasetError:
    for candidate in (path, *(Path(f"{path}{ending}") for ending in _ARCHIVES)):
        if candidate.is_file() and _is_archive(candidate.name):
            return still_packed(candidate)
    if path.is_symlink() and not path.exists():
        return NotADatasetError(f"{path} is a broken link. Mount its target.")
    problem = "is a file" if path.exists() else "does not exist"
    return NotADatasetError(
        f"The data folder {path} {problem}. Give the data set's folder, or a table of labels in "
        f"{', '.join(ENDINGS)}."
    )


def still_packed(path: Path) -> NotADatasetError:
    command = next(how for ending, how in _ARCHIVES.items() if path.name.lower().endswith(ending))
    return NotADatasetError(
        f"{path} is still an archive. Unpack it ({command} {path.name}) and give the folder. "
        "WebDataset shards are read from their folder, if they are uncompressed and hold a .cls "
        "for each image."
    )


def nothing_found(top: Path, scanner: Scanner) -> NotADatasetError:
    listing = scanner.list(top)
    for name in filter(_is_archive, listing.others):
        return still_packed(top / name)
    problem = "is in no known layout" if listing.joined else "is empty"
    return NotADatasetError(
        f"The data folder {top} {problem}. "
        + (
            unread_hint(top, scanner)
            or "Expected a folder of images for each of at least two classes, alone or under "
            "train and val; a table of labels; or ImageNet, Tiny ImageNet, parquet or WebDataset."
        )
    )


def no_classes(root: Path, split: str, scanner: Scanner) -> NotADatasetError:
    hint = unread_hint(root / split, scanner)
    return NotADatasetError(
        f"{root / split} has no images in class folders: {split}/<class>/. "
        + (hint or f"If {split} is itself a class, give --set data.splits=none.")
    )


def require_no_other_labels(found: Found, scanner: Scanner) -> None:
    """Raise if a table beside the folders gives the images of one folder several labels."""
    for path in (found.root / name for name in scanner.list(found.root).others):
        is_small = path.is_file() and path.stat().st_size <= _LARGEST_TABLE
        if is_small and path.suffix.lower() in (".csv", ".tsv") and _contradicts(path, found):
            raise ambiguous(
                f"The labels in {path} are not the folders that the images lie in. To use "
                "the table, name its column with --target.",
                [("the folders are the classes after all", NONE)],
            )


def _contradicts(path: Path, found: Found) -> bool:
    try:
        table = read_text_table(path)
    except DataError:
        return False  # it is no table of labels
    columns = [n for n, name in enumerate(table.header) if _LABEL_COLUMNS & set(words(name))]
    if not columns:
        return False
    images = found.splits[ALL]
    names, labels = ImageNames(images.records.names), defaultdict(set)
    for row in table.rows[:: len(table.rows) // _ROWS_COMPARED + 1]:
        cells = (cell for cell in row if not cell.isdecimal())
        for (image,) in (fits for fits in map(names.find, cells) if len(fits) == 1):
            for column in columns:
                labels[column, images.classes[image]].add(row[column])
    mixed = {column for (column, _), given in labels.items() if len(given) > 1}
    return len(mixed) == len(columns)


def unread_hint(folder: Path, scanner: Scanner) -> str:
    for place, listing in scanner.walk(folder):
        for kind in filter(listing.count, UNREAD_FORMATS):
            example = os.path.normpath(folder / place / listing.names(kind)[0])
            return f"It has {kind} files, which are not read, such as {example}. {CONVERT}"
    return ""


def _is_archive(name: str) -> bool:
    return name.lower().endswith(tuple(_ARCHIVES))
