"""Decode a whole data set, and list what is wrong with it."""

import functools
import hashlib
from collections.abc import Callable

from input_pipeline.errors import DataError, UnreadableImageError
from input_pipeline.index import Dataset, Problem, Split
from input_pipeline.parallel import in_order


def find_problems(
    dataset: Dataset,
    *,
    skip_unreadable: bool = False,
    workers: int = 0,
    advance: Callable[[], None] = lambda: None,
) -> list[Problem]:
    """The index's own problems, unreadable images, and images that are in both splits."""
    problems, in_val = list(dataset.problems), dict[bytes, int]()
    for split in (dataset.val, dataset.train):
        digests = in_order(functools.partial(_digest, split), len(split), workers)
        for index, digest in enumerate(digests):
            advance()
            if isinstance(digest, DataError):
                skipped = skip_unreadable and isinstance(digest, UnreadableImageError)
                problems.append(Problem("unreadable", str(digest), fatal=not skipped))
            elif split is dataset.val:
                in_val.setdefault(digest, index)
            elif digest in in_val:
                message = f"{split.path(index)} is also {dataset.val.path(in_val[digest])}."
                problems.append(Problem("in-both-splits", message))
    return problems


def _digest(split: Split, index: int) -> bytes | DataError:
    try:
        return hashlib.blake2b(split.load(index)[0], digest_size=16).digest()
    except DataError as error:
        return error
