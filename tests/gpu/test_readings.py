from types import SimpleNamespace

import numpy as np
import pytest

from resnet_jax.gpu.devices import effective_precision
from resnet_jax.gpu.sensors import PowerMeter


@pytest.mark.parametrize(
    ("toolkit", "capability", "expected"),
    [
        ("cuda 12090", "7.0", "fp32 fp32 fp16"),
        ("cuda 13000", "10.0", "tf32 bf16 fp16"),
        ("rocm 70000", "gfx942", "fp32 bf16 fp16"),
    ],
)
def test_what_a_card_computes_in(toolkit, capability, expected):
    client = SimpleNamespace(platform_version=toolkit)
    device = SimpleNamespace(platform="gpu", client=client, compute_capability=capability)
    mesh = SimpleNamespace(devices=np.array([device]))
    assert [effective_precision(p, mesh) for p in ("tf32", "bf16", "fp16")] == expected.split()


def test_power_is_summed_over_cards_once_it_has_settled():
    readings = iter([100, 300, 500, 700])
    meter = PowerMeter([{"power_w": lambda: next(readings)}, {"power_w": lambda: 50}])
    assert all(meter.sample() for _ in range(4))
    assert meter.watts == 650
    assert (meter.sample(), meter.watts) == (False, None)
