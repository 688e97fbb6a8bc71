"""The baseline: parasail's fastest SIMD routine on one core, in a process of its own.

It has no weights by position and gives only each pair's best score, which is less work than ours.
UTRs are joined, so that Python's calls cost nothing, and either sequence may be the striped one.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import parasail

from resnet_jax.errors import RunError
from resnet_jax.timing import time_round, time_rounds
from resnet_jax.workloads.align import packing, rules
from resnet_jax.workloads.align.benchmark import SCAN
from resnet_jax.workloads.align.sequences import Sequences
from resnet_jax.workloads.record import Timed

_QUERIES, _BASES = 64, 2**18
"""Of the first, which are all that is timed."""
_PIECES = (2**12, 2**14, 2**16)
"""Bases in a call. Short ones stay in the cache, and long ones take fewer calls."""

Scan = Callable[[list[str]], list[list[int]]]


def matrix() -> Any:
    scores = parasail.matrix_create("ACGUN", 0, 0)
    for (row, one), (column, other) in itertools.product(enumerate("ACGUN"), repeat=2):
        scores.set_value(row, column, rules.pair_score(one * 12, 9, other))  # of weight 1
    return scores


def time_parasail(sequences: Sequences, rounds: int) -> Timed:
    queries = [query.bases[::-1] for query in sequences.queries()[:_QUERIES]]
    first = next(packing.batches(sequences.targets(), len(queries)))
    line, trial = "".join(target.bases for target in first)[:_BASES], queries[:4]
    scans = {}
    for size in _PIECES:
        pieces = [line[start : start + size] for start in range(0, len(line), size)]
        expected = _plain(pieces, trial)
        for name, scan in _routines(pieces):
            if scan(trial) == expected:
                scans[f"{name}, {size:,} bases a call"] = scan, pieces
    if not scans:
        raise RunError("No SIMD routine gives the scores of parasail's plain one.")
    name = min(scans, key=lambda name: time_round(functools.partial(scans[name][0], queries[:16])))
    scan, pieces = scans[name]
    found: list[list[list[int]]] = []
    timing = time_rounds(lambda: found.append(scan(queries)), tuple, rounds, steps=3)
    if found != [_plain(pieces, queries)] * len(found):
        raise RunError(f"The scores of {name} are not those of parasail's plain routine.")
    details = {"parasail": parasail.__version__, "routine": name}
    return Timed({SCAN: timing.round_step_ms}, details, len(line) * sum(map(len, queries)))


def _plain(pieces: list[str], queries: list[str]) -> list[list[int]]:
    costs = (rules.GAP_OPEN, rules.GAP_EXTEND, matrix())
    return [[parasail.sw(query, piece, *costs).score for query in queries] for piece in pieces]


def _routines(pieces: list[str]) -> Iterator[tuple[str, Scan]]:
    scores, costs = matrix(), (rules.GAP_OPEN, rules.GAP_EXTEND)

    def diagonal(align: Any, queries: list[str]) -> list[list[int]]:
        return [
            [align(query, piece, *costs, scores).score for query in queries] for piece in pieces
        ]

    def by_query(align: Any, prepare: Any, queries: list[str]) -> list[list[int]]:
        profiles = [prepare(query, scores) for query in queries]
        return [[align(one, piece, *costs).score for one in profiles] for piece in pieces]

    def by_utr(align: Any, profiles: list[Any], queries: list[str]) -> list[list[int]]:
        return [[align(one, query, *costs).score for query in queries] for one in profiles]

    for bits in (8, 16):
        yield (name := f"sw_diag_{bits}"), functools.partial(diagonal, getattr(parasail, name))
        prepare = getattr(parasail, f"profile_create_{bits}")
        profiles = [prepare(piece, scores) for piece in pieces]
        for name in (f"sw_striped_profile_{bits}", f"sw_scan_profile_{bits}"):
            align = getattr(parasail, name)
            yield f"{name} along the microRNA", functools.partial(by_query, align, prepare)
            yield f"{name} along the UTRs", functools.partial(by_utr, align, profiles)
