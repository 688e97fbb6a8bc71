import os
import tarfile
from pathlib import Path

import jax
import pytest

from tests.datasets import write_class_folders

# Two CPU devices, so that everything which trains in this process is also sharded.
jax.config.update("jax_num_cpu_devices", 2)

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _private_environment(tmp_path_factory):
    """Caches and runs in a scratch folder, and no trace of a SLURM job around the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESNET_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RESNET_JAX_RUNS", str(tmp_path_factory.mktemp("runs")))
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def torch():
    reason = "needs PyTorch: make test EXTRAS=torch"
    pytest.importorskip("torchvision", reason=reason)
    return pytest.importorskip("torch", reason=reason)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the photographs in ../shared/data, which are for research use only")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_imagenet_20(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    with tarfile.open(shared_data / "tiny-imagenet-20.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "tiny-imagenet-20"


@pytest.fixture(scope="session")
def small_set(tmp_path_factory):
    """Three classes: 42 training and 15 validation images. Tests must not change it."""
    return write_class_folders(tmp_path_factory.mktemp("small"), train=14, val=5)
