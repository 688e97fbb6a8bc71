"""Whether a kernel's results are right. The tests and the autotuner ask the same question."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.kernels.hopper.cuda.small_norm import small_batch_norm, small_batch_norm_reference
from resnet_jax.kernels.hopper.fusions import (
    FUSIONS,
    Operands,
    Results,
    pack_mask,
    plain_reference,
    reference,
)
from resnet_jax.kernels.hopper.tiles import PIECE, Shape

TOLERANCE = 0.01
"""Of an array's largest element: two roundings of bf16. A single wrong tile is far beyond it."""


@functools.partial(jax.jit, static_argnums=0)
def sample(shape: Shape, seed: int = 0) -> Operands:
    """Random operands. Those that decide a ReLU are eighths, so that no rounding can tip it."""
    like, structure = jax.tree.flatten(shape.operands())
    keys = jax.random.split(jax.random.key(seed), len(like))

    def draw(key: Array, array: jax.ShapeDtypeStruct) -> Array:
        if array.dtype == jnp.int32:
            return jax.random.bits(key, array.shape).astype(jnp.int32)
        return jax.random.uniform(key, array.shape, minval=-2, maxval=2).astype(array.dtype)

    operands: Operands = jax.tree.unflatten(structure, map(draw, keys, like))
    other, vectors = jax.tree.map(
        lambda x: jnp.round(8 * x) / 8, (operands.other, operands.vectors)
    )
    weights, next_weights = jax.tree.map(
        lambda w: w * len(w) ** -0.5, (operands.weights, operands.next_weights)
    )
    return operands._replace(
        other=other, vectors=vectors, weights=weights, next_weights=next_weights
    )


def expected(shape: Shape, operands: Operands) -> Results:
    """What a kernel of this shape gives: follow-on matmuls only if the shape has them."""
    return (plain_reference if shape == shape.plain else reference)(FUSIONS[shape.fusion], operands)


@functools.partial(jax.jit, static_argnums=0)
def error(shape: Shape, operands: Operands, results: Results) -> Array:
    """The worst element's, against true float32, as `TOLERANCE` counts it. NaN is infinite."""
    with jax.default_matmul_precision("highest"):
        wanted = expected(shape, jax.tree.map(_widened, operands))
    worst = _distance(results._replace(mask=None), wanted._replace(mask=None))
    if results.mask is not None:
        return jnp.maximum(worst, (results.mask != pack_mask(results.value)).any())
    return worst


def small_norm_error(dtype: Any, rows: int = 512) -> float:
    """Of its value, moments and gradients. The shortcut keeps the ReLU from tipping."""
    rng = np.random.default_rng(0)
    x, dy, signs = rng.uniform(-1, 1, (3, rows, PIECE)).astype(dtype)
    arguments = (x, *rng.uniform(-1, 1, (2, PIECE)).astype(np.float32), 4 * np.sign(signs))

    @functools.partial(jax.jit, static_argnums=0)
    def run(norm: Any, dy: Array, *arguments: Array) -> Any:
        y, pull, batch = jax.vjp(functools.partial(norm, relu=True), *arguments, has_aux=True)
        return y, batch, pull(dy)

    wanted = run(small_batch_norm_reference, *map(_widened, (dy, *arguments)))
    return float(_distance(run(small_batch_norm, dy, *arguments), wanted))


def _widened(x: Any) -> Any:
    return x if x.dtype == jnp.int32 else x.astype(jnp.float32)


def _distance(tree: Any, other: Any) -> Array:
    def of(got: Array, wanted: Array) -> Array:
        # Before the maximum, which on some back ends passes over a NaN.
        return jnp.nan_to_num(jnp.abs(got - wanted), nan=jnp.inf).max() / jnp.abs(wanted).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(of, tree, other))).max()
