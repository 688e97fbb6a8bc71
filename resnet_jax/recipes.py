"""Recipes: Python files with a `get_config()`, found by path or by name."""

import dataclasses
import os
import pkgutil
import re
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from resnet_jax.config import Config, check, override, settings, unknown_key_message
from resnet_jax.errors import InputError
from resnet_jax.text import did_you_mean

_recipe_folders: list[str] = []
"""Those that are on `sys.path` only because a recipe lies in them."""


def recipe_folder() -> Path:
    """`configs/` of a checkout, which a wheel carries inside the package."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in recipe_folder().glob("*.py"))


def load_recipe(file_or_name: str | os.PathLike[str]) -> Config:
    """Run a recipe and check its config. Unless the recipe names it, it takes the file's name."""
    path = _find(Path(os.path.expanduser(file_or_name)))
    _import_from(str(path.parent.resolve()))
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        raise InputError(_describe(path, error)) from None
    if not isinstance(config, Config):
        raise InputError(f"{path} must define get_config(), which returns a Config.")
    try:
        check(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    name = path.stem if config.name == Config.name else config.name
    return dataclasses.replace(config, name=name, recipe=str(path.resolve()))


def describe(config: Config) -> dict[str, Any]:
    """As JSON, from which `rebuild` makes the same config in another process."""
    if config.custom_parts and not config.recipe:
        raise InputError(
            f"This runs in a process of its own, which can get {config.custom_parts[0]} only "
            "from a recipe's file. Put the config in one."
        )
    has_code = config.custom_parts or config.on_metrics
    return {"recipe": config.recipe if has_code else None, "settings": settings(config)}


def rebuild(described: dict[str, Any]) -> Config:
    base = load_recipe(described["recipe"]) if described["recipe"] else Config()
    return override(base, described["settings"])


def _import_from(folder: str) -> None:
    """Let a recipe import the modules beside it, and not an earlier recipe's of the same names."""
    if folder in sys.path and folder not in _recipe_folders:
        return
    others = [other for other in _recipe_folders if other != folder]
    if folder == str(recipe_folder().resolve()):  # a user's recipe may start from one of ours
        _recipe_folders[:] = [*others, folder]
    else:
        _recipe_folders[:] = [folder, *others]
        beside = {module.name for module in pkgutil.iter_modules([folder])}
        for name in [name for name in sys.modules if name.partition(".")[0] in beside]:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if any(map(file.is_relative_to, others)):
                del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry not in _recipe_folders] + _recipe_folders


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    # `configs/tiny.py`, as the docs write it, also works away from a checkout.
    by_name = path.parent in (Path(), Path("configs"))
    if by_name and path.name.removesuffix(".py") in recipe_names():
        return recipe_folder() / f"{path.stem}.py"
    near = did_you_mean(path.stem, recipe_names()) if by_name else ""
    raise InputError(
        f"There is no recipe {path}.{near} "
        f"Give a Python file, or one of {', '.join(recipe_names())}."
    )


def _describe(path: Path, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    where = f"{path}, line {lines[-1]}" if lines else str(path)
    if unknown := re.search(r"Config.__init__.*unexpected keyword argument '(\w+)'", str(error)):
        return f"{where}: {unknown_key_message(unknown[1])}"
    return f"{where}: {type(error).__name__}: {error}"
