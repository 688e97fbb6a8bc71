"""What every layout is read into: classes, records and labels."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from input_pipeline.decode import decode_image
from input_pipeline.depth import PixelRange
from input_pipeline.errors import DataError, UnreadableImageError

MAX_RECORD_BYTES = 256 * 2**20

LabelKind = Literal["classes", "multilabel", "regression"]
"""One class for each image, any number of labels, or numbers."""

Read = tuple[Callable[..., bytes], tuple[Any, ...]]
"""A module-level function and its arguments, which give an image's bytes in any process."""


class Records(Protocol):
    """Encoded images, by number. Any thread may ask for any of them."""

    @property
    def root(self) -> Path: ...

    @property
    def names(self) -> Sequence[str]:
        """Where each image is, relative to `root`."""

    def reader(self, index: int) -> Read: ...


def require_small(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise UnreadableImageError(f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB")


@dataclass(frozen=True)
class Files:
    """Records that are each a file."""

    root: Path
    names: Sequence[str]

    def reader(self, index: int) -> Read:
        return read_file, (f"{self.root}/{self.names[index]}",)

    def folders(self) -> Counter[str]:
        """How many of the files each folder holds."""
        return Counter([name.rpartition("/")[0] for name in self.names])


def read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        require_small(os.fstat(file.fileno()).st_size)
        return file.readall()


class Selection:
    """Some of another's records."""

    def __init__(self, records: Records, chosen: np.ndarray) -> None:
        self._records, self._chosen = records, chosen
        self.root, self.names = records.root, [records.names[index] for index in chosen]

    def reader(self, index: int) -> Read:
        return self._records.reader(int(self._chosen[index]))


class Source(NamedTuple):
    """All that a worker needs to know of one image."""

    path: str
    read: Callable[..., bytes]
    arguments: tuple[Any, ...]
    pixel_range: PixelRange | None = None

    def load(self) -> tuple[bytes, np.ndarray]:
        """The bytes and the pixels, or an error that names the image."""
        with self.named_in_errors():
            data = self.read(*self.arguments)
            return data, decode_image(data, self.pixel_range)

    def stored(self) -> bytes:
        """Empty if it is lastingly unreadable, as `data pack` keeps such a record."""
        with contextlib.suppress(UnreadableImageError), self.named_in_errors():
            return self.read(*self.arguments)
        return b""

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UnreadableImageError as error:
            raise UnreadableImageError(f"Cannot read {self.path}: {error}.") from None
        except OSError as error:
            # Other faults of a file system come and go, so skipping them would not be repeatable.
            lasting = isinstance(error, FileNotFoundError | PermissionError)
            kind = UnreadableImageError if lasting else DataError
            raise kind(f"Cannot read {self.path}: {error.strerror or error}.") from None


@dataclass(frozen=True)
class Split:
    records: Records
    labels: np.ndarray
    """For classes, int32 `[records]`, each a position in `Dataset.classes`. Otherwise float32
    `[records, outputs]`: 0 or 1 for each label, or the targets in their own units."""
    pixel_range: PixelRange | None = None
    """What becomes black to white in a deep image. With None, each has its own."""
    digests: Sequence[str] | None = None
    """Of each record's file as it was before packing, where those are known."""
    groups: np.ndarray | None = None
    """int `[records]`. Those with one number, such as a patient's, are never parted."""

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, chosen: np.ndarray) -> "Split":
        digests = self.digests and [self.digests[index] for index in chosen]
        groups = None if self.groups is None else self.groups[chosen]
        records = Selection(self.records, chosen)
        return Split(records, self.labels[chosen], self.pixel_range, digests, groups)

    def path(self, index: int) -> Path:
        return self.records.root / self.records.names[index]

    def source(self, index: int) -> Source:
        path = f"{self.records.root}/{self.records.names[index]}"
        return Source(path, *self.records.reader(index), self.pixel_range)

    def load(self, index: int) -> tuple[bytes, np.ndarray]:
        return self.source(index).load()


@dataclass(frozen=True)
class Problem:
    kind: str
    message: str
    fatal: bool = False
    """Whether it stops training."""


@dataclass(frozen=True)
class Unused:
    path: str
    """A folder, from the one that was given."""
    files: int
    reason: str


class LabelColumns(NamedTuple):
    """What the user has said of a label table: `data.target`, `data.task` and `data.group`."""

    target: str | None = None
    task: str = "auto"
    group: str | None = None
    outputs: Sequence[str] = ()
    """Those of the model that is to be scored, with its `task`. The table is read to fit them."""


@dataclass(frozen=True)
class Dataset:
    layout: str
    root: Path
    classes: tuple[str, ...]
    """The outputs in order: classes, labels, or target columns."""
    train: Split
    val: Split
    test: Split | None = None
    """Training never looks at it."""
    held_out: bool = False
    """Whether `val` was taken out of the training images."""
    holdout: float | None = None
    """The share that was asked for then, also if that was before packing."""
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    """What the user should know about how the set was read."""
    unused: tuple[Unused, ...] = ()
    task: LabelKind = "classes"
    columns: LabelColumns = LabelColumns()
    """How a label table was read."""
    joins_identical: bool = True
    """Whether the splits that we make keep identical images together. Older runs' do not."""

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val} | ({"test": self.test} if self.test else {})

    @property
    def pixel_range(self) -> PixelRange | None:
        return self.train.pixel_range

    def require_sound(self) -> "Dataset":
        for problem in self.problems:
            if problem.fatal:
                raise DataError(problem.message)
        return self

    def with_pixel_range(self, pixel_range: PixelRange | None) -> "Dataset":
        splits: dict[str, Any] = {
            name: replace(split, pixel_range=pixel_range) for name, split in self.splits.items()
        }
        return replace(self, **splits)
