"""Other libraries' models see the pixels, and give the probabilities, that they do at home."""

import json
import random

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from input_pipeline.loose import LooseFiles
from input_pipeline.transforms import Centre, centre_or_reason
from resnet_jax.errors import InputError
from resnet_jax.training.trained import load_pretrained
from resnet_jax.weights import names
from resnet_jax.weights.model_config import read_config
from resnet_jax.weights.pretrained import Architecture
from tests.datasets import write
from tests.weights.random_weights import random_weights

TIMM = {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 16, 16]}}


def noise(path, height, width):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return Image.fromarray(pixels)


def network_input(folder, file):
    view = read_config(folder, 3, "model").preprocessing
    centre = Centre(*(getattr(view, field) for field in Centre._fields))
    return (
        centre_or_reason(centre, LooseFiles([str(file)]).source(0)) / 255 - view.mean
    ) / view.std


def test_a_resnet_that_timm_saved_loads(torch, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet18", num_classes=3, zero_init_last=False).eval()
    timm.models._hub.save_for_hf(
        model, tmp_path, {"label_names": ["cat", "dog", "fox"]}, safe_serialization=True
    )
    trained = load_pretrained(str(tmp_path))
    assert trained.classes == ("cat", "dog", "fox")
    np.testing.assert_array_equal(
        trained.variables["params"]["head"]["kernel"], model.fc.weight.detach().T
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_pixels_are_timms(torch, tmp_path, seed):
    data = pytest.importorskip("timm.data")
    rng = random.Random(seed)
    choices = {
        "interpolation": rng.choice(["bilinear", "bilinear", "bicubic", "nearest", "lanczos"]),
        "crop_pct": rng.choice([0.875, 0.95, 1.0, None]),
        "crop_mode": rng.choice(["center", "center", "squash"]),
        "mean": [0.1, 0.2, 0.3],
    }
    stated = {key: value for key, value in choices.items() if rng.random() < 0.7}
    stated["input_size"] = [3, *[rng.randint(8, 64)] * 2]
    write(tmp_path / "config.json", json.dumps(TIMM | {"pretrained_cfg": stated}))
    image = noise(file := tmp_path / "a.png", rng.randint(1, 200), rng.randint(1, 200))
    expected = data.create_transform(**data.resolve_data_config(pretrained_cfg=stated))(image)
    np.testing.assert_allclose(network_input(tmp_path, file), expected.permute(1, 2, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("stated", "resized", "resample", "box", "scale", "shift"),
    [
        # transformers rounds the crop's offsets down, where torchvision would take 8 and 2.
        ({"size": 21}, (36, 24), 3, (7, 1, 28, 22), 2 / 255, -1),
        (
            {"size": {"shortest_edge": 21}, "resample": 2, "crop_pct": None, "image_mean": 0},
            *((36, 24), 2, (7, 1, 28, 22), 2 / 255, 0),
        ),
        ({"do_rescale": False, "do_normalize": False}, (384, 384), 3, None, 1, 0),
        (
            {"image_processor_type": "ViTImageProcessor", "size": {"height": 9, "width": 9}},
            *((9, 9), 2, None, 2 / 255, -1),
        ),
    ],
)
def test_the_pixels_are_transformers(tmp_path, stated, resized, resample, box, scale, shift):
    write(tmp_path / "config.json", json.dumps({"model_type": "resnet"}))
    write(tmp_path / "preprocessor_config.json", json.dumps(stated))
    image = noise(file := tmp_path / "a.png", 40, 60)
    expected = np.asarray(image.resize(resized, resample).crop(box), float) * scale + shift
    np.testing.assert_allclose(network_input(tmp_path, file), expected, atol=1e-5)


def constant_model(folder, logits, config):
    trained = random_weights(Architecture("resnet18", width=4), tuple("abc"[: len(logits)]))
    tensors = names.to_torch(trained.variables)
    tensors |= {"fc.weight": 0 * tensors["fc.weight"], "fc.bias": np.float32(logits)}
    write(folder / "config.json", json.dumps(config))
    write(folder / "preprocessor_config.json", json.dumps({"size": 16}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def probabilities(cli, weights, file):
    (prediction,) = json.loads(cli("predict", weights, file, "--json")[1])["predictions"]
    return {guess["label"]: guess["probability"] for guess in prediction["top"]}


def test_a_single_output_is_a_sigmoid(cli, tmp_path):
    model, sigmoid = constant_model(tmp_path / "model", [-3], TIMM), 1 / (1 + np.exp(3))
    for name in ("0/a.png", "1/b.png"):
        noise(tmp_path / "data" / name, 16, 16)
    record = json.loads(cli("evaluate", model, "--data", "data", "--json")[1])
    assert record["loss"] == pytest.approx(-np.log(sigmoid * (1 - sigmoid)) / 2)
    assert {score["label"]: score["top1"] for score in record["classes"]} == {"0": 1, "1": 0}
    assert cli("export", model, "out.safetensors")[0] == 0
    assert load_file("out.safetensors")["fc.bias"].tolist() == [-3]
    found = probabilities(cli, "out.safetensors", "data/0/a.png")
    assert found == pytest.approx({"0": 1 - sigmoid, "1": sigmoid})


@pytest.mark.parametrize(
    ("labels", "classes"), [(["ill"], ("not ill", "ill")), (["well", "ill"], ("well", "ill"))]
)
def test_a_single_output_is_the_last_class_that_is_named(tmp_path, labels, classes):
    constant_model(tmp_path, [0], TIMM | {"label_names": labels})
    assert load_pretrained(str(tmp_path)).classes == classes


def test_outputs_are_read_as_their_problem_type_says(cli, tmp_path):
    noise(tmp_path / "a.png", 16, 16)
    config = {"model_type": "resnet", "problem_type": "multi_label_classification"}
    found = probabilities(cli, constant_model(tmp_path, np.log([1, 3]), config), "a.png")
    assert found == pytest.approx({"0": 0.5, "1": 0.75})
    constant_model(tmp_path, [7], config | {"problem_type": "regression"})
    (found,) = json.loads(cli("predict", tmp_path, "a.png", "--json")[1])["predictions"]
    assert list(found["values"].values()) == [7]


def test_an_image_processor_that_is_not_known_is_named(tmp_path):
    write(tmp_path / "config.json", json.dumps({"model_type": "resnet"}))
    write(tmp_path / "preprocessor_config.json", '{"image_processor_type": "LevitImageProcessor"}')
    with pytest.raises(InputError, match="not LevitImageProcessor"):
        read_config(tmp_path, 3, "model")
