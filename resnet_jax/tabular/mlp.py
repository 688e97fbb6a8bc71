"""A multilayer perceptron with one output, for tables."""

import itertools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.config import Config
from resnet_jax.gpu.devices import HopperCard
from resnet_jax.kernels.hopper.table import VARIABLE
from resnet_jax.kernels.hopper.tiles import FEW_INPUTS, fits_perceptron

Params = dict[str, dict[str, Any]]

# On an H200, our kernel was measured to win with 256 members of 3 inputs and 3 layers, and not with
# one member, or with 20 inputs and 4 layers.
_LEAST_SHARE_OF_PLACES = 0.9
_LEAST_TILE = 100 * 128
_MOST_LAYERS = 3
_MEASURED_JAX = (0, 11)


def init_mlp(inputs: int, width: int, depth: int, seed: int) -> Params:
    """As `torch.nn.Linear` starts: weights and biases uniform within one over the fan-in's root."""
    rng, params = np.random.default_rng(seed), {}
    for number, (rows, units) in enumerate(itertools.pairwise([inputs, *[width] * depth, 1])):
        drawn = (rng.uniform(-1, 1, (rows + 1, units)) / np.sqrt(rows)).astype(np.float32)
        params[f"layer{number + 1}"] = {"kernel": drawn[:-1], "bias": drawn[-1]}
    return params


def apply_mlp(params: Params, inputs: Array, dtype: Any = jnp.float32) -> Array:
    """`[rows, inputs]` to float32 `[rows]`, with ReLU between the layers."""
    x = inputs.astype(dtype)
    for number in range(1, len(params) + 1):
        with jax.named_scope(name := f"layer{number}"):
            x = _matmul(x, params[name]["kernel"].astype(dtype)) + params[name]["bias"]
            if number < len(params):
                x = jax.nn.relu(x).astype(dtype)
    return x[:, 0]


def takes_our_kernel(config: Config, inputs: int, members: int, card: HopperCard | None) -> bool:
    """Whether so many members on one device are to use `squared_error_in_one_kernel`.

    A member costs it a whole tile's work on a multiprocessor of its own. So `auto` takes it only
    near the case that it won, and like the other kernels only under a JAX that was measured.
    """
    model, rows = config.model, config.batch_size // config.optimizer.accumulate
    if not card or config.precision != "tf32" or model.kernels not in ("auto", "hopper"):
        return False
    if not fits_perceptron(inputs, model.width, model.depth, rows):
        return False
    places = math.ceil(members / card.multiprocessors) * card.multiprocessors
    full = members >= _LEAST_SHARE_OF_PLACES * places and model.width * rows >= _LEAST_TILE
    wins = full and inputs <= FEW_INPUTS and model.depth <= _MOST_LAYERS
    trusted = jax.__version_info__[:2] == _MEASURED_JAX and os.environ.get(VARIABLE) != "none"
    return model.kernels == "hopper" or (wins and trusted)


def squared_error_in_one_kernel(params: Params, rows: Array) -> Array:
    """The mean over `rows`, whose last column is the target."""
    from resnet_jax.tabular.kernel import squared_error

    layers = (params[f"layer{number + 1}"] for number in range(len(params)))
    return squared_error([(layer["kernel"], layer["bias"]) for layer in layers], rows)


def _matmul(x: Array, kernel: Array) -> Array:
    return x @ kernel if len(kernel) > FEW_INPUTS else _sum_of_rows(x, kernel)


@jax.custom_vjp
def _sum_of_rows(x: Array, kernel: Array) -> Array:
    """`x @ kernel`, in a form that fuses with the bias and the ReLU."""
    first, *rest = (x[:, n, None] * row for n, row in enumerate(kernel))
    return sum(rest, first)


def _sum_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Without the barrier XLA sums inside the concatenation: 41 µs for 256 members on an H200."""
    x, kernel = saved
    rows = jax.lax.optimization_barrier([(column[:, None] * dy).sum(axis=0) for column in x.T])
    return dy @ kernel.T, jnp.stack(rows)


_sum_of_rows.defvjp(lambda *saved: (_sum_of_rows(*saved), saved), _sum_backward)
