"""Reading the data of `evaluate` as the model's own run did, unless the user says otherwise."""

import contextlib
import os
from collections.abc import Callable

from input_pipeline.errors import DataError
from input_pipeline.index import LabelColumns
from input_pipeline.layouts import find_images
from input_pipeline.layouts.classes import Found
from resnet_jax.config import Config, DataConfig, override
from resnet_jax.errors import InputError
from resnet_jax.storage import paths
from resnet_jax.training.data import data_folder
from resnet_jax.weights.pretrained import PretrainedModel

_SETTINGS = ("data.target", "data.group", "data.splits")


def find_labelled(data: str, given: dict[str, str], load: Callable[[], PretrainedModel]) -> Found:
    if others := [key for key in given if key not in _SETTINGS]:
        raise InputError(f"{others[0]} cannot apply: evaluate takes only {', '.join(_SETTINGS)}.")
    folder, cache = data_folder(data), paths.cache_root() / "index"
    try:
        if not os.path.exists(os.path.expanduser(folder)):  # said before any download
            return find_images(folder)
        trained = load()
        own = Config(data=DataConfig(target=trained.columns[0], group=trained.columns[1]))
        said, task = (
            override(own, given).data,
            "classes" if trained.task == "binary" else trained.task,
        )
        columns = LabelColumns(said.target, task, said.group, trained.classes)
        try:
            return find_images(folder, given.get("data.splits"), cache, columns)
        except DataError as refusal:
            if "data.splits" not in given and "data.splits" in str(refusal) and trained.splits:
                with contextlib.suppress(DataError):
                    return find_images(folder, trained.splits, cache, columns)
            raise
    except DataError as error:
        raise InputError(str(error)) from None
