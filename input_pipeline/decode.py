"""Encoded bytes to RGB pixels."""

import io

import numpy as np
import simplejpeg
from PIL import Image

from input_pipeline.errors import DataError


def decode_image(data: bytes) -> np.ndarray:
    """Decode to uint8 `[height, width, 3]`. The format is told by content, never by file name."""
    if not data:
        raise DataError("the file is empty")
    try:
        if simplejpeg.is_jpeg(data):
            return simplejpeg.decode_jpeg(data, "RGB")
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "BMP")) as image:
            return np.asarray(image.convert("RGB"))
    except (OSError, ValueError) as error:
        raise DataError(f"not a whole image ({error})") from None
