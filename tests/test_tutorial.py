import csv
import json
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from resnet_jax.models.resnet import ARCHITECTURES, BasicBlock
from resnet_jax.weights.file import write_weights
from resnet_jax.weights.pretrained import Architecture
from tests.training.small import ROOT
from tests.weights.random_weights import random_weights

SHADES = {"benign": 60, "malignant": 190}


def test_the_tutorials_five_commands(cli, tmp_path, monkeypatch):
    """As they are typed, but that a tiny network stands in for the hub's."""
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setitem(ARCHITECTURES, "resnet18", (BasicBlock, (1, 0, 0, 0)))
    write_weights(random_weights(Architecture("resnet18", width=8), ("x", "y")), tmp_path / "w")
    (images := tmp_path / "lab" / "images").mkdir(parents=True)
    rng, rows = np.random.default_rng(0), [("image", "diagnosis", "patient")]
    for number in range(80):
        label = "benign" if number % 4 else "malignant"
        pixels = rng.normal(SHADES[label], 9, (1, 1, 3)).astype(np.uint8)
        Image.fromarray(pixels).resize((20, 20)).save(images / f"img_{number:04}.jpg")
        rows.append((f"img_{number:04}", label, f"P{number // 8}"))
    with (images.parent / "labels.csv").open("w") as file:
        csv.writer(file).writerows(rows)

    commands = re.findall(r"^resnet-jax (.*)", (ROOT / "docs/tutorial.md").read_text(), re.M)
    assert len(commands) == 5
    small = ["--set=model.weights=w", "--set=data.image_size=16", "--batch-size=8", "--lr=0.03"]
    for command in map(shlex.split, commands):
        status, _, said = cli(*command, *(small if command[0] == "train" else ()))
        assert status == 0, said

    new = shutil.copy(images / "img_0000.jpg", tmp_path)
    status, _, said = cli("predict", "checkpoints/finetune", new, "--heatmaps", images / "maps")
    assert (status, "inside the data set" in said) == (2, True)

    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig") as file:
        predictions = list(csv.DictReader(file))
    assert [row["label"] for row in predictions] == [row[1] for row in rows[1:]]
    assert "malignant" in (tmp_path / "evaluation.html").read_text()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    batch = np.array([np.full((3, 16, 16), shade / 255, np.float32) for shade in SHADES.values()])
    (logits,) = session.run(["logits"], {"images": batch})
    assert [classes[index] for index in logits.argmax(axis=1)] == list(SHADES)
