"""Resizing with an antialiased bilinear filter, as torchvision does it.

The pixels are within one level of Pillow's, at a third of its cost. OpenCV is faster still, but
has no such filter: its `INTER_LINEAR` aliases, and its `INTER_AREA` is up to 90 levels away.
"""

import threading

import numpy as np
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)


class _Tools(threading.local):
    """A resizer holds scratch memory behind a lock, so each thread has its own."""

    def __init__(self) -> None:
        self.resizer = Resizer()
        self.filter = ResizeAlg.convolution(FilterType.bilinear)
        self.whole = ResizeOptions(self.filter)


_tools = _Tools()


def resize(
    image: np.ndarray,
    height: int,
    width: int,
    region: tuple[float, float, float, float] | None = None,
) -> np.ndarray:
    """uint8 RGB at a new size, read-only. `region` is `(left, top, width, height)` in `image`."""
    # `tobytes` of a crop goes pixel by pixel with the GIL held; the copy goes by rows without it.
    pixels = np.ascontiguousarray(image).tobytes()
    source = ImageData(image.shape[1], image.shape[0], PixelType.U8x3, pixels)
    target = ImageData(width, height, PixelType.U8x3)
    options = ResizeOptions(_tools.filter, crop_box=CropBox(*region)) if region else _tools.whole
    _tools.resizer.resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)
