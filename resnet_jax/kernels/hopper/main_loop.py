"""The fused kernel's main loop: one warpgroup goes through the rows, a tile at a time.

It has its own queues of TMA loads, so the warpgroups share no barrier, and one's matmul overlaps
another's formula. Column sums stay in registers until the end.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from resnet_jax.kernels.hopper.fusions import FUSIONS, NARROW, WORD_BITS
from resnet_jax.kernels.hopper.tiles import PIECE, SWIZZLE_BYTES, Shape, Tiles

Sums = list[list[Array]]
"""For each piece of the columns and each term, a running `[PIECE, PIECE]`."""


class MainLoop:
    """One warpgroup's program. `memory` is the device's, and `shared` the multiprocessor's."""

    def __init__(
        self, shape: Shape, tiles: Tiles, all_warpgroups: int, memory: dict[str, Any], shared: Any
    ) -> None:
        self.shape, self.tiles, self.fusion = shape, tiles, FUSIONS[shape.fusion]
        self.memory, self.shared, self.all_warpgroups = memory, shared, all_warpgroups
        self.group = jax.lax.axis_index("warpgroup")
        self.global_group = jax.lax.axis_index("block") * tiles.warpgroups + self.group
        self.column = jax.lax.axis_index("column")
        self.columns = pl.ds(self.column * tiles.columns, tiles.columns)
        self.count = _divide(
            pl.cdiv(shape.rows, tiles.rows) - 1 + all_warpgroups - self.global_group, all_warpgroups
        )
        self.step_depth = SWIZZLE_BYTES // shape.itemsize
        self.steps = sum(shape.depths) // self.step_depth

    def __call__(self) -> None:
        when(self.group == 0, self._fetch_constants)
        if self.steps:
            pl.loop(0, self.tiles.stages)(self._fetch_step)
        if self.tiles.side_stages:
            pl.loop(0, self.tiles.side_stages)(self._fetch_sides)
        if "constants_ready" in self.shared:
            plgpu.barrier_wait(self.shared["constants_ready"].at[0])
        if self.shape.left:
            pl.run_scoped(
                self._run_tiles, plgpu.WGMMAAccumulatorRef((self.shape.left, self.tiles.columns))
            )
        else:
            self._run_tiles(None)
        plgpu.wait_smem_to_gmem(0)

    def _run_tiles(self, outer: Any) -> None:
        def tile(index: Array, totals: tuple[Sums, Sums]) -> tuple[Sums, Sums]:
            return self._tile(index, outer, *totals)

        zeros = (
            _zero_sums(self.tiles.columns, len(self.fusion.terms)),
            _zero_sums(self.shape.next_columns, len(NARROW.terms)),
        )
        sums, next_sums = jax.lax.fori_loop(0, self.count, tile, zeros)
        if outer is not None:
            self.memory["outer"][self.global_group, :, self.columns] = outer[...]
        with self._in_turn():
            self._write_sums("sums", sums, self.column * self.tiles.columns)
            self._write_sums("next_sums", next_sums, 0)

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Mosaic sums across warps in a scratch buffer, of which a block has only one."""
        if (turn := self.shared.get("turn")) is not None:
            when(self.group > 0, lambda: plgpu.barrier_wait(turn.at[self.group - 1]))
        yield
        if turn is not None:
            last = self.tiles.warpgroups - 1
            when(self.group < last, lambda: plgpu.barrier_arrive(turn.at[self.group]))

    def _tile(self, index: Array, outer: Any, sums: Sums, next_sums: Sums) -> tuple[Sums, Sums]:
        shared, group, stages = self.shared, self.group, self.tiles.side_stages
        side = self._slot(index, stages) if stages else None
        matmul = self._matmul(index, side) if self.steps else None
        if stages and not self.shape.line:
            plgpu.barrier_wait(shared["sides_ready"].at[side])
        if self.fusion.stores:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last tile has left its buffer
        for rows, columns in _pieces(self.tiles.rows, self.tiles.columns):
            x = None if matmul is None else matmul[rows, columns]
            value, rest = self._formula(x, side, rows, columns)
            if self.fusion.stores:
                shared["value"][group, rows, columns] = value
            if self.fusion.makes_mask:
                self._write_mask(value, index, rows, columns)
            sums = self._add(sums, self.fusion.terms, (value, *rest), index, rows, columns)
        plgpu.commit_smem()
        if self.fusion.stores:
            target = self.memory["value"].at[self._rows(index), self.columns]
            plgpu.copy_smem_to_gmem(shared["value"].at[group], target)
        if outer is not None:
            left = shared["left"].at[side] if self.shape.left_read else shared["value"].at[group]
            plgpu.wgmma(outer, left.T, shared["value"].at[group])
            plgpu.wgmma_wait(0)
        if stages:
            self._fetch_sides(index + stages)
        return sums, self._narrow(index, next_sums) if self.shape.next_columns else next_sums

    def _matmul(self, index: Array, side: Any) -> Array:
        first, stages = index * self.steps, self.tiles.stages

        def accumulate(accumulator: Any) -> Array:
            @pl.loop(0, self.steps)
            def _(step: Array) -> None:
                slot = self._slot(first + step, stages)
                weights = self.shared["weights"].at[step if self.tiles.resident else slot]
                plgpu.barrier_wait(self.shared["step_ready"].at[slot])
                plgpu.wgmma(accumulator, self.shared["factors"].at[slot], weights.T)
                plgpu.wgmma_wait(1)  # the step before is done, so its buffer is free
                when(step > 0, lambda: self._fetch_step(first + step - 1 + stages))

            if self.shape.line:
                plgpu.barrier_wait(self.shared["sides_ready"].at[side])
                plgpu.wgmma(accumulator, self._spreading(index), self.shared["addend"].at[side])
            return accumulator[...]

        matmul = pl.run_scoped(
            accumulate, plgpu.WGMMAAccumulatorRef((self.tiles.rows, self.tiles.columns))
        )
        self._fetch_step(first + self.steps - 1 + stages)
        return matmul

    def _spreading(self, index: Array) -> Array:
        """The ones and zeros that take each fetched row of a quarter addend to its pixel."""
        size = (self.tiles.rows, PIECE)
        pixel = self._rows(index).start + _iota(0, size)
        own = self._quarter_before(pixel)
        is_its = (own == self._quarter(index).start + _iota(1, size)) & (
            self._quarter_before(pixel + 1) > own
        )
        return jnp.where(is_its, 1.0, 0.0).astype(self.shape.dtype)

    def _quarter_before(self, pixel: Array) -> Array:
        """How many rows of a quarter addend belong to earlier pixels."""
        width = self.shape.line
        pair = _divide(pixel, 2 * width)
        return pair * (width // 2) + _divide(jnp.minimum(pixel - pair * 2 * width, width) + 1, 2)

    def _quarter(self, index: Array) -> Any:
        """The rows of a quarter addend among which are all of a tile's."""
        first = 8 * _divide(self._quarter_before(self._rows(index).start), 8)  # as TMA needs
        return pl.ds(jnp.minimum(first, self.shape.rows // 4 - PIECE), PIECE)

    def _formula(
        self, x: Any, side: Any, rows: slice, columns: slice
    ) -> tuple[Array, tuple[Array, ...]]:
        """One piece's value, and the formula's other arguments."""

        def read(name: str) -> Array:
            return self.shared[name][side, rows, columns].astype(jnp.float32)

        if self.shape.addend and not self.shape.line:
            x = read("addend") if x is None else x + read("addend")
        vectors = (self.shared["vectors"].at[n, columns] for n in range(self.shape.vectors))
        rest = (
            *[read("other") for _ in range(self.shape.other)],
            *(_vector(v, 1) for v in vectors),
        )
        value = self.fusion.formula(x, *rest)
        if self.shape.masked:
            word, column = columns.start // WORD_BITS, _iota(1)
            low, high = (_vector(self.shared["kept"].at[side, word + n, rows], 0) for n in (0, 1))
            kept = jnp.where(column < WORD_BITS, low, high) & (1 << (column & (WORD_BITS - 1)))
            value = jnp.where(kept != 0, value, 0)
        return value.astype(self.shape.dtype), rest

    def _write_mask(self, value: Array, index: Array, rows: slice, columns: slice) -> None:
        bits = jnp.where(value.astype(jnp.float32) > 0, 1 << (_iota(1) & (WORD_BITS - 1)), 0)
        first = (self.column * self.tiles.columns + columns.start) // WORD_BITS
        place = pl.ds(self._rows(index).start + rows.start, PIECE)
        for word, start in enumerate(range(0, PIECE, WORD_BITS)):
            self.memory["mask"][first + word, place] = bits[:, start : start + WORD_BITS].sum(1)

    def _narrow(self, index: Array, sums: Sums) -> Sums:
        """The next layer's matmul, from the tile that is still on the chip."""
        shared, size = self.shared, (self.tiles.rows, self.shape.next_columns)

        def accumulate(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, shared["value"].at[self.group], shared["next_weights"].T)
            return accumulator[...]

        value = pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef(size)).astype(self.shape.dtype)
        shared["next_value"][self.group] = value
        plgpu.commit_smem()
        target = self.memory["next_value"].at[self._rows(index)]
        plgpu.copy_smem_to_gmem(shared["next_value"].at[self.group], target)
        for rows, columns in _pieces(*size):
            sums = self._add(sums, NARROW.terms, (value[rows, columns],), index, rows, columns)
        return sums

    def _add(
        self,
        sums: Sums,
        terms: tuple[Callable[..., Array], ...],
        arguments: tuple[Array, ...],
        index: Array,
        rows: slice,
        columns: slice,
    ) -> Sums:
        value, piece = arguments[0].astype(jnp.float32), columns.start // PIECE
        if terms and self.shape.rows % self.tiles.rows:
            repeated = self._nominal_row(index) - self._rows(index).start
            value = jnp.where(_iota(0) + rows.start >= repeated, value, 0)  # every term is then 0
        added = [
            s + term(value, *arguments[1:]) for s, term in zip(sums[piece], terms, strict=True)
        ]
        return [*sums[:piece], added, *sums[piece + 1 :]]

    def _write_sums(self, name: str, sums: Sums, first_column: Any) -> None:
        for piece, totals in enumerate(sums):
            columns = pl.ds(first_column + piece * PIECE, PIECE)
            for term, total in enumerate(totals):
                self.memory[name][self.global_group, term, columns] = total.sum(axis=0)

    def _fetch_constants(self) -> None:
        memory, shared = self.memory, self.shared
        copies = []
        if self.shape.vectors:
            copies.append((memory["vectors"].at[:, self.columns], shared["vectors"]))
        if self.shape.next_columns:
            copies.append((memory["next_weights"], shared["next_weights"]))
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, shared["constants_ready"].at[0])
        if self.steps and self.tiles.resident:
            pl.loop(0, self.steps)(
                lambda step: self._fetch_weights(step, step, shared["constants_ready"].at[0])
            )

    def _fetch_weights(self, step: Array, slot: Array, ready: Any) -> None:
        source = self.memory["weights"].at[self.columns, self._depth(step)]
        plgpu.copy_gmem_to_smem(source, self.shared["weights"].at[slot], ready)

    def _fetch_step(self, number: Array) -> None:
        """Steps are numbered on from tile to tile, so the queue never drains between them."""
        index, step = _divide(number, self.steps), jax.lax.rem(number, jnp.int32(self.steps))
        slot = self._slot(number, self.tiles.stages)
        ready, target = self.shared["step_ready"].at[slot], self.shared["factors"].at[slot]
        ends = itertools.accumulate(depth // self.step_depth for depth in self.shape.depths)
        for factor, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            source = self.memory[f"factor{factor}"].at[self._rows(index), self._depth(step - start)]
            fetch = functools.partial(plgpu.copy_gmem_to_smem, source, target, ready)
            when((index < self.count) & (step >= start) & (step < end), fetch)
        if not self.tiles.resident:
            when(index < self.count, lambda: self._fetch_weights(step, slot, ready))

    def _fetch_sides(self, index: Array) -> None:
        def fetch() -> None:
            slot, rows = self._slot(index, self.tiles.side_stages), self._rows(index)
            words = self.tiles.columns // WORD_BITS
            places = {
                "addend": (self._quarter(index) if self.shape.line else rows, self.columns),
                "other": (rows, self.columns),
                "left": (rows, slice(None)),
                "kept": (pl.ds(self.column * words, words), rows),
            }
            for name in (name for name in places if name in self.shared):
                source, target = self.memory[name].at[places[name]], self.shared[name].at[slot]
                plgpu.copy_gmem_to_smem(source, target, self.shared["sides_ready"].at[slot])

        when(index < self.count, fetch)

    def _slot(self, number: Array, stages: int) -> Array:
        return self.group * stages + jax.lax.rem(number, jnp.int32(stages))

    def _depth(self, step: Array) -> Any:
        return pl.ds(step * self.step_depth, self.step_depth)

    def _nominal_row(self, index: Array) -> Array:
        tile = index * self.all_warpgroups + self.global_group
        if self.fusion.upwards:
            tile = pl.cdiv(self.shape.rows, self.tiles.rows) - 1 - tile
        return tile * self.tiles.rows

    def _rows(self, index: Array) -> Any:
        """A last tile that would stick out moves up instead, and writes some rows a second time."""
        start = jnp.minimum(self._nominal_row(index), self.shape.rows - self.tiles.rows)
        return pl.ds(start, self.tiles.rows)


def when(condition: Array, action: Callable[[], None]) -> None:
    """`pl.when`, without its cast of a boolean, for which JAX 0.11 starts `ptxas` every time."""
    jax.lax.switch(jnp.where(condition, 1, 0), (lambda: None, action))


def _divide(number: Array, divisor: int) -> Array:
    """Of a number that is not negative; `//` would add the corrections for one that is."""
    return jax.lax.div(number, jnp.int32(divisor))


def _pieces(rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    for row, column in itertools.product(range(0, rows, PIECE), range(0, columns, PIECE)):
        yield slice(row, row + PIECE), slice(column, column + PIECE)


def _zero_sums(columns: int, terms: int) -> Sums:
    zero = plgpu.layout_cast(jnp.zeros((PIECE, PIECE), jnp.float32), plgpu.Layout.WGMMA)
    return [[zero] * terms for _ in range(columns // PIECE)]


def _iota(axis: int, shape: tuple[int, int] = (PIECE, PIECE)) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _vector(vector: Any, axis: int) -> Array:
    """A vector in shared memory, laid along one axis of a piece."""
    loaded = load(vector, plgpu.Layout.WGMMA.reduce(1 - axis))
    return spread(loaded, (PIECE, PIECE), axis)


def load(ref: Any, layout: Any) -> Array:
    """All of `ref`. JAX 0.10 requires an empty index for that, and 0.11 deprecates it."""
    index: Any = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def spread(vector: Array, shape: tuple[int, int], axis: int) -> Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), plgpu.Layout.WGMMA)
