"""Messages go to standard error; standard output holds a command's result and nothing else."""

import dataclasses
import json
import logging
import math
from typing import Any

from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is: a file name may look like markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = "Warning: " * warning + record.getMessage()
        console(stderr=True).print(text, style="bold yellow" if warning else None, soft_wrap=True)


def show_log_messages() -> None:
    for package in ("resnet_jax", "input_pipeline"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO)


def to_json(record: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    fields = record if isinstance(record, dict) else dataclasses.asdict(record)
    return json.dumps(clean(fields), indent=2)


def fail(message: str, status: int, *, as_json: bool) -> int:
    console(stderr=True).print(f"resnet-jax: {message}", style="bold red", soft_wrap=True)
    if as_json:
        print(to_json({"error": message, "exit_status": status}))
    return status
