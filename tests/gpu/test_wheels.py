import os
import subprocess
import sys

import jax
import pytest

from resnet_jax.gpu import devices, wheels
from tests.datasets import write

JAX_12 = ["jax_cuda12_plugin-0.10.2", "nvidia_cudnn_cu12-9.10.2.21", "nvidia_cublas_cu12-12.9.3"]
JAX_13 = ["jax_cuda13_plugin-0.11.2", "nvidia_cudnn_cu13-9.29.0", "nvidia_cublas-13.11.0"]
TORCH_12 = ["torch-2.9.1", "nvidia_cudnn_cu12-9.10.2.21", "nvidia_cublas_cu12-12.8.4"]
TORCH_13 = ["torch-2.14.1", "nvidia_cudnn_cu13-9.24.0", "nvidia_cublas-13.1.1"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Stand-ins for the packages given, in place of all that are installed."""

    def install(*packages):
        for package in (*packages, "nvidia_ml_py-13.620.70"):
            (tmp_path / "site" / f"{package}.dist-info").mkdir(parents=True, exist_ok=True)
        kept = [entry for entry in sys.path if "site-packages" not in entry]
        monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *kept])

    return install


def compiler(root, name):
    write(root / "bin" / "ptxas", f"#!/bin/sh\necho {name}\n").chmod(0o755)
    return root


@pytest.mark.parametrize(
    ("packages", "folder"), [(JAX_12 + TORCH_13, "cuda_nvcc"), (JAX_13, "cu13"), (TORCH_13, None)]
)
def test_the_wheels_compiler_beats_a_cuda_module(install, tmp_path, monkeypatch, packages, folder):
    jax.devices()
    module = compiler(tmp_path / "module", "module")
    roots = {n: compiler(tmp_path / "site" / "nvidia" / n, n) for n in ("cuda_nvcc", "cu13")}
    monkeypatch.setenv("PATH", f"{module}/bin:{os.environ['PATH']}")
    for name in ("CUDA_ROOT", "MOSAIC_GPU_CUDA_ROOT"):
        monkeypatch.setenv(name, str(module))
    monkeypatch.setattr("jax._src.lib.cuda_path", str(module))
    install(*packages)
    devices.data_mesh(1, 1)
    assert subprocess.check_output(["ptxas"], text=True).strip() == (folder or "module")
    options = jax._src.compiler.get_compile_options(1, 1)  # it owns what is read from it
    of_xla = options.executable_build_options.debug_options.xla_gpu_cuda_data_dir
    for root in (of_xla, os.environ["MOSAIC_GPU_CUDA_ROOT"]):
        assert root == str(roots.get(folder, module))


@pytest.mark.parametrize(
    ("packages", "removed", "restored"),
    [
        (JAX_12 + TORCH_13, "torch nvidia-cublas nvidia-cudnn-cu13", "cu12==9.10.2.21"),
        (JAX_13 + TORCH_12, "torch nvidia-cublas-cu12 nvidia-cudnn-cu12", "cu13==9.29.0"),
        (JAX_12 + JAX_13, "jax-cuda13-plugin nvidia-cublas nvidia-cudnn-cu13", "cu12==9.10.2.21"),
    ],
)
def test_a_mixture_comes_with_the_line_that_mends_it(install, packages, removed, restored):
    install(*packages)
    uninstall, reinstall = wheels.mixture()[1].split(" && ")
    assert uninstall.endswith(f"pip uninstall --yes {removed}")
    assert reinstall.endswith(f"pip install --force-reinstall --no-deps nvidia-cudnn-{restored}")


@pytest.mark.parametrize("packages", [JAX_12, JAX_13 + TORCH_13, JAX_12 + TORCH_12, TORCH_13])
def test_one_cuda_is_no_mixture(install, packages):
    install(*packages)
    assert wheels.mixture() is None


def test_a_command_names_a_mixture_as_it_starts(cli, tmp_path, monkeypatch):
    installed = dict(package.replace("_", "-").rsplit("-", 1) for package in JAX_12 + TORCH_13)
    monkeypatch.setattr(wheels, "_installed", lambda: installed)
    monkeypatch.setattr(wheels, "use_their_compiler", lambda: None)
    _, _, errors = cli("data", "check", tmp_path / "absent")
    assert "JAX is for CUDA 12, but nvidia-cudnn-cu13" in " ".join(errors.split())
    assert wheels.mixture()[1] in errors, "one line, to be pasted"
