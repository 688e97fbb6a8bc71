"""What `make install` runs: choose a Python and a CUDA, say why, and install.

A login node's own Python may be as old as 3.6, so this keeps to that and to its standard library.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = range(11, 15)  # the versions 3.x for which every dependency has a wheel
DRIVERS = {"cuda12": 525, "cuda13": 580}
OLDEST_CAPABILITY = 7.5  # of CUDA 13, and of cuDNN since 9.11
OLD_CARD = re.compile(
    r"v100|volta|p100|p40|p[56]000|[:_](?:p4|m[46]0):|pascal|titan.?[vx]|gtx.?10[5-8]0|1080.?ti",
    re.I,
)
AMD_CARD = re.compile(r"(?<![a-z])mi\d{2,3}|instinct", re.I)
PYTORCH = ("torch", "torchvision", "timm")
TORCH_FOR = {"cuda12": "torch<2.11", "cuda13": "torch>=2.11"}  # PyPI's builds changed CUDA there

PROBE = """
import ensurepip, sys, sysconfig, venv
assert sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
print(sys.version_info[1])
"""
REDIRECT = '''"""PyTorch lies apart, since its CUDA libraries would replace JAX's."""
import importlib, os, sys

sys.path.insert(0, os.path.normpath(os.path.join(os.path.dirname(__file__), {folder!r})))
del sys.modules[__name__]
importlib.import_module(__name__)
'''

Cards = namedtuple("Cards", "accelerator old driver evidence")
"""The accelerator that suits them; if one is a V100 or older; the driver, or 0; how we know."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv")
    parser.add_argument("--python", default="", help="by default, the newest that is suitable")
    parser.add_argument("--accelerator", default="", choices=["", *DRIVERS, "rocm", "cpu"])
    parser.add_argument("--extras", default="", help="such as torch,viewer")
    args = parser.parse_args()
    venv = args.venv.expanduser().absolute()
    python = venv / "bin" / "python"
    if python.exists():
        print(f"Python: that of {venv}, which exists. Remove the folder to choose again.")
    else:
        run(choose_python(args.python), "-m", "venv", venv)
    site = site_packages(python)
    cards, extras = find_cards(), set(args.extras.replace(",", " ").split())
    if "volta" in extras:  # beside CUDA 13, its wheels would mix two versions
        cards = Cards("cuda12", True, cards.driver, "EXTRAS=volta asks for a V100's cuDNN")
    accelerator, why = choose_accelerator(args.accelerator, cards, cudas_in(packages(site)))
    print(f"Accelerator: {accelerator}, since {why}. ACCELERATOR= overrides that.")
    extras = {"dev", accelerator, *extras} - {"cpu"}
    if accelerator == "cuda12" and cards.old:
        print("cuDNN: 9.10, the last that runs on a V100 or an older card.")
        extras.add("volta")
    install(python, site, extras)


def choose_python(named: str) -> str:
    names = [named] if named else ["python3", "python", *(f"python3.{n}" for n in PYTHONS)]
    minors = {name: int(ask(name, "-c", PROBE) or 0) for name in names}
    suitable = [name for name in names if minors[name] in PYTHONS]
    wanted = f"Python 3.{PYTHONS[0]} to 3.{PYTHONS[-1]}"
    if named and minors[named] > PYTHONS[-1]:  # its wheels may have come since
        suitable = [named]
    if not suitable:
        sys.exit(
            f"resnet-jax needs {wanted} with its venv module, and {named or 'what is on PATH'} is "
            "not that. Load one (module avail python), or name it: make PYTHON=/path/to/python3.12"
        )
    best = max(suitable, key=lambda name: minors[name])
    why = "as PYTHON= says" if named else f"the newest {wanted} on PATH"
    print(f"Python: 3.{minors[best]} ({shutil.which(best)}), {why}.")
    return best


def find_cards() -> Cards:
    """Those of this machine and, on a login node, those that its jobs may get."""
    names, old, driver = local_cards()
    seen = [f"nvidia-smi shows {', '.join(names)} with driver {driver}"] if names else []
    on_login_node = shutil.which("sbatch") or shutil.which("sinfo")
    nodes = gpu_nodes() if on_login_node and not (names and "SLURM_JOB_ID" in os.environ) else []
    if nodes:
        kinds = set(re.findall(r"gpu:([\w.-]+):\d", " ".join(nodes)))
        kinds = kinds or set(OLD_CARD.findall(" ".join(nodes)) + AMD_CARD.findall(" ".join(nodes)))
        seen.append(f"sinfo lists {', '.join(sorted(kinds)) or 'GPUs of no stated kind'}")
        old = old or any(map(OLD_CARD.search, nodes))
    evidence = " and ".join(seen)
    if old:
        return Cards("cuda12", old, driver, f"{evidence}, and CUDA 13 needs a newer card")
    if driver >= DRIVERS["cuda13"]:
        return Cards("cuda13", old, driver, evidence)
    if driver:
        needs = "CUDA 13 needs driver {cuda13} and CUDA 12 needs {cuda12}".format(**DRIVERS)
        return Cards("cuda12", old, driver, f"{evidence}, where {needs}")
    if nodes and all(map(AMD_CARD.search, nodes)):
        return Cards("rocm", old, driver, evidence)
    if nodes:
        return Cards("cuda12", old, driver, f"{evidence}, whose driver may be too old for CUDA 13")
    if nodes is None or shutil.which("nvidia-smi") or Path("/proc/driver/nvidia").exists():
        silent = "sinfo" if nodes is None else "nvidia-smi"
        return Cards("cuda12", old, driver, f"{silent} does not answer, and CUDA 12 asks least")
    return Cards("cpu", old, driver, "neither nvidia-smi nor sinfo knows of a GPU")


def local_cards() -> "tuple[list[str], bool, int]":
    query = "--query-gpu=name,driver_version,compute_cap"
    answer = ask("nvidia-smi", query, "--format=csv,noheader") or ""
    rows = re.findall(r"^(.+), *(\d+)[\d.]*, *(\d+\.\d+)", answer, re.M)
    old = any(float(capability) < OLDEST_CAPABILITY for _, _, capability in rows)
    return sorted({name for name, _, _ in rows}), old, int(rows[0][1]) if rows else 0


def gpu_nodes() -> "list[str] | None":
    """A line for each kind. Sites name the card in the resource, a feature or the partition."""
    partition = os.environ.get("SBATCH_PARTITION")
    only = [f"--partition={partition}"] if partition else []
    answer = ask("sinfo", "--noheader", "--format=%G %f %P", *only)
    if answer is None:
        return None
    lines = [line for line in answer.splitlines() if "gpu" in line.lower()]
    return [line for line in lines if "gpu" in line.split()[0]] or lines


def choose_accelerator(named: str, cards: Cards, plugins: "set[str]") -> "tuple[str, str]":
    """An environment keeps a CUDA that can work, or adding an extra could replace it."""
    if named:
        return named, "you asked for it"
    too_new = cards.old or 0 < cards.driver < DRIVERS["cuda13"]
    if len(plugins) == 1 and not ("cuda13" in plugins and too_new):
        return min(plugins), "the environment has it already"
    return cards.accelerator, cards.evidence


def install(python: Path, site: Path, extras: "set[str]") -> None:
    present, apart = packages(site), python.parents[1] / "pytorch"
    cuda = min(extras & set(DRIVERS) or cudas_in(present), default=None)
    if cuda:
        numbers = re.findall(r"(?:-cu|^jax-cuda)(\d+)\b", "\n".join(present), re.M)
        mixed = any(f"cuda{number}" != cuda for number in numbers)
        if mixed and ("torch" in present or apart.exists()):
            extras = extras | {"torch"}
        unwanted = present & {*PYTORCH, "triton", "cuda-toolkit"} if "torch" in extras else set()
        if mixed:  # wheels of two CUDAs share files, so none of them is whole
            unwanted |= {name for name in present if re.match("jax-cuda|nvidia-(?!ml-py)", name)}
            shutil.rmtree(str(apart), ignore_errors=True)
        if unwanted:
            print(f"Removing {len(unwanted)} packages, so that JAX has its libraries to itself.")
            run(python, "-m", "pip", "uninstall", "--quiet", "--yes", *sorted(unwanted))
            forget_requests(python)
    own = extras - {"torch"} if cuda else extras
    pip_install(python, "--editable", f"{ROOT}[{','.join(sorted(own))}]")
    if cuda and "torch" in extras:
        print(f"PyTorch: for {cuda}, in {apart}, where its libraries leave JAX's alone.")
        install_pytorch(python, site, apart, cuda)


def install_pytorch(python: Path, site: Path, apart: Path, cuda: str) -> None:
    """In an environment of its own, which only a process that imports it puts on its path."""
    theirs = apart / "bin" / "python"
    if not theirs.exists():
        run(python, "-m", "venv", apart)
    (listed,) = re.findall(r"^torch = (\[.*\])", project().decode(), re.M)
    pip_install(theirs, *json.loads(listed), TORCH_FOR[cuda])
    folder = os.path.relpath(str(site_packages(theirs)), str(site))
    for name in PYTORCH:
        (site / f"{name}.py").write_text(REDIRECT.format(folder=folder))


def pip_install(python: Path, *requirements: str) -> None:
    """Once for each request, since `make test` and `make demo` come through here."""
    request = hashlib.sha256(project() + repr(requirements).encode()).hexdigest()
    done = python.parents[1] / f".installed-{request[:16]}"
    if not done.exists():
        run(python, "-m", "pip", "install", "--quiet", *requirements)
        done.touch()


def forget_requests(python: Path) -> None:
    for done in python.parents[1].glob(".installed-*"):
        done.unlink()


def project() -> bytes:
    return (ROOT / "pyproject.toml").read_bytes()


def site_packages(python: Path) -> Path:
    folder = ask(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    if not folder:
        sys.exit(f"{python} does not run. Load the module that it came from, or remove its folder.")
    return Path(folder)


def packages(site: Path) -> "set[str]":
    return {p.name.split("-")[0].lower().replace("_", "-") for p in site.glob("*.dist-info")}


def cudas_in(names: "set[str]") -> "set[str]":
    return {cuda for cuda in DRIVERS if f"jax-{cuda}-plugin" in names}


def ask(*command: object) -> "str | None":
    """What it prints, or None if it is absent, fails or hangs."""
    try:
        answer = subprocess.check_output(
            list(map(str, command)), stderr=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.decode(errors="replace").strip()


def run(*command: object) -> None:
    print(" ", *command, flush=True)
    status = subprocess.call(list(map(str, command)))
    if status:
        sys.exit(status)


if __name__ == "__main__":
    main()
