"""Dividing a split into parts that keep each group whole, and each class in proportion.

This is number partitioning, for which there is no fast exact way. Groups go greedily to the part
that lacks their classes most, single images fill what is left, and a search then mends the result.
"""

import hashlib
import itertools
import os

import numpy as np
from scipy import sparse

from input_pipeline.index import LabelKind, Split

_SEARCHED_GROUPS = 256
"""The largest, on which the balance hangs."""
_ROUNDS = 20
_MOST_BINS = 10
# A class's error in share costs its square, so about 1 at the most.
_UNSCORED, _EMPTY_PART, _UNTRAINED = 1.0, 10.0, 100.0


def name_keys(split: Split) -> np.ndarray:
    """The hash has its own seed, so runs with different seeds are scored on the same images."""
    return np.fromiter(map(_key, split.records.names), np.uint64, len(split))


def held_out_counts(counts: np.ndarray, share: float) -> np.ndarray:
    """Each class gives at least one image, and keeps at least one."""
    return np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)


def held_out(split: Split, share: float, task: LabelKind) -> np.ndarray:
    """Whether each image is held out. Without groups, each class gives its lowest keys."""
    if split.groups is None and task == "classes":
        order, counts = np.lexsort((name_keys(split), split.labels)), np.bincount(split.labels)
        rank = np.arange(len(split)) - np.repeat(np.cumsum(counts) - counts, counts)
        return (rank < np.repeat(held_out_counts(counts, share), counts))[np.argsort(order)]
    strata = _strata(split, task, share)
    counts = np.bincount(strata)
    val = share * counts if task == "regression" else held_out_counts(counts, share).clip(0)
    return _Partition(split, strata, np.stack([val, counts - val]), task, trains=1).solve() == 0


def fold_of_each(split: Split, folds: int, task: LabelKind) -> np.ndarray:
    strata = _strata(split, task, 1 / folds)
    return _Partition(split, strata, np.tile(np.bincount(strata) / folds, (folds, 1)), task).solve()


def _key(name: str) -> int:
    # The last two parts of the path, which stay the same from whichever level the set is opened.
    tail = os.fsencode("/".join(name.rsplit("/", 2)[-2:]))
    return int.from_bytes(hashlib.blake2b(tail, digest_size=8, key=b"holdout-0").digest())


def _strata(split: Split, task: LabelKind, share: float) -> np.ndarray:
    """What is kept in proportion: the class, the rarest label, or the first target's quantile."""
    labels = split.labels
    if task == "classes":
        return labels.astype(np.int64)
    if task == "multilabel":
        strata, counts = np.full(len(split), labels.shape[1]), labels.sum(axis=0)
        for label in np.argsort(-counts, kind="stable"):
            strata[labels[:, label] > 0] = label
        return strata
    groups = len(split) if split.groups is None else len(np.unique(split.groups))
    bins = int(np.clip(groups * min(share, 1 - share), 1, _MOST_BINS))
    return np.searchsorted(np.sort(labels[:, 0]), labels[:, 0]) * bins // len(split)


