"""What every layout is read into: classes, records and labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from input_pipeline.decode import decode_image
from input_pipeline.errors import DataError, UnreadableImageError

MAX_RECORD_BYTES = 256 * 2**20


class Records(Protocol):
    """Encoded images, by number. Any thread may read any of them."""

    @property
    def root(self) -> Path: ...

    @property
    def names(self) -> Sequence[str]:
        """Where each image is, relative to `root`."""

    def read(self, index: int) -> bytes: ...


def require_small(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise UnreadableImageError(f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB")


@dataclass(frozen=True)
class Files:
    """Records that are each a file."""

    root: Path
    names: Sequence[str]

    def read(self, index: int) -> bytes:
        with open(f"{self.root}/{self.names[index]}", "rb", buffering=0) as file:
            require_small(os.fstat(file.fileno()).st_size)
            return file.readall()


class Selection:
    """Some of another's records."""

    def __init__(self, records: Records, chosen: np.ndarray) -> None:
        self._records, self._chosen = records, chosen
        self.root, self.names = records.root, [records.names[index] for index in chosen]

    def read(self, index: int) -> bytes:
        return self._records.read(int(self._chosen[index]))


@dataclass(frozen=True)
class Split:
    records: Records
    labels: np.ndarray
    """int32 `[records]`, each a position in `Dataset.classes`."""

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, chosen: np.ndarray) -> "Split":
        return Split(Selection(self.records, chosen), self.labels[chosen])

    def path(self, index: int) -> Path:
        return self.records.root / self.records.names[index]

    def load(self, index: int) -> tuple[bytes, np.ndarray]:
        """An image's bytes and pixels, or an error that names it."""
        try:
            data = self.records.read(index)
            return data, decode_image(data)
        except UnreadableImageError as error:
            raise UnreadableImageError(f"Cannot read {self.path(index)}: {error}.") from None
        except OSError as error:
            # Other faults of a file system come and go, so skipping them would not be repeatable.
            lasting = isinstance(error, FileNotFoundError | PermissionError)
            kind = UnreadableImageError if lasting else DataError
            raise kind(f"Cannot read {self.path(index)}: {error.strerror or error}.") from None


@dataclass(frozen=True)
class Problem:
    kind: str
    message: str
    fatal: bool = False
    """Whether it stops training."""


@dataclass(frozen=True)
class Dataset:
    layout: str
    root: Path
    classes: tuple[str, ...]
    """In label order."""
    train: Split
    val: Split
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    """What the user should know about how the set was read."""
