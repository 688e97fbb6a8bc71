"""Which part of an image the network sees, and at what size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

_ATTEMPTS = 10
_AREA = (0.08, 1.0)
_MAX_ASPECT = 4 / 3
RESIZED_CROP_DRAWS = 2 + 2 * _ATTEMPTS


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def random_resized_box(height: int, width: int, draws: Sequence[float]) -> Box:
    """Inception's crop, with the distribution of torchvision's `RandomResizedCrop`."""
    across, down, *attempts = draws
    for area_draw, aspect_draw in zip(attempts[::2], attempts[1::2], strict=True):
        area = height * width * (_AREA[0] + area_draw * (_AREA[1] - _AREA[0]))
        aspect = _MAX_ASPECT ** (2 * aspect_draw - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return Box(int(across * (width - w + 1)), int(down * (height - h + 1)), w, h)
    w, h = min(width, round(height * _MAX_ASPECT)), min(height, round(width * _MAX_ASPECT))
    return Box((width - w) // 2, (height - h) // 2, w, h)


def resized_crop(image: np.ndarray, box: Box, size: int) -> np.ndarray:
    """The box at `size` x `size`, with an antialiased bilinear filter."""
    crop = image[box.top : box.top + box.height, box.left : box.left + box.width]
    return np.asarray(Image.fromarray(crop).resize((size, size), Image.Resampling.BILINEAR))


def centre_crop(image: np.ndarray, size: int, short_side: int) -> np.ndarray:
    """torchvision's `Resize(short_side)` and then `CenterCrop(size)`."""
    height, width = image.shape[:2]
    if height == width == size == short_side:
        return image
    new_height, new_width = (side * short_side // min(height, width) for side in (height, width))
    top, left = round((new_height - size) / 2), round((new_width - size) / 2)
    x, y = width / new_width, height / new_height
    # Only the pixels that the crop keeps are computed.
    box = (left * x, top * y, min((left + size) * x, width), min((top + size) * y, height))
    return np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR, box))
