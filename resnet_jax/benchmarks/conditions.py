"""What every benchmark's record states, and what it needs of the PyTorch peer."""

import datetime
import importlib.util
from typing import Any

from resnet_jax.config import Config, settings
from resnet_jax.errors import InputError

FORMAT_VERSION = 1


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def public_settings(config: Config) -> dict[str, Any]:
    """Without the paths, which hold user names: records get posted."""
    return {k: v for k, v in settings(config).items() if k not in ("workdir", "data.path")}


def require_torch() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "torchvision")):
        raise InputError(
            "--against torch needs the torch extra: make install EXTRAS=torch, "
            "or pip install torch torchvision."
        )
