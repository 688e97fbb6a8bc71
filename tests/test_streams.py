import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import resnet_jax
from resnet_jax import console
from resnet_jax.text import printable_message
from resnet_jax.training.display import Display
from tests.datasets import write, write_class_folders

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "docs" / "results" / "h200-tiny.json"
NAME = "bad\x1b[2J\x9b\x07\t\r\nNo problems"


@pytest.fixture
def full():
    with open("/dev/full", "wb", buffering=0) as device:
        yield device


def launch(*arguments, **streams):
    command = [sys.executable, "-m", "resnet_jax", *arguments]
    return subprocess.run(command, cwd=ROOT, text=True, check=False, **streams)


def test_a_full_standard_output_gives_a_sentence_and_costs_no_file(full, tmp_path):
    for arguments in (["--help"], ["compare", RECORD, "--markdown", tmp_path / "a.md"]):
        done = launch(*arguments, stdout=full, stderr=subprocess.PIPE)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert "standard output: No space left on device" in done.stderr.splitlines()[-1]
    assert "h200-tiny" in (tmp_path / "a.md").read_text()


def test_a_full_log_changes_neither_the_result_nor_the_status(full):
    done = launch("compare", RECORD, "--json", stdout=subprocess.PIPE, stderr=full)
    assert (done.returncode, len(json.loads(done.stdout)["sources"])) == (0, 1)
    assert launch("train", "--config", "nothing", stderr=full).returncode == 2


def test_a_program_that_trains_outlives_its_log(copy, finished, full, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(full, write_through=True))
    assert resnet_jax.train(copy).history == finished[1].history


def test_xlas_errors_are_not_hidden(cli, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    cli("compare", RECORD)
    assert int(os.environ["TF_CPP_MIN_LOG_LEVEL"]) <= 2  # at 3, only what is fatal is left


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\nb.png is empty.", "a b.png is empty."),
        ("These differ:\n  a\nb\n  c\nUse --fresh.", "These differ:\n  a b\n  c\nUse --fresh."),
        ("Run:\n  mv a\nb c", "Run:\n  mv a b c"),
        ("\nPASS\x1b\udcff\n", "\nPASS\ufffd\ufffd\n"),
        ("\n", "\n"),
    ],
)
def test_a_message_keeps_only_its_own_line_breaks(text, shown):
    assert printable_message(text) == shown


def test_control_characters_in_names_reach_no_terminal(cli, tmp_path, capsys):
    data = write_class_folders(tmp_path / NAME, ("ant", NAME), train=2, val=1)
    write(data / "train" / "ant" / f"{NAME}.png", "x")
    Display().say(f"Data {data}")
    texts = [capsys.readouterr().err]
    for command in (("data", "check", data, "--list"), ("report", data), ("hardware", NAME)):
        texts.append("".join(cli(*command)[1:]))
    texts[1], listed = re.subn(r"^(train|val)\t\d\t", "", texts[1], flags=re.M)  # our own tabs
    assert listed == 7
    for text in texts:
        assert "bad" in text
        assert text.replace("\n", "").isprintable()
        assert "\nNo problems" not in text


def test_a_librarys_output_goes_to_standard_error_while_it_is_reserved(capfd):
    before = sys.stdout
    with console.reserved():
        os.write(1, b"library\n")
        print("result")
    os.write(1, b"afterwards\n")
    assert sys.stdout is before
    assert capfd.readouterr() == ("result\nafterwards\n", "library\n")
