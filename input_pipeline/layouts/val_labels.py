"""Where the labels of a flat validation folder come from."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from input_pipeline.errors import DataError
from input_pipeline.layouts.label_files import classes_from_table
from input_pipeline.layouts.scan import Scanner
from input_pipeline.text_tables import read_rows

KAGGLE_LEVELS = ("imagenet_object_localization_patched2019", "ILSVRC", "Data", "CLS-LOC")
_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_VAL_IMAGES = 50_000
_DEVKIT = "ILSVRC2012_devkit_t12"


class LabelSource(NamedTuple):
    layout: str
    path: Path
    """The file or folder that the labels come from."""
    classes_of: Callable[[Sequence[str], Sequence[str]], list[str]]
    """From the images' paths and the training classes, if there are any, to each image's class."""


def find_source(val: Path, scanner: Scanner) -> LabelSource | None:
    def find(*names: str) -> Path | None:
        found = (scanner.find(place, name) for place in _places(val) for name in names)
        return next(filter(None, found), None)

    if table := find("val_annotations.txt"):
        return LabelSource("tiny-imagenet", table, partial(classes_from_table, table))
    if table := find("LOC_val_solution.csv"):
        return LabelSource("imagenet-kaggle", table, partial(classes_from_table, table))
    folders = ("", "data/", f"{_DEVKIT}/data/", f"{_DEVKIT}/{_DEVKIT}/data/", "devkit/data/")
    if truth := find(*(folder + _GROUND_TRUTH for folder in folders)):
        return LabelSource("imagenet-devkit", truth, lambda images, _: _from_devkit(truth, images))
    if boxes := find("Annotations/CLS-LOC/val", "ILSVRC/Annotations/CLS-LOC/val"):
        return LabelSource("imagenet-kaggle", boxes, lambda images, _: _from_xml(boxes, images))
    return None


def missing_source(val: Path, images: Sequence[str], scanner: Scanner) -> DataError:
    wanted = f"{val / 'val_annotations.txt'}, with an image's name and its class on each line"
    if Path(images[0]).name.lower().startswith("ilsvrc"):
        wanted = (
            f"Kaggle's LOC_val_solution.csv, or the unpacked {_DEVKIT} folder with its "
            f"data/{_GROUND_TRUTH} and data/meta.mat, in {val.parent}"
        )
        if archive := scanner.find(val.parent, f"{_DEVKIT}.tar.gz"):
            wanted += f" (unpack it there: tar -xf {archive.name})"
    return DataError(
        f"The {len(images):,} images under {val} are not in class folders, and the file that "
        f"labels them is missing. Wanted: {wanted}."
    )


def _places(val: Path) -> Iterator[Path]:
    """The folder, its parent, and the levels above them that belong to Kaggle's tree."""
    yield val
    for start in dict.fromkeys((val.parent, val.parent.resolve(), val.resolve().parent)):
        yield (place := start)
        while place.name in KAGGLE_LEVELS:
            yield (place := place.parent)


def _from_devkit(truth: Path, images: Sequence[str]) -> list[str]:
    """Line n holds the id of image n. The ids have an order of their own, so go by way of wnids."""
    wnids, classes = _devkit_wnids(truth.parent), list[str]()
    for line, fields in _filled_cells(truth):
        if not classes and not fields[0].isdecimal():
            continue  # a header
        if len(fields) > 1 or not fields[0].isdecimal() or int(fields[0]) not in wnids:
            raise DataError(
                f"{truth}, line {line}: {' '.join(fields)!r} is not one id of the devkit's "
                "classes. Restore the file from the devkit."
            )
        classes.append(wnids[int(fields[0])])

    def class_of(image: str) -> str:
        number = re.fullmatch(r"ilsvrc2012_val_(\d+)", Path(image).stem.lower())
        if not number or not 1 <= int(number[1]) <= len(classes):
            raise DataError(f"{truth} has {len(classes):,} labels, and none is for {image}.")
        return classes[int(number[1]) - 1]

    found = [class_of(image) for image in images]
    if len(classes) not in (_VAL_IMAGES, len(images)):  # one line too many shifts all after it
        raise DataError(
            f"{truth} has {len(classes):,} labels for {len(images):,} images, where the devkit's "
            f"has {_VAL_IMAGES:,}. Restore it from the devkit."
        )
    return found


def _devkit_wnids(folder: Path) -> dict[int, str]:
    meta, table = folder / "meta.mat", folder / "map_clsloc.txt"
    if not meta.exists() and table.exists():
        rows = (fields for _, fields in _filled_cells(table))
        return {int(f[1]): f[0].lower() for f in rows if f[1:] and f[1].isdecimal()}
    if not meta.exists():
        raise DataError(f"{meta} is missing, and the ids beside it mean nothing without it.")
    from scipy.io import loadmat  # a third of a second, for one layout

    try:
        synsets = loadmat(meta, squeeze_me=True)["synsets"]
        return {int(s["ILSVRC2012_ID"]): str(s["WNID"]) for s in synsets if not s["num_children"]}
    except Exception as error:  # SciPy's parser raises whatever it runs into
        raise DataError(f"{meta} is damaged ({error}). Restore it from the devkit.") from None


def _filled_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    found = read_rows(path)
    for line, row in zip(found.lines, found.rows, strict=True):
        yield line, [cell.strip("'") for cell in row if cell]


def _from_xml(folder: Path, images: Sequence[str]) -> list[str]:
    owners: dict[Path, str] = {}
    for image in images:
        path = folder / f"{Path(image).stem}.xml"
        if owners.setdefault(path, image) != image:
            raise DataError(f"{path} could be for {owners[path]} or for {image}. Remove one image.")
    return [_xml_class(path) for path in owners]


def _xml_class(path: Path) -> str:
    try:
        wnid = ElementTree.parse(path).findtext("object/name", "").strip()
    except (OSError, ElementTree.ParseError):
        wnid = ""
    if not wnid:
        raise DataError(f"{path} is missing or names no class. Add Kaggle's LOC_val_solution.csv.")
    return wnid
