"""The scan's data as integers, and from its result to the sites.

The UTRs are joined into one line of *columns*, with separators between them, so that their lengths
do not matter. An alignment is one int32: its score, less the bases that it covers in the lower
bits. A maximum then picks what `rules.reference` does, and a site's start needs no traceback.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from resnet_jax.workloads.align import rules
from resnet_jax.workloads.align.fasta import Record

POINT, UTR_BASE, MIRNA_BASE = 1 << 20, 1 << 12, 1 << 6
"""The lowest six bits are for the position at which a site ends."""
NONE = -(1 << 29)
BELOW_THRESHOLD = (rules.THRESHOLD - 1) * POINT
SEPARATOR = 5
"""The code after those of A, C, G, U and N."""
COLUMN_BITS = 21
"""A *key* is a query's number, and in these bits the column at which a diagonal has position 1."""
LONGEST_TARGET = 2_000_000
SEGMENT, OVERLAP = 1024, 64
"""A site covers at most 32 + 26 columns, and its diagonal goes on for 6, so a scan that starts
`OVERLAP` columns before a segment is exact within it."""

_BETWEEN = 8
"""Separators. A site's diagonal ends among them, out of reach of the next UTR's."""
_CELLS_OF_A_BATCH = 2**33
"""Queries times columns, which bounds the sites that are held."""
_LETTERS = "ACGUN-"
_CODES = bytes.maketrans(_LETTERS.encode(), bytes(range(6)))


class Batch(NamedTuple):
    codes: np.ndarray
    """uint8, by column."""
    starts: np.ndarray
    """Each target's first column."""


def batches(targets: Iterable[Record], queries: int) -> Iterator[list[Record]]:
    most, columns = min(2**COLUMN_BITS, _CELLS_OF_A_BATCH // queries), 0
    batch: list[Record] = []
    for target in targets:
        if batch and columns + len(target.bases) + _BETWEEN > most:
            yield batch
            batch, columns = [], 0
        batch.append(target)
        columns += len(target.bases) + _BETWEEN
    yield batch


def join(targets: list[Record]) -> Batch:
    """Padded by at most a sixteenth, or a segment, so that few shapes are compiled."""
    line = "".join(target.bases + "-" * _BETWEEN for target in targets)
    step = max(SEGMENT, 2 ** (len(line) - 1).bit_length() // 32)
    line += "-" * (-len(line) % step)
    starts = np.cumsum([0, *(len(target.bases) + _BETWEEN for target in targets[:-1])])
    return Batch(_encode(line), starts)


def profiles(queries: Sequence[str]) -> np.ndarray:
    """`[queries, 32, 6]`, of one length: what a pair adds to an alignment, by position and code."""
    line = "".join(query.ljust(rules.LONGEST_QUERY, "N") for query in queries)
    codes = _encode(line).reshape(len(queries), -1)
    return _pairs(len(queries[0]))[np.arange(rules.LONGEST_QUERY), codes]


@functools.cache
def _pairs(length: int) -> np.ndarray:
    """By position, the query's code and the target's."""
    table = np.full((rules.LONGEST_QUERY, SEPARATOR, SEPARATOR + 1), NONE, np.int32)
    for index, own, other in np.ndindex(length, SEPARATOR, SEPARATOR):
        score = rules.pair_score(_LETTERS[own] * length, index + 1, _LETTERS[other])
        table[index, own, other] = score * POINT - UTR_BASE - MIRNA_BASE
    return table


def _encode(line: str) -> np.ndarray:
    return np.frombuffer(line.encode().translate(_CODES), np.uint8)


def gap(cost: int, base: int) -> int:
    """What one unpaired `base` adds."""
    return -cost * POINT - base


def sites(keys: np.ndarray, ends: np.ndarray, queries: Sequence[int], batch: Batch) -> np.ndarray:
    """`[n, 7]`: the query, the target and a `rules.Site`, from each diagonal's best end."""
    both = np.sort(keys.astype(np.int64) << 32 | ends)
    keys, ends = (both >> 32).astype(np.int32), both.astype(np.int32)
    kept = unsuppressed(keys, ends)
    keys, ends = keys[kept], ends[kept]
    score = ends // POINT + 1
    utr, rest = np.divmod(score * POINT - ends, UTR_BASE)
    mirna, position = np.divmod(rest, MIRNA_BASE)
    query, column = np.divmod(keys, 1 << COLUMN_BITS)
    target = np.searchsorted(batch.starts, column, side="right") - 1
    place = column - batch.starts[target] - position + 2
    site = (score, place - utr + 1, place, position, position + mirna - 1)
    return np.stack([np.asarray(queries)[query], target, *site], axis=1, dtype=np.int32)


def unsuppressed(keys: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Which are sites, of ends in the order of their keys. Of equal ones, the first is stronger."""
    steps = range(1, rules.REACH + 1)
    near = [keys[step:] - keys[:-step] <= rules.REACH for step in steps]
    kept = np.ones(len(keys), bool)
    for step, is_near in zip(steps, near, strict=True):
        later_wins = ends[step:] > ends[:-step]
        kept[:-step] &= ~(is_near & later_wins)
        kept[step:] &= ~(is_near & ~later_wins)
    # These beat all their neighbours. Few are left that none of them reaches: take those in turn.
    left = ~kept
    for step, is_near in zip(steps, near, strict=True):
        left[:-step] &= ~(is_near & kept[step:])
        left[step:] &= ~(is_near & kept[:-step])
    indices, reached = np.flatnonzero(left), set[int]()
    for index in indices[np.argsort(-ends[indices], kind="stable")].tolist():
        if (key := int(keys[index])) not in reached:
            kept[index] = True
            reached.update(range(key - rules.REACH, key + rules.REACH + 1))
    return kept
