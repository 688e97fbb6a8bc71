"""Our own layout, which `input_pipeline.pack` writes. docs/formats.md defines the format."""

import bisect
import functools
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from input_pipeline.depth import SIXTEEN_BITS
from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.index import LabelColumns, Read
from input_pipeline.layouts.classes import Found, Labelled
from input_pipeline.text_tables import name_key

FORMAT_VERSION = 2
MANIFEST = "resnet-jax-packed.json"


def read(root: Path) -> Found | None:
    path = root / MANIFEST
    if not path.is_file():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade resnet-jax."
            )
        classes = manifest["classes"]
        stored = {name: manifest["splits"][name] for name in ("train", "val", *manifest["splits"])}
        columns = LabelColumns(**manifest.get("columns", {}))
        task = manifest.get("task", "classes")
        splits = {name: _split(root, split, classes, task) for name, split in stored.items()}
        found, side = Found("packed", root, classes, splits), manifest["short_side"]
        found.task, found.columns, found.holdout = task, columns, manifest.get("holdout")
        if version == 1 and side:  # its larger images were scaled so when they were shrunk
            found.pixel_range = SIXTEEN_BITS
        elif version > 1 and manifest["pixel_range"]:
            low, high = manifest["pixel_range"]
            found.pixel_range = low + 0, high + 0
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise DataError(f"{path} is damaged ({error!r}). Pack the set again.") from None
    if side:
        found.notes.append(f"The images were packed with a short side of at most {side} px.")
    shards = [shard["file"] for split in stored.values() for shard in split["shards"]]
    found.sources = [path, *(root / name for name in shards)]
    return found


def as_asked(found: Found, wanted: LabelColumns) -> Found:
    """A recipe may name the columns that the set was packed by, but no others."""
    stored = found.columns._replace(task=found.task)
    for key in ("target", "task", "group"):
        given, fixed = getattr(wanted, key), getattr(stored, key) or "none"
        if given not in (None, "auto") and _names(given) != _names(fixed) and not wanted.outputs:
            raise NotADatasetError(
                f"data.{key} cannot apply: {found.root} was packed with data.{key}={fixed}. Leave "
                "the setting out, or pack the originals again with it."
            )
    return found


def _names(text: str) -> list[str]:
    return list(map(name_key, text.split(",")))


def _split(root: Path, split: dict[str, Any], classes: list[str], task: str) -> Labelled:
    shards, names, labels = split["shards"], split["names"], split["labels"]
    digests = split.get("digests")
    if not len(names) == len(labels) == len(digests or names) == sum(s["records"] for s in shards):
        raise ValueError("its counts disagree")
    for shard in shards:
        path = root / shard["file"]
        if not path.is_file() or path.stat().st_size != shard["bytes"]:
            raise DataError(f"{path} is missing or incomplete. Copy or pack the set again.")
    records = _Shards(root, shards, names)
    groups = np.array(split["groups"], np.int64).reshape(len(names)) if "groups" in split else None
    if task == "classes":
        return Labelled(records, [classes[label] for label in labels], digests, groups=groups)
    values = np.array(labels, np.float32).reshape(len(names), len(classes))
    return Labelled(records, (), digests, values, groups)


class _Shards:
    def __init__(self, root: Path, shards: list[dict[str, Any]], names: list[str]) -> None:
        self.root, self.names = root, names
        paths = [root / shard["file"] for shard in shards]
        self._files = [(str(path), path.stat().st_ctime_ns) for path in paths]
        self._starts = [0, *itertools.accumulate(shard["records"] for shard in shards)]

    def reader(self, index: int) -> Read:
        shard = bisect.bisect_right(self._starts, index) - 1
        return _read_record, (self._files[shard], int(index) - self._starts[shard])


def _read_record(file: tuple[str, int], number: int) -> bytes:
    try:
        return _open(file).read([number])[0]
    except (RuntimeError, IndexError) as error:
        raise DataError(f"{file[0]} is damaged ({error}). Pack it again.") from None


@functools.lru_cache(256)
def _open(file: tuple[str, int]) -> Any:
    """`file` is a path and the time of its last change, so that a new file is opened anew."""
    # No read-ahead and no threads of its own: the reads are random, and we have workers.
    options = "readahead_buffer_size:0,max_parallelism:0"
    return ArrayRecordReader(file[0], options, file_reader_buffer_size=2**15)
