"""Reading the data of `evaluate` as the model's own run did, unless the user says otherwise."""

import contextlib
import os
from collections.abc import Callable, Container
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.index import LabelColumns
from input_pipeline.layouts import find_images
from input_pipeline.layouts.classes import Found
from resnet_jax.config import Config, DataConfig, override
from resnet_jax.errors import InputError
from resnet_jax.storage import paths
from resnet_jax.training.data import data_folder
from resnet_jax.weights.pretrained import PretrainedModel

_SETTINGS = ("data.target", "data.group", "data.splits", "data.task")


def find_labelled(data: str, given: dict[str, str], load: Callable[[], PretrainedModel]) -> Found:
    if others := [key for key in given if key not in _SETTINGS]:
        raise InputError(f"{others[0]} cannot apply: evaluate takes only {', '.join(_SETTINGS)}.")
    try:
        if not os.path.exists(os.path.expanduser(folder := data_folder(data))):
            return find_images(folder)  # which refuses it, before any download
        trained = load()
        own = Config(data=DataConfig(target=trained.columns[0], group=trained.columns[1]))
        said = override(own, given).data
        task = "classes" if trained.task == "binary" else trained.task
        if said.task not in ("auto", task):
            raise InputError(f"data.task is {said.task}, but the model's is {task}. Leave it out.")
        columns = LabelColumns(said.target, task, said.group, trained.classes)
        is_own = trained.data_path and _real(trained.data_path) == _real(data)
        splits = given.get("data.splits", trained.splits if is_own else None)
        try:
            return _read(folder, splits, columns, given)
        except DataError as refusal:
            if not splits and "data.splits" in str(refusal) and trained.splits:
                with contextlib.suppress(DataError):
                    return _read(folder, trained.splits, columns, given)
            raise
    except DataError as error:
        raise InputError(str(error)) from None


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _read(
    folder: str | Path, splits: str | None, columns: LabelColumns, given: Container[str]
) -> Found:
    """New data need not have the run's columns, but must have those that the user names."""
    try:
        found = find_images(folder, splits, paths.cache_root() / "index", columns)
    except DataError as refusal:
        if "data.target" not in given and "has no column" in str(refusal):
            raise InputError(f"{refusal} Name the true answers with --target.") from None
        raise
    for key in ("target", "group"):
        if (
            f"data.{key}" in given
            and (name := getattr(columns, key))
            and not getattr(found.columns, key)
        ):
            raise InputError(
                f"data.{key} cannot apply: {folder} has no column {name!r} for its images."
            )
    return found
