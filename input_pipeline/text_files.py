"""From the bytes of a user's file to its text."""

import math
from pathlib import Path

import charset_normalizer

from input_pipeline.errors import DataError

MAX_BYTES = 256 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for text.")
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None
    # With no threshold, every encoding that decodes matches. The library's own ranking is for
    # prose, and takes a table's `≤5µm` for Windows-1252.
    matches = charset_normalizer.from_bytes(
        data, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    first = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if first is None or "\0" in (text := str(first)):
        raise DataError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it in UTF-8.")
    return text
