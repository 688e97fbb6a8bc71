"""Our search, timed and checked, a batch of targets at a time. It runs in a process of its own."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from resnet_jax.errors import RunError
from resnet_jax.storage import paths
from resnet_jax.text import csv_text
from resnet_jax.workloads.align import packing, rules
from resnet_jax.workloads.align.benchmark import COLUMNS, SCAN, WHOLE, Options
from resnet_jax.workloads.align.fasta import Record
from resnet_jax.workloads.align.scan import CudaScanner, XlaScanner
from resnet_jax.workloads.align.search import Search
from resnet_jax.workloads.align.sequences import Sequences
from resnet_jax.workloads.devices import visible_devices, with_kernel
from resnet_jax.workloads.record import Timed

_CHECKED_PAIRS = 12
"""In each batch: so many with a site, and as many at random."""
_CHECKED_BASES, _MARGIN = 3000, 1000
"""Of a long UTR, only the start is checked. What follows the cut can suppress a site before it."""
_ROWS_AT_ONCE = 2**16


def time_ours(sequences: Sequences, options: Options, rounds: int) -> Timed:
    """Every round's sites are checked against the JAX version's, and those against `reference`."""
    devices, queries, planted = visible_devices(), sequences.queries(), sequences.planted()
    plain = Search(queries, XlaScanner(), devices)

    def compiled_kernel() -> Search:
        fast = Search(queries, CudaScanner(devices[0]), devices)
        fast(next(packing.batches(sequences.targets(), len(queries))))
        return fast

    kernel = with_kernel(options.kernels, devices[0], compiled_kernel)
    warm_up = kernel or Search(queries[:1] * len(devices), XlaScanner(), devices)
    seconds, count, bases = np.zeros((2, rounds)), 0, 0
    if options.out:
        _append(options.out, [COLUMNS])
    for targets in packing.batches(sequences.targets(), len(queries)):
        warm_up(targets)  # a new shape is compiled
        expected = plain(targets)[0] if kernel else None
        for round_ in range(rounds):
            start = time.perf_counter()
            sites, scanning = (kernel or plain)(targets)
            seconds[:, round_] += scanning, time.perf_counter() - start
            expected = sites if expected is None else expected
            if not np.array_equal(sites, expected):
                raise RunError("The sites are not the JAX version's, so no time counts.")
        check_sites(sites, queries, targets, planted)
        count, bases = count + len(sites), bases + sum(len(one.bases) for one in targets)
        if options.out:
            _write(options.out, sites, queries, targets)
    details = {"kernels": "cuda" if kernel else "xla", "devices": len(devices), "sites": count}
    cells = bases * sum(len(query.bases) for query in queries)
    return Timed(dict(zip((SCAN, WHOLE), (1000 * seconds).tolist(), strict=True)), details, cells)


def check_sites(
    sites: np.ndarray,
    queries: Sequence[Record],
    targets: Sequence[Record],
    planted: Mapping[str, int],
) -> None:
    """Some pairs against the reference, and every site that was planted."""
    rng = np.random.default_rng(0)
    early = sites[sites[:, 4] <= _CHECKED_BASES - _MARGIN, :2]
    pairs = rng.choice(early, min(_CHECKED_PAIRS, len(early)), replace=False).tolist()
    pairs += rng.integers((len(queries), len(targets)), size=(_CHECKED_PAIRS, 2)).tolist()

    def found(query: int, target: int) -> list[rules.Site]:
        own = sites[slice(*np.searchsorted(sites[:, 0], [query, query + 1]))]
        return [rules.Site(*row) for row in own[own[:, 1] == target, 2:].tolist()]

    def wrong(query: int, target: int, whose: str) -> RunError:
        return RunError(
            f"The sites of query {query + 1} in a batch's target {target + 1} are not {whose}, so "
            "no time counts."
        )

    for query, target in dict.fromkeys(map(tuple, pairs)):
        bases = targets[target].bases
        last = _CHECKED_BASES - _MARGIN * (len(bases) > _CHECKED_BASES)
        both = (found(query, target), rules.reference(queries[query].bases, bases[:_CHECKED_BASES]))
        ours, theirs = ([site for site in side if site.target_end <= last] for side in both)
        if ours != theirs:
            raise wrong(query, target, "the reference's")
    for target, record in enumerate(targets):
        if (query := planted.get(record.name)) is not None:
            perfect = 5 * sum(map(rules.weight, range(2, len(queries[query].bases) - 1)))
            if not any(site.score == perfect for site in found(query, target)):
                raise wrong(query, target, "those that were planted")


def _write(
    path: Path, sites: np.ndarray, queries: Sequence[Record], targets: Sequence[Record]
) -> None:
    """By target first, so that the order does not depend on the batches."""
    ordered = sites[np.argsort(sites[:, 1], kind="stable")]
    for first in range(0, len(ordered), _ROWS_AT_ONCE):
        rows = ordered[first : first + _ROWS_AT_ONCE].tolist()
        _append(path, ([queries[q].name, targets[t].name, *site] for q, t, *site in rows))


def _append(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    try:
        with path.open("ab") as file:
            file.write(csv_text(rows).encode())
    except OSError as error:
        raise paths.cannot_write(path.parent, error) from None
