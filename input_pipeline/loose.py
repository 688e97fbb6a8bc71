"""Images without labels, named one by one or by their folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from input_pipeline.depth import PixelRange
from input_pipeline.errors import DataError
from input_pipeline.index import Source, read_file
from input_pipeline.index_cache import IndexCache
from input_pipeline.layouts.file_types import UNREAD_FORMATS
from input_pipeline.layouts.scan import Scanner, inside


@dataclass(frozen=True)
class LooseFiles:
    paths: Sequence[str]
    pixel_range: PixelRange | None = None

    @classmethod
    def find(cls, arguments: Sequence[str]) -> Self:
        """A file is taken as it is, there or not. A folder gives its images at any depth."""
        paths = []
        for argument in arguments:
            if not (folder := Path(argument)).is_dir():
                paths.append(argument)
                continue
            try:
                names = list(
                    (scanner := Scanner(IndexCache(folder, None))).images_under(folder, ".")
                )
                # These are then reported one by one, as any unreadable image is.
                for place, listing in scanner.walk(folder):
                    names += [
                        inside(place, n) for kind in UNREAD_FORMATS for n in listing.names(kind)
                    ]
            except OSError as error:
                raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
            if not names:
                raise DataError(f"The folder {argument} holds no images.")
            paths += [os.path.join(argument, name.removeprefix("./")) for name in names]
        return cls(paths)

    def __len__(self) -> int:
        return len(self.paths)

    def source(self, index: int) -> Source:
        return Source(self.paths[index], read_file, (self.paths[index],), self.pixel_range)
