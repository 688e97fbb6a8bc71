"""Time one fused kernel's candidate tilings against XLA, each checked before it is timed.

Several processes do this side by side, because lowering a kernel takes a second of Python. They
compile freely, but take a `turn` for everything that runs on the GPU, so that it is timed alone.
"""

import functools
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

from resnet_jax.gpu.compiler import compile_program
from resnet_jax.gpu.devices import data_mesh
from resnet_jax.kernels.hopper import check, fusions
from resnet_jax.kernels.hopper.fusions import Operands
from resnet_jax.kernels.hopper.table import Attempt, KernelTime, TileTable
from resnet_jax.kernels.hopper.tiles import Shape, Tiles, candidates
from resnet_jax.text import one_line

_REPEATS = 7
_LAUNCH_MS = 0.002  # between two kernels of a step, so that more of them cost more
# XLA's own tuning would run on the card out of turn.
_OFF_THE_CARD: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_command_buffer": "",
}

Program = Callable[[Operands], Any]
Turn = Callable[[Attempt | None], AbstractContextManager[Any]]
"""Gives the card to this process, for one of our kernels or, with None, for XLA's."""


@dataclass(frozen=True)
class TunedKernel:
    result: KernelTime
    times_ms: list[tuple[Tiles, float]]
    rejected: list[tuple[Tiles, str]]


def tune_kernel(
    shape: Shape, known: TileTable, multiprocessors: int, most: int, turn: Turn
) -> TunedKernel:
    """`known` has the times of the parts of a shape that can be taken apart."""
    programs, rejected, times = {}, [], []
    for tiles in shortlist(shape, most):
        if Attempt(shape, tiles) in known.crashed:
            rejected.append((tiles, "crashed or hung"))
            continue
        try:
            programs[tiles] = compile_kernel(shape, tiles, multiprocessors)
        except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as fault:
            rejected.append((tiles, f"does not compile: {one_line(fault, 200)}"))
    like = shape.operands()
    results = jax.eval_shape(functools.partial(check.expected, shape), like)
    sample = check.sample.lower(shape).compile(_OFF_THE_CARD)
    error = check.error.lower(shape, like, results).compile(_OFF_THE_CARD)

    for tiles, program in programs.items():
        with turn(Attempt(shape, tiles)):
            operands = sample()
            if (distance := float(error(operands, program(operands)))) <= check.TOLERANCE:
                times.append((tiles, device_ms(program, operands)))
            else:
                rejected.append((tiles, f"is wrong by {distance:.3g} of the largest element"))
            del operands
    other_ms, rival = _rival(shape, known)
    if rival:
        lowered = jax.jit(rival).lower(like)
        with turn(None):  # XLA tunes it alone on the card too
            tuned = compile_program(lowered, data_mesh(1, 1), library_matmuls=True, graphs=False)
            other_ms += device_ms(tuned, sample())
    best, best_ms = min(times, key=lambda pair: pair[1], default=(None, None))
    return TunedKernel(KernelTime(shape, best, best_ms, other_ms), times, rejected)


def _rival(shape: Shape, known: TileTable) -> tuple[float, Program | None]:
    """The time of the parts that have been tuned, and what is left for XLA to do."""
    if shape == shape.plain:
        return 0, functools.partial(fusions.plain_reference, fusions.FUSIONS[shape.fusion])
    parts = [shape.plain]
    if shape.next_columns:
        parts.append(Shape("narrow", shape.dtype, shape.rows, shape.next_columns, (shape.columns,)))

    def outer(operands: Operands) -> Any:
        value = operands.addend  # which has the value's shape
        return fusions.transposed_matmul(value if operands.left is None else operands.left, value)

    return sum(t.best_ms for t in map(known.measured, parts) if t), outer if shape.left else None


def shortlist(shape: Shape, most: int) -> list[Tiles]:
    """The likeliest of each tile size first, so that a poor guess costs no whole family."""
    ranked = candidates(shape)
    first = {(t.rows, t.columns, t.resident): t for t in reversed(ranked)}.values()
    return sorted(ranked, key=lambda t: t not in first and t not in ranked[:2])[:most]


def compile_kernel(shape: Shape, tiles: Tiles, multiprocessors: int) -> Program:
    from resnet_jax.kernels.hopper.kernel import launch

    return launch.lower(shape, tiles, multiprocessors, shape.operands()).compile(_OFF_THE_CARD)


def device_ms(program: Program, operands: Operands) -> float:
    """By the card's own clock: a host cannot launch a kernel of 5 microseconds that often."""
    from jax.experimental.mosaic.gpu.profiler import Cupti

    timer: Any = Cupti
    measure = timer(finalize=False).measure(program, aggregate=False, iterations=_REPEATS)
    if not (runs := measure(operands)[1]):
        raise RuntimeError("CUPTI saw no kernel. Another profiler may be running")
    return statistics.median(sum(ms + _LAUNCH_MS for _, ms in kernels) for kernels in runs)
