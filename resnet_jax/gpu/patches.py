"""What a recipe or a script has changed in our modules, which their files do not show."""

import inspect
import re
import sys
from typing import Any

_TRACED = tuple(f"resnet_jax.{name}" for name in ("kernels", "models", "networks", "training"))
_KNOWN = {"resnet_jax", "input_pipeline", "jax", "jaxlib", "flax", "optax", "numpy", "msgspec"}
_ADDRESS = re.compile("0x[0-9a-f]+")


def as_loaded(function: Any) -> str | None:
    """The constants and functions of the modules that `function` can reach, for a key.

    None if one of them now holds someone else's code, which may read anything.
    """
    waiting, found = [getattr(function, "func", function).__module__], {}
    while waiting:
        if (module := waiting.pop()) in found or not module.startswith(_TRACED):
            continue
        found[module] = values = _values(module)
        for value in values.values():
            homes = _homes(value)
            if {home.partition(".")[0] for home in homes} - _KNOWN - sys.stdlib_module_names:
                return None
            waiting += homes
    return _ADDRESS.sub("", repr(sorted(found.items())))


def _values(module: str) -> dict[str, Any]:
    """With the attributes of its classes. A set's order differs between processes."""
    values = dict(vars(sys.modules[module]))
    for name, value in list(values.items()):
        if inspect.isclass(value) and value.__module__ == module:
            values |= {f"{name}.{key}": part for key, part in vars(value).items()}
    return {
        name: value
        for name, value in values.items()
        if inspect.ismodule(value)
        or callable(value)
        or isinstance(value, int | float | str | tuple)
        or (name.isupper() and not isinstance(value, set | frozenset))
    }


def _homes(value: Any) -> list[str]:
    """The modules whose code it runs. A wrapper may bear the name of what it wraps."""
    value = getattr(value, "func", value)
    if inspect.ismodule(value):
        return [value.__name__]
    homes = (getattr(value, "__module__", None), getattr(value, "__globals__", {}).get("__name__"))
    return [home for home in homes if home]