class _Partition:
    """`wanted` is `[parts, strata]`, in images. The part that `trains` must have every class."""

    def __init__(
        self,
        split: Split,
        strata: np.ndarray,
        wanted: np.ndarray,
        task: LabelKind,
        trains: int | None = None,
    ) -> None:
        groups = np.arange(len(split)) if split.groups is None else split.groups
        inverse = np.unique(groups, return_inverse=True)[1]
        keys = np.zeros(inverse.max() + 1, np.uint64)
        np.add.at(keys, inverse, name_keys(split))  # it wraps, so it says nothing of the size
        self._group_of = np.argsort(np.argsort(keys, kind="stable"))[inverse]
        shape = len(keys), wanted.shape[1]
        ones = np.ones(len(split))
        self._counts = sparse.csr_array((ones, (self._group_of, strata)), shape=shape)
        self._sizes = np.bincount(self._group_of)
        self._wanted, self._have = wanted, np.zeros(wanted.shape)
        self._totals = np.maximum(wanted.sum(axis=0), 1)
        self._absent = np.where(wanted > 0, 0 if task == "regression" else _UNSCORED, 0)
        if trains is not None and task == "classes":
            self._absent[trains] *= _UNTRAINED
        self._part_of = np.full(len(keys), -1)

    def solve(self) -> np.ndarray:
        """Each image's part."""
        weight = (self._counts / self._totals).tocsr().max(axis=1).toarray().ravel()
        largest = np.argsort(-weight, kind="stable")
        # The rest stay in the order of their keys, or validation would get only the small ones.
        is_large = weight > self._wanted.sum(axis=1).min() / self._wanted.sum() / 2
        order = np.concatenate([largest[is_large[largest]], np.flatnonzero(~is_large)])
        self._add_groups(order[self._sizes[order] > 1])
        self._add_single_images()
        self._give_each_part_each_class()
        self._search(largest[:_SEARCHED_GROUPS])
        return self._part_of[self._group_of]

    def _of(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        own = slice(*self._counts.indptr[group : group + 2])
        return self._counts.indices[own], self._counts.data[own]

    def _add_groups(self, groups: np.ndarray) -> None:
        """Each goes where its classes are least filled, or else to the smaller part.

        With lists, since a group has few classes and a call of NumPy costs more than their sum.
        """
        own, totals = self._counts[groups], self._totals.tolist()
        entries = zip(own.indices.tolist(), own.data.tolist(), strict=True)
        have = [row.tolist() for row in self._have]
        wanted = [(row + 1e-9).tolist() for row in self._wanted]
        sizes, parts = [0.0] * len(have), []
        for length in np.diff(own.indptr).tolist():
            fills, counts = [0.0] * len(have), list(itertools.islice(entries, length))
            for stratum, count in counts:
                weight = count / totals[stratum]
                for part, row in enumerate(have):
                    fills[part] += weight * (row[stratum] + count / 2) / wanted[part][stratum]
            parts.append(best := min(zip(fills, sizes, itertools.count()))[2])
            for stratum, count in counts:
                have[best][stratum] += count
                sizes[best] += count
        self._have, self._part_of[groups] = np.array(have), parts

    def _move(self, group: int, part: int) -> None:
        strata, counts = self._of(group)
        if self._part_of[group] >= 0:
            self._have[self._part_of[group], strata] -= counts
        self._have[part, strata] += counts
        self._part_of[group] = part

    def _add_single_images(self) -> None:
        singles = np.flatnonzero(self._sizes == 1)
        strata = self._counts.indices[self._counts.indptr[singles]]
        singles = singles[np.argsort(strata, kind="stable")]
        surplus, start = np.zeros(len(self._have)), 0
        for stratum, count in zip(*np.unique(strata, return_counts=True), strict=True):
            lacking = (self._wanted[:, stratum] - self._have[:, stratum]).clip(0)
            exact = count * lacking / lacking.sum()
            quota = np.floor(exact + 1e-9).astype(np.int64)
            # What rounding leaves goes to the parts that earlier rounding has left short.
            claims = np.where(exact > quota + 1e-9, exact - quota - surplus, -np.inf)
            quota[np.argsort(-claims, kind="stable")[: count - quota.sum()]] += 1
            surplus += quota - exact
            self._part_of[singles[start : start + count]] = np.repeat(range(len(quota)), quota)
            self._have[:, stratum] += quota
            start += count

    def _give_each_part_each_class(self) -> None:
        """From the smallest group whose own part can spare it."""
        columns = self._counts.tocsc()
        lacks = (self._have == 0) & (self._absent > 0) & (self._have.max(axis=0) > 1)
        for part, stratum in np.argwhere(lacks).tolist():
            holders = columns.indices[slice(*columns.indptr[stratum : stratum + 2])]
            for group in holders[np.argsort(self._sizes[holders], kind="stable")].tolist():
                strata, counts = self._of(group)
                if self._have[part, stratum]:
                    break
                if (self._have[self._part_of[group], strata] > counts).all():
                    self._move(group, part)

    def _search(self, groups: np.ndarray) -> None:
        """Moves one of these groups, or swaps two, for as long as that helps."""
        strata = np.unique(self._counts[groups].indices)
        counts, parts = self._counts[groups][:, strata].toarray(), len(self._have)
        wanted, absent, totals = (
            self._wanted[:, strata],
            self._absent[:, strata],
            self._totals[strata],
        )
        others = self._have.sum(axis=1) - self._have[:, strata].sum(axis=1)
        # A move is a swap with nothing.
        swapped = np.concatenate([counts, np.zeros((parts, len(strata)))])

        def cost(have: np.ndarray, part: np.ndarray) -> np.ndarray:
            each = ((have - wanted[part]) / totals) ** 2 + absent[part] * (have == 0)
            return each.sum(axis=-1) + _EMPTY_PART * (have.sum(axis=-1) + others[part] == 0)

        for _ in range(_ROUNDS):
            before = self._part_of[groups]
            for n, group in enumerate(groups.tolist()):
                have, own = self._have[:, strata], self._part_of[group]
                theirs = np.concatenate([self._part_of[groups], np.arange(parts)])
                now, change = cost(have, np.arange(parts)), swapped - counts[n]
                after = cost(have[own] + change, own) + cost(have[theirs] - change, theirs)
                gains = np.where(theirs == own, 0, now[own] + now[theirs] - after).round(12)
                if gains[best := int(gains.argmax())] > 0:
                    self._move(group, theirs[best])
                    if best < len(groups):
                        self._move(groups[best], own)
            if np.array_equal(before, self._part_of[groups]):
                return
