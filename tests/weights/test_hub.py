"""Real models from the hub, against timm's own answers."""

import csv
import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from resnet_jax.errors import InputError
from resnet_jax.training.trained import load_pretrained
from tests.weights.test_files import assert_same_variables

RESNET18, RESNET50 = "hf:timm/resnet18.a1_in1k", "hf:timm/resnet50.a1_in1k"


@pytest.fixture(scope="module", autouse=True)
def _reachable():
    try:
        url = huggingface_hub.hf_hub_url(RESNET18[3:], "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=30)
    except Exception as error:
        pytest.skip(f"needs the Hugging Face hub: {error!r:.100}")


def test_predictions_are_timms(cli, shared_data):
    with open(shared_data / "photos" / "expected.csv") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: float(row["probability"]))[:8]
    files = [shared_data / "photos" / row["file"] for row in rows]  # those that it is least sure of
    status, printed, _ = cli("predict", RESNET50, *files, "--json")
    tops = [prediction["top"][0] for prediction in json.loads(printed)["predictions"]]
    assert (status, [top["index"] for top in tops]) == (0, [int(row["predicted"]) for row in rows])
    expected = [float(row["probability"]) for row in rows]
    assert [top["probability"] for top in tops] == pytest.approx(expected, abs=1e-3)


def test_microsofts_copy_has_timms_weights_and_its_own_preprocessing():
    theirs, timms = load_pretrained("hf:microsoft/resnet-50"), load_pretrained(RESNET50)
    assert_same_variables(theirs, timms)
    assert (theirs.classes, theirs.class_names[1]) == (timms.classes, "goldfish")
    assert [trained.preprocessing.short_side for trained in (theirs, timms)] == [256, 235]


def test_an_imagenet_model_is_scored_on_a_few_of_its_classes(cli, shared_data, tmp_path):
    for folder, wnid in (
        ("n01440764", "n01440764"),
        ("Black_Swan", "n01860187"),
        ("ant", "n01820546"),
    ):
        (tmp_path / "some" / folder).mkdir(parents=True)
        shutil.copy(next((shared_data / "photos").glob(f"{wnid}*")), tmp_path / "some" / folder)
    status, printed, _ = cli("evaluate", RESNET18, "--data", "some", "--json")
    record = json.loads(printed)
    assert (status, record["images"], record["top1"]) == (0, 3, pytest.approx(2 / 3))
    assert record["confused"] == [{"true": "ant", "predicted": "lorikeet", "images": 1, "share": 1}]


def test_without_a_network_it_says_so_and_uses_the_cache(monkeypatch, caplog):
    online = load_pretrained(RESNET18)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = load_pretrained(RESNET18)
    assert "Cannot reach the hub" in caplog.text
    assert_same_variables(offline, online)
    assert offline.preprocessing == online.preprocessing
    with pytest.raises(InputError, match="not in the cache either"):
        load_pretrained("hf:timm/never-fetched")
