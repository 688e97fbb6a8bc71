"""A folder for each class under `train`, and Tiny ImageNet, whose `val` has a label file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.index import Dataset, Files, Split
from input_pipeline.layouts.label_files import labels_for
from input_pipeline.layouts.scan import images_under, list_folder

_TRAIN = ("train", "training")
_VAL = ("val", "valid", "validation", "eval", "evaluation", "test")


def read(root: Path) -> Dataset | None:
    present = {name.lower(): name for name in list_folder(root).folders}
    train, val = (
        next((present[n] for n in names if n in present), None) for names in (_TRAIN, _VAL)
    )
    if train is None:
        return None
    if val is None:
        raise DataError(f"{root} has no val folder. Put held-out images in val/<class>/.")

    by_class = _by_class(root, train)
    classes = tuple(by_class)
    if len(classes) < 2:
        raise DataError(
            f"{root / train} needs a folder of images for each of at least two classes; "
            f"found {len(classes)}."
        )
    flat = f"{val}/images"
    if "images" not in classes and (root / flat).is_dir():
        names = [f"{flat}/{name}" for name in list_folder(root / flat).images]
        labels = labels_for(root / val / "val_annotations.txt", names, classes)
        layout, held_out = "tiny-imagenet", Split(Files(root, names), labels)
    else:
        layout, held_out = "class-folders", _split(root, _by_class(root, val), classes)
    if not len(held_out):
        raise DataError(f"{root / val} has no images in class folders. Expected {val}/<class>/.")
    return Dataset(layout, root, classes, _split(root, by_class, classes), held_out)


def _by_class(root: Path, split: str) -> dict[str, list[str]]:
    found = {c: images_under(root, f"{split}/{c}") for c in list_folder(root / split).folders}
    return {name: images for name, images in found.items() if images}


def _split(root: Path, by_class: dict[str, list[str]], classes: Sequence[str]) -> Split:
    numbers = {name: number for number, name in enumerate(classes)}
    names, labels = [], []
    for name, images in by_class.items():
        if name not in numbers:
            raise DataError(
                f"{root / images[0]} is in the class {name!r}, which has no training images. "
                "Rename or remove that folder."
            )
        names += images
        labels += [numbers[name]] * len(images)
    return Split(Files(root, names), np.array(labels, np.int32))
