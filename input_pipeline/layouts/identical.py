"""Finding the images that are there more than once, byte for byte, while reading few of them."""

import contextlib
import hashlib
import os
import resource
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from input_pipeline.errors import DataError
from input_pipeline.fingerprint import content_digest
from input_pipeline.index import Files
from input_pipeline.index_cache import IndexCache
from input_pipeline.layouts.classes import Found
from input_pipeline.layouts.splits import ALL
from input_pipeline.resources import usable_cpus
from input_pipeline.workers import Workers

T = TypeVar("T")

_GLIMPSE = 4096
"""In bytes."""
_CHUNK, _READERS = 16, 16
"""Their product is how many files may be open at once, of the usual limit of 1,024."""
_BLOCK = 2**14
"""Files for a process at a time. It takes as long to start as to look at these."""


def with_identical_joined(found: Found, cache_folder: Path | None) -> Found:
    """Identical training images, and with them their groups, become one group."""
    name = "train" if "train" in found.splits else ALL
    if not (images := found.splits.get(name)):
        return found
    count = len(images.records.names)
    if images.digests:
        sets = _alike(range(count), images.digests)
    else:
        sets = _identical(found, cache_folder and cache_folder / "identical")
    if not sets:
        return found
    groups = np.arange(count) if images.groups is None else images.groups
    pairs = groups[np.array([(same[0], other) for same in sets for other in same[1:]]).T]
    links = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(groups.max() + 1,) * 2)
    joined = connected_components(links, directed=False)[1]
    splits = found.splits | {name: images._replace(groups=joined[groups].astype(np.int64))}
    first, second = (images.records.names[n] for n in sets[0][:2])
    note = (
        f"Identical images stay in one split. Copies: {pairs.shape[1]:,}, such as {second} of "
        f"{first}."
    )
    return replace(found, splits=splits, copies=pairs.shape[1], notes=[*found.notes, note])


def _identical(found: Found, cache_folder: Path | None) -> list[list[int]]:
    records, split = found.training.records, found.training.numbered(())
    is_files = isinstance(records, Files)
    paths = [f"{records.root}/{name}" for name in records.names] if is_files else found.sources
    stamps = np.array(_on_all_cores(_stamps, paths), np.uint64).reshape(-1, 4)

    def whole(n: int) -> str:
        return content_digest(split.source(n).stored())

    def compare(_: Path) -> list[list[int]]:
        if not is_files:  # in a shard, a record's size is not known without reading it
            return _alike(range(len(split)), _each(whole, range(len(split))))
        sizes = stamps[:, 0].tolist()
        rivals = sorted(n for same in _alike(range(len(sizes)), sizes) for n in same)
        glimpses = _on_all_cores(_glimpses, [(paths[n], sizes[n]) for n in rivals])
        sets = _alike(rivals, glimpses)
        large = [n for same in sets for n in same if sizes[n] > _GLIMPSE]
        small = [same for same in sets if sizes[same[0]] <= _GLIMPSE]
        return sorted(small + _alike(large, _each(whole, large)))

    names = "\n".join(records.names).encode(errors="backslashreplace")
    cache = IndexCache(records.root, cache_folder)
    sets = cache.get(hashlib.sha256(names + stamps.tobytes()).hexdigest(), records.root, compare)
    cache.save()
    return sets


def _alike(places: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    """The sets of two or more with one key. What is empty or unreadable is like nothing."""
    firsts, sets = dict[Hashable, int](), defaultdict[int, list[int]](list)
    for place, key in zip(places, keys, strict=True):
        if key and (first := firsts.setdefault(key, place)) != place:
            sets[first].append(place)
    return [[first, *others] for first, others in sets.items()]


def _stamps(paths: Sequence[str | Path]) -> list[tuple[int, ...]]:
    return [_stamp(path) for path in paths]


def _stamp(path: str | Path) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:  # training names it
        return 0, 0, 0, 0
    return status.st_size, status.st_ino, status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64


def _glimpses(files: Sequence[tuple[str | Path, int]]) -> list[bytes]:
    """For each path and size, a digest of the middle, since headers and borders are often the same.

    All are asked for before any is read, so that the disk is waited for only once.
    """
    opened, digests = dict[int, tuple[int, int]](), [b""] * len(files)
    try:
        for n, (path, size) in enumerate(files):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                opened[n] = file, start = os.open(path, os.O_RDONLY), max(size - _GLIMPSE, 0) // 2
                os.posix_fadvise(file, start, _GLIMPSE, os.POSIX_FADV_WILLNEED)
        for n, (file, start) in opened.items():
            data, salt = os.pread(file, _GLIMPSE, start), files[n][1].to_bytes(16)
            digests[n] = hashlib.blake2b(data, digest_size=16, salt=salt).digest()
    except OSError as error:  # it may pass, and the splits must be the same every time
        raise DataError(f"Cannot read {files[n][0]}: {error.strerror}.") from None
    finally:
        for file, _ in opened.values():
            os.close(file)
    return digests


def _each(function: Callable[..., T], items: Sequence[object]) -> list[T]:
    return _in_chunks(lambda chunk: list(map(function, chunk)), items)


def _on_all_cores(function: Callable[..., list[T]], items: Sequence[object]) -> list[T]:
    """Opening a million files keeps the kernel busy for most of a minute."""
    blocks = [items[start : start + _BLOCK] for start in range(0, len(items), _BLOCK)]
    if len(blocks) < 4:
        return _in_chunks(function, items)
    with Workers(min(usable_cpus(), _READERS)) as pool:
        tasks = [pool.submit(_in_chunks, function, block, images=len(block)) for block in blocks]
        return [result for task in tasks for result in task.result()]


def _in_chunks(function: Callable[..., list[T]], items: Sequence[object]) -> list[T]:
    """Threads hide the waits for a disk or a network, but slow down what is cached."""

    def each(start: int) -> list[T]:
        return function(items[start : start + _CHUNK])

    results: list[T] = []
    with ThreadPoolExecutor(_READERS) as pool:
        while (done := len(results)) < len(items):
            waits = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
            results += each(done)
            waited = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - waits > _CHUNK / 2
            starts = range(done + _CHUNK, done + 16 * _READERS * _CHUNK, _CHUNK)
            for chunk in (pool.map if waited else map)(each, starts):
                results += chunk
    return results
