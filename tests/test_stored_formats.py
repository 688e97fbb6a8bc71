"""What earlier releases stored must open whole. Never regenerate a fixture: add another.

`format-1.tar.xz` holds `packed`, made from `write_class_folders(train=2, val=1)`, and `run`, one
epoch on it with the settings below. `format-2.tar.xz` holds `run`, on the same images, which was
stopped one step into the second of its two epochs.

`format-3.tar.xz` holds `packed` (format 2), from a table of twelve images with ages and groups;
`run`, one epoch of `AGES` on it; and its export (format 2).

`sweeps-1.tar.xz` holds `tables`, two epochs of `TABLES` on the generated `prices.csv`, with its
`predictions.csv`; and `pictures`, one epoch of `PICTURES` on `images`. Its one trained member is
the experiment of `run`, so only the score is kept. `exports-1.tar.xz` holds an export of each.
`strategies-1.json` is what `PICTURES` measures without `--part`.
"""

import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import resnet_jax
from input_pipeline.layouts import open_dataset
from resnet_jax.config import override
from resnet_jax.recipes import load_recipe
from resnet_jax.sweep.results import read_results
from resnet_jax.training.trained import load_pretrained
from resnet_jax.weights.pretrained import Architecture, Holdout, Preprocessing
from tests.datasets import pixels, write_class_folders
from tests.training.small import rows_of

TABLES = """sweep --config mlp --data prices.csv --target price --workdir tables --batch-size 8
    --set model.width=4 --set model.depth=1 --set precision=fp32 --over optimizer.lr=0.01,0.1"""
PICTURES = """sweep --config demo --data images --workdir pictures --epochs 1 --batch-size 2
    --set model.width=1 --set data.image_size=16 --seeds 2 --part 1/2"""
AGES = """train --config demo --data packed --workdir run --batch-size 2 --lr 0.001
    --set model.width=1 --set data.image_size=16 --set precision=fp32
    --set optimizer.name=muon --set optimizer.ema=0.5"""


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / f"fixtures/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture
def stored(tmp_path):
    unpack("format-1", tmp_path)
    unpack("format-2", tmp_path / "2")
    return tmp_path


def test_a_packed_set_of_format_1_has_its_images(stored):
    packed = open_dataset(stored / "packed")
    source = open_dataset(write_class_folders(stored / "source", train=2, val=1))
    assert packed.classes == source.classes
    for split, expected in ((packed.train, source.train), (packed.val, source.val)):
        np.testing.assert_array_equal(split.labels, expected.labels)
        for index in range(len(expected)):
            np.testing.assert_array_equal(split.load(index)[1], expected.load(index)[1])


@pytest.mark.parametrize(("run", "step"), [("run", 0), ("2/run", 1)])
def test_a_run_of_each_format_continues(stored, run, step, capsys):
    settings = {"data.path": str(stored / "packed"), "workdir": str(stored / run), "epochs": 2}
    settings |= {"batch_size": 2, "model.width": 1, "data.image_size": 16}
    first, second = resnet_jax.train(override(load_recipe("demo"), settings)).history
    assert f"Continuing at step {step} of 3 in epoch 2" in capsys.readouterr().err
    assert (first.val_loss, second.step) == (pytest.approx((1.028774, 1.031309)[step]), 6)
    assert second.val_loss == pytest.approx(first.val_loss, rel=0.3)


