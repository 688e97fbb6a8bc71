"""`make install`, on a machine whose Pythons, nvidia-smi and sinfo are stand-ins."""

import ast
import shutil
import subprocess
import sys

import pytest

from tests.datasets import write
from tests.training.small import ROOT

# Its `venv` makes another like it, and its `pip` lists what it was asked for.
PYTHON = """home=${0%/bin/*}
case "$2" in
  *ensurepip*) echo MINOR ;;
  *purelib*) echo "$home/site" ;;
  venv) mkdir -p "$3/bin" "$3/site"; cp "$0" "$3/bin/python" ;;
  pip) shift 2; echo "${home##*/} 3.MINOR $*" >>"$PIP_LOG" ;;
  *) exec REAL -IS "$@" ;;
esac""".replace("REAL", sys.executable)
H100, V100 = "NVIDIA H100 80GB HBM3, {}.65.06, 9.0", "Tesla V100-SXM2-32GB, {}.65.06, 7.0"


class Machine:
    def __init__(self, folder):
        self.folder, self.site = folder, folder / "my env" / "site"
        self.python("python3", 12)
        for name in ("make", "mkdir", "cp"):
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def program(self, name, script):
        write(self.folder / "bin" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def python(self, name, minor):
        self.program(name, PYTHON.replace("MINOR", str(minor)))

    def has(self, *packages):
        for name in packages:
            (self.site / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()

    def install(self, *variables):
        """What it says, and the calls of pip."""
        log = write(self.folder / "pip.log", "")
        done = subprocess.run(
            ["make", "-C", ROOT, "install", f"VENV={self.site.parent}", *variables],
            env={"PATH": str(self.folder / "bin"), "PIP_LOG": str(log)},
            capture_output=True,
            text=True,
        )
        return done.stdout + done.stderr, log.read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("cards", "nodes", "extras", "reason"),
    [
        (H100.format(580), None, "cuda13,dev", "H100 80GB HBM3 with driver 580"),
        (H100.format(570), None, "cuda12,dev", "CUDA 13 needs driver 580"),
        (f"{H100}\n{V100}".format(580, 580), None, "cuda12,dev,volta", "needs a newer card"),
        (None, "(null) skylake cpu*\ngpu:h100:8(S:0-1) ib gpu", "cuda12,dev", "sinfo lists h100,"),
        (None, "gpu:a100:4 ib a\ngpu:tesla_v100s:2 ib b", "cuda12,dev,volta", "a100, tesla_v100s"),
        (None, "gpu:4 ib,V100 main", "cuda12,dev,volta", "sinfo lists V100"),
        (None, "gpu:8 (null) main", "cuda12,dev", "no stated kind"),
        (H100.format(580), "gpu:v100:4 ib old", "cuda12,dev,volta", "and sinfo lists v100"),
        (None, "gpu:m60:2 ib main", "cuda12,dev,volta", "sinfo lists m60"),
        (None, "gpu:mi250:8 ib main\n(null) ib gpu-login", "dev,rocm", "sinfo lists mi250"),
    ],
)
def test_the_cuda_suits_the_cards_and_the_driver(machine, cards, nodes, extras, reason):
    for name, answer in (("nvidia-smi", cards), ("sinfo", nodes)):
        if answer:
            machine.program(name, f"echo '{answer}'")
    said, (call,) = machine.install()
    assert call.endswith(f"{ROOT}[{extras}]")
    assert reason in said


def test_asking_for_a_v100_overrules_the_login_nodes_own_card(machine):
    machine.program("nvidia-smi", f"echo '{H100.format(580)}'")
    _, (call,) = machine.install("EXTRAS=volta")
    assert call.endswith("[cuda12,dev,volta]")


def test_a_cluster_that_does_not_answer_gets_cuda_12(machine):
    machine.program("sinfo", "exit 1")
    said, (call,) = machine.install()
    assert ("sinfo does not answer" in said, call.endswith("[cuda12,dev]")) == (True, True)


def test_the_newest_python_that_runs_and_has_wheels_is_taken(machine):
    machine.python("python3", 6)
    assert "needs Python 3.11 to" in machine.install()[0]
    assert not machine.site.exists()
    for minor in (11, 13):
        machine.python(f"python3.{minor}", minor)
    machine.python("python", 40)
    machine.program("python3.14", "exit 127")  # a version manager's shim
    said, calls = machine.install("ACCELERATOR=cpu", "EXTRAS=torch")
    assert "Python: 3.13" in said
    assert calls == [f"my env 3.13 install --quiet --editable {ROOT}[dev,torch]"]
    assert machine.install("ACCELERATOR=cpu", "EXTRAS=torch")[1] == []


def test_the_script_parses_on_an_old_python():
    ast.parse((ROOT / "scripts" / "install.py").read_text(), feature_version=(3, 6))


@pytest.mark.parametrize(("cuda", "torch"), [(12, "torch<2.11"), (13, "torch>=2.11")])
def test_pytorch_is_added_apart_and_found_only_by_importing_it(machine, cuda, torch):
    machine.program("nvidia-smi", f"echo '{H100.format(580)}'")
    machine.install(f"ACCELERATOR=cuda{cuda}")
    machine.has(f"jax-cuda{cuda}-plugin", f"nvidia-cudnn-cu{cuda}")
    _, (call,) = machine.install("EXTRAS=torch")
    assert (call.split()[0], call.split()[-1]) == ("pytorch", torch)

    apart = machine.site.parent / "pytorch" / "site"
    write(apart / "torch" / "__init__.py", "from nvidia.cudnn import owner")
    write(apart / "torch" / "nn.py", "")
    write(apart / "nvidia" / "cudnn.py", "owner = 'PyTorch'")
    write(machine.site / "nvidia" / "cudnn.py", "owner = 'JAX'")
    for code, owner in (
        ("import torch.nn; print(torch.owner)", "PyTorch"),
        ("assert util.find_spec('torch'); from nvidia.cudnn import owner; print(owner)", "JAX"),
    ):
        command = [sys.executable, "-S", "-c", f"from importlib import util; {code}"]
        assert subprocess.check_output(command, cwd=machine.site, text=True).strip() == owner


def test_a_mixed_environment_is_mended_and_keeps_its_pytorch(machine):
    machine.install("ACCELERATOR=cuda12")
    mixed = ("jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "torch")
    machine.has(*mixed, "nvidia-ml-py", "numpy")
    _, (removal, ours, theirs) = machine.install()
    assert removal.endswith(f"uninstall --quiet --yes {' '.join(mixed)}")
    assert (ours.endswith("[cuda12,dev]"), theirs.startswith("pytorch")) == (True, True)


def test_cuda_13_gives_way_on_a_v100(machine):
    machine.install("ACCELERATOR=cuda13")
    machine.has("jax-cuda13-plugin")
    machine.program("nvidia-smi", f"echo '{V100.format(580)}'")
    _, (removal, ours) = machine.install()
    assert removal.endswith("--yes jax-cuda13-plugin")
    assert ours.endswith("[cuda12,dev,volta]")
