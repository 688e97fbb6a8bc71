"""Starting from trained weights, and the other settings of the fast recipes."""

import dataclasses
import json
import random
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import resnet_jax
from input_pipeline.layouts import find_images
from input_pipeline.layouts.classes import assemble
from resnet_jax.config import override, public_settings
from resnet_jax.errors import InputError
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.training import finetune, tasks
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.resizing import resize, size_in_epoch
from resnet_jax.training.trained import load_pretrained
from resnet_jax.weights.file import write_weights
from resnet_jax.weights.pretrained import Architecture
from tests.benchmark.conftest import card  # noqa: F401
from tests.training.small import small_config
from tests.weights.random_weights import random_weights


@pytest.fixture(scope="module")
def pretrained():
    return random_weights(Architecture("resnet18", "small", 2), ("x", "y"))


def test_a_frozen_backbone_stays_while_the_head_learns_on_growing_images(
    pretrained, small_set, tmp_path, monkeypatch
):
    write_weights(pretrained, path := tmp_path / "weights.safetensors")
    changes = {"model.weights": str(path), "model.freeze_backbone": True, "epochs": 2}
    changes |= {"resizing.start": 8, "resizing.until": 0.5, "data.val_image_size": 12}
    config = small_config(data__path=str(small_set), workdir=str(tmp_path / "run"), **changes)
    seen = []

    def watched(images, size):
        jax.debug.callback(lambda: seen.append(size))
        return resize(images, size)

    monkeypatch.setattr(tasks, "resize", watched)
    resnet_jax.train(config)
    devices = len(seen) // 10
    assert seen == [8] * 5 * devices + [16] * 5 * devices

    path.unlink()  # a run that has begun needs it no longer
    assert len(resnet_jax.train(config).history) == 2
    with pytest.raises(InputError, match=r"does not fit a change of model\.weights"):
        resnet_jax.train(override(config, {"model.weights": "other"}), accept_changes=True)
    tuned = load_pretrained(str(tmp_path / "run"), latest=True)
    assert (tuned.architecture, tuned.preprocessing.size) == (pretrained.architecture, 12)
    head = tuned.variables["params"].pop("head")
    backbone = {name: p for name, p in pretrained.variables["params"].items() if name != "head"}
    jax.tree.map(
        np.testing.assert_array_equal, tuned.variables, pretrained.variables | {"params": backbone}
    )
    adopted = override(config, {"model.width": 2, "model.stem": "small"})
    first = TrainStep(adopted, 3, data_mesh(8)).initial_state().params["head"]
    assert 1e-3 < np.abs(head["bias"] - first["bias"]).max() < 1
    assert "model.weights" not in public_settings(config)


def test_a_runs_network_is_found_before_jax_starts(finished):
    """Or a memory limit would come too late, and one process of many would start it alone."""
    program = """
import sys, jax._src.xla_bridge as bridge
from resnet_jax.config import Config, override
from resnet_jax.training.finetune import find_weights
decided, weights = find_weights(override(Config(), {"model.weights": sys.argv[1]}), None)
assert decided["model.width"] == 4 and not bridge.backends_are_initialized()
assert weights().architecture.name == decided["model.name"] == "resnet18"
"""
    subprocess.run([sys.executable, "-c", program, finished[1].workdir], check=True)


def test_a_benchmark_times_the_weights_network(cli, card, pretrained, tmp_path):  # noqa: F811
    write_weights(pretrained, tmp_path / "w.safetensors")
    scan = ("bench", "train", "--config=finetune", "--batch-sizes=8", "--json", "--set")
    found = json.loads(cli(*scan, "model.weights=w.safetensors")[1])["settings"]
    assert [found[f"model.{key}"] for key in ("name", "stem", "width")] == ["resnet18", "small", 2]
    status, _, said = cli(*scan, "model.weights=gone.safetensors")
    assert (status, "Going on with resnet50" in said) == (0, True)


def test_the_head_is_kept_for_the_same_classes_in_any_order(pretrained):
    new = {"params": {"head": "new"}}
    assert finetune.start_from(pretrained, new, ("x", "z"))["params"]["head"] == "new"
    kept = finetune.start_from(pretrained, new, ("y", "x"))["params"]["head"]
    for name, value in pretrained.variables["params"]["head"].items():
        np.testing.assert_array_equal(kept[name], value[..., ::-1])


def test_weights_for_another_normalisation_are_refused(pretrained, tmp_path):
    view = dataclasses.replace(pretrained.preprocessing, mean=(0.5, 0.5, 0.5))
    write_weights(dataclasses.replace(pretrained, preprocessing=view), tmp_path / "w.safetensors")
    with pytest.raises(InputError, match="normalised by"):
        finetune.find_weights(small_config(model__weights=str(tmp_path / "w.safetensors")), None)


@pytest.mark.parametrize(("name", "blocks"), [("resnet18", 8), ("resnet50", 16)])
def test_zero_init_silences_the_last_norm_of_each_block(name, blocks):
    config = small_config(model__name=name, model__zero_init_residual=True)
    params = TrainStep(config, 3, data_mesh(8)).initial_state().params
    leaves = jax.tree.leaves_with_path(params)
    silent = [path[-2].key for path, leaf in leaves if path[-1].key == "scale" and not leaf.any()]
    assert silent == ["norm2" if name == "resnet18" else "norm3"] * blocks


def test_sizes_rise_from_the_start_and_always_reach_the_end():
    config = small_config(epochs=8, resizing__start=8, resizing__end=20, resizing__sizes=4)
    assert [size_in_epoch(config, epoch) for epoch in range(8)] == [8, 8, 12, 12, 16, 16, 20, 20]
    rng = random.Random(0)
    for _ in range(200):
        changes = {"epochs": rng.randint(1, 30), "resizing.until": rng.choice([0, rng.random(), 1])}
        other = override(config, changes | {"resizing.sizes": rng.randint(2, 6)})
        sizes = [size_in_epoch(other, epoch) for epoch in range(other.epochs)]
        assert (sizes, sizes[-1]) == (sorted(sizes), 20)
        assert len(set(sizes)) <= other.resizing.sizes


@pytest.mark.parametrize("size", [10, 24])
def test_the_device_resizes_as_pillow_does(size):
    image = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    expected = Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR)
    resized = jax.jit(resize, static_argnums=1)(image[None].astype(np.float32), size)
    np.testing.assert_allclose(resized[0], expected, atol=1.2)


def test_settings_can_be_chosen_without_the_validation_split(small_set):
    dataset = assemble(find_images(small_set), 0.2, always_hold_out=True)
    assert (len(dataset.train), len(dataset.val)) == (33, 9)
    assert all(name.startswith("train/") for name in dataset.val.records.names)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resizing.start": 32}, "images only grow"),
        ({"resizing.end": 4}, "needs 8 px"),
        ({"model.freeze_backbone": True}, "set model.weights too"),
        ({"model.weights": "gone.safetensors"}, "gone.safetensors does not exist"),
    ],
)
def test_bad_settings_change_nothing(small_set, tmp_path, changes, message):
    config = small_config(data__path=str(small_set), workdir=str(tmp_path / "run"), **changes)
    with pytest.raises(InputError, match=message):
        resnet_jax.train(config)
    assert not (tmp_path / "run").exists()
