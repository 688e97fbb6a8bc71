"""What a fused kernel computes from a tall matrix, and its definition in plain `jax.numpy`.

Each starts from `x = concatenate(factors) @ weights + addend`, applies a formula to each
element, and may sum what it made down the columns. The kernel and the reference share the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.conv import affine
from resnet_jax.kernels.norm import widen

WORD_BITS = 32
TF32_MANTISSA_BITS = 10


class Operands(NamedTuple):
    """Matrices are `[rows, columns]` unless said otherwise."""

    factors: tuple[Any, ...] = ()
    """Each `[rows, depth]`."""
    weights: Any = None
    """`[all the factors' depths, columns]`"""
    addend: Any = None
    """With factors, it may be `[lines, pixels, columns]`: every second pixel of every second line
    of the rows' images, as a strided shortcut's gradient is. The others are zero."""
    other: Any = None
    """A second matrix for the formula."""
    vectors: tuple[Any, ...] = ()
    """The formula's constants, each `[columns]`."""
    mask: Any = None
    """From `pack_mask`. Where it is clear, the result is zero."""
    left: Any = None
    """`[rows, width]`, for `outer`."""
    next_weights: Any = None
    """`[columns, width]`, for `next_value`."""


class Results(NamedTuple):
    value: Any = None
    sums: tuple[Any, ...] = ()
    """Each `[columns]`, in float32, of the value as it is stored."""
    mask: Any = None
    """Where the value is positive."""
    outer: Any = None
    """`left.T @ value`, or `value.T @ value` for a fusion with `gram`."""
    next_value: Any = None
    """`value @ next_weights`"""
    next_sums: tuple[Any, ...] = ()
    """Of `next_value` and of its square."""


@dataclass(frozen=True)
class Fusion:
    name: str
    formula: Callable[..., Array]
    """Of `x`, then `other` if there is one, then the vectors."""
    terms: tuple[Callable[..., Array], ...] = ()
    """What is summed. Each takes the value in the place of `x`."""
    stores: bool = True
    makes_mask: bool = False
    gram: bool = False
    upwards: bool = False
    """It starts at the last rows, which the kernel before it has left in the L2 cache."""


def _same(x: Array, *_: Array) -> Array:
    return x


def _square(x: Array, *_: Array) -> Array:
    return x * x


