"""`fusions.reference` as one Mosaic GPU kernel for Hopper.

The kernel is persistent: a block stays on its multiprocessor with one range of columns, whose
weights and vectors it loads once. Each of its warpgroups is a `MainLoop`, and writes its own column
sums, which XLA adds up. Nothing is atomic, so the result is the same every time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from resnet_jax.gpu.deferred import deferred
from resnet_jax.kernels.hopper.fusions import (
    FUSIONS,
    NARROW,
    WORD_BITS,
    Operands,
    Results,
    for_wgmma,
)
from resnet_jax.kernels.hopper.main_loop import MainLoop
from resnet_jax.kernels.hopper.tiles import PIECE, SWIZZLE_BYTES, Shape, Tiles

# Named, because the default differs between JAX's versions. These semantics infer no layouts.
COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 4))  # equal layers are lowered once
def launch(
    shape: Shape,
    tiles: Tiles,
    multiprocessors: int,
    operands: Operands,
    exported: Callable[[Shape], bytes | None] | None = None,
) -> Results:
    """The follow-on matmuls that `shape` leaves out are left out of the results.

    `exported` waits for a kernel's `mosaic_call`, which another process is tracing.
    """
    call = functools.partial(mosaic_call, shape, tiles, multiprocessors)
    inputs = kernel_inputs(shape, operands)
    like = _output_types(shape, _blocks(shape, tiles, multiprocessors) * tiles.warpgroups)

    def once_traced(inputs: dict[str, Array]) -> Any:
        data = exported and exported(shape)
        return (jax.export.deserialize(bytearray(data)).call if data else call)(inputs)

    with jax.named_scope(f"flops_{shape.flops}"):  # for the profile, which cannot look inside
        results = deferred(once_traced, like, inputs) if exported else call(inputs)
    for name in filter(results.__contains__, ("sums", "next_sums")):
        results[name] = tuple(results[name].sum(axis=0))
    if shape.left:
        results["outer"] = results["outer"].sum(axis=0)
    return Results(**results)


def mosaic_call(
    shape: Shape, tiles: Tiles, multiprocessors: int, inputs: dict[str, Array]
) -> dict[str, Any]:
    """The kernel alone. Each warpgroup's sums are still apart."""
    blocks = _blocks(shape, tiles, multiprocessors)
    all_warpgroups = blocks * tiles.warpgroups
    outputs = _output_types(shape, all_warpgroups)

    def body(*refs: Any, **shared: Any) -> None:
        MainLoop(
            shape, tiles, all_warpgroups, dict(zip([*inputs, *outputs], refs, strict=True)), shared
        )()

    prefix = "hopper_wgmma" if shape.depths or shape.left else "hopper"
    kernel = plgpu.kernel(
        body,
        out_type=tuple(outputs.values()),
        scratch_types=_buffers(shape, tiles),
        grid=(blocks, shape.columns // tiles.columns),
        grid_names=("block", "column"),
        num_threads=tiles.warpgroups,
        thread_name="warpgroup",
        kernel_name=f"{prefix}_{shape.fusion}",
        compiler_params=COMPILER_PARAMS,
    )
    return dict(zip(outputs, kernel(*inputs.values()), strict=True))


def _blocks(shape: Shape, tiles: Tiles, multiprocessors: int) -> int:
    """For each range of the columns."""
    wanted = pl.cdiv(pl.cdiv(shape.rows, tiles.rows), tiles.warpgroups)
    return max(1, min(multiprocessors // (shape.columns // tiles.columns), wanted))


def kernel_inputs(shape: Shape, operands: Operands) -> dict[str, Array]:
    def laid_out(weights: Array) -> Array:
        return for_wgmma(weights, shape.dtype)

    arrays = {
        **{f"factor{index}": factor for index, factor in enumerate(operands.factors)},
        "weights": laid_out(operands.weights) if shape.depths else None,
        "addend": operands.addend.reshape(-1, shape.columns) if shape.addend else None,
        "other": operands.other,
        "vectors": jnp.stack(operands.vectors).astype(jnp.float32) if shape.vectors else None,
        "kept": operands.mask,
        "left": operands.left if shape.left_read else None,
        "next_weights": laid_out(operands.next_weights) if shape.next_columns else None,
    }
    return {name: array for name, array in arrays.items() if array is not None}


def _output_types(shape: Shape, all_warpgroups: int) -> dict[str, jax.ShapeDtypeStruct]:
    fusion, rows, columns = FUSIONS[shape.fusion], shape.rows, shape.columns
    types = {
        "value": ((rows, columns * fusion.stores), shape.dtype),
        "sums": ((all_warpgroups, len(fusion.terms), columns), "float32"),
        "mask": ((columns // WORD_BITS * fusion.makes_mask, rows), "int32"),
        "outer": ((all_warpgroups, shape.left, columns), "float32"),
        "next_value": ((rows, shape.next_columns), shape.dtype),
        "next_sums": ((all_warpgroups, len(NARROW.terms), shape.next_columns), "float32"),
    }
    return {name: jax.ShapeDtypeStruct(*kind) for name, kind in types.items() if all(kind[0])}


def matrix_buffer(size: tuple[int, ...], dtype: str) -> Any:
    """Shared memory in the swizzled tiles that `wgmma` reads."""
    tiling = plgpu.TilingTransform((8, SWIZZLE_BYTES // jnp.dtype(dtype).itemsize))
    swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)
    return plgpu.SMEM(size, jnp.dtype(dtype), transforms=(tiling, swizzle))


def _buffers(shape: Shape, tiles: Tiles) -> dict[str, Any]:
    """Shared memory. A queue holds the stages of all the warpgroups, one after another."""
    step = SWIZZLE_BYTES // shape.itemsize
    groups, rows, columns = tiles.warpgroups, tiles.rows, tiles.columns
    stages, sides = groups * tiles.stages, groups * tiles.side_stages
    matrices = {
        "factors": (stages, rows, step),
        "weights": (sum(shape.depths) // step if tiles.resident else stages, columns, step),
        "addend": (sides * shape.addend, PIECE if shape.line else rows, columns),
        "other": (sides * shape.other, rows, columns),
        "left": (sides, rows, shape.left_read),
        "next_weights": (shape.next_columns, columns),
        "value": (groups * FUSIONS[shape.fusion].stores, rows, columns),
        "next_value": (groups, rows, shape.next_columns),
    }
    buffers: dict[str, Any] = {
        name: matrix_buffer(size, shape.dtype) for name, size in matrices.items() if all(size)
    }
    if shape.vectors:
        buffers["vectors"] = plgpu.SMEM((shape.vectors, columns), jnp.float32)
    if shape.masked:
        buffers["kept"] = plgpu.SMEM((sides, columns // WORD_BITS, rows), jnp.int32)
    constants = len({"vectors", "next_weights"} & set(buffers))
    constants += matrices["weights"][0] * tiles.resident
    for name, arrivals, count in (
        ("constants_ready", constants, 1),
        ("step_ready", 2 - tiles.resident, stages),
        ("sides_ready", len({"addend", "other", "left", "kept"} & set(buffers)), sides),
        ("turn", int(bool(FUSIONS[shape.fusion].terms or shape.next_columns)), groups - 1),
    ):
        if arrivals and count:
            buffers[name] = plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)
    return buffers
