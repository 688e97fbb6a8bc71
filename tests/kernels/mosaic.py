"""Running Mosaic GPU kernels on a CPU, in JAX's interpreter."""

import contextlib

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import pytest
from jax._src.pallas.mosaic.interpret import race_detection_state, shared_memory
from jax._src.pallas.mosaic.interpret import utils as ranges
from jax._src.pallas.mosaic_gpu.interpret import params
from jax._src.state.types import TransposeTransform

from resnet_jax.kernels.hopper import kernel
from resnet_jax.tabular import kernel as perceptron


class _Transposed(tuple):
    """A range of a buffer that is to be read with its two axes swapped."""


@contextlib.contextmanager
def interpreted(*, rewrites=False):
    """Fails if any kernel inside has a data race.

    With `rewrites`, a result in global memory may be written twice, as overlapping tiles do.
    """
    reports = []
    _forget_kernels()
    with pytest.MonkeyPatch.context() as patch:
        if not hasattr(plgpu, "InterpretGPUParams"):
            _teach_transposes(patch)
        # Layouts say which thread holds which element, and the interpreter has no such threads.
        patch.setattr(plgpu, "layout_cast", lambda x, layout: x)
        patch.setattr(plgpu, "load", lambda ref, *index, **_: ref[...])
        patch.setattr(plgpu, "broadcasted_iota", lambda *a, layout: jax.lax.broadcasted_iota(*a))
        patch.setattr(plgpu, "wgmma", _wgmma)
        # The detector's own flag is of the latest kernel alone, and does not say what raced.
        patch.setattr(race_detection_state, "print", reports.append, raising=False)
        try:
            with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True)):
                yield
                jax.effects_barrier()
        finally:
            _forget_kernels()
    races = [report for report in reports if not (rewrites and _is_rewrite(report))]
    assert not races, races[0]


def _wgmma(accumulator, a, b, wgmma=plgpu.wgmma):
    """The interpreter takes no operand from registers."""
    if not isinstance(a, jax.Array):
        return wgmma(accumulator, a, b)
    product = jax.numpy.matmul(a, b[...], preferred_element_type="float32")
    return jax.ref.set(accumulator, ..., accumulator[...] + product)


def _is_rewrite(report):
    in_global_memory = f"memory_space_id={list(plgpu.MemorySpace).index(plgpu.GMEM)},"
    return report.count("write of") == report.count(in_global_memory) == 2


def _teach_transposes(patch):
    """Before 0.11, a transposed buffer cannot be read, multiplied or written."""
    to_range, read = ranges.to_range, shared_memory.SharedMemory.get_buffer_content

    def to_marked_range(transforms):
        plain = [t for t in transforms if not isinstance(t, TransposeTransform)]
        return _Transposed(to_range(plain)) if len(plain) < len(transforms) else to_range(plain)

    def read_marked(self, key, where, *rest, **named):
        content, *more = read(self, key, tuple(where), *rest, **named)
        return content.T if isinstance(where, _Transposed) else content, *more

    def put_transposed(self, buffer, x):
        buffer[...] = x.T

    patch.setattr(perceptron._Half, "_put_transposed", put_transposed)
    patch.setattr(perceptron, "_get_transposed", lambda buffer: buffer[...].T)
    patch.setattr(ranges, "to_range", to_marked_range)
    patch.setattr(shared_memory.SharedMemory, "get_buffer_content", read_marked)


def _forget_kernels():
    """One that was traced for the card keeps its layouts, and the other way round."""
    for launch in (kernel.launch, perceptron.launch):
        launch.clear_cache()
