"""A small perceptron's squared error and all its gradients, in TF32, as one kernel.

A block takes one network and one batch, so the activations never leave its multiprocessor. They
are held as `[units, batch]`, and each of two warpgroups has 64 of the units: the first 64, and
the last 64. The units that both have are computed twice, and counted once in every sum. So weights
are read and gradients written where they lie, with no padding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.hopper.fusions import TF32_MANTISSA_BITS
from resnet_jax.kernels.hopper.kernel import COMPILER_PARAMS, matrix_buffer
from resnet_jax.kernels.hopper.main_loop import load, spread, when
from resnet_jax.kernels.hopper.tiles import FEW_INPUTS, PIECE

Layers = list[tuple[Array, Array]]
"""Each one's weights `[in, out]` and bias. The last has one output, and no ReLU."""

_SIDE = 2 * PIECE
_TILE = (PIECE, _SIDE)
_LAST_BIT = 1 << (23 - TF32_MANTISSA_BITS)


@jax.custom_vjp
def squared_error(layers: Layers, rows: Array) -> Array:
    """The mean over `rows`, whose last column is the target. For shapes that `fits_perceptron`."""
    return launch(layers, rows)[0]


@jax.jit
def launch(layers: Layers, rows: Array) -> tuple[Array, Layers]:
    (first, first_bias), *hidden, (head, head_bias) = layers
    inputs = len(first)
    height = inputs if inputs <= FEW_INPUTS else max(PIECE, inputs)
    columns = jnp.pad(rows.T, ((0, 0), (0, _SIDE - len(rows))))
    given = [(jnp.pad(first, ((0, height - inputs), (0, 0))), first_bias), *hidden]
    operands = (
        jnp.pad(columns[:-1], ((0, height - inputs), (0, 0))),
        columns[-1],
        [*given, (head[:, 0], head_bias)],
    )
    results = (columns[-1], [*given, (head[:, 0], first_bias)])  # the last is written by every unit
    structure = jax.tree.structure((*operands, *results))

    def body(*refs: Any, **shared: Any) -> None:
        _Half(shared, len(rows), len(head)).train(*jax.tree.unflatten(structure, refs))

    flat = _last_first(body, jax.tree.leaves(results))(*jax.tree.leaves(operands))
    errors, grads = jax.tree.unflatten(jax.tree.structure(results), flat)
    (dfirst, dfirst_bias), *dhidden, (dhead, dhead_bias) = grads
    grads = [(dfirst[:inputs], dfirst_bias), *dhidden, (dhead[:, None], dhead_bias[:1])]
    return jnp.square(errors[: len(rows)]).mean(), grads


squared_error.defvjp(launch, lambda grads, dy: (jax.tree.map(lambda g: dy * g, grads), None))


def _last_first(body: Callable[..., None], results: list[Array]) -> Callable[..., Any]:
    """The kernel for one network. Under `vmap` its blocks take the networks from the last.

    The optimizer goes from the first, so each starts on what the other left in the cache.
    """
    square = matrix_buffer((_SIDE, _SIDE), "float32")
    types = [(x.shape, x.dtype) for x in results]

    def run(count: int, *stacked: Array) -> Any:
        def block(*refs: Any, **shared: Any) -> None:
            network = count - 1 - jax.lax.axis_index("block")
            body(*(ref.at[network] for ref in refs), **shared)

        return plgpu.kernel(
            block,
            out_type=tuple(jax.ShapeDtypeStruct((count, *shape), dtype) for shape, dtype in types),
            scratch_types={
                **dict.fromkeys(("left", "right", "spare"), square),
                "sums": plgpu.SMEM((_SIDE,), jnp.float32),
                "both": plgpu.Barrier(num_arrivals=2, num_barriers=1),
            },
            grid=(count,),
            grid_names=("block",),
            num_threads=2,
            thread_name="half",
            kernel_name="hopper_wgmma_perceptron",
            compiler_params=COMPILER_PARAMS,
        )(*stacked)

    @jax.custom_batching.custom_vmap
    def one(*operands: Array) -> tuple[Array, ...]:
        return tuple(x[0] for x in run(1, *(x[None] for x in operands)))

    @one.def_vmap
    def _(count: int, stacked: list[bool], *operands: Array) -> Any:
        pairs = zip(operands, stacked, strict=True)
        whole = (x if each else jax.lax.broadcast(x, (count,)) for x, each in pairs)
        return tuple(run(count, *whole)), (True,) * len(types)

    return one


