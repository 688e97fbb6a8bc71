"""Finding the large files of a sharded set, and the split that each belongs to."""

import re
from pathlib import Path

from input_pipeline.layouts.scan import TRAIN_NAMES, VAL_NAMES, Scanner, first_of

_SUBFOLDERS = ("data", *TRAIN_NAMES, *VAL_NAMES)


def find_shards(root: Path, ending: str, scanner: Scanner) -> tuple[list[str], list[str]]:
    """The training and validation shards, by a word in their path. Without one, all is training."""
    by_split: dict[str | None, list[str]] = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        listing = scanner.list(root / prefix)
        if prefix.count("/") < 2:
            pending += [f"{prefix}{f}/" for f in listing.folders if f.lower() in _SUBFOLDERS]
        for name in listing.others:
            if name.lower().endswith(ending):
                words = re.findall("[a-z]+", (prefix + name).lower())
                split = first_of(TRAIN_NAMES + VAL_NAMES, words)
                by_split.setdefault(split, []).append(prefix + name)
    train, val = (first_of(names, filter(None, by_split)) for names in (TRAIN_NAMES, VAL_NAMES))
    return sorted(by_split.get(train, [])), sorted(by_split[val]) if val else []
