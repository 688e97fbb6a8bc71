"""One reader for each layout on disk. `open_dataset` finds out which one a folder has."""

import os
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.index import Dataset
from input_pipeline.layouts import folders
from input_pipeline.layouts.scan import list_folder

_ARCHIVES = {".zip": "unzip"} | dict.fromkeys(
    (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2"), "tar -xf"
)


def open_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Index the data set at `path`, without changing it or decoding anything."""
    root = Path(path).expanduser().absolute()
    try:
        _require_folder(root)
        dataset = folders.read(root)
        # Unzipping often leaves the set alone inside a folder of the same name.
        if dataset is None and len(inner := list_folder(root).folders) == 1:
            dataset = folders.read(root / inner[0])
        if dataset is None:
            raise DataError(_nothing_found(root))
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or root}: {error.strerror}.") from None
    return dataset


def _require_folder(root: Path) -> None:
    if root.is_dir():
        return
    for candidate in (root, *(Path(f"{root}{ending}") for ending in _ARCHIVES)):
        if candidate.is_file() and (advice := _still_packed(candidate)):
            raise DataError(advice)
    problem = "is a file" if root.exists() else "does not exist"
    raise DataError(f"The data folder {root} {problem}. Give the data set's folder with --data.")


def _still_packed(path: Path) -> str | None:
    for ending, command in _ARCHIVES.items():
        if path.name.lower().endswith(ending):
            return (
                f"{path} is still an archive. Unpack it ({command} {path.name}) "
                "and give the folder with --data."
            )
    return None


def _nothing_found(root: Path) -> str:
    listing = list_folder(root)
    for name in listing.others:
        if advice := _still_packed(root / name):
            return advice
    problem = "has no train folder" if any(listing) else "is empty"
    return (
        f"The data folder {root} {problem}. Expected Tiny ImageNet as unzipped, "
        "or train/<class>/<image> beside val/<class>/<image>."
    )
