"""Which layout a folder has, and at which level below it the set begins."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from input_pipeline.errors import NotADatasetError
from input_pipeline.layouts import folders, packed, parquet, refusals, shards, webdataset
from input_pipeline.layouts.arrangement import (
    Arrangement,
    has_label_file,
    image_folders,
    require_class_names,
)
from input_pipeline.layouts.classes import Found
from input_pipeline.layouts.scan import Scanner, first_of, require_whole
from input_pipeline.layouts.splits import (
    ALL,
    NONE,
    SPLITS,
    Splits,
    is_called_a_split,
    is_plain_split,
    select,
    split_of,
)
from input_pipeline.layouts.val_labels import KAGGLE_LEVELS

_SHARD_READERS = {".parquet": parquet.read, ".tar": webdataset.read}
_MOST_READINGS = 64


def read(top: Path, scanner: Scanner) -> Found:
    levels = list(_levels(top, scanner))
    if found := next(filter(None, map(packed.read, levels)), None):
        return found
    ending, names = _shards(top, scanner)

    def read_shards() -> Found:
        return _SHARD_READERS[ending](top, shards.by_name(top, names), scanner)

    # Beside class folders, a shard with no such name is more likely a stray than the set.
    near = [name for name in names if name.count("/") <= len(levels) + 1]
    if names and ("train" in map(shards.split_of_shard, near) or not scanner.has_images(top)):
        return read_shards()
    try:
        found = _read_folders(levels, scanner)
    except NotADatasetError as refusal:
        if not names:
            raise
        try:
            return read_shards()
        except NotADatasetError:
            raise refusal from None
    return read_shards() if names and len(found.order) == 1 else found


def is_packed(top: Path, scanner: Scanner) -> bool:
    return any((level / packed.MANIFEST).is_file() for level in _levels(top, scanner))


def read_as(top: Path, splits: Splits, scanner: Scanner) -> Found:
    """As `data.splits` says. Its paths start at `top`, or at any level down to the set."""
    levels = list(_levels(top, scanner))
    if is_packed(top, scanner):
        raise NotADatasetError(
            f"data.splits cannot apply: {top} is a packed set, whose splits were fixed when it "
            "was packed. Leave the setting out, or pack the originals again with it."
        )
    ending, names = _shards(top, scanner)
    if splits == NONE:
        if names and not scanner.has_images(top):
            return _SHARD_READERS[ending](top, {ALL: names}, scanner)
        return _unsplit(levels, scanner)
    if names:
        try:
            return _SHARD_READERS[ending](top, select(splits, names, top), scanner)
        except NotADatasetError:
            if not scanner.has_images(top):
                raise
    for root in levels:
        try:
            chosen = select(splits, [folder for folder, _ in scanner.walk(root)], top)
        except NotADatasetError:
            if root == levels[-1]:
                raise
        else:
            break
    return _with_training_images(folders.read(root, chosen, scanner), chosen, scanner)


def possible_splits(top: Path, scanner: Scanner) -> Iterator[Splits]:
    """No splits, and each choice among those that the names suggest."""
    yield NONE
    choices = [
        parts
        for names in shards.configurations(_shards(top, scanner)[1]).values()
        for parts in (
            [[name for name in names if shards.split_of_shard(name) == split] for split in SPLITS],
            shards.series(names),
        )
    ]
    for root in _levels(top, scanner):
        choices.append([[name] for name in image_folders(root, ".", scanner)])
    for parts in choices:
        named = [(shards.split_of_shard(part[0]), part) for part in parts if part]
        trains = [part for split, part in named if split == "train"]
        trains += [list(itertools.chain(*trains))] if trains[1:] else []
        vals = [[], *(part for split, part in named if split in ("val", "test"))]
        for train, val in itertools.islice(itertools.product(trains, vals), _MOST_READINGS):
            yield {"train": train} | ({"val": val} if val else {})


def _read_folders(levels: list[Path], scanner: Scanner) -> Found:
    if has_label_file(top := levels[0], scanner):
        return folders.read(top, {"val": ["."]}, scanner)
    for root in levels:
        require_whole(root, ".", scanner.list(root))
        if (arrangement := Arrangement(root, scanner)).is_class_first():
            found = folders.read_class_first(root, scanner)
            require_class_names(root, found.order, NONE)
            return found
        if splits := arrangement.splits():
            found = _with_training_images(folders.read(root, splits, scanner), splits, scanner)
            require_class_names(root, found.order, splits)
            found.reasons |= arrangement.reasons
            return found
    if archive := scanner.find(root, "ILSVRC2012_img_train.tar"):
        raise refusals.still_packed(archive)
    arrangement.require_classes()
    found = _unsplit(levels, scanner)
    require_class_names(found.root, set(found.splits[ALL].classes), NONE)
    return found


def _unsplit(levels: list[Path], scanner: Scanner) -> Found:
    """The deepest level with folders has the classes. There may be only one."""
    with_classes = [root for root in levels if image_folders(root, ".", scanner)]
    if not with_classes:
        raise refusals.nothing_found(levels[0], scanner)
    found = folders.read(root := with_classes[-1], NONE, scanner)
    passed = [level for level in levels if root.is_relative_to(level)]
    if named := [level for level in passed if is_called_a_split(level.name)]:
        found.called = split_of(named[-1].name)
    if found.called == "train" and named[-1] == levels[0]:
        beside = scanner.list(levels[0].parent).folders
        if any(is_plain_split(name) and split_of(name) != "train" for name in beside):
            found.notes.append(f"To use the split beside it, give --data {levels[0].parent}")
    return found


def _with_training_images(found: Found, splits: Splits, scanner: Scanner) -> Found:
    if not found.splits or ("train" in splits and not found.splits["train"].classes):
        raise refusals.no_classes(found.root, next(iter(splits.values()))[0], scanner)
    if len(found.order) == 1 and "train" in splits:
        lone = f"{splits['train'][0]}/{found.order[0]}"
        if image_folders(found.root, lone, scanner):
            found.hint = f"If {lone} holds the classes, say so: --set data.splits=train={lone}"
    return found


def _shards(top: Path, scanner: Scanner) -> tuple[str, list[str]]:
    """Their ending and their paths. Tars count only if they hold labels."""
    tars = shards.find_shards(top, ".tar", scanner)
    likeliest = sorted(tars, key=lambda name: shards.split_of_shard(name) == "test")[:3]
    tars = tars if any(webdataset.has_labels(top / name) for name in likeliest) else []
    tables = shards.find_shards(top, ".parquet", scanner)
    if tars and "train" not in map(shards.split_of_shard, tables):
        return ".tar", tars
    return ".parquet", tables


def _levels(folder: Path, scanner: Scanner) -> Iterator[Path]:
    """`folder`, then down through Kaggle's levels and the lone folder that unzipping leaves."""
    yield folder
    for _ in range(len(KAGGLE_LEVELS) + 2):
        inner = scanner.list(folder).folders
        deeper = [name for name in inner if name in KAGGLE_LEVELS and _leads_on(folder / name)]
        lone = inner if len(inner) == 1 else image_folders(folder, ".", scanner)
        name = first_of(KAGGLE_LEVELS, deeper) or (lone[0] if len(lone) == 1 else None)
        if name is None:
            return
        folder /= name
        yield folder


def _leads_on(folder: Path) -> bool:
    """Tells a level of Kaggle's tree from a class that happens to be called `Data`."""
    return any((folder / name).is_dir() for name in (*KAGGLE_LEVELS, "train", "val"))
