"""An image as a trained network is shown it. Workers run this, so it imports little."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from input_pipeline.crops import centre_crop, scaled_shape
from input_pipeline.errors import DataError
from input_pipeline.index import Source

_LARGEST_WHOLE = 2**24  # pixels after resizing, which only a thin strip exceeds


class Centre(NamedTuple):
    """Those fields of a model's preprocessing that choose its pixels."""

    size: int
    short_side: int
    interpolation: str
    library: str
    squash: bool


def centre_or_reason(centre: Centre, source: Source) -> np.ndarray | str:
    try:
        image = source.load()[1]
    except DataError as error:
        return str(error)
    if (centre.library, centre.interpolation) == ("resnet-jax", "bilinear"):
        return centre_crop(image, centre.size, centre.short_side)
    return _with_pillow(image, centre)


def _with_pillow(image: np.ndarray, centre: Centre) -> np.ndarray:
    """The very pixels of the other libraries: one level's difference moves a probability by 1%."""
    size, side = centre.size, centre.short_side
    height, width = (
        (side, side) if centre.squash else scaled_shape(len(image), image.shape[1], side)
    )
    rounded = int if centre.library == "transformers" else round
    top, left = rounded((height - size) / 2), rounded((width - size) / 2)
    picture, resample = Image.fromarray(image), Image.Resampling[centre.interpolation.upper()]
    if height * width <= _LARGEST_WHOLE:
        whole = np.asarray(picture.resize((width, height), resample))
        return whole[top : top + size, left : left + size]
    x0, x1 = (x * picture.width / width for x in (left, left + size))
    y0, y1 = (y * picture.height / height for y in (top, top + size))
    return np.asarray(picture.resize((size, size), resample, (x0, y0, x1, y1)))
