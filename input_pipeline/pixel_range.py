"""One range of values for all the deep images of a set, found from its training images."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from input_pipeline.decode import decode_as_stored
from input_pipeline.depth import PixelRange, range_of, some_values, to_eight_bits
from input_pipeline.errors import DataError, NotADatasetError
from input_pipeline.fingerprint import SAMPLED_IMAGES, evenly_spaced
from input_pipeline.index import Split

FEWEST_LEVELS = 8
"""An image that keeps fewer of its values apart has lost its contrast."""


def parse_pixel_range(text: str) -> PixelRange:
    with contextlib.suppress(ValueError):
        low, high = map(float, text.split(","))
        if -math.inf < low < high < math.inf:
            return low, high
    raise NotADatasetError(
        f"data.pixel_range is {text!r}, but must be auto, each, or LOW,HIGH, such as 0,4095."
    )


def find_pixel_range(train: Split) -> PixelRange | None:
    """From evenly spaced images. None if all of those have eight bits."""
    with ThreadPoolExecutor(8) as pool:
        chosen = evenly_spaced(train, SAMPLED_IMAGES)
        found = zip(chosen, pool.map(lambda index: _deep_values(train, index), chosen), strict=True)
        samples = {index: values for index, values in found if values is not None and len(values)}
    if not samples:
        return None
    whole = range_of(list(samples.values()))
    # Within one type, a dim image is dim. Between types, the numbers mean different things.
    widest = max(samples, key=lambda index: np.ptp(samples[index].astype(float)))
    for index, values in samples.items():
        if values.dtype.name != samples[widest].dtype.name and loses_contrast(values, whole):
            raise NotADatasetError(
                f"No one range suits these images: {_describe(train, index, values)}, but "
                f"{_describe(train, widest, samples[widest])}. Save them alike, or give --set "
                "data.pixel_range=each, which scales each image by itself."
            )
    return whole


def loses_contrast(values: np.ndarray, pixel_range: PixelRange | None) -> bool:
    levels = to_eight_bits(values, pixel_range)
    return len(np.unique(levels)) < FEWEST_LEVELS < len(np.unique(values)) / 2


def _deep_values(split: Split, index: int) -> np.ndarray | None:
    if split.records.names[index].lower().endswith((".jpg", ".jpeg")):
        return None
    with contextlib.suppress(DataError):  # reported when training reaches it
        pixels = decode_as_stored(split.source(index).stored())
        if pixels.dtype != np.uint8:
            return some_values(pixels[..., : 3 if pixels.shape[2] >= 3 else 1])
    return None


def _describe(split: Split, index: int, values: np.ndarray) -> str:
    return f"{split.path(index)} has {values.dtype.name} from {values.min():g} to {values.max():g}"
