import logging

import jax
import numpy as np
import pytest

from resnet_jax.config import Config
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import cpu_fallback, devices
from resnet_jax.gpu.graphs import FixedInputs, copy
from resnet_jax.jax_internals import BACKEND_LOGGER
from resnet_jax.storage import paths
from tests.datasets import write


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with an NVIDIA card, no plugin, and nothing in its environment."""
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cpu_fallback, "_DEVICES", write(tmp_path / "dev" / "nvidia0", "").parent)
    monkeypatch.setattr(cpu_fallback, "_installed_plugin", lambda: None)
    return monkeypatch


def test_an_unused_gpu_names_the_missing_extra(machine, caplog):
    cpu_fallback.check_cpu_is_meant()
    assert "JAX IS ON THE CPU" in caplog.text
    assert "jax[cuda12]" in caplog.text


def test_an_unused_gpu_names_the_cuda_module(machine, tmp_path, caplog):
    module = write(tmp_path / "cuda" / "lib64" / "libcudart.so.11", "").parent
    machine.setattr(cpu_fallback, "_installed_plugin", lambda: "jax-cuda12-plugin")
    machine.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{module}")
    cpu_fallback.check_cpu_is_meant()
    assert f"{module} is on LD_LIBRARY_PATH" in caplog.text
    assert "module unload" in caplog.text


def test_no_gpu_no_warning(machine, tmp_path, caplog):
    (tmp_path / "dev" / "nvidia0").unlink()
    machine.setenv("SLURM_JOB_ID", "7")
    cpu_fallback.check_cpu_is_meant()
    assert not caplog.text


@pytest.mark.parametrize(("name", "value"), [("SLURM_JOB_GPUS", "0"), ("SLURM_GPUS_ON_NODE", "2")])
def test_wasting_a_slurm_gpu_is_an_error_unless_chosen(machine, caplog, name, value):
    machine.setenv("SLURM_JOB_ID", "7")
    machine.setenv(name, value)
    with pytest.raises(InputError, match=r"(?s)was given a GPU.*cuda12"):
        cpu_fallback.check_cpu_is_meant()
    machine.setenv("JAX_PLATFORMS", "cpu")
    cpu_fallback.check_cpu_is_meant()
    assert "JAX_PLATFORMS is set to cpu" in caplog.text


def test_a_batch_must_divide_over_the_devices():
    if jax.device_count() != 2:
        pytest.skip("needs a second GPU")
    with pytest.raises(InputError, match="7 does not divide over 2 devices; try 6 or 8"):
        devices.data_mesh(7)


def test_out_of_memory_gives_advice_and_other_faults_pass():
    with pytest.raises(RunError, match="--batch-size 128"), devices.memory_advice(Config()):
        jax.numpy.ones(2**48, "uint8").block_until_ready()
    with pytest.raises(ValueError, match="other"), devices.memory_advice(Config()):
        raise ValueError("other")


def test_fixed_inputs_hold_each_batch_at_one_address_and_a_copy_outlives_it():
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    fixed = FixedInputs((jax.ShapeDtypeStruct((64,), np.int32, sharding=sharding),))
    batches = [jax.device_put(np.arange(64, dtype=np.int32) + n, sharding) for n in range(4)]
    addresses, copies = set(), []
    for batch in batches:
        (held,) = fixed.holding((batch,))
        addresses.add(held.unsafe_buffer_pointer())
        copies.append(copy(held).block_until_ready())
    assert len(addresses) == 1
    np.testing.assert_array_equal(copies, batches)


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RESNET_JAX_CACHE", str(write(tmp_path / "file", "")))
    assert paths.cache_folder("compiled") is None
    assert "RESNET_JAX_CACHE" in caplog.text


def test_an_unused_amd_card_gets_no_advice_about_cuda(machine, tmp_path):
    (tmp_path / "dev" / "nvidia0").rename(tmp_path / "dev" / "kfd")
    assert "jax[rocm7-local]" in cpu_fallback.cause_and_fix()
    machine.setattr(cpu_fallback, "_installed_plugin", lambda: "jax-rocm7-plugin")
    assert "amd-smi" in cpu_fallback.cause_and_fix()
    machine.setenv("HIP_VISIBLE_DEVICES", "-1")
    assert "unset HIP_VISIBLE_DEVICES" in cpu_fallback.cause_and_fix()


def test_a_missing_driver_is_news_only_where_there_is_a_card(machine, caplog, tmp_path):
    def logged(reason):
        caplog.clear()
        logging.getLogger(BACKEND_LOGGER).error("plugin", exc_info=RuntimeError(reason))
        return bool(caplog.records)

    cpu_fallback.hide_missing_driver()
    assert logged("operation cuInit(0) failed")
    (tmp_path / "dev" / "nvidia0").unlink()
    assert (logged("operation cuInit(0) failed"), logged("cuDNN is too old")) == (False, True)
