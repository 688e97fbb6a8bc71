"""Image files in folders: plain class folders, Tiny ImageNet and ImageNet-1k, however arranged."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import Files, Problem
from input_pipeline.layouts import val_labels
from input_pipeline.layouts.arrangement import image_folders, unwrapped
from input_pipeline.layouts.classes import NO_LABELS, Found, Labelled, is_wnid
from input_pipeline.layouts.scan import Scanner, inside, require_whole
from input_pipeline.layouts.splits import ALL, Splits, by_split, nfc, split_of


def read(root: Path, splits: Splits, scanner: Scanner) -> Found:
    """Each of a split's folders holds a folder for each class, or has a label file."""
    found = Found("class-folders", root)
    for split in {"train", ALL} & set(splits):
        parents = [unwrapped(root, name, scanner) for name in splits[split]]
        for parent in parents:
            _require_unpacked(root / parent, scanner)
            require_whole(root, parent, scanner.list(root / parent))
            found.problems += _loose_images(root / parent, scanner)
        folders = [inside(p, name) for p in parents for name in scanner.list(root / p).folders]
        found.order = sorted({Path(folder).name for folder in folders})
        found.splits[split] = _images(root, {f: Path(f).name for f in folders}, scanner)
        if not found.splits[split].classes:
            return found
    for split in ("val", "test"):
        try:
            parts = [_held_out(found, split, name, scanner) for name in splits.get(split, ())]
        except (DataError, OSError) as error:
            if split == "val" or "val" not in splits:
                raise
            found.reasons |= dict.fromkeys(splits[split], f"a faulty test split: {error}")
            continue
        class_of = {name: label for part in parts for name, label in part.items()}
        if class_of or (parts and split == "val"):
            found.splits[split] = Labelled(Files(root, list(class_of)), list(class_of.values()))
    return found


def read_class_first(root: Path, scanner: Scanner) -> Found:
    """`<class>/<split>/<image>`."""
    found = Found("class-folders", root, scanner.list(root).folders)
    inner = {name: image_folders(root, name, scanner) for name in found.order}
    for name in (".", *found.order):
        require_whole(root, name, scanner.list(root / name))
    every = sorted({name for names in inner.values() for name in names})
    for split, names in by_split({name: str(split_of(name)) for name in every}).items():
        folders = {f"{c}/{name}": c for c in inner for name in inner[c] if name in names}
        found.splits[split] = _images(root, folders, scanner)
    loose = {f"{c}/{name}": c for c in found.order for name in scanner.list(root / c).images}
    if loose and "train" not in found.splits:  # each class has set some aside, in a folder
        found.splits["train"] = Labelled(Files(root, list(loose)), list(loose.values()))
    for name in found.order:
        found.reasons[name] = "outside its class's split folders"
    return found


def _images(root: Path, class_of: dict[str, str], scanner: Scanner) -> Labelled:
    names: list[str] = []
    labels: list[str] = []
    for folder, label in class_of.items():
        names += scanner.images_under(root, folder)
        labels += [label] * (len(names) - len(labels))
    return Labelled(Files(root, names), labels)


def _held_out(found: Found, split: str, top: str, scanner: Scanner) -> dict[str, str]:
    """Each image's class: its folder, or else what a label file says.

    Some scripts copy the images into class folders and leave the originals, so a name counts once.
    """
    root, known = found.root, set(map(nfc, found.order))
    top = top if nfc(Path(top).name) in known else unwrapped(root, top, scanner)
    wrappers = [
        inside(top, name)
        for name in scanner.list(root / top).folders
        if nfc(name) not in known
        and (
            name.lower() in ("images", "images_folder", Path(top).name.lower())
            or known & set(map(nfc, scanner.list(root / top / name).folders))
        )
    ]
    places, class_of = (top, *wrappers), dict[str, str]()
    for place in places:
        require_whole(root, place, listing := scanner.list(root / place))
        folders = {inside(place, name): name for name in listing.folders}
        images = _images(root, {f: c for f, c in folders.items() if f not in wrappers}, scanner)
        taken = {(_file_name(name), nfc(label)) for name, label in class_of.items()}
        for name, label in zip(images.records.names, images.classes, strict=True):
            if taken and (_file_name(name), nfc(label)) in taken:
                found.reasons[name.rpartition("/")[0]] = _COPIES
            else:
                class_of[name] = label
    labels = set(map(nfc, set(class_of.values())))
    if split == "test" and known and len(labels) == 1 and not labels & known:
        class_of.clear()  # such as test/unknown/

    by_name = {nfc(n): inside(p, n) for p in places for n in scanner.list(root / p).images}
    copied = set(map(_file_name, class_of)) if by_name else set()
    loose = [name for key, name in by_name.items() if key not in copied]
    if len(loose) < len(by_name):
        found.reasons |= dict.fromkeys(places, _COPIES)
    # A flat test folder is unlabelled, unless it is the validation folder under another name.
    renamed = loose and "val" not in found.splits and split_of(_file_name(loose[0])) == "val"
    if loose and (split == "val" or renamed):
        if source := val_labels.find_source(root / top, scanner):
            found.layout = source.layout
            found.sources.append(source.path)
            class_of |= zip(loose, source.classes_of(loose, sorted(known)), strict=True)
        elif class_of:
            found.problems += [p for place in places for p in _loose_images(root / place, scanner)]
            found.reasons |= dict.fromkeys(places, NO_LABELS)
        else:
            raise val_labels.missing_source(root / top, loose, scanner)
    elif loose or not class_of:
        found.reasons |= dict.fromkeys(places, NO_LABELS)
    return class_of


_COPIES = "copies, by name, of images that are used"


def _file_name(path: str) -> str:
    return nfc(path.rpartition("/")[2])


def _require_unpacked(folder: Path, scanner: Scanner) -> None:
    listing = scanner.list(folder)
    if packed := sorted(_class_archives(listing.others) - set(listing.folders)):
        raise NotADatasetError(
            f"{folder} has {len(packed):,} classes that are still archives, such as "
            f"{packed[0]}.tar. Unpack each into a folder of its own:\n"
            '  for f in n*.tar; do mkdir -p "${f%.tar}" && tar -xf "$f" -C "${f%.tar}"; done'
        )


def _class_archives(names: Iterable[str]) -> set[str]:
    return {name[:-4] for name in names if name.endswith(".tar") and is_wnid(name[:-4])}


def _loose_images(folder: Path, scanner: Scanner) -> Sequence[Problem]:
    count = len(scanner.list(folder).images)
    message = f"Images directly in {folder} have no class, and are left out: {count:,}."
    return [Problem("no-class", message)] if count else []
