"""Finding the large files of a sharded set, and the split that each belongs to."""

import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from input_pipeline.index import Problem
from input_pipeline.layouts.scan import TRAIN_NAMES, VAL_NAMES, Scanner, first_of, split_word

_SUBFOLDERS = ("data", *TRAIN_NAMES, *VAL_NAMES)


class Shards(NamedTuple):
    train: list[str]
    val: list[str]
    val_may_be_unlabelled: bool
    """It is a test split, or there is none."""


def find_shards(root: Path, ending: str, scanner: Scanner) -> Shards:
    """A word in a shard's path tells its split."""
    by_split: dict[str | None, list[str]] = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        listing = scanner.list(root / prefix)
        if prefix.count("/") < 2:
            pending += [f"{prefix}{f}/" for f in listing.folders if f.lower() in _SUBFOLDERS]
        for name in listing.others:
            if name.lower().endswith(ending) and not name.startswith("metadata."):
                by_split.setdefault(split_word(prefix + name), []).append(prefix + name)
    train, val = (first_of(names, filter(None, by_split)) for names in (TRAIN_NAMES, VAL_NAMES))
    train_shards, val_shards = (sorted(by_split[name]) if name else [] for name in (train, val))
    return Shards(train_shards, val_shards, val in (None, "test"))


def count_problems(root: Path, shards: Shards) -> list[Problem]:
    """Compare each split with the count that its names, or timm's `_info.json`, promise."""
    problems = []
    for names in filter(None, (shards.train, shards.val)):
        promised = re.search(r"-of-(\d+)", names[0])
        count = int(promised[1]) if promised else _count_in_info(root, Path(names[0]).name)
        if count not in (None, len(names)):
            message = (
                f"{root / names[0]} is one of {count:,} shards, but {len(names):,} are there. "
                "Finish the download, or remove the copies."
            )
            problems.append(Problem("shard-count", message))
    return problems


def _count_in_info(root: Path, shard: str) -> int | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for split in json.loads((root / "_info.json").read_bytes())["splits"].values():
            if shard in split["filenames"]:
                return len(split["filenames"])
    return None
