"""Image files in folders: plain class folders, Tiny ImageNet and ImageNet-1k, however arranged."""

from collections.abc import Sequence
from pathlib import Path

from input_pipeline.errors import NotADatasetError
from input_pipeline.index import Files, Problem
from input_pipeline.layouts import val_labels
from input_pipeline.layouts.classes import Found, Labelled, is_wnid
from input_pipeline.layouts.label_files import image_key
from input_pipeline.layouts.scan import TRAIN_NAMES, VAL_NAMES, Scanner, first_of

_TRAIN = (*TRAIN_NAMES, "ILSVRC2012_img_train")
_VAL = ("ILSVRC2012_img_val", *VAL_NAMES)


def read_splits(root: Path, scanner: Scanner) -> Found | None:
    """A set with a training folder."""
    folders = scanner.list(root).folders
    train, val = first_of(_TRAIN, folders), first_of(_VAL, folders)
    if train is None:
        return None
    listing = scanner.list(root / train)
    tars = [name for name in listing.others if name.endswith(".tar") and is_wnid(name[:-4])]
    if packed := sorted({name[:-4] for name in tars} - set(listing.folders)):
        raise NotADatasetError(
            f"{root / train} has {len(packed):,} classes that are still archives, such as "
            f"{packed[0]}.tar. Unpack each into a folder of its own:\n"
            '  for f in n*.tar; do mkdir -p "${f%.tar}" && tar -xf "$f" -C "${f%.tar}"; done'
        )
    order, training = listing.folders, _class_folders(root, train, listing.folders, scanner)
    if not training.classes:
        if first_of([*_VAL, "test"], folders) is None and len(folders) > 1:
            return None  # a class of railway trains
        raise NotADatasetError(f"{root / train} has no images in class folders: {train}/<class>/.")

    found = Found("class-folders", root, order, training, None)
    if val:
        found.val = _validation(found, val, scanner)
        if found.val and val.lower() == "test":
            found.notes.append(f"{val} is the only held-out split, so it chooses the best epoch.")
    if listing.images:
        message = f"{len(listing.images):,} images directly in {root / train} are ignored."
        found.problems.append(Problem("no-class", message))
    return found


def read_unsplit(root: Path, scanner: Scanner) -> Found | None:
    """`<class>/<image>` and nothing else."""
    order = scanner.list(root).folders
    if val := first_of(_VAL, order):
        raise NotADatasetError(f"{root} has a {val} folder, but no train folder beside it.")
    images = _class_folders(root, ".", order, scanner)
    if len(set(images.classes)) < 2:
        return None
    found = Found("class-folders", root, order, images, None)
    if first_of(_TRAIN, [root.name]) and first_of(_VAL, scanner.list(root.parent).folders):
        found.notes.append(f"To use the validation split beside it, give --data {root.parent}")
    return found


def _class_folders(root: Path, parent: str, classes: Sequence[str], scanner: Scanner) -> Labelled:
    names: list[str] = []
    labels: list[str] = []
    for name in classes:
        names += scanner.images_under(root, Path(parent, name).as_posix())
        labels += [name] * (len(names) - len(labels))
    return Labelled(Files(root, names), labels)


def _validation(found: Found, val: str, scanner: Scanner) -> Labelled | None:
    """Class folders if there are any, and a label file for whatever lies loose."""
    root, known = found.root, set(found.order)
    listing = scanner.list(root / val)
    wrappers = [name for name in listing.folders if name not in known]
    parents = [val, *(f"{val}/{name}" for name in wrappers)]
    parent = next((p for p in parents if known & set(scanner.list(root / p).folders)), val)
    flat = [f"{val}/{name}" for name in wrappers if name.lower() in ("images", "images_folder")]
    classes = [c for c in scanner.list(root / parent).folders if f"{parent}/{c}" not in flat]
    sorted_away = _class_folders(root, parent, classes, scanner)
    names, labels = list(sorted_away.records.names), list(sorted_away.classes)

    # Some scripts copy the images into class folders, and leave the originals where they were.
    loose = [
        f"{place}/{name}" for place in (val, *flat) for name in scanner.list(root / place).images
    ]
    copied = {image_key(name) for name in names} if loose else set()
    if loose := [name for name in loose if image_key(name) not in copied]:
        if source := val_labels.find_source(root / val, scanner):
            if val.lower() == "test" and source.layout != "tiny-imagenet":
                return None  # ImageNet's label files are for its val, not its test
            found.layout = source.layout
            names += loose
            labels += source.classes_of(loose, found.order)
        elif names:
            message = f"{len(loose):,} validation images in no class are ignored: {root / loose[0]}"
            found.problems.append(Problem("no-class", message))
        elif val.lower() != "test":
            raise val_labels.missing_source(root / val, loose, scanner)
    return Labelled(Files(root, names), labels) if names or val.lower() != "test" else None
