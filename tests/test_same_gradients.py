import runpy

import numpy as np
import pytest

from tests.training.small import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "same_gradients.py"))


@pytest.mark.parametrize(
    ("factor", "passes"), [(1, True), (1.2, False), (0, False), (np.nan, False)]
)
def test_a_fault_in_one_small_tensor_shows_beside_the_rounding_of_a_large_one(factor, passes):
    rng = np.random.default_rng(0)
    exact = {"large": 100 * rng.standard_normal(10_000), "small": rng.standard_normal(64)}
    limited, plain = (
        {name: x * rng.normal(1, 0.05, x.shape) for name, x in exact.items()} for _ in range(2)
    )
    limited["small"] *= factor
    assert SCRIPT["judge"](limited, plain, exact) == passes
