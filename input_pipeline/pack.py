"""Write a data set as a few large ArrayRecord files, in the order and with the labels it has."""

import contextlib
import functools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import simplejpeg
from array_record.python.array_record_module import ArrayRecordWriter

from input_pipeline.errors import UnreadableImageError
from input_pipeline.fingerprint import content_digest
from input_pipeline.index import Dataset, Source, Split
from input_pipeline.layouts.packed import FORMAT_VERSION, MANIFEST
from input_pipeline.resizing import resize
from input_pipeline.transforms import scaled_shape
from input_pipeline.workers import in_order

SHARD_BYTES = 4 * 2**30
JPEG_QUALITY = 90


@dataclass(frozen=True)
class Packed:
    folder: str
    images: int
    files: int
    bytes: int
    unreadable: list[str]


def pack(
    dataset: Dataset,
    out: Path,
    *,
    short_side: int | None = None,
    skip_unreadable: bool = False,
    workers: int = 0,
    advance: Callable[[], None] = lambda: None,
) -> Packed:
    """`out` appears whole or not at all. Raises `DataError` or `OSError`.

    A skipped image keeps its place as an empty record, so the batches stay those of the source.
    """
    unreadable = []

    def records(split: Split, digests: list[str]) -> Iterator[bytes]:
        results = in_order(functools.partial(_record, short_side), split, workers)
        for index, result in enumerate(results):
            if isinstance(result, UnreadableImageError):
                if not skip_unreadable and split is not dataset.test:
                    raise UnreadableImageError(f"{result} Remove it, or add --skip-unreadable.")
                unreadable.append(str(result))
                result = b"", content_digest(split.source(index).stored())
            advance()
            digests.append(result[1])
            yield result[0]

    def write(name: str, split: Split) -> dict[str, Any]:
        digests: list[str] = []
        return {
            "shards": _write_shards(partial, name, records(split, digests)),
            "names": list(split.records.names),
            "labels": split.labels.tolist(),
            "digests": list(split.digests or digests),
        } | ({} if split.groups is None else {"groups": split.groups.tolist()})

    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    partial.mkdir(parents=True)
    try:
        splits = {name: write(name, split) for name, split in dataset.splits.items()}
        manifest = {
            "format_version": FORMAT_VERSION,
            "short_side": short_side,
            "pixel_range": dataset.pixel_range,
            "holdout": dataset.holdout,
            "task": dataset.task,
            "columns": {"target": dataset.columns.target, "group": dataset.columns.group},
        }
        text = json.dumps({**manifest, "classes": dataset.classes, "splits": splits})
        (partial / MANIFEST).write_text(text)
        sizes = [_sync(path) for path in partial.iterdir()]
        if os.path.lexists(out):  # a rename would replace an empty folder
            raise FileExistsError(f"{out} has appeared meanwhile")
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    images = sum(map(len, dataset.splits.values()))
    return Packed(str(out), images, len(sizes), sum(sizes), unreadable)


def _record(short_side: int | None, source: Source) -> tuple[bytes, str] | UnreadableImageError:
    """What to store, and the original's digest, by which a model knows its training images."""
    try:
        data, image = source.load()
    except UnreadableImageError as error:
        return error
    if short_side is None or min(image.shape[:2]) <= short_side:
        return data, content_digest(data)
    smaller = resize(image, *scaled_shape(image.shape[0], image.shape[1], short_side))
    return simplejpeg.encode_jpeg(smaller, JPEG_QUALITY, colorsubsampling="420"), content_digest(
        data
    )


def _write_shards(folder: Path, split: str, records: Iterator[bytes]) -> list[dict[str, Any]]:
    shards: list[dict[str, Any]] = []
    record = next(records, None)
    while record is not None:
        path, count, size = folder / f"{split}-{len(shards):05}.array_record", 0, 0
        try:
            # One record a chunk, for random access. Images do not compress further.
            writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
            with contextlib.closing(writer):
                while record is not None and size < SHARD_BYTES:
                    writer.write(record)
                    count, size, record = count + 1, size + len(record), next(records, None)
        except RuntimeError as error:  # how ArrayRecord reports a full disk
            raise OSError(str(error)) from None
        shards.append({"file": path.name, "records": count, "bytes": path.stat().st_size})
    return shards


def _sync(path: Path) -> int:
    """Get the file onto the disk before its folder takes the final name. Returns its size."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path.stat().st_size
