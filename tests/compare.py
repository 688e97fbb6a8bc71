"""Comparing functions by value and by gradient."""

from functools import partial

import jax
import numpy as np

_ROUND = {"xla_allow_excess_precision": False}


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_trees_close(actual, expected, tolerance):
    def check(path, a, e):
        error = np.linalg.norm(np.asarray(a, np.float64) - e)
        assert np.shape(a) == np.shape(e)
        assert error <= tolerance * max(np.linalg.norm(e), 1e-3), jax.tree_util.keystr(path)

    jax.tree.map_with_path(check, actual, jax.device_get(expected))


def value_and_gradients(function, *arguments):
    """For `function -> (y, extra)`: both, and the gradients of a fixed random projection of `y`."""

    # A CPU would otherwise skip the roundings to half precision that a GPU makes between kernels.
    @partial(jax.jit, compiler_options=_ROUND if jax.default_backend() == "cpu" else {})
    def run(*arguments):
        y, pull_back, extra = jax.vjp(function, *arguments, has_aux=True)
        # Multiples of 1/8, which every type holds exactly.
        weights = np.random.default_rng(1).integers(-16, 17, y.shape) / 8
        return y, extra, pull_back(weights.astype(y.dtype))

    return jax.device_get(run(*arguments))


def assert_same_function(fast, reference, *arguments):
    """In float64, where anything but rounding shows."""
    with jax.enable_x64():
        expected = value_and_gradients(reference, *arguments)
        assert_trees_close(value_and_gradients(fast, *arguments), expected, 1e-8)
