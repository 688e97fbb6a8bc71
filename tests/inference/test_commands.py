import dataclasses
import json
import shutil

import pytest

from input_pipeline.class_names import imagenet_classes
from input_pipeline.layouts.classes import numbered_classes
from resnet_jax.errors import InputError
from resnet_jax.inference.classes import match_classes
from tests.datasets import write


def test_evaluate_and_predict_agree_with_the_runs_own_validation(cli, finished, small_set):
    _, result, _ = finished
    status, printed, _ = cli("evaluate", result.workdir, "--data", small_set, "--json")
    record = json.loads(printed)
    assert (status, record["images"], record["top5"]) == (0, 15, 1)
    assert 100 * record["top1"] == pytest.approx(result.best.val_acc)
    assert record["loss"] == pytest.approx(result.best.val_loss, rel=1e-4)

    _, printed, _ = cli("predict", result.workdir, small_set / "val", "--json")
    pairs = [
        (p["file"].split("/")[-2], p["top"][0]["name"]) for p in json.loads(printed)["predictions"]
    ]
    for score in record["classes"]:
        assert score["top1"] == pairs.count((score["name"],) * 2) / 5
    for pair in record["confused"]:
        assert pair["images"] == pairs.count((pair["true"], pair["predicted"]))
    assert sum(pair["images"] for pair in record["confused"]) == sum(a != b for a, b in pairs)


def test_an_unreadable_file_is_reported_and_the_rest_are_done(cli, finished, small_set, tmp_path):
    one_class = sorted((small_set / "val").iterdir())[1]
    shutil.copytree(one_class, folder := tmp_path / "one" / one_class.name)
    write(folder / "0 broken.jpg", "no image")
    status, printed, said = cli(
        "predict", finished[1].workdir, "gone.png", folder, "--top", 2, "--batch-size", 4
    )
    assert (status, len(printed.splitlines())) == (1, 5 * 3)
    assert ("gone.png: No such file" in said, "0 broken.jpg" in said) == (True, True)
    status, printed, _ = cli(
        "evaluate", finished[1].workdir, "--data", "one", "--batch-size", 4, "--json"
    )
    record = json.loads(printed)
    assert (status, record["images"], len(record["unreadable"])) == (1, 5, 1)
    assert [score["index"] for score in record["classes"]] == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("predict", "nothing", "x.jpg"), "nothing does not exist"),
        (("predict", ".", "x.jpg"), "holds no checkpoint"),
        (("predict", "hf:a/b/c", "x.jpg"), "The hub has no model"),
        (("predict", "nothing", "."), "holds no images"),
        (("evaluate", "nothing", "--data", "gone"), "gone does not exist"),
    ],
)
def test_bad_input(cli, arguments, message):
    status, _, said = cli(*arguments)
    assert (status, message in said) == (2, True)


def test_imagenets_list_settles_the_names_that_repeat(narrow):
    """As in its parquet files. The model's outputs are in another order."""
    wnids, names = zip(*imagenet_classes().items(), strict=True)
    listed = list(numbered_classes([], names).values())
    trained = dataclasses.replace(narrow, classes=wnids[::-1], class_names=names[::-1])
    assert list(match_classes(listed, trained, listed).values()) == list(range(999, -1, -1))
    with pytest.raises(InputError, match="cannot be matched"):
        match_classes(listed, trained, sorted(listed))


def test_numbers_stand_for_outputs_only_when_asked(cli, finished, small_set, tmp_path):
    for number, folder in zip(("0", "01", "2"), sorted((small_set / "val").iterdir()), strict=True):
        shutil.copytree(folder, tmp_path / "numbered" / number)
    command = ("evaluate", finished[1].workdir, "--data", "numbered", "--json")
    status, _, said = cli(*command)
    assert (status, "give --by-number" in said) == (2, True)
    loss = json.loads(cli(*command, "--by-number")[1])["loss"]
    assert loss == pytest.approx(finished[1].best.val_loss, rel=1e-4)
    (tmp_path / "numbered/2").rename(tmp_path / "numbered/3")
    status, _, said = cli(*command, "--by-number")
    assert (status, "from 0 to 2" in said) == (2, True)


def test_classes_match_by_name_or_are_refused(narrow):
    wnids = ("n02012849", "n02085620", "n03126707", "n07747607")
    names = ("crane", "Chihuahua", "crane", "great orange")
    trained = dataclasses.replace(narrow, classes=wnids, class_names=names)
    wanted = {
        "n03126707": 2,
        "N02085620-dog": 1,
        "chihuahua": 1,
        "Great_orange": 3,
        "Chihuahua, toy": 1,
    }
    assert match_classes(list(wanted), trained) == wanted
    other = dataclasses.replace(trained, class_names=("cardigan", "Cardigan", "\xe9t\xe9", "x"))
    wanted = {"Cardigan, Welsh corgi": 1, "cardigan": 0, "E\u0301te\u0301": 2}
    assert match_classes(list(wanted), other) == wanted
    with pytest.raises(InputError) as raised:
        match_classes(["crane", "1", "n020856201", "chihuahua"], trained)
    assert "does not know '1', 'n020856201'." in str(raised.value)
    assert "'crane' could be n02012849 or n03126707" in str(raised.value)
