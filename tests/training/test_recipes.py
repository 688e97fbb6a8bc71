"""Each recipe for real data, end to end on a mock tree, with small images and one block."""

import json
import math

import pytest

import resnet_jax
from resnet_jax.config import override
from resnet_jax.models.resnet import ARCHITECTURES, Bottleneck
from resnet_jax.recipes import load_recipe
from resnet_jax.weights.file import write_weights
from resnet_jax.weights.pretrained import Architecture
from tests.weights.random_weights import random_weights


@pytest.mark.parametrize(
    "name", ["imagenet", "imagenet_fast", "tiny_fast", "tiny_best", "finetune"]
)
def test_a_recipe_trains_a_model_that_can_be_used(cli, name, small_set, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "resnet50", (Bottleneck, (1, 0, 0, 0)))
    recipe = load_recipe(name)
    sides = {
        "data.image_size": recipe.data.image_size,
        "data.val_image_size": recipe.data.val_image_size,
        "data.padding": recipe.data.padding,
        "resizing.start": recipe.resizing.start,
        "resizing.end": recipe.resizing.end,
    }
    changes = {key: math.ceil(side / 8) for key, side in sides.items()}
    changes |= {"data.path": str(small_set), "batch_size": 8, "epochs": 2, "model.width": 4}
    if recipe.model.weights:
        weights = random_weights(Architecture("resnet50", width=4), ("x", "y"))
        write_weights(weights, path := tmp_path / "weights.safetensors")
        changes["model.weights"] = str(path)
    result = resnet_jax.train(override(recipe, changes))
    assert [row.step for row in result.history] == [5, 10]
    scores = json.loads(cli("evaluate", result.workdir, "--data", small_set, "--json")[1])
    assert scores["loss"] == pytest.approx(result.best.val_loss, rel=0.03)
