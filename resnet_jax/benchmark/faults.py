"""How a measurement ended, in the words that records keep."""

import re
from typing import Literal

from resnet_jax.errors import lacks_memory

__all__ = ["Status", "lacks_memory", "public", "summarise"]

Status = Literal["ok", "out of memory", "failed"]

_FOLDERS = re.compile(r"(?<![\w/])(/[^\s/'\"]+)+/")


def summarise(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def public(message: str) -> str:
    """On one line, and without folders, which hold user names: records get posted."""
    return _FOLDERS.sub("", " ".join(message.split()))
