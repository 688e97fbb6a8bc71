"""Images of more than eight bits: the range of values that becomes black to white."""

from collections.abc import Sequence

import numpy as np

PixelRange = tuple[float, float]

SIXTEEN_BITS: PixelRange = (0, 65535)

_NO_DATA = 1e30  # and beyond: how floats mark a missing pixel
_VALUES_AN_IMAGE = 2**14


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
    return f"{low:.10g} is black and {high:.10g} is white, in images of more than 8 bits"


def some_values(image: np.ndarray) -> np.ndarray:
    """A fixed sample of an image's valid values, with the lowest and the highest among them."""
    values = image.ravel()
    if image.dtype.kind == "f":
        values = values[np.abs(values.astype(np.float64)) < _NO_DATA]
    if len(values) <= _VALUES_AN_IMAGE:
        return values
    chosen = np.random.default_rng(0).integers(len(values), size=_VALUES_AN_IMAGE)
    return np.append(values[chosen], [values.min(), values.max()])


def range_of(samples: Sequence[np.ndarray]) -> PixelRange:
    """From the lowest value to the highest, unless those lie far out from all the others.

    A hot pixel, or a fill value such as -9999, would otherwise take the contrast of the rest.
    """
    values = np.concatenate(samples, dtype=np.float64)
    low, high = (values.min(), values.max()) if len(values) else (0, 1)
    if len(inner := values[(low < values) & (values < high)]):
        first, last = np.percentile(inner, (0.1, 99.9))
        if margin := (last - first) / 4:
            low, high = max(low, first - margin), min(high, last + margin)
    if all(sample.dtype.kind != "f" for sample in samples):
        return round(low), round(high)
    return float(f"{low:.6g}"), float(f"{high:.6g}")


def _own_range(image: np.ndarray) -> PixelRange:
    """That of the fewest usual bits that hold it, so that a dark image stays dark."""
    low, high = range_of([some_values(image)])
    if image.dtype.kind == "f":
        return (0, 1) if low >= 0 and 0.1 < high <= 1 else (low, high)
    fitting = (2**bits - 1 for bits in (8, 10, 12, 14, 16) if low >= 0 and high < 2**bits)
    return (0, top) if (top := next(fitting, 0)) else (low, high)
