"""The fusions that only sum, at any width and with nothing to tune: for the other networks."""

import math
from pathlib import Path

import jax.numpy as jnp

from resnet_jax.gpu import ptx
from resnet_jax.kernels.hopper import fusions
from resnet_jax.kernels.hopper.cuda import launching
from resnet_jax.kernels.hopper.cuda.launching import CHUNK_BYTES, floats
from resnet_jax.kernels.hopper.fusions import Fusion, Operands, Results

SOURCE = Path(__file__).with_suffix(".cu")
FUSIONS = (fusions.MOMENTS, fusions.NORM_SUMS, fusions.RELU_BACK)

_MOST_THREADS = 384  # two such blocks on a multiprocessor leave each thread 80 registers
_MOST_ACROSS = 64  # of a block's chunks
_FEWEST_ROWS = 8  # of a thread, or the blocks' sums are a matrix too


def run(multiprocessors: int, fusion: Fusion, operands: Operands) -> Results:
    """`fusions.reference`, which also takes the others, so that XLA can fuse them."""
    x = operands.addend
    if fusion not in FUSIONS or not launching.in_chunks(x):
        return fusions.reference(fusion, operands)
    (rows, channels), terms = x.shape, len(fusion.terms)
    chunks = channels * x.dtype.itemsize // CHUNK_BYTES
    across = max(n for n in range(1, _MOST_ACROSS + 1) if chunks % n == 0)
    lanes, groups = _MOST_THREADS // across, chunks // across
    parts = max(1, min(2 * multiprocessors // groups, math.ceil(rows / lanes / _FEWEST_ROWS)))
    macros = {"ROWS": rows, "CHANNELS": channels, "ACROSS": across, "TERMS": terms}
    launch = ptx.Kernel(
        SOURCE,
        f"hopper_{fusion.name}",
        macros | launching.type_macros(x.dtype),
        blocks=parts * groups,
        threads=lanes * across,
        shared_bytes=terms * lanes * channels // groups * 4,
    )
    inputs = [x] if operands.other is None else [x, operands.other]
    inputs += [jnp.stack(operands.vectors)] if operands.vectors else []
    *value, sums = ptx.call(launch, (*[x] * fusion.stores, floats(parts, terms, channels)), *inputs)
    return Results(value[0] if value else None, tuple(sums.sum(axis=0)))
