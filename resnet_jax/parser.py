"""argparse, made to end a slip as any other bad input does, and to say what was probably meant."""

import argparse
import difflib
import importlib.metadata
import re
import sys
from typing import Any, NoReturn

from resnet_jax.config import Config, settings
from resnet_jax.errors import InputError

_KEYS = tuple(settings(Config()))


class Parser(argparse.ArgumentParser):
    """Raises `InputError` for a command line that it cannot read."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Before Python 3.13, argparse takes -1e-3 for a flag, and the message would miss the point.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Each command refuses its own strays. argparse would answer with the program's usage."""
        found, strays = super().parse_known_args(args, namespace)
        if strays:
            raise InputError(f"Unknown argument {' '.join(strays)}. {self._advice(strays[0])}")
        return found, strays

    def error(self, message: str) -> NoReturn:
        (self.print_usage if self._is_command else self.print_help)(sys.stderr)
        raise InputError(f"{message[0].upper()}{message[1:]}.")

    @property
    def _is_command(self) -> bool:
        return self.get_default("run") is not None

    def _advice(self, stray: str) -> str:
        if not self._is_command:
            return "Flags go after the command."
        flags, word = self._option_string_actions, stray.partition("=")[0]
        is_flag = word.startswith("-")
        if is_flag and (dashed := "--" + word.lstrip("-").replace("_", "-")) in flags:
            return f"Did you mean {dashed}?"
        if "--set" in flags:
            if not is_flag and "=" in stray:
                return f"Each setting takes a --set of its own: --set {stray}"
            name = word.lstrip("-").replace("-", "_")
            keys = [key for key in _KEYS if f".{key}".endswith(f".{name}")]
            if is_flag and len(keys) == 1:
                return f"Did you mean --set {keys[0]}=VALUE?"
        if is_flag and (near := difflib.get_close_matches(word, flags, n=1, cutoff=0.75)):
            return f"Did you mean {near[0]}?"
        return f"See {self.prog} --help."


def version() -> str:
    try:
        return importlib.metadata.version("resnet-jax")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
