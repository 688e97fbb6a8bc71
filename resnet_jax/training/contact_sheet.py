"""A grid of samples with their labels, as one picture."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

if TYPE_CHECKING:
    from resnet_jax.training.preview import Sample

SAMPLES = 32
_COLUMNS, _TILE, _GAP, _CAPTION = 8, 160, 8, 36


def contact_sheet(samples: Sequence["Sample"], names: Mapping[str, str]) -> Image.Image:
    columns = min(_COLUMNS, len(samples))
    width, height = _TILE + _GAP, _TILE + _CAPTION
    size = (columns * width + _GAP, math.ceil(len(samples) / columns) * height + _GAP)
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(13)
    for number, sample in enumerate(samples):
        # A tile of its own for each, which cuts off a long name.
        tile = Image.new("RGB", (_TILE, height), "white")
        image = Image.fromarray(sample.image)
        tile.paste(image.resize((_TILE, _TILE), 0 if image.width < _TILE else Image.Resampling.BOX))
        lines = [
            f"{share:.0%} {names[name]}" if len(sample.shares) > 1 else names[name]
            for name, share in sample.shares.items()
        ]
        ImageDraw.Draw(tile).text((0, _TILE + 1), "\n".join(lines), "black", font, spacing=2)
        sheet.paste(tile, (_GAP + number % columns * width, _GAP + number // columns * height))
    return sheet


def is_sheet(path: Path) -> bool:
    """By the grid's size and its white margin. Raises `OSError` for what is no image."""
    with contextlib.suppress(Image.DecompressionBombError), Image.open(path) as image:
        columns, spare_width = divmod(image.width - _GAP, _TILE + _GAP)
        rows, spare_height = divmod(image.height - _GAP, _TILE + _CAPTION)
        fits = columns == _COLUMNS or (rows == 1 and columns < _COLUMNS)
        if fits and not spare_width and not spare_height and 0 < rows * columns <= SAMPLES:
            return min(image.crop((0, 0, image.width, _GAP // 2)).convert("L").tobytes()) > 224
    return False
