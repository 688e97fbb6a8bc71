"""Decode a whole data set, and list what is wrong with it."""

import hashlib
from collections.abc import Callable

import numpy as np

from input_pipeline.decode import decode_as_stored
from input_pipeline.depth import some_values
from input_pipeline.errors import DataError, UnreadableImageError
from input_pipeline.images import MAX_SKIPPED_IN_A_ROW
from input_pipeline.index import Dataset, Problem, Source, Split
from input_pipeline.pixel_range import loses_contrast
from input_pipeline.workers import in_order


def find_problems(
    dataset: Dataset,
    *,
    skip_unreadable: bool = False,
    workers: int = 0,
    advance: Callable[[], None] = lambda: None,
) -> list[Problem]:
    """The index's own problems, and images that are unreadable, flat, or there twice."""
    problems = list(dataset.problems)
    first_seen: dict[bytes, tuple[Split, int]] = {}
    for split in reversed(dataset.splits.values()):
        in_a_row = 0
        for index, result in enumerate(in_order(_inspect, split, workers)):
            advance()
            in_a_row = in_a_row + 1 if isinstance(result, DataError) else 0
            if isinstance(result, DataError):
                skipped = skip_unreadable and isinstance(result, UnreadableImageError)
                too_many = in_a_row >= min(MAX_SKIPPED_IN_A_ROW, len(split))
                fatal = split is not dataset.test and (too_many or not skipped)
                problems.append(Problem("unreadable", str(result), fatal))
                continue
            digest, flat = result
            if flat:
                problems.append(Problem("no-contrast", flat))
            other, at = first_seen.setdefault(digest, (split, index))
            if other is not split or at != index:
                agree = np.array_equal(other.labels[at], split.labels[index])
                kind = "duplicate" if agree else "two-labels"
                message = f"{split.path(index)} is also {other.path(at)}."
                problems.append(Problem(kind if other is split else "in-both-splits", message))
    return problems


def _inspect(source: Source) -> tuple[bytes, str] | DataError:
    """The file's digest, and a sentence if the set's range leaves it without contrast."""
    try:
        with source.named_in_errors():
            pixels = decode_as_stored(data := source.read(*source.arguments))
    except DataError as error:
        return error
    flat = ""
    if pixels.dtype != np.uint8 and loses_contrast(
        values := some_values(pixels), source.pixel_range
    ):
        flat = (
            f"{source.path} spans {values.min():g} to {values.max():g}, which the set's range "
            "turns into nearly one value. data.pixel_range=each scales each image by itself."
        )
    return hashlib.blake2b(data, digest_size=16).digest(), flat
