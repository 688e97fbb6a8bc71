"""A split's decoded images: kept in memory if they fit, and skipped if unreadable and allowed."""

from collections.abc import Callable

import numpy as np

from input_pipeline.errors import DataError, UnreadableImageError
from input_pipeline.index import Split

MAX_SKIPPED_IN_A_ROW = 100
_SAMPLE = 16


class Images:
    """`prepare` is the part of the transform that is the same every epoch.

    With `shape`, it gives that shape and the images are kept in one array. Without, they differ.
    """

    def __init__(
        self,
        split: Split,
        prepare: Callable[[np.ndarray], np.ndarray],
        shape: tuple[int, int, int] | None,
        *,
        room_bytes: float,
        skip: bool,
    ) -> None:
        self._split, self._prepare, self._skip = split, prepare, skip
        self.skipped: dict[int, str] = {}
        """The reason for each unreadable image met so far."""
        self.kept_bytes = 0
        if room_bytes > 0:
            needed = len(split) * (int(np.prod(shape)) if shape else self._typical_bytes())
            self.kept_bytes = needed if needed <= room_bytes else 0
        self._room = room_bytes
        self._array = (
            np.empty((len(split), *shape), np.uint8) if shape and self.kept_bytes else None
        )
        self._in_array = np.zeros(len(split), bool)
        self._loose: dict[int, np.ndarray] = {}

    def get(self, index: int) -> tuple[int, np.ndarray]:
        """The image and its index. One that is skipped gives way to the next that can be read."""
        for offset in range(min(MAX_SKIPPED_IN_A_ROW, len(self._split))):
            candidate = (index + offset) % len(self._split)
            if candidate not in self.skipped:
                try:
                    return candidate, self._load(candidate)
                except UnreadableImageError as error:
                    if not self._skip:
                        raise UnreadableImageError(
                            f"{error} Replace or remove it, or pass over such files with "
                            "--set data.skip_unreadable=true."
                        ) from None
                    self.skipped[candidate] = str(error)
        raise DataError(f"{self.skipped[index]} Nor can the {offset} images after it be read.")

    def all_kept(self, indices: np.ndarray) -> np.ndarray | None:
        """The images in one gather, if every one is in memory."""
        if self._array is None or not self._in_array[indices].all():
            return None
        return self._array.take(indices, axis=0)

    def _load(self, index: int) -> np.ndarray:
        if self._array is not None and self._in_array[index]:
            return self._array[index]
        if (image := self._loose.get(index)) is not None:
            return image
        image = self._prepare(self._split.load(index)[1])
        if self._array is not None:
            self._array[index], self._in_array[index] = image, True
        elif self.kept_bytes and image.nbytes <= self._room:  # the estimate may have been low
            self._loose[index], self._room = image, self._room - image.nbytes
        return image

    def _typical_bytes(self) -> int:
        sizes = []
        for index in np.linspace(0, len(self._split) - 1, _SAMPLE).astype(int):
            try:
                sizes.append(self._split.load(index)[1].nbytes)
            except DataError:
                continue  # reported when training reaches it
        return int(np.mean(sizes or [0]))