def _activate(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    return jnp.maximum((x - mean) * gain + bias, 0)


def _gate(dy: Array, x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    """The gradient through the ReLU of `_activate`."""
    return jnp.where((x - mean) * gain + bias > 0, dy, 0)


def _times_deviation(dy: Array, x: Array, mean: Array, *_: Array) -> Array:
    return dy * (x - mean)


def _norm_back(
    dy: Array, x: Array, mean: Array, gain: Array, bias: Array, slope: Array, offset: Array
) -> Array:
    return (_gate(dy, x, mean, gain, bias) - (x - mean) * slope - offset) * gain


MOMENTS = Fusion("moments", _same, (_same, _square), stores=False, upwards=True)
NARROW = Fusion("narrow", _same, (_same, _square))
ACTIVATE = Fusion("activate", _activate, upwards=True)
CENTRE = Fusion("centre", lambda x, centre: x - centre, (_same,), gram=True)
ACTIVATE_CENTRE = Fusion(
    "activate_centre", lambda x, *v: _activate(x, *v[:3]) - v[3], (_same,), gram=True
)
WIDEN = Fusion("widen", lambda x, bias: jnp.maximum(x + bias, 0), makes_mask=True, upwards=True)

NARROW_BACK = Fusion("narrow_back", _same, (_same,))
WIDEN_BACK = Fusion(
    "widen_back",
    lambda dy, x, *v: _gate(dy + v[3], x, *v[:3]),
    (_times_deviation, _same),
    upwards=True,
)
SHORTCUT_BACK = Fusion("shortcut_back", lambda dy, row: dy + row, upwards=True)
NORM_SUMS = Fusion("norm_sums", _gate, (_times_deviation, _same), stores=False, upwards=True)
NORM_BACK = Fusion("norm_back", _norm_back)
RELU_BACK = Fusion("relu_back", lambda dy, y: jnp.where(y != 0, dy, 0), (_same,))
"""Only in CUDA C."""

FUSIONS = {
    fusion.name: fusion
    for fusion in (
        *(MOMENTS, NARROW, ACTIVATE, CENTRE, ACTIVATE_CENTRE, WIDEN),
        *(NARROW_BACK, WIDEN_BACK, SHORTCUT_BACK, NORM_SUMS, NORM_BACK),
    )
}


Run = Callable[[Fusion, Operands], Results]


def reference(fusion: Fusion, operands: Operands) -> Results:
    return follow_on(fusion, operands, plain_reference(fusion, operands), reference)


def plain_reference(fusion: Fusion, operands: Operands) -> Results:
    """The definition, short of `follow_on`. XLA runs this for a shape that no kernel takes."""
    first = (*operands.factors, operands.addend)[0]
    x, start = operands.addend, 0
    if x is not None and x.ndim == 3:
        x = with_zeros_between(x, 2 * len(x), 2 * x.shape[1])
    for factor in operands.factors:
        weights = operands.weights[start : (start := start + factor.shape[1])]
        term = affine(factor, weights, None)
        x = term if x is None else term + x  # unwidened, so that cuBLASLt adds it
    rest = (*(() if operands.other is None else (widen(operands.other),)), *operands.vectors)
    value = fusion.formula(widen(x), *rest)
    if operands.mask is not None:
        value = jnp.where(unpack_mask(operands.mask, value.shape[1]), value, 0)
    value = value.astype(first.dtype)
    return Results(
        value if fusion.stores else None,
        tuple(term(widen(value), *rest).sum(axis=0) for term in fusion.terms),
        pack_mask(value) if fusion.makes_mask else None,
    )


def with_zeros_between(x: Array, height: int, width: int) -> Array:
    """The gradient of `subsample` by two, as rows."""
    edges = [(0, 1 - side % 2, 1) for side in (height, width)]
    edges = [*[(0, 0, 0)] * (x.ndim - 3), *edges, (0, 0, 0)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges).reshape(-1, x.shape[-1])


def follow_on(fusion: Fusion, operands: Operands, results: Results, run: Run) -> Results:
    """Add the matmuls that start from the value, as fusions of their own."""
    value = results.value
    if (left := value if fusion.gram else operands.left) is not None:
        results = results._replace(outer=transposed_matmul(left, value))
    if operands.next_weights is not None:
        narrowed = run(NARROW, Operands((value,), operands.next_weights))
        results = results._replace(next_value=narrowed.value, next_sums=narrowed.sums)
    return results


def transposed_matmul(left: Array, right: Array) -> Array:
    """`left.T @ right`. cuBLAS does this at the speed of memory."""
    wide = jnp.promote_types(left.dtype, jnp.float32)
    return jnp.einsum("ni,no->io", left, right, preferred_element_type=wide)


def for_wgmma(weights: Array, dtype: Any) -> Array:
    """The summed axis innermost, as TF32 needs. Rounded, since `wgmma` would truncate."""
    weights = weights.T.astype(dtype)
    if weights.dtype == jnp.float32:
        return jax.lax.reduce_precision(weights, 8, TF32_MANTISSA_BITS)
    return weights


def pack_mask(value: Array) -> Array:
    """int32 `[words, rows]`: bit `b` of word `w` is set if column `32 w + b` is positive."""
    bits = jnp.pad(value > 0, ((0, 0), (0, -value.shape[1] % WORD_BITS)))
    bits = bits.reshape(len(value), -1, WORD_BITS).astype(jnp.int32)
    return (bits << jnp.arange(WORD_BITS, dtype=jnp.int32)).sum(axis=2, dtype=jnp.int32).T


def unpack_mask(words: Array, columns: int) -> Array:
    bits = (words.T[:, :, None] >> jnp.arange(WORD_BITS, dtype=jnp.int32)) & 1
    return bits.reshape(len(bits), -1)[:, :columns] != 0
