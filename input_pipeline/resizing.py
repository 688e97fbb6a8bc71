"""torchvision's antialiased bilinear filter. Workers run this: import little."""

import threading

import numpy as np
from PIL import Image

try:
    import cykooz_resizer as simd
except ModuleNotFoundError:  # it has no wheel for Linux on Arm
    simd = None

Region = tuple[float, float, float, float]


def resize(image: np.ndarray, height: int, width: int, region: Region | None = None) -> np.ndarray:
    """uint8 RGB at a new size, read-only. `region` is `(left, top, width, height)` in `image`.

    cykooz-resizer is within one level of Pillow at a third of its cost. OpenCV is faster still, but
    has no such filter: its `INTER_LINEAR` aliases, and its `INTER_AREA` is up to 90 levels away.
    Its copies in and out are 7% of a photograph's time. Sparing them takes four bytes a pixel,
    which is slower.
    """
    if simd is None:
        return _with_pillow(image, height, width, region)
    source = simd.ImageData(image.shape[1], image.shape[0], simd.PixelType.U8x3, _bytes(image))
    target = simd.ImageData(width, height, simd.PixelType.U8x3)
    options = _tools.whole
    if region:
        options = simd.ResizeOptions(_tools.filter, crop_box=simd.CropBox(*region))
    _tools.resizer.resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)


def _bytes(image: np.ndarray) -> bytes:
    """In one copy, by rows. `tobytes` of a crop would go pixel by pixel."""
    rows = image.reshape(len(image), -1)
    return (rows.view(f"V{rows.shape[1]}") if rows.strides[1] == 1 else rows).tobytes()


def _with_pillow(image: np.ndarray, height: int, width: int, region: Region | None) -> np.ndarray:
    picture = Image.fromarray(np.ascontiguousarray(image))
    left, top, across, down = region or (0, 0, *picture.size)
    box = (left, top, min(left + across, picture.width), min(top + down, picture.height))
    return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR, box))


class _Tools(threading.local):
    """A resizer holds scratch memory behind a lock, so each thread has its own."""

    def __init__(self) -> None:
        if simd is not None:
            self.resizer = simd.Resizer()
            self.filter = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
            self.whole = simd.ResizeOptions(self.filter)


_tools = _Tools()
