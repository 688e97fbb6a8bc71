"""Images of more than eight bits: the range of values that becomes black to white."""

from collections.abc import Sequence

import numpy as np

PixelRange = tuple[float, float]

SIXTEEN_BITS: PixelRange = (0, 65535)

_NO_DATA = 1e30  # and beyond: how floats mark a missing pixel
_VALUES_AN_IMAGE = 2**14
_EXTREMES = 32
_HOT_PIXELS = 3
_FAR = 4
"""In spans of the other values."""


def to_eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """With no range, or one for integers where there are floats, the image's own is taken."""
    is_float = values.dtype.kind == "f"
    if pixel_range is None or (is_float and pixel_range == SIXTEEN_BITS):
        pixel_range = _own_range(values)
    low, high = pixel_range
    # Integers fill equal bins, so the whole of 16 bits gives each value's high byte.
    width = (high - low + (not is_float)) or 1
    levels = (np.clip(values.astype(np.float64), low, high) - low) * (256 / width)
    return np.nan_to_num(levels).clip(0, 255).astype(np.uint8)


def describe_range(pixel_range: Sequence[float]) -> str:
    low, high = pixel_range
    return f"{low:.9g} is black and {high:.9g} is white, in images of more than 8 bits"


def some_values(image: np.ndarray) -> np.ndarray:
    """A fixed sample of an image's valid values, its lowest and highest ones among them."""
    values = image.ravel()
    if image.dtype.kind == "f":
        values = values[np.abs(values.astype(np.float64)) < _NO_DATA]
    if len(values) <= _VALUES_AN_IMAGE:
        return values
    chosen = np.random.default_rng(0).integers(len(values), size=_VALUES_AN_IMAGE)
    ordered = np.partition(values, (_EXTREMES, -_EXTREMES))
    return np.concatenate([values[chosen], ordered[:_EXTREMES], ordered[-_EXTREMES:]])


def range_of(samples: Sequence[np.ndarray]) -> PixelRange:
    """From the lowest value to the highest, less what would take the contrast of all the rest.

    That is fill values such as -9999, a few hot pixels in an image, and a few images whose values
    lie far out. A small bright spot is none of those.
    """
    distinct = _without_fill_values(np.unique(np.concatenate(samples, dtype=np.float64)))
    if not len(distinct):
        return 0, 1
    kept = [np.sort(one[(distinct[0] <= one) & (one <= distinct[-1])]) for one in samples]
    ends = [
        (one[hot], one[-1 - hot])
        for one in kept
        if (hot := min(_HOT_PIXELS, len(one) // 64)) < len(one)
    ]
    lows, highs = np.array(ends, np.float64).T
    low, high = np.percentile(lows, 5, method="higher"), np.percentile(highs, 95, method="lower")
    if (reach := _FAR * (high - low)) > 0:
        low, high = lows[lows >= low - reach].min(), highs[highs <= high + reach].max()
        distinct = distinct[np.abs(distinct - (low + high) / 2) <= 0.75 * (high - low)]
    is_float = any(sample.dtype.kind == "f" for sample in samples)
    return (
        (float(distinct[0]), float(distinct[-1]))
        if is_float
        else (int(distinct[0]), int(distinct[-1]))
    )


def _without_fill_values(distinct: np.ndarray) -> np.ndarray:
    """Of sorted values: up to three at the bottom and one at the top, if far from all others."""
    if len(distinct) < 16:
        return distinct
    reach = _FAR * (distinct[-2] - distinct[3])
    return distinct[(distinct >= distinct[3] - reach) & (distinct <= distinct[-2] + reach)]


def _own_range(image: np.ndarray) -> PixelRange:
    """That of the fewest usual bits that hold it, so that a dark image stays dark."""
    low, high = range_of([some_values(image)])
    if image.dtype.kind == "f":
        return (0, 1) if low >= 0 and 0.1 < high <= 1 else (low, high)
    fitting = (2**bits - 1 for bits in (8, 10, 12, 14, 16) if low >= 0 and high < 2**bits)
    return (0, top) if (top := next(fitting, 0)) else (low, high)
