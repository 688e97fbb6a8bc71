"""A classifier with a single output, held as one of two classes.

The softmax of `(0, z)` is `(1 - sigmoid(z), sigmoid(z))`, so scoring and fine-tuning need no case
of their own.
"""

import dataclasses

import numpy as np

from resnet_jax.models.initializers import Variables
from resnet_jax.weights.pretrained import PretrainedModel


def as_two_classes(trained: PretrainedModel) -> PretrainedModel:
    """Any other model is returned as it is."""
    head = trained.variables["params"].get("head")
    if trained.build or head["bias"].shape != (1,) or trained.task == "regression":
        return trained
    head = {name: np.concatenate([np.zeros_like(v), v], axis=-1) for name, v in head.items()}
    return dataclasses.replace(
        trained,
        variables=_with_head(trained.variables, head),
        classes=_both(trained.classes),
        class_names=_both(trained.class_names),
        task="binary",
    )


def stored_variables(trained: PretrainedModel) -> Variables:
    """With as many outputs as the model came with."""
    if trained.task != "binary":
        return trained.variables
    head = trained.variables["params"]["head"]
    return _with_head(trained.variables, {name: value[..., 1:] for name, value in head.items()})


def _with_head(variables: Variables, head: dict[str, np.ndarray]) -> Variables:
    return {**variables, "params": {**variables["params"], "head": head}}


def _both(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) == 2:
        return names
    (name,) = names
    is_named = name not in ("0", "1", "LABEL_0")  # the last is transformers' placeholder
    return (f"not {name}", name) if is_named else ("0", "1")
