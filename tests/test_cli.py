import json
import re
import shlex
from pathlib import Path

import pytest

from resnet_jax import cli
from resnet_jax.main import build_parser
from tests.datasets import write

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "required: --config"),
        ("trian", "no command 'trian'. Did you mean train?"),
        ("fit", "no command 'fit'. Give one of train, sweep,"),
        ("data chek", "resnet-jax data has no command 'chek'. Did you mean check?"),
        ("train --config tinny", "Did you mean tiny?"),
        ("train --config resnet", "no recipe resnet. Give a Python file"),
        ("train --config demo --test", "--test. See resnet-jax train --help."),
        ("train --config demo --log", "--log. See resnet-jax train --help."),
        ("bench --quiet train --config demo", "Flags go after the command."),
        ("train --config demo --batch_size 8", "Did you mean --batch-size?"),
        ("train --config demo --epoch=8", "Did you mean --epochs?"),
        ("train --config demo --seed 1", "Did you mean --set seed=VALUE?"),
        ("sweep --config demo --image-size 8", "Did you mean --set data.image_size=VALUE?"),
        ("train --config demo --set seed=1 epochs=2", "--set epochs=2"),
        ("data check a b", "Unknown argument b. See resnet-jax data check --help."),
        ("hardware --burn x", "'x' is not a whole number"),
        ("predict a.jpg hf:some/model", "predict hf:some/model IMAGE..."),
        ("predict a.jpg checkpoints/first", "predict checkpoints/first IMAGE..."),
        ("predict first a.jpg", "checkpoints/first?"),
        ("export out.safetensors checkpoints/first", "The weights to read come first."),
        ("report checkpoints", "checkpoints/first."),
        ("analyze checkpoints/first", "was not traced"),
        ("train --config demo --data checkpoints/first/training_log.csv", "--config mlp"),
        ("report nowhere", "nowhere does not exist"),
        ("compare checkpoints/first", "resnet-jax report"),
        ("compare checkpoints/first-bench", "checkpoints/first-bench/*.json"),
    ],
)
def test_a_slip_gets_advice_status_2_and_one_json_object(cli, tmp_path, command, message):
    write(tmp_path / "checkpoints/first/config.json", "{}")
    write(tmp_path / "checkpoints/first/training_log.csv", "epoch,lr\n1,0.1\n2,0.05\n")
    write(tmp_path / "checkpoints/first/checkpoints/1/checksums.json", "{}")
    write(tmp_path / "checkpoints/first-bench/train.json", "{}")
    status, out, err = cli(*command.split(), "--json")
    assert (status, json.loads(out)["exit_status"]) == (2, 2)
    assert message in json.loads(out)["error"]
    assert message in err


def test_no_command_lists_them(cli):
    status, out, err = cli()
    assert (status, out) == (2, "")
    assert "Train a model." in err


def test_train_lists_the_settings_with_or_without_a_recipe(cli):
    assert "--list-settings" in cli("train", "--help")[1]
    lines = [" ".join(line.split()) for line in cli("train", "--list-settings")[1].splitlines()]
    assert "epochs 90 a whole number, between 1 and 100,000" in lines
    assert "precision tf32 one of tf32, bf16, fp16, fp32" in lines
    listed = json.loads(cli("train", "--config=mlp", "--list-settings", "--lr=2", "--json")[1])
    assert listed["model.name"]["value"] == "mlp"
    assert listed["optimizer.lr"] == {"value": 2, "accepts": "a finite number, 0 or more"}


def test_version(cli):
    status, out, _ = cli("--version")
    assert status == 0
    assert re.fullmatch(r"resnet-jax (\d.*|\(not installed\))\n", out)


def test_the_commands_in_the_docs_parse_and_their_settings_exist():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("configs/*.py")]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", "")
    lines = re.findall(r"^[ $]*resnet-jax (.*)", text, re.MULTILINE)
    examples = [line for line in lines if "[" not in line and "FILE_OR_NAME" not in line]
    assert len(examples) > 30
    parser = build_parser()
    for line in examples:
        args = parser.parse_args(shlex.split(line, comments=True))
        if hasattr(args, "loaded_config") and args.config:
            cli.read_config(args)