def test_a_regression_of_format_3_continues_and_its_export_predicts(cli, tmp_path):
    unpack("format-3", tmp_path)
    packed = open_dataset(tmp_path / "packed")
    for split in (packed.train, packed.val):
        for index, age in enumerate(split.labels[:, 0]):
            np.testing.assert_array_equal(split.load(index)[1], pixels(int(age - 100) // 7))
    assert (len(packed.train), len(set(packed.train.groups)), len(packed.val)) == (8, 4, 4)
    found = resnet_jax.load(tmp_path / "weights.safetensors").predict([pixels(0), pixels(1)])
    np.testing.assert_allclose(found[:, 0], [146.2785, 134.1721], rtol=1e-4)
    status, _, said = cli(*AGES.split(), "--epochs", 2)
    assert (status, "Continuing at step 0 of 4 in epoch 2" in said) == (0, True), said
    first, second = rows_of(tmp_path / "run")
    assert (float(first["val_mae"]), second["step"]) == (pytest.approx(10.56578), "8")


def test_weights_of_format_1_give_their_logits(tmp_path):
    unpack("exports-1", tmp_path)
    trained = load_pretrained(str(tmp_path / "weights.safetensors"))
    assert trained.architecture == Architecture("resnet18", "small", 1)
    assert trained.classes == trained.class_names == ("ant", "bee", "cat")
    assert trained.preprocessing == Preprocessing(16, 16, pixel_range=(0, 65535))
    assert trained.holdout == Holdout(0.1, "652010bbd6e31d46")
    images = 2 * np.sin(np.arange(2 * 16 * 16 * 3, dtype=np.float32)).reshape(2, 16, 16, 3)
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(trained.architecture.model(3).apply)(trained.variables, images)
    expected = [[0.217981, -0.277764, -0.204614], [-0.411634, -0.078135, -0.003402]]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_table_model_of_format_1_predicts(cli, tmp_path):
    for name in ("exports-1", "sweeps-1"):
        unpack(name, tmp_path)
    found = json.loads(cli("predict", "table-model.safetensors", "prices.csv", "--json")[1])
    assert (found["target"], found["members"]) == ("price", [1])
    values = [row["prediction"] for row in found["predictions"][:3]]
    assert values == pytest.approx([5230.8445, 4581.2870, 4852.4422])


def test_a_sweep_on_tables_of_format_1_reports_predicts_and_continues(cli, tmp_path):
    unpack("sweeps-1", tmp_path)
    (before,) = json.loads(cli("report", "tables", "--json")[1])["sweeps"]
    assert [one["val_loss"] for one in before["members"]] == pytest.approx([203621.1, 83743.9])
    for number in "01":
        assert cli("predict", "tables", "prices.csv", "--member", number, "--out", number)[0] == 0
    *each, mean = (
        np.loadtxt(f, delimiter=",", skiprows=1)[:, 1] for f in (*"01", "predictions.csv")
    )
    np.testing.assert_allclose(np.mean(each, axis=0), mean, rtol=1e-6)

    status, _, said = cli(*TABLES.split(), "--batch-size", 4, "--set", "model.depth=2")
    assert (status, "--epochs 2 --batch-size 8 --set model.depth=1 to" in said) == (2, True), said
    status, _, said = cli(*TABLES.split(), "--epochs", 3)
    assert (status, "Continuing, with 4 epochs done" in said) == (0, True), said
    unbroken = [201921.1, 56690.5]
    for number, curves in read_results(tmp_path / "tables").curves.items():
        assert curves["val_loss"][:2] == before["curves"][str(number)]["val_loss"]
        assert curves["val_loss"][2] == pytest.approx(unbroken[number], rel=1e-3)


def test_a_sweep_on_images_of_format_1_reports_predicts_and_is_known_again(cli, stored):
    unpack("sweeps-1", stored)
    shutil.copytree(stored / "run", stored / "pictures/members/0", dirs_exist_ok=True)
    (part := stored / "pictures/parts/1-of-1").mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "fixtures/strategies-1.json", part / "strategies.json")
    (found,) = json.loads(cli("report", "pictures", "--json")[1])["sweeps"]
    assert [one["status"] for one in found["members"]] == ["done", "unfinished"]
    (choice,) = found["strategies"]
    assert (choice["members"], choice["chosen"]["strategy"]) == ([0, 1], "processes")
    assert [round(trial["images_per_second"]) for trial in choice["trials"]] == [1816, 3477, 1811]
    assert "40.7%  ant" in cli("predict", "pictures", "images/val/ant")[1]

    results = (stored / "pictures/results.csv").read_text()
    status, _, said = cli(*PICTURES.split())
    assert (status, "nothing to do" in said) == (0, True), said
    assert (stored / "pictures/results.csv").read_text() == results
