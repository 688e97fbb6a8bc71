import pytest
from jax.errors import JaxRuntimeError

from resnet_jax.config import Config, override
from resnet_jax.errors import RunError, lacks_memory, summarise
from resnet_jax.gpu.devices import is_out_of_memory, memory_advice


def advice_for(error, changes=()):
    with pytest.raises(RunError) as raised, memory_advice(override(Config(), dict(changes))):
        raise error
    return str(raised.value)


@pytest.mark.parametrize(
    ("preallocate", "changes", "named"),
    [
        ("true", {}, ["plan=recompute"]),
        ("false", {"memory.plan": "recompute"}, ["PREALLOCATE", "plan=offload"]),
        ("false", {"memory.plan": "offload", "memory.limit_gib": 4.4}, ["limit_gib, which is 4.4"]),
    ],
)
def test_the_advice_names_only_what_could_help(monkeypatch, preallocate, changes, named):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    advice = advice_for(MemoryError(), changes)
    every = ("PREALLOCATE", "limit_gib, which is 4.4", "plan=recompute", "plan=offload")
    assert [words for words in every if words in advice] == named


@pytest.mark.parametrize(
    "error",
    [
        JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8.00GiB."),
        ValueError("RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB"),
        JaxRuntimeError("INTERNAL: Failed to load module: CUDA_ERROR_OUT_OF_MEMORY"),
        JaxRuntimeError("INTERNAL: Failed to allocate 1073741824 bytes for new constant"),
        JaxRuntimeError("UNKNOWN: CUDNN_STATUS_ALLOC_FAILED in cuda_dnn.cc"),
        JaxRuntimeError("INTERNAL: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        MemoryError(),
    ],
)
def test_running_out_of_memory_is_known_as_an_error_as_a_message_and_as_advice(error):
    assert is_out_of_memory(error)
    assert lacks_memory(summarise(error))
    assert "--batch-size" in (advice := advice_for(error))
    assert lacks_memory(advice)  # as a benchmark hears of it


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.19 GiB",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 281474976710656 bytes",
    ],
)
def test_pytorch_running_out_of_memory_is_known_by_its_message(message):
    assert lacks_memory(summarise(RuntimeError(message)))


@pytest.mark.parametrize(
    "error",
    [
        JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access"),
        JaxRuntimeError("INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error"),
        JaxRuntimeError("INTERNAL: Failed to get configs for: 1 out of 494 instructions."),
        ValueError("Memory kinds passed to jax.jit does not match memory kind on the arg"),
    ],
)
def test_other_faults_pass_as_they_are(error):
    assert not lacks_memory(summarise(error))
    with pytest.raises(type(error)) as raised, memory_advice(Config()):
        raise error
    assert raised.value is error


@pytest.mark.parametrize(
    "message",
    [
        "INTERNAL: Failed to get configs for: 128 out of 494 instructions. See logs for all "
        "failures. Example failure: \nAll backends failed to find supported configs:\n"
        " - INTERNAL: BlasLt is unavailable",
        "INTERNAL: Failed to initialize BLASLT support",
    ],
)
def test_a_card_that_another_process_has_filled_is_not_a_batch_too_large(message):
    """Both are from an H200 in that state."""
    error = JaxRuntimeError(message)
    assert not is_out_of_memory(error)
    advice = advice_for(error)
    assert "another process has probably taken the card's memory. See nvidia-smi" in advice
    assert not lacks_memory(advice)  # or a benchmark would go on to a smaller batch
