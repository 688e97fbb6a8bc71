"""Running a fusion as our kernel or through XLA."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from resnet_jax.kernels.hopper.fusions import Fusion, Operands, Results, follow_on, plain_reference
from resnet_jax.kernels.hopper.tiles import Shape, Tiles

T = TypeVar("T")


@dataclass(frozen=True)
class Runner:
    """Called as `fusions.reference` is."""

    choose: Callable[[Shape], Tiles | None]
    """None leaves a fusion to XLA, or takes one with follow-on matmuls apart."""
    multiprocessors: int
    exported: Callable[[Shape], bytes | None] | None = None
    """From `parallel.export_kernels`."""
    cuda: bool = False
    """Whether the CUDA C kernels run, or their references."""

    def __call__(self, fusion: Fusion, operands: Operands) -> Results:
        shape = Shape.of(fusion, operands)
        if shape != shape.plain and (tiles := self.choose(shape)):
            return self._launch(shape, tiles, operands)
        if tiles := self.choose(shape.plain):
            results = self._launch(shape.plain, tiles, operands)
        else:
            results = plain_reference(fusion, operands)
        return follow_on(fusion, operands, results, self)

    def either(self, kernel: Callable[..., T], reference: Callable[..., T]) -> Callable[..., T]:
        """For a CUDA C kernel that shares its work among the multiprocessors."""
        return partial(kernel, self.multiprocessors) if self.cuda else reference

    def _launch(self, shape: Shape, tiles: Tiles, operands: Operands) -> Results:
        from resnet_jax.kernels.hopper.kernel import launch

        return launch(shape, tiles, self.multiprocessors, operands, self.exported)
