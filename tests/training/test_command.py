import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.datasets import snapshot, write
from tests.training.small import rows_of

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("--set lr=1", "Did you mean optimizer.lr?"),
        ("--set model=resnet18", "Set one of model.name"),
        ("--set seed", "KEY=VALUE"),
        ("--set precision=fp8", "one of tf32, bf16, fp16, fp32"),
        ("--epochs many", "epochs is 'many', but must be a whole number"),
        ("--lr -0.1", "optimizer.lr is -0.1, but must be 0 or more"),
        ("--lr -1e-3", "must be 0 or more"),
        ("--data ~nobody-at-all/set", "does not exist"),
        ("--lr nan", "finite"),
        ("--batch-size 64", "only 42 training images"),
        ("--set optimizer.accumulate=3", "must divide a device's 16 images"),
        ("--set model.num_classes=10", "has 3 classes"),
        ("--data nowhere", "nowhere does not exist"),
        ("--data tiny-imagenet-200", "tiny-imagenet-200 does not exist"),
        ("--data empty", "is empty"),
        ("--data zipped", "unzip set.zip"),
        ("--data zipped/set.zip", "unzip set.zip"),
        ("--data zipped/set", "unzip set.zip"),
        ("--workdir zipped/set.zip/run", "Cannot write to"),
        ("--config nothing", "one of custom, demo"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    cli, tmp_path, small_set, arguments, message
):
    (tmp_path / "empty").mkdir()
    write(tmp_path / "zipped" / "set.zip", "PK")
    before = set(snapshot(tmp_path))
    status, out, err = cli("train", "--config", "tiny", "--data", small_set, *arguments.split())
    assert (status, out) == (2, "")
    assert message in err
    assert set(snapshot(tmp_path)) == before


def test_the_work_folder_may_not_be_in_the_data(cli, small_set):
    status, out, _ = cli(
        "train", "--config", "tiny", "--data", small_set, "--workdir", small_set / "run", "--json"
    )
    assert status == 2
    assert "inside the data set" in json.loads(out)["error"]


def test_missing_data_in_a_slurm_job_is_an_error(cli, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    status, _, err = cli("train", "--config", "tiny")
    assert status == 2
    assert "tiny-imagenet-200.zip" in err


@pytest.mark.parametrize(
    "flag", ["--epochs=1", "--workdir=w", "--set=seed=0", "--json", "--fresh", "--accept-changes"]
)
def test_only_the_bare_command_falls_back_to_the_demo(cli, tmp_path, flag):
    status, _, err = cli("train", "--config", "configs/tiny.py", flag)
    assert (status, "\n  curl -LO " in err, list(tmp_path.iterdir())) == (2, True, [])


def test_tiny_uses_the_default_folder_when_it_is_there(cli, tmp_path, monkeypatch):
    (tmp_path / "tiny-imagenet-200").mkdir()
    configs = []
    monkeypatch.setattr(
        "resnet_jax.training.train.train", lambda config, **_: configs.append(config)
    )
    assert cli("train", "--config", "configs/tiny.py")[0] == 0
    assert [config.data.path for config in configs] == ["tiny-imagenet-200"]


def test_help_and_config_errors_do_not_import_jax():
    code = "import sys; from resnet_jax.main import main; "
    code += "sys.exit(main(['train', '--config', 'demo', '--lr', '-1']) + ('jax' in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 2


def test_a_reader_that_leaves_early_causes_no_traceback(small_set):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "resnet_jax", "data", "check", small_set, "--json"]
    done = subprocess.run(command, cwd=ROOT, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (done.returncode, b"Traceback" in done.stderr) == (141, False)


def test_training_imports_no_pytorch_even_where_it_is_installed(torch):
    code = "import sys, resnet_jax.training.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


def test_from_a_wheel_tiny_without_data_trains_the_demo_past_80_percent(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    for data in (
        "resnet_jax/configs/demo.py",
        "resnet_jax/kernels/hopper/tables/nvidia-h200.json",
        "resnet_jax/report/templates/page.html",
        "input_pipeline/imagenet_classes.txt",
    ):
        assert (tmp_path / "site" / data).exists()

    done = subprocess.run(
        [sys.executable, "-m", "resnet_jax.main", "--config", "tiny"],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(tmp_path / "site"), "RESNET_JAX_RUNS": "", "XLA_FLAGS": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    assert float(rows_of(tmp_path / "checkpoints" / "demo")[-1]["val_acc"]) > 80
    assert done.stderr.splitlines()[-1].startswith("This was the demo")
    for text in ("curl", "demo recipe", "Device", "Precision", "Kernels", "8 classes", "waiting"):
        assert text in done.stderr
    assert list(Path(os.environ["RESNET_JAX_CACHE"]).glob("compiled/jit__step*"))
