"""The files that `predict` writes, and `resnet_jax.load`."""

import csv
import dataclasses
import os

import numpy as np
import pytest
from PIL import Image

import resnet_jax
from input_pipeline.loose import LooseFiles
from resnet_jax.errors import InputError
from resnet_jax.inference.heatmaps import Heatmaps, draw
from resnet_jax.inference.predictor import Answer, Predictor
from resnet_jax.storage.outputs import Guard
from resnet_jax.weights.file import write_weights
from resnet_jax.weights.pretrained import Preprocessing
from tests.datasets import encode, pixels, snapshot, write

NAMES = ("=1+1", "label", "a/b")
FILES = ("--out", "p.csv", "--embeddings", "e.npy", "--heatmaps", "maps")


@pytest.fixture
def trained(narrow, tmp_path):
    """Its last feature map has 2 x 2 cells."""
    view = Preprocessing(40, 40)
    trained = dataclasses.replace(narrow, classes=NAMES, class_names=NAMES, preprocessing=view)
    write_weights(trained, tmp_path / "w.safetensors")
    for seed, name in enumerate(("@in/a.png", "@in/c/a.png")):
        write(tmp_path / name, encode(pixels(seed, 40, 60)))
    write(tmp_path / "@in/b.png", "no image")
    return trained


def test_the_files_of_predict_agree_with_each_other_and_with_load(cli, trained, tmp_path):
    before = snapshot(tmp_path / "@in")
    assert cli("predict", "w.safetensors", "@in", *FILES)[:2] == (1, "")
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert header == ["file", "label", "probability", "'=1+1", "label (output)", "a/b"]
    assert [row[0] for row in rows] == ["'@in/a.png", "'@in/b.png", "'@in/c/a.png"]
    table, embeddings = np.array([row[2:] for row in rows[::2]], float), np.load("e.npy")
    assert (rows[1][1:], np.isnan(embeddings[1]).all()) == ([""] * 5, True)
    head = trained.variables["params"]["head"]
    powers = np.exp(embeddings[::2] @ head["kernel"] + head["bias"])
    np.testing.assert_allclose(table[:, 1:], powers / powers.sum(1, keepdims=True), rtol=1e-4)
    assert (rows[0][1].lstrip("'"), table[0, 0]) == (NAMES[powers[0].argmax()], table[0].max())
    assert Image.open("maps/c/a.png").size == Image.open("maps/a.png").size == (60, 40)
    assert snapshot(tmp_path / "@in") == before

    model, images = resnet_jax.load(tmp_path / "w.safetensors"), ["@in/a.png", pixels(1, 40, 60)]
    assert (model.classes, model.predict([]).shape) == (list(NAMES), (0, 3))
    np.testing.assert_allclose(model.predict(images), table[:, 1:], rtol=1e-4)
    np.testing.assert_allclose(model.embed(images), embeddings[::2], rtol=1e-4, atol=1e-6)
    for image, message in (("@in/b.png", "Cannot read @in/b.png"), (np.ones((9, 9, 3)), "float64")):
        with pytest.raises(InputError, match=message):
            model.predict([image])

    status, _, said = cli("predict", "w.safetensors", "@in", *FILES)  # ours may be replaced
    assert (status, "e.npy exists" in said) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("@in", "--out", "@in/p.csv"), "inside the data set"),
        (("@in", "--embeddings", "@in/c/e.npy"), "inside the data set"),
        (("@in", "--heatmaps", "@in/maps"), "inside the data set"),
        (("@in/a.png", "--heatmaps", "@in", "--overwrite"), "holds the images themselves"),
        (("@in", "--out", "mine/labels.csv"), "no report of ours"),
        (("@in", "--heatmaps", "mine"), "no report of ours"),
        (("@in", "--embeddings", "w.safetensors", "--overwrite"), "must end in .npy"),
    ],
)
def test_no_output_harms_a_file(cli, trained, tmp_path, arguments, message):
    write(tmp_path / "mine/labels.csv", "file,label\na.png,cat\n")
    write(tmp_path / "mine/a.png", encode(pixels(0)))
    before = [snapshot(tmp_path / name) for name in ("@in", "mine")]
    status, _, said = cli("predict", "w.safetensors", *arguments)
    assert (status, message in " ".join(said.split())) == (2, True), said
    assert [snapshot(tmp_path / name) for name in ("@in", "mine")] == before


def test_a_map_is_the_heads_weights_over_the_last_feature_map(trained, narrow, tmp_path):
    """Its mean is then the logit, less the bias."""
    several, files = (
        dataclasses.replace(trained, task="multilabel"),
        LooseFiles([f"{tmp_path}/@in/a.png"]),
    )
    (answer,) = Predictor(several, explain=True).answers(files)
    order, bias = np.argsort(-answer.outputs), trained.variables["params"]["head"]["bias"]
    assert (answer.explained.tolist(), answer.maps.shape) == (order.tolist(), (3, 2, 2))
    np.testing.assert_allclose(answer.maps.mean((1, 2)), (answer.outputs - bias)[order], rtol=1e-3)
    with pytest.raises(InputError, match="one cell"):
        Predictor(narrow, explain=True)


def test_each_predicted_label_has_a_folder_and_no_two_images_share_a_name(trained, tmp_path):
    files = [str(write(tmp_path / "two" / name, encode(pixels(0)))) for name in ("a.png", "a.bmp")]
    several = dataclasses.replace(trained, task="multilabel", classes=("..", "no", "a/b"))
    heatmaps = Heatmaps(tmp_path / "maps", LooseFiles(files), several)
    for index in range(2):
        heatmaps.check(Guard())
        heatmaps.write(index, Answer(np.array([1, -1, 2]), None, [2, 0, 1], np.ones((3, 2, 2))))
    found = {os.path.relpath(path, tmp_path / "maps") for path in tmp_path.glob("maps/*/*")}
    assert found == {f"{f}/a.{e}.png" for f in ("%2E%2E", "a%2Fb") for e in ("png", "bmp")}


@pytest.mark.parametrize("view", [{"short_side": 80}, {"squash": True}, {"letterbox": True}])
def test_the_heat_lies_where_the_network_saw_it(view):
    view, image = (
        Preprocessing(**{"size": 60, "short_side": 60} | view),
        np.zeros((90, 200, 3), "u1"),
    )
    image[28:34, 117:123] = 255
    cells = view.centre.pixels(image)[..., 0].astype(float)
    drawn = np.asarray(draw(Image.new("RGB", (200, 90)), cells, view)).sum(axis=2)
    half_a_cell = 200 / 60 / 2
    assert np.argwhere(drawn > 50).mean(axis=0) == pytest.approx([30.5, 119.5], abs=half_a_cell)
