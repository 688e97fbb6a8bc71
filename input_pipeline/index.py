"""What every layout is read into: classes, records and labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np


class Records(Protocol):
    """Encoded images, by number. Any thread may read any of them."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Where the image is, relative to the data set's root."""

    def read(self, index: int) -> bytes: ...


@dataclass(frozen=True)
class Files:
    """Records that are each a file under `root`."""

    root: Path
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def read(self, index: int) -> bytes:
        with open(os.path.join(self.root, self.names[index]), "rb", buffering=0) as file:
            return file.readall()


@dataclass(frozen=True)
class Split:
    records: Records
    labels: np.ndarray
    """int32 `[records]`, each a position in `Dataset.classes`."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    layout: str
    root: Path
    classes: tuple[str, ...]
    """In label order."""
    train: Split
    val: Split
