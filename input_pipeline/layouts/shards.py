"""Finding the large files of a sharded set, and the split that each belongs to."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import Problem
from input_pipeline.layouts.classes import NO_LABELS, Found, some
from input_pipeline.layouts.scan import Scanner, inside
from input_pipeline.layouts.splits import (
    ALL,
    Splits,
    ambiguous,
    by_split,
    is_plain_split,
    split_of,
    words,
)

_NUMBERING = re.compile(r"([-_.]?(part|shard|chunk)?[-_.]?\d.*|[-_]([a-z]|[0-9a-f]{6,}))$")


class _Rows(Protocol):
    labels: list[Any]

    def require_labels(self) -> None: ...


R = TypeVar("R", bound=_Rows)


def find_shards(root: Path, ending: str, scanner: Scanner) -> list[str]:
    return sorted(
        inside(folder, name)
        for folder, listing in scanner.walk(root)
        for name in listing.others
        if name.lower().endswith(ending) and not name.startswith("metadata.")
    )


def split_of_shard(shard: str) -> str | None:
    """By its own name, or else by its nearest folder's."""
    return next(filter(None, map(split_of, reversed(shard.split("/")))), None)


def configurations(shards: Sequence[str]) -> dict[str, list[str]]:
    """The shards by their folder, less the folders of the splits."""
    found = defaultdict(list)
    for shard in shards:
        folders = [name for name in shard.split("/")[:-1] if not is_plain_split(name)]
        found["/".join(name for name in folders if name != "data") or "."].append(shard)
    return found


def series(shards: Sequence[str]) -> list[list[str]]:
    """Grouped by the name that tells their split, less what numbers them."""
    found = defaultdict(list)
    for shard in shards:
        name = next(filter(split_of, reversed(shard.rpartition(".")[0].split("/"))), "")
        at = max(0, *(name.lower().rfind(word) for word in ("train", "val", "test", "dev")))
        found[name[:at], _NUMBERING.sub("", name[at:].lower())].append(shard)
    return list(found.values())


def by_name(root: Path, shards: Sequence[str]) -> Splits:
    """The splits that the shards' paths speak of. Shards with no such word are for training."""
    if len(groups := configurations(shards)) > 1:
        homes = [[split_of_shard(shard) for shard in group] for group in groups.values()]
        if sum(map(len, map(set, homes))) > len(set().union(*homes)):  # not a folder a split
            raise ambiguous(
                f"{root} holds {len(groups):,} configurations, or sets: {some(list(groups))}. "
                "Give the folder of one with --data.",
                [(name, _patterns(_named(group))) for name, group in list(groups.items())[:5]],
            )
    splits = _named(shards)
    for split in ("train", "val"):
        rivals = series([shard for shard in splits.get(split, ()) if split_of_shard(shard)])
        if len(rivals) > 1:
            firsts = {key: series(names)[0] for key, names in splits.items()}
            readings = [(f"only {one[0]}", _patterns({**firsts, split: one})) for one in rivals[:5]]
            raise ambiguous(
                f"{root} has more than one {split} split: {some([one[0] for one in rivals])}.",
                [*readings, ("all together", _patterns(splits))],
            )
    if unnamed := [shard for shard in shards if not split_of_shard(shard)]:
        if len(unnamed) == len(shards):
            return {ALL: unnamed}
        if len(unnamed) < len(splits["train"]):
            named = {**splits, "train": sorted(set(splits["train"]) - set(unnamed))}
            raise ambiguous(
                f"Nothing says which split {root / unnamed[0]} belongs to.",
                [("leave it out", _patterns(named)), ("train on it", _patterns(splits))],
            )
    return splits


def labelled_splits(
    found: Found, shards: Splits, index: Callable[[Sequence[str]], R]
) -> dict[str, R]:
    """The rows of each split. A test split may have no labels, and is then left out."""
    splits: dict[str, R] = {}
    for split in filter(shards.get, (ALL, "train", "val", "test")):
        is_optional = split == "test" and bool(splits)
        try:
            rows = index(shards[split])
            if is_optional and all(label is None for label in rows.labels):
                found.reasons |= dict.fromkeys(shards[split], f"shards of {NO_LABELS}")
                continue
            rows.require_labels()
        except DataError as error:
            if not is_optional or not ("val" in splits or isinstance(error, NotADatasetError)):
                raise
            found.reasons |= dict.fromkeys(shards[split], f"a faulty test split: {error}")
            continue
        splits[split] = rows
        found.sources += [found.root / shard for shard in shards[split]]
        found.problems += _count_problems(found.root, shards[split])
    return splits


def _named(shards: Sequence[str]) -> dict[str, list[str]]:
    return by_split({shard: split_of_shard(shard) or "train" for shard in shards})


def _patterns(splits: Splits) -> Splits:
    """Short enough to type: the numbers of a split's shards become a star."""

    def pattern(shard: str) -> str:
        folder, slash, name = shard.rpartition("/")
        stem = re.sub(r"(?<![^-_.])\d.*(?=\.)", "*", name) if words(name) else name
        return f"{folder}{slash}{stem}"

    return {split: list(dict.fromkeys(map(pattern, names))) for split, names in splits.items()}


def _count_problems(root: Path, names: Sequence[str]) -> list[Problem]:
    """Compare a split with the count that its names, or timm's `_info.json`, promise."""
    promised = re.search(r"-of-(\d+)", names[0])
    count = int(promised[1]) if promised else _count_in_info(root, root / names[0])
    if count in (None, len(names)):
        return []
    message = (
        f"{root / names[0]} is one of {count:,} shards, but {len(names):,} are there. "
        "Finish the download, or remove the copies."
    )
    return [Problem("shard-count", message)]


def _count_in_info(root: Path, shard: Path) -> int | None:
    for folder in (shard.parent, root):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            for split in json.loads((folder / "_info.json").read_bytes())["splits"].values():
                if shard.name in split["filenames"]:
                    return len(split["filenames"])
    return None
