import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from tests.datasets import snapshot, write, write_tiny_imagenet


@pytest.fixture
def faulty(small_set, tmp_path):
    root = shutil.copytree(small_set, tmp_path / "faulty")
    write(root / "train" / "ant" / "[red]0.png", "")
    shutil.copy(root / "train" / "bee" / "1.png", root / "val" / "bee" / "copy.png")
    (root / "train" / "empty").mkdir()
    shutil.copy(root / "val" / "ant" / "0.png", root / "val" / "bee" / "0.png")
    return root


def test_check_gives_the_contracts_fields_and_a_sheet(cli, small_set):
    status, out, _ = cli(
        *("data", "check", small_set, "--list", "--json", "--sheet", "sheets/a.png"),
        *("--set", "data.image_size=16", "--set", "augment.mixup=1"),
    )
    record = json.loads(out)
    assert (status, record["layout"], record["problems"]) == (0, "class-folders", [])
    assert record["classes"] == ["ant", "bee", "cat"]
    assert [record["splits"][name]["images"] for name in ("train", "val")] == [42, 15]
    assert record["splits"]["val"]["records"][-1] == {"name": "val/cat/4.png", "label": 2}
    assert np.asarray(Image.open("sheets/a.png")).std() > 30


def test_check_lists_each_problem_and_fails_only_if_training_would(cli, faulty):
    before = snapshot(faulty)
    assert cli("data", "check", faulty, "--set", "data.skip_unreadable=true")[0] == 0
    assert snapshot(faulty) == before
    (faulty / "val" / "cat").rename(faulty / "val" / "dog")
    status, out, _ = cli("data", "check", faulty)
    assert status == 1
    for text in (
        "[red]0.png: the file is empty",
        "bee/1.png is also",
        "'empty'",
        "'dog'",
        "two-labels",
    ):
        assert text in out
    assert "from 14 (bee) to 15 (ant)" in out


def test_check_tells_a_faulty_set_from_no_set(cli, tmp_path):
    write_tiny_imagenet(tmp_path / "tiny")
    (tmp_path / "tiny" / "val" / "val_annotations.txt").unlink()
    status, out, _ = cli("data", "check", "tiny", "--json")
    assert status == 1
    assert "val_annotations.txt" in json.loads(out)["problems"][0]["message"]
    assert cli("data", "check", "nowhere")[0] == 2


def test_check_fails_a_set_that_does_not_suit_the_recipe(cli, small_set):
    status, out, _ = cli("data", "check", small_set, "--config", "imagenet")
    assert status == 1
    assert "only 42 training images" in out


def test_pack_is_whole_or_nothing_and_never_overwrites(cli, faulty, tmp_path):
    status, _, err = cli("data", "pack", faulty, "out")
    assert (status, list(tmp_path.iterdir())) == (1, [faulty])
    assert "[red]0.png" in err
    assert cli("data", "pack", faulty, faulty / "out")[0] == 2

    status, out, _ = cli("data", "pack", faulty, "out", "--skip-unreadable", "--json")
    assert (status, json.loads(out)["images"]) == (0, 59)
    assert "[red]0.png: the file is empty" in cli("data", "check", "out")[1]
    before = snapshot(tmp_path / "out")
    assert cli("data", "pack", faulty, "out", "--skip-unreadable")[0] == 2
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_pack_leaves_nothing(small_set, tmp_path, stop):
    code = (
        "import signal, sys, time; from input_pipeline import index;"
        "from resnet_jax.main import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "read = index.Files.reader;"
        "index.Files.reader = lambda *a: time.sleep(0.03) or read(*a); sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "data", "pack", small_set, tmp_path / "out"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(tmp_path.glob(".out.*")):
            time.sleep(0.01)
        time.sleep(0.1)
        process.send_signal(stop)
    assert (process.returncode, list(tmp_path.iterdir())) == (75, [])


def test_bench_input_times_a_packed_set_against_pytorch_on_the_files(cli, small_set, torch):
    assert cli("data", "pack", small_set, "packed")[0] == 0
    command = ["bench", "input", "--config", "demo", "--data", "packed", "--batch-size", "4"]
    command += ["--steps", "4", "--against", "torch", "--json"]
    status, _, err = cli(*command)
    assert status == 2
    assert "--originals" in err
    status, out, _ = cli(*command, "--originals", small_set)
    ours, theirs = json.loads(out)["results"]
    assert (status, ours["implementation"], theirs["implementation"][:5]) == (
        0,
        "resnet-jax",
        "torch",
    )
    tried = theirs["details"]["images_per_second_by_workers"]
    assert str(theirs["workers"]) == max(tried, key=tried.get)


def test_check_lists_a_label_table_with_tabs(cli, small_set, tmp_path):
    rows = "".join(f"{small_set}/train/ant/{n}.png,{n % 2},1,x\n" for n in range(4))
    table = write(tmp_path / "t.csv", f"file,wet,big,note\n{rows}")
    status, out, _ = cli("data", "check", table, "--target", "wet,big", "--list")
    assert (status, "Labels   2, from wet to big" in out) == (0, True)
    assert "\t0,1\t2.png\n" in out
