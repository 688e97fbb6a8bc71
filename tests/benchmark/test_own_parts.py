"""The measuring commands, given a recipe with a model, an optimizer or a loss of its own."""

import json

import pytest

from resnet_jax.baselines.workload import require_torch

RECIPE = """
import flax.linen as nn
import optax
from resnet_jax.config import *

class Net(nn.Module):
    classes: int
    dtype: object

    @nn.compact
    def __call__(self, images, train):
        x = nn.Sequential([nn.Dense(4), nn.BatchNorm(not train)], name="trunk")(images)
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros, name="out")(x.mean((1, 2)))

def get_config():
    return Config(
        batch_size=4,
        precision="fp32",
        data=DataConfig(image_size=8, synthetic_classes=3),
        model=ModelConfig(build=Net),
        optimizer=OptimizerConfig(build=lambda schedule: optax.adagrad(schedule)),
        loss=lambda logits, targets: optax.softmax_cross_entropy(logits, targets),
    )
"""
OUR_MODEL = "--set model.name=resnet18"


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "own.py").write_text(RECIPE)
    return lambda command: cli(*command.split())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bench train --config own.py --against torch", "model.build and optimizer.build and loss"),
        (f"bench train --config own.py {OUR_MODEL} --against torch", "own optimizer.build and"),
        ("bench train --config own.py --against flax --batch-sizes", "the same program"),
        ("bench infer --config own.py --against torch", "own model.build."),
        ("profile --config own.py --against torch", "own model.build"),
        ("tune --config own.py", "kernels of our ResNets"),
        ("bench train --config demo --set optimizer.name=lamb --against torch", "but not lamb"),
        ("bench train --config demo --set optimizer.ema=0.9 --against torch", "nor averages"),
        ("bench suite --set optimizer.clip_norm=1 --against torch", "neither clips"),
    ],
)
def test_no_baseline_does_other_mathematics(run, card, monkeypatch, command, cause):
    monkeypatch.setattr("resnet_jax.benchmark.cases.require_torch", require_torch)
    status, _, err = run(command)
    assert (status, cause in err, card.asked) == (2, True, []), err


def test_a_record_names_the_parts_and_is_not_paired_with_ours(run, card, tmp_path):
    ours = f"bench train --config own.py {OUR_MODEL} --set optimizer.name=sgd --json"
    _, out, err = run(ours)
    assert (json.loads(out)["custom_parts"], "own code: loss" in err) == (["loss"], True)
    (tmp_path / "a.json").write_text(out)
    (tmp_path / "b.json").write_text(json.dumps(json.loads(out) | {"custom_parts": []}))
    assert json.loads(run("compare a.json b.json --json")[1])["same_code"] == []


def test_training_and_inference_run_the_recipes_own_model(run, in_this_process):
    status, out, _ = run("bench train --config own.py --steps 1 --json")
    (result,) = json.loads(out)["results"]
    assert (status, result["parameters"]) == (0, (3 + 1) * 4 + 2 * 4 + (4 + 1) * 3)
    status, out, _ = run("bench infer --config own.py --steps 1 --batch-sizes 2 --json")
    record = json.loads(out)
    assert (status, record["custom_parts"], len(record["skipped"])) == (0, ["model.build"], 3)
    assert record["results"][0]["error"] < 1e-5
