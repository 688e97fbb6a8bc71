"""Checking a setting against its annotation, and reading it from text."""

import types
import typing
from typing import Any, Literal

from resnet_jax.errors import InputError


def _without_none(kind: Any) -> tuple[Any, bool]:
    if isinstance(kind, types.UnionType):
        return typing.get_args(kind)[0], True
    return kind, False


def has_type(value: Any, kind: Any) -> bool:
    kind, optional = _without_none(kind)
    if value is None:
        return optional
    if typing.get_origin(kind) is Literal:
        return value in typing.get_args(kind)
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int | float) and abs(value) < 1e300  # not NaN or infinite
    return isinstance(value, kind)


_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def parse(key: str, annotation: Any, text: str) -> Any:
    kind, optional = _without_none(annotation)
    word = text.strip().lower()
    if optional and word == "none" and kind is not str:
        return None
    try:
        if kind is bool:
            return _BOOLEANS[word]
        if kind in (int, float):
            return kind(word)
    except (KeyError, ValueError):
        raise InputError(wrong_type(key, annotation, text)) from None
    return text if kind is str else word


def wrong_type(key: str, annotation: Any, value: Any) -> str:
    return f"{key} is {value!r}, but must be {in_words(annotation)}."


def in_words(annotation: Any) -> str:
    kind, _ = _without_none(annotation)
    names = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
    return names.get(kind) or "one of " + ", ".join(typing.get_args(kind))
