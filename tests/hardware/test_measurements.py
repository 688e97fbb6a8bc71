"""What is timed does the work that is counted. A fixed clock stands in for the real one."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import scipy.linalg

from resnet_jax.gpu.cards import data_sheet
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.hardware import arithmetic, collectives, host, memory, probe
from resnet_jax.hardware.plan import GIB, plan_for
from resnet_jax.timing import Timing
from tests.gpu.cards import gpu
from tests.hardware.small import PLAN

H200 = data_sheet("NVIDIA H200")


@pytest.fixture
def device(monkeypatch):
    """On which every program takes a millisecond."""

    def one_millisecond(step, wait, *_, **__):
        step()
        wait()
        return Timing(1, [1.0])

    for module in (probe, arithmetic):
        monkeypatch.setattr(module, "time_steps", one_millisecond)
    return jax.devices()[0]


def test_the_data_is_random_and_never_zero(device):
    a, b = (np.asarray(probe.random_array(device, (4096,), np.float32, seed)) for seed in (1, 2))
    assert a.all()
    assert (a.mean(), a.std()) == pytest.approx((0, 12**-0.5), abs=0.015)
    assert max(abs(np.corrcoef(a, b)[0, 1]), abs(np.corrcoef(a[1:], a[:-1])[0, 1])) < 0.05


@pytest.mark.parametrize(
    ("name", "formula", "words"),
    [
        ("copy", lambda a, b: a, 2),
        ("scale", lambda a, b: 3 * a, 2),
        ("add", lambda a, b: a + b, 3),
        ("triad", lambda a, b: b + 3 * a, 3),
        ("stride 32", lambda a, b: a[::32], 2 / 32),
        ("transposed", lambda a, b: a.reshape(64, 64).T.ravel(), 2),
    ],
)
def test_a_memory_operation_moves_the_bytes_that_it_counts(device, name, formula, words):
    found = memory.measure(device, name, 2**14, PLAN, H200)
    assert found.gb_per_second == pytest.approx(4 * words * 2**14 / 1e-3 / 1e9)
    a, b = (probe.random_array(device, (4096,), np.float32, seed) for seed in (1, 2))
    wanted, function = formula(*map(np.asarray, (a, b))), (memory.STREAM | memory.PATTERNS)[name][0]
    out, zero = probe.zeros(device, wanted.shape, np.float32), jax.device_put(np.uint32(0), device)
    np.testing.assert_allclose(memory.repeat(out, a, b, zero, function, 4), wanted, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["copy", "triad", "transposed", "stride 2", "random rows of 1 KiB"]
)
def test_the_compiler_neither_hoists_a_pass_nor_adds_one(name):
    function = (memory.STREAM | memory.PATTERNS)[name].function
    a, zero = jax.ShapeDtypeStruct((2**22,), np.float32), np.uint32(0)
    out = jax.eval_shape(function, a, a, zero)
    compiled = memory.repeat.lower(out, a, a, zero, function, 7).compile()
    entry = compiled.as_text().partition("\nENTRY")[2]
    assert '"known_trip_count":{"n":"7"}' in entry
    assert not re.search(r"= \w+\[\d+.*? (fusion|copy)\(", entry)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_only_arrays_past_the_cache_are_set_beside_the_data_sheet(device):
    plan = dataclasses.replace(PLAN, array_bytes=(2**14, 2**30))
    assert memory.measure(device, "copy", 2**14, plan, H200).data_sheet_gb_per_second is None
    assert memory.measure(device, "copy", 2**14, PLAN, H200).data_sheet_gb_per_second == 4800


@pytest.mark.parametrize("gib", [3.5, 11.8, 60, 105])
def test_a_gpus_sizes_fit_its_memory_and_pass_its_cache(gib):
    card = gpu()
    card.memory_stats = lambda: {"bytes_limit": int(gib * GIB)}
    plan = plan_for(card)
    assert 8 * 60 * 2**20 <= plan.array_bytes[-1] <= gib * GIB / 4
    assert 3 * 8 * plan.linpack_sizes[-1] ** 2 < gib * GIB
    assert plan.pattern_bytes < (gib - 1) * GIB


def test_linpack_solves_in_float64_and_counts_as_hpl_does(device):
    (found,) = arithmetic.measure_linpack(device, PLAN, H200)
    assert found.tflops == pytest.approx((73_728 + 3456) / 1e-3 / 1e12)
    assert (found.residual < 1, found.data_sheet_tflops) == (True, 66.9)
    a, b = np.random.default_rng(0).normal(size=(48, 48)), np.arange(48.0)
    x = scipy.linalg.solve(a, b).astype(np.float32).astype(float)  # as a wrong card might
    size = np.linalg.norm(a, np.inf) * abs(x).max() + 47
    with jax.enable_x64(True):
        residual = float(arithmetic.scaled_residual(a.T, x, b))
    assert residual == pytest.approx(abs(a @ x - b).max() / (2.0**-53 * size * 48), rel=1e-4)
    assert residual > 16


def test_each_transfer_makes_a_copy_in_the_right_memory(device):
    calls = host.transfers(device, 4096)
    results = {name: (call(), call()) for name, call in calls.items()}
    for name, (first, second) in results.items():
        np.testing.assert_array_equal(first, results["to host, pageable"][0])
        if name == "to host, pageable":
            assert not np.shares_memory(first, second)
        else:
            assert first.sharding.memory_kind == ("device" if "device" in name else "pinned_host")
            assert first.unsafe_buffer_pointer() != second.unsafe_buffer_pointer()


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("operation", "of_two", "of_eight", "shapes"),
    [
        ("all-reduce", 1, 1.75, ((1024,), (1024,))),
        ("all-gather", 0.5, 0.875, ((512,), (1024,))),
        ("reduce-scatter", 0.5, 0.875, ((1024,), (512,))),
    ],
)
def test_a_collective_follows_nccl_tests_and_a_wrong_value_is_counted(
    device, monkeypatch, operation, of_two, of_eight, shapes
):
    real, seen = collectives.OPERATIONS[operation], set()

    def faulty(x):
        result = real(x)
        seen.add((x.shape, result.shape))
        return result.at[5].add(jax.lax.axis_index("data"))

    monkeypatch.setitem(collectives.OPERATIONS, operation, faulty)
    (found,) = collectives.measure_collective(data_mesh(2), operation, [4096], PLAN, lambda x: x)
    assert (found.bytes, found.latency_us, seen) == (4096, 250, {shapes})
    assert found.bus_gb_per_second == pytest.approx(of_two * 4096 / 250e-6 / 1e9)
    assert collectives.bus_factor(operation, 8) == of_eight
    assert found.wrong_values == 3  # one in each run
