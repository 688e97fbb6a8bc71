"""The TIFFs of science, which Pillow cuts to eight bits, to three channels or to one page."""

import io

import numpy as np
import tifffile

from input_pipeline.errors import UnreadableImageError

_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_ORIENTATION_TAG = 274


def read_deep_tiff(data: bytes, max_pixels: int) -> tuple[np.ndarray, int] | None:
    """`[height, width, channels]` and the orientation. None if it is an ordinary picture."""
    tifffile.logger().disabled = True  # it reports every odd tag
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        same = sum(
            other.shape == page.shape and not other.aspage().is_reduced for other in file.pages
        )
        if (pages := max(same, file.series[0].size // page.size) * page.imagedepth) > 1:
            raise UnreadableImageError(
                f"it is a stack of {pages:,} pages. Save the one to use, or each, as its own file"
            )
        colours = page.samplesperpixel - sum(extra in _ALPHA for extra in page.extrasamples[:1])
        is_deep = str(page.dtype) not in ("uint8", "bool", "None")
        is_printed = page.photometric == tifffile.PHOTOMETRIC.SEPARATED and colours == 4
        is_padded = page.photometric == tifffile.PHOTOMETRIC.RGB and colours == 4 and not is_deep
        if colours not in (1, 3) and not is_printed and not (is_padded and _is_blank(page)):
            raise too_many_channels(page.samplesperpixel)
        if not is_deep or is_printed or page.imagelength * page.imagewidth > max_pixels:
            return None
        orientation = int(page.tags.valueof(_ORIENTATION_TAG, 1))
        return _channels_last(page), orientation


def too_many_channels(count: int) -> UnreadableImageError:
    return UnreadableImageError(
        f"it has {count} channels, where one or three are read. Save those to use as grey or RGB"
    )


def _channels_last(page: tifffile.TiffPage) -> np.ndarray:
    values = page.asarray(maxworkers=1)
    return np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]


def _is_blank(page: tifffile.TiffPage) -> bool:
    return not np.ptp(_channels_last(page)[..., 3])
