"""How a measurement ended, in the words that records keep."""

import re
from typing import Literal

from resnet_jax.errors import lacks_memory

Status = Literal["ok", "out of memory", "failed"]

_FOLDERS = re.compile(r"(?<![\w/])(/[^\s/'\"]+)+/")


def status_of(message: str) -> Status:
    return "out of memory" if lacks_memory(message) else "failed"


def public(message: str) -> str:
    """On one line, and without folders, which hold user names: records get posted."""
    return _FOLDERS.sub("", " ".join(message.split()))
