"""Reading a result file, which may be damaged, someone else's, or from another release."""

import json
import math
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from resnet_jax.benchmark.conditions import FORMAT_VERSION
from resnet_jax.errors import InputError

KINDS = ("train", "input", "scan", "suite", "infer", "hardware")
SUITE_FILE = "suite.json"
MAX_BYTES = 2**24

_LARGEST = 1e30

T = TypeVar("T")


def read_record(path: Path) -> tuple[str, dict[str, Any]]:
    """Its kind and its fields, in which every number is finite."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file. Give a result's JSON file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than a result can be ({MAX_BYTES // 2**20} MiB).")
    try:  # from bytes, this takes a BOM and UTF-16 too
        fields = json.loads(data, parse_constant=_number, parse_float=_number, parse_int=_whole)
    except (ValueError, RecursionError) as error:
        reason = str(error)[:100] if data.strip() else "it is empty"
        raise InputError(f"{path} is damaged, or is not JSON ({reason}). Copy it again.") from None
    kind = fields.get("benchmark", fields.get("kind")) if isinstance(fields, dict) else None
    version = fields.get("format_version") if isinstance(kind, str) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{path} is of a newer format: version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade resnet-jax."
        )
    if kind not in KINDS or type(version) is not int or version < 1:
        raise InputError(f"{path} is not a result of resnet-jax bench or resnet-jax hardware.")
    return kind, fields


def convert(fields: Any, shape: type[T], path: Path) -> T:
    try:
        return msgspec.convert(fields, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, str(error)) from None


def damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged ({reason[:200]}). Copy it again, or measure again.")


def _number(text: str) -> float:
    value = float(text)
    if not math.isfinite(value) or abs(value) > _LARGEST:
        raise ValueError(f"{text[:20]} is out of range")
    return value


def _whole(text: str) -> int:
    _number(text)
    return int(text)