class _Half:
    """One warpgroup's program. In TF32, `wgmma` sums along the rows of both its operands."""

    def __init__(self, shared: dict[str, Any], batch: int, width: int) -> None:
        self.left, self.right, self.spare = (shared[name] for name in ("left", "right", "spare"))
        self.shared, self.batch, self.width = shared, batch, width
        self.half = jax.lax.axis_index("half")
        self.own = pl.ds(self.half * PIECE, PIECE)
        self.ends = [
            (pl.ds(0, PIECE), pl.ds(0, PIECE)),
            (pl.ds(PIECE, PIECE), pl.ds(width - PIECE, PIECE)),
        ]
        """Each half's columns in a buffer, and in a layer's weights."""

    def train(self, inputs: Any, targets: Any, params: Any, errors: Any, grads: Any) -> None:
        (*layers, head), (*dlayers, dhead) = params, grads
        few = inputs.shape[0] <= FEW_INPUTS

        def first() -> Array:
            """The input of the first product. It is made twice, to save registers."""
            if few:
                return self._few_inputs(inputs, *layers[0])
            return load(inputs.at[self._units(inputs.shape[0])], plgpu.Layout.WGMMA)

        products, values = list(zip(layers, dlayers, strict=True))[few:], [first()]
        for layer, _ in products:
            values.append(self._forward(values[-1], *layer))
        dz = self._head(values.pop(), head, targets, errors, dhead)
        for number, ((weights, _), (dweights, dbias)) in reversed(list(enumerate(products))):
            dbias[self._units()] = dz.sum(axis=1)
            x = values[number] if number else first()
            dz = self._backward(x, dz, weights if number or few else None, dweights)
        if few:
            dweights, dbias = dlayers[0]
            dbias[self._units()] = dz.sum(axis=1)
            for row in range(inputs.shape[0]):
                dweights[row, self._units()] = (dz * _by_example(inputs.at[row])).sum(axis=1)

    def _few_inputs(self, inputs: Any, weights: Any, bias: Any) -> Array:
        rows = range(inputs.shape[0])
        terms = (_by_example(inputs.at[row]) * self._by_unit(weights.at[row]) for row in rows)
        return jnp.maximum(sum(terms, self._by_unit(bias)), 0)

    def _forward(self, x: Array, weights: Any, bias: Any) -> Array:
        pieces, offset, count = self._weights(weights), self._by_unit(bias), weights.shape[0]
        self._meet()
        x = _rounded(self._once(x, count), keep_nan=True)
        self._put_transposed(self.right.at[:, self.own], x)
        for (place, _), piece in zip(self.ends, pieces, strict=True):
            self._put_transposed(self.left.at[place, self.own], _rounded(piece, keep_nan=True))
        self._share()
        return jnp.maximum(self._product(self.right) + offset, 0)

    def _head(self, x: Array, head: Any, targets: Any, errors: Any, dhead: Any) -> Array:
        """The gradient before the last ReLU."""
        (weights, bias), (dweights, dbias) = head, dhead
        gains, sums = self._by_unit(weights), self.shared["sums"]
        offsets = bias[0] - _vector(targets, 0)
        # Mosaic's sums across warps take 16 barriers, and one half at a time. Read back
        # transposed, an example's terms lie in one warp.
        self.spare[self.own] = self._once(x * gains, self.width)
        self._meet()
        sums[self.own] = _get_transposed(self.spare.at[:, self.own]).sum(axis=1)
        self._meet()
        error = _vector(sums, 0) + offsets
        when(self.half == 0, lambda: errors.__setitem__(..., error))
        dy = jnp.where(_iota(1) < self.batch, spread(error, _TILE, 1) * (2 / self.batch), 0)
        dweights[self._units()], dbias[self._units()] = (x * dy).sum(axis=1), dy.sum(axis=1)
        return jnp.where(x > 0, gains * dy, 0)

    def _backward(self, x: Array, dz: Array, weights: Any, dweights: Any) -> Any:
        """Writes `dweights`. Given `weights`, it returns the gradient before the ReLU of `x`."""
        self._meet()
        self.left[self.own], self.right[self.own] = _rounded(x), _rounded(dz)
        if weights is not None:
            self._put_transposed(self.spare.at[:, self.own], self._once(_rounded(dz), self.width))
            pieces = self._weights(weights)
        self._share()
        product = self._product(self.right)
        for place, columns in self.ends:
            piece = product[:, place.start : place.start + PIECE]
            dweights[self._units(dweights.shape[0]), columns] = piece
        if weights is None:
            return None
        for (place, _), piece in zip(self.ends, pieces, strict=True):
            self.left[self.own, place] = _rounded(piece)
        plgpu.commit_smem()
        return jnp.where(x > 0, self._product(self.spare), 0)

    def _product(self, right: Any) -> Array:
        def accumulate(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, self.left.at[self.own], right.T)
            return accumulator[...]

        return pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef(_TILE))

    def _weights(self, weights: Any) -> list[Array]:
        rows = self._units(weights.shape[0])
        return [load(weights.at[rows, columns], plgpu.Layout.WGMMA) for _, columns in self.ends]

    def _units(self, count: int | None = None) -> Any:
        return pl.ds(self.half * ((count or self.width) - PIECE), PIECE)

    def _once(self, x: Array, count: int) -> Array:
        """Zero in the second half's rows that the first half has too."""
        return jnp.where(_iota(0) >= self.half * (_SIDE - count), x, 0)

    def _by_unit(self, vector: Any) -> Array:
        return spread(_vector(vector.at[self._units()], 1), _TILE, 0)

    def _put_transposed(self, buffer: Any, x: Array) -> None:
        buffer.T[...] = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)

    def _share(self) -> None:
        plgpu.commit_smem()
        self._meet()

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.shared["both"].at[0])
        plgpu.barrier_wait(self.shared["both"].at[0])


def _rounded(x: Array, *, keep_nan: bool = False) -> Array:
    """To the nearest TF32, once `wgmma` has dropped the low bits.

    The carry turns the card's NaN, all ones but the sign, into zero. The forward pass must
    `keep_nan`; in the backward pass, any NaN also reaches the loss or a bias's gradient.
    """
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    carried = bits + _LAST_BIT // 2
    return jax.lax.bitcast_convert_type(
        jnp.maximum(carried, bits) if keep_nan else carried, jnp.float32
    )


def _get_transposed(buffer: Any) -> Array:
    return load(buffer.T, plgpu.Layout.WGMMA_TRANSPOSED)


def _vector(ref: Any, without: int) -> Array:
    return load(ref, plgpu.Layout.WGMMA.reduce(without))


def _by_example(vector: Any) -> Array:
    return spread(_vector(vector, 0), _TILE, 1)


def _iota(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, _TILE, axis, layout=plgpu.Layout.WGMMA)
