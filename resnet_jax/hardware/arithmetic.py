"""The rate of matrix products in each precision, and Linpack."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from resnet_jax.gpu.cards import PRECISIONS as NAMES
from resnet_jax.gpu.cards import Card
from resnet_jax.gpu.devices import DEVICE_ERRORS, PRECISIONS, Precision, is_out_of_memory
from resnet_jax.hardware.plan import ProbePlan
from resnet_jax.hardware.probe import Repeated, compile_for, finite, random_array
from resnet_jax.hardware.record import Matmul, Solve
from resnet_jax.timing import Method, time_steps

_FP64 = Precision(jnp.float64, "highest")
_TF32_ERRS_BY_MORE_THAN = 5e-5  # about 3e-4, where float32 errs by 2e-6
_CHECKED = 16
_LONGEST_SOLVE_SECONDS = 2.0


def multiply(a: Array, b: Array, **options: Any) -> Array:
    """`a @ b.T`: tensor cores want the summed axis innermost on both sides."""
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), **options)


def measure_matmuls(device: Any, plan: ProbePlan, sheet: Card | None) -> list[Matmul]:
    return [_matmul(device, name, plan, sheet) for name in NAMES]


def _matmul(device: Any, name: str, plan: ProbePlan, sheet: Card | None) -> Matmul:
    precision, n = PRECISIONS.get(name, _FP64), plan.matmul_size
    if name == "fp64":
        n //= 2  # some cards have a sixty-fourth of their float32 rate
    with jax.enable_x64(name == "fp64"):
        a, b = (random_array(device, (n, n), precision.dtype, seed) for seed in (1, 2))
        function = functools.partial(multiply, precision=precision.matmul)
        program = compile_for(device, function, a, b)
        run = Repeated(lambda _: program(a, b))
        timing = run.time(plan.round_seconds)
        rows, columns, found = (np.asarray(x, np.float64) for x in _sample(a, b, run.result))
    wanted = rows @ columns.T
    error = finite(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
    too_exact = name == "tf32" and error is not None and error < _TF32_ERRS_BY_MORE_THAN
    computed_as = "fp32" if too_exact else name
    tflops = 2 * n**3 / timing.median_ms / 1e9
    peak = sheet.tflops.get(computed_as) if sheet else None
    return Matmul(name, n, tflops, timing.spread, error, computed_as, peak)


@jax.jit
def _sample(a: Array, b: Array, product: Array) -> tuple[Array, Array, Array]:
    apart = max(len(a) // _CHECKED, 1)
    return a[::apart], b[::apart], product[::apart, ::apart]


def measure_linpack(device: Any, plan: ProbePlan, sheet: Card | None) -> list[Solve]:
    """Larger problems run faster, so grow until memory or patience ends."""
    solves: list[Solve] = []
    for n in plan.linpack_sizes:
        if solves and solves[-1].seconds * (n / solves[-1].size) ** 3 > _LONGEST_SOLVE_SECONDS:
            break
        try:
            with jax.enable_x64(True):
                solves.append(_linpack(device, n, sheet.tflops.get("fp64") if sheet else None))
        except DEVICE_ERRORS as error:
            if solves and is_out_of_memory(error):
                break
            raise
    return solves


def _linpack(device: Any, n: int, peak: float | None) -> Solve:
    columns = random_array(device, (n, n), np.float64, 1)
    b = random_array(device, (n,), np.float64, 2)
    program = compile_for(device, solve, columns, b)
    # Waiting for each keeps one set of factors in memory.
    run = Repeated(lambda _: program(columns, b).block_until_ready())
    timing = time_steps(run.step, run.wait, Method(rounds=3, steps=1), on_cpu=False)
    seconds, residual = timing.median_ms / 1000, finite(scaled_residual(columns, run.result, b))
    return Solve(n, seconds, hpl_operations(n) / seconds / 1e12, timing.spread, residual, peak)


def solve(columns: Array, b: Array) -> Array:
    """LU with partial pivoting. The matrix is held by columns, as LAPACK and cuSOLVER take it."""
    return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(columns.T), b)


def hpl_operations(n: int) -> float:
    return 2 / 3 * n**3 + 3 / 2 * n**2


@jax.jit
def scaled_residual(columns: Array, x: Array, b: Array) -> Array:
    """HPL's: |Ax - b| / (eps (|A| |x| + |b|) n), in the maximum norm."""
    residual = jnp.abs((columns * x[:, None]).sum(axis=0) - b).max()
    scale = jnp.abs(columns).sum(axis=0).max() * jnp.abs(x).max() + jnp.abs(b).max()
    return residual / (2.0**-53 * scale * len(b))
