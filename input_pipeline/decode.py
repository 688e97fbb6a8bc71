"""Encoded bytes to RGB pixels. Every reader, cache and packer decodes through this module."""

import contextlib
import io
import struct

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from input_pipeline.errors import UnreadableImageError

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_EXIF = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112


def decode_image(data: bytes) -> np.ndarray:
    """Decode to uint8 `[height, width, 3]`, as a viewer shows it. Raises `ValueError`.

    The format is told by content. EXIF rotation is applied, transparency lies over white, and 16
    bits are scaled to 8. An image of more than `MAX_PIXELS` is refused from its header.
    """
    if not data:
        raise UnreadableImageError("the file is empty")
    pixels, exif = _decode_plain_jpeg(data) or _decode_with_pillow(data)
    return _upright(pixels, _orientation(exif)) if exif else pixels


def _decode_plain_jpeg(data: bytes) -> tuple[np.ndarray, bytes] | None:
    """The fast path. Whatever it finds odd is left to Pillow, which reads more and says why not."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("CMYK", "YCCK") or height * width > MAX_PIXELS:
            return None
        return simplejpeg.decode_jpeg(data, "RGB"), _jpeg_exif(data)
    except (ValueError, KeyError) as error:
        if "premature end" in str(error).lower():  # Pillow may fill the rest with grey
            raise UnreadableImageError("it is truncated") from None
        return None


def _jpeg_exif(data: bytes) -> bytes:
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] != b"\xda":  # up to the pixels
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1 : at + 2] == b"\xe1" and data.startswith(_EXIF, at + 4):
            return data[at + 4 : end]
        at = end
    return b""


def _decode_with_pillow(data: bytes) -> tuple[np.ndarray, bytes]:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImageError(f"{too_large} ({image.width} x {image.height})")
            image.load()  # this turns a TIFF upright, and finds EXIF that follows a PNG's pixels
            return _rgb(image), image.info.get("exif", b"")
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(too_large) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(f"it is none of {', '.join(_FORMATS)}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise whatever they run into
        raise UnreadableImageError(f"it is damaged ({error})") from None


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise UnreadableImageError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _orientation(exif: bytes) -> int:
    """The tag's value, or 1 (upright) if the block is damaged. Pillow's reader would warn."""
    tiff = exif.removeprefix(_EXIF)
    with contextlib.suppress(struct.error, KeyError):
        order = {b"II": "<", b"MM": ">"}[tiff[:2]]
        (start,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                return value if 1 <= value <= 8 else 1
    return 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])
