"""Telling one data set from another, wherever it lies and whether or not it is packed."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from input_pipeline.errors import UnreadableImageError
from input_pipeline.index import Dataset, Split

SAMPLED_IMAGES = 256
"""Reading them all would take as long as an epoch."""
_KNOWN_IMAGES = 4 * (SAMPLED_IMAGES - 1) + 1  # so spaced, they include those
KNOWN_HELD_OUT = 10_000
COPIES = 0.05
"""Public sets have a few images in two splits. A larger share is the training set itself."""
_READERS = 8


@dataclass(frozen=True)
class Seen:
    """The images of a run, by digests of their content."""

    trained: tuple[str, ...]
    trained_share: float
    """How much of all that it trained on those are."""
    validated: tuple[str, ...]
    validated_share: float

    @classmethod
    def of(cls, dataset: Dataset) -> "Seen | None":
        """None for a packed set that does not know its originals, which may have other bytes."""
        if dataset.layout == "packed" and not dataset.train.digests:
            return None
        train = evenly_spaced(dataset.train, _KNOWN_IMAGES)
        val = evenly_spaced(dataset.val, KNOWN_HELD_OUT if dataset.held_out else _KNOWN_IMAGES)
        return cls(
            _distinct(digests(dataset.train, train)),
            len(train) / len(dataset.train),
            _distinct(digests(dataset.val, val)),
            len(val) / max(len(dataset.val), 1),
        )

    def after(self, earlier: "Seen") -> "Seen":
        """What was trained on stays so."""
        trained = _distinct([*earlier.trained, *self.trained])
        share = min(self.trained_share, earlier.trained_share)
        return Seen(trained, share, self.validated, self.validated_share)

    def trained_among(self, found: Iterable[str]) -> float:
        """An estimate of how many of these images were trained on, and not also validated on."""
        trained = set(self.trained) - set(self.validated)
        return sum(digest in trained for digest in found) / self.trained_share

    def trained_count(self, found: Sequence[str]) -> int:
        """That estimate as a count, which is never more than there are."""
        return min(round(self.trained_among(found)), len(found))

    def trained_groups(self, each: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Whether each of these images is known to be trained on, or to share a group with one."""
        is_trained = np.isin(each, self.trained) & ~np.isin(each, self.validated)
        return is_trained if groups is None else np.isin(groups, groups[is_trained])


def fingerprint(split: Split) -> dict[str, str]:
    """Digests of all labels, of all file names, and of the bytes of evenly spaced images."""
    with ThreadPoolExecutor(_READERS) as pool:
        chosen = evenly_spaced(split, SAMPLED_IMAGES)
        contents = "".join(pool.map(lambda index: _digest(_readable(split, index)), chosen))
    return index_fingerprint(split) | {"contents": _digest(contents.encode())}


def index_fingerprint(split: Split) -> dict[str, str]:
    """The part that opens no file."""
    names = "\n".join(name.rpartition("/")[2] for name in split.records.names)
    labels = split.labels.astype("<i4" if split.labels.ndim == 1 else "<f4")
    return {
        "labels": _digest(labels.tobytes()),
        "file names": _digest(names.encode(errors="backslashreplace")),
    }


def digests(split: Split, chosen: Iterable[int] | None = None) -> list[str]:
    """Of these images, or of all. One with no bytes has an empty digest."""
    chosen = range(len(split)) if chosen is None else chosen
    if split.digests:
        return [split.digests[index] for index in chosen]
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(lambda index: content_digest(split.source(index).stored()), chosen))


def content_digest(data: bytes) -> str:
    return _digest(data)[:12] if data else ""


def evenly_spaced(split: Split, most: int) -> list[int]:
    return np.linspace(0, len(split) - 1, min(len(split), most)).astype(int).tolist()


def _distinct(found: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(found) - {""}))


def _readable(split: Split, index: int) -> bytes:
    try:
        return split.load(index)[0]
    except UnreadableImageError:
        return b""  # as `data pack` keeps it


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
